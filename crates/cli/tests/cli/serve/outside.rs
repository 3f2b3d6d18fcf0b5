//! Clients that we did not write: the providers' SDKs, and a browser.

use axum::response::IntoResponse;
use futures_util::future::join_all;
use serde_json::json;
use tokio::process::Command;
use tower_leeway_sim::{Counts, Limit, Scenario};

use super::{Gateway, channel, simulate, status};
use crate::rig::{Provider, failure};

async fn script(program: &str, path: &str, arguments: &[&str]) {
    let path = format!("{}/../../tests/{path}", env!("CARGO_MANIFEST_DIR"));
    let ended = Command::new(program).arg(path).args(arguments).kill_on_drop(true).status().await;
    assert!(ended.unwrap_or_else(|_| panic!("{program} is not on the PATH")).success());
}

#[tokio::test]
#[ignore = "needs python3, with tests/python/requirements.txt installed"]
async fn the_official_sdks_get_answers_streams_and_errors_that_they_know() {
    let (working, _) = simulate(Scenario::openai(3_000, 1_000_000)).await;
    let failing = Provider::start(|_, call| {
        let status = if call.body["model"] == "wrong" { 400 } else { 500 };
        failure(status, json!({"message": "from upstream"})).into_response()
    });
    let (failing, silent) = (failing.await, Provider::healthy().await);
    silent.hold_from.send_replace(0);
    let settings = [
        channel("working", &working) + "models = ['working']\n",
        channel("failing", &failing.url) + "models = ['wrong', 'broken-a', 'broken-b']\n",
        channel("silent", &silent.url) + "models = ['silent']\n",
        super::tenant("ann", ""),
        super::tenant("bob", "max_spend = 0"),
        "[[model]]\nname = 'working'\nprice = { input = 1, output = 1 }".to_owned(),
    ];
    let gateway = Gateway::with_settings(&[&settings.concat()], &[]).await;
    script("python3", "python/calls.py", &[&gateway.url]).await;
    // For each SDK: one wrong call, our three attempts and none of its own, and one timeout.
    assert_eq!((failing.seen().len(), silent.seen().len()), (2 * (1 + 3), 2));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs python3, with tests/python/requirements.txt installed"]
async fn ten_sdk_processes_share_one_quota() {
    let (url, provider) = simulate(Scenario::openai(6_000, 1_500_000).starting_with(0.15)).await;
    let gateway = Gateway::start(&["--upstream", &url]).await;
    let run = async |seed: u32| {
        script("python3", "python/burst.py", &[&gateway.url, &seed.to_string()]).await
    };
    join_all((0..10).map(run)).await;
    let report = provider.report();
    let time = report.elapsed.as_secs_f64() / report.ideal.as_secs_f64();
    println!("gateway | ten processes: {} 429s, time {time:.3}", report.refused);
    assert!(report.admitted == 2_000 && report.refused <= 2, "{report:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs chromium, node, and `npm ci` in tests/node"]
async fn the_dashboard_is_clear_in_a_browser() {
    let hidden = Limit::new(Counts::Requests, 2, std::time::Duration::from_secs(1)).hidden();
    let (url, provider) = simulate(Scenario::openai(600, 100_000).limit(hidden)).await;
    let long = "a-channel-whose-name-is-as-long-as-names-may-be-and-has-no-space";
    let settings = [&*channel("used", &url), &channel(long, &url), "models = ['other']"];
    let gateway = Gateway::with_settings(&settings, &[]).await;
    while provider.report().refused == 0 {
        join_all((0..4).map(|_| status(gateway.chat("a")))).await;
    }
    script("node", "node/dashboard.mjs", &[&gateway.url]).await;
}
