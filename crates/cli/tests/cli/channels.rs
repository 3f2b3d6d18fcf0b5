//! `leeway batch --config`.

use serde_json::json;

use crate::rig::{Folder, Provider, failure, line, run};

const PRICED: &str =
    "[[model]]\nname = 'm'\nmax_output = 4\nprice = { input = 1000, output = 2000 }\n";

fn channel(name: &str, provider: &Provider, more: &str) -> String {
    format!(
        "[[channel]]\nname = '{name}'\nurl = '{}'\napi_key_env = 'KEY_{name}'\n{more}\n",
        provider.url
    )
}

fn batch(folder: &Folder, settings: &[&str], arguments: &[&str]) -> tokio::process::Command {
    folder.write("leeway.toml", settings.concat());
    let mut command = folder.batch(&["--config", "leeway.toml"]);
    command.args(arguments).envs([("KEY_A", "key-of-a"), ("KEY_B", "key-of-b")]);
    command
}

#[tokio::test]
async fn a_spent_channel_is_left_for_another_and_the_summary_is_by_channel() {
    let spent = Provider::start(|_, _| failure(429, json!({"code": "insufficient_quota"}))).await;
    let (folder, healthy) = (Folder::with_lines(20), Provider::healthy().await);
    let settings = [&*channel("A", &spent, ""), &channel("B", &healthy, "priority = 1"), PRICED];
    let ended = run(&mut batch(&folder, &settings, &[])).await;
    ended.expect(0, "channel B: 20 calls, 20 succeeded, tokens 60 in, 80 out, cost 0.22");
    folder.expect_all_answered(20);
    assert!(folder.records().iter().all(|it| it["channel"] == "B" && it["model"] == "m"));
    assert!(healthy.seen().iter().all(|it| it.parts.headers["authorization"] == "Bearer key-of-b"));
    assert_eq!(spent.seen().len(), 1);

    folder.write("out", "");
    let settings = [&*channel("A", &spent, ""), &channel("B", &spent, "")];
    run(&mut batch(&folder, &settings, &[])).await.expect(3, "spent");
}

#[tokio::test]
async fn max_spend_stops_just_short_of_the_cap_and_can_be_resumed() {
    let (folder, provider) = (Folder::with_lines(100), Provider::healthy().await);
    let settings = [&*channel("A", &provider, ""), PRICED];
    run(&mut batch(&folder, &settings, &["--max-spend", "0.5"])).await.expect(3, "cost: 0.495");
    assert_eq!((folder.records().len(), provider.seen().len()), (45, 45));
    run(&mut batch(&folder, &settings, &[])).await.expect(0, "55 succeeded");
}

#[tokio::test]
async fn a_dry_run_estimates_and_sends_nothing() {
    let (folder, provider) = (Folder::with_lines(10), Provider::healthy().await);
    let quota = |name, quota| channel(name, &provider, &format!("quotas = ['{quota}']"));
    let mut command =
        batch(&folder, &[&quota("A", "1/min"), &quota("B", "3/min"), PRICED], &["--dry-run"]);
    let said = run(command.env_clear()).await.stdout;
    for expected in ["calls: 10", "about 40 in", "cost: 0.12 if", "at least 1m30s"] {
        assert!(said.contains(expected), "{said}");
    }
    assert!(provider.seen().is_empty() && !folder.path("out").exists());
}

#[tokio::test]
async fn what_cannot_be_routed_or_priced_is_reported_before_anything_is_paid_for() {
    let folder = Folder::with_input(line(0) + &line(1).replace("\"m\"", "\"other\""));
    let provider = Provider::healthy().await;
    for (more, arguments, said) in [
        ("models = ['m']", &[][..], "line 2: no channel serves the model"),
        ("", &["--max-spend", "1"], "line 2: --max-spend needs a price"),
        ("wieght = 2", &[], "leeway.toml: line 5: unknown field `wieght`, did you mean `weight`?"),
    ] {
        run(&mut batch(&folder, &[&channel("A", &provider, more), PRICED], arguments))
            .await
            .expect(2, said);
    }
    assert!(provider.seen().is_empty());
}
