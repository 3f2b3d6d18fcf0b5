//! `--jobs`, and `leeway jobs`.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::sleep;
use tower_leeway_tests::redis::Redis;

use super::{Gateway, KEYS, body, channel, send, status, tenant};
use crate::rig::{Ended, Folder, Provider, answer, failure, leeway, line, run};

async fn jobs(gateway: &Gateway, arguments: &str) -> Ended {
    let mut command = leeway();
    command.current_dir(gateway.folder.path("")).arg("jobs").args(arguments.split(' '));
    run(command.args(["--jobs", "sqlite:jobs"])).await
}

#[tokio::test]
async fn a_job_runs_with_the_gateways_key_and_only_its_tenant_sees_it() {
    let provider = Provider::healthy().await;
    provider.hold_from.send_replace(0);
    let settings = [&*channel("a", &provider.url), &tenant("ann", ""), &tenant("bob", "")];
    let gateway =
        Gateway::with_settings(&settings, &["--jobs", "sqlite:jobs", "--workers", "1"]).await;
    let enqueue = |key, job: String| gateway.post("/enqueue").bearer_auth(key).body(job);
    let ask = |key, path: &str| gateway.get(&format!("/status/{path}")).bearer_auth(key);
    let full = |prompt| {
        json!({"request_id": "a/1", "user_id": "u", "prompt": prompt, "model": "m", "priority": 1, "created_at": 1.5}).to_string()
    };

    for _ in 0..2 {
        let accepted = send(enqueue("key-of-ann", full("hello"))).await;
        assert_eq!(
            (accepted.status().as_u16(), accepted.json().await.unwrap()),
            (202, json!({"request_id": "a/1"}))
        );
    }
    assert_eq!(status(enqueue("key-of-ann", full("other"))).await, 409);
    assert_eq!(status(enqueue("a-strangers", full("hello"))).await, 401);
    assert_eq!(status(ask("key-of-bob", "a/1")).await, 404);
    provider.has_seen(1).await;
    assert_eq!(status(enqueue("key-of-bob", line("a/1"))).await, 202);
    assert_eq!(body(ask("key-of-ann", "a/1")).await, json!({"status": "processing"}));
    assert_eq!(body(ask("key-of-bob", "a%2F1")).await, json!({"status": "queued"}));

    provider.hold_from.send_replace(usize::MAX);
    for (key, prompt) in [("key-of-ann", "hello"), ("key-of-bob", "a/1")] {
        let done = body(ask(key, "a/1?wait=30s")).await;
        assert_eq!([&done["status"], &done["response"]["echo"]], ["completed", prompt]);
    }
    assert!(
        provider
            .seen()
            .iter()
            .all(|it| it.parts.headers["authorization"] == "Bearer key-of-the-provider")
    );
    let stored =
        ["jobs", "jobs-wal"].map(|name| std::fs::read(gateway.folder.path(name)).unwrap()).concat();
    assert!(!String::from_utf8_lossy(&stored).contains("key-of"));
}

#[tokio::test]
async fn a_bad_job_is_refused_with_its_fault() {
    let gateway = Gateway::start(&[
        "--upstream",
        "http://127.0.0.1:1",
        "--jobs",
        "sqlite:jobs",
        "--workers",
        "0",
        "--max-jobs",
        "1",
    ])
    .await;
    for (job, expected) in [
        (r#"{"prompt": "secret"}"#, "`prompt` and `model`"),
        (r#"{"prompt": ["secret"], "model": "m"}"#, "`prompt` must be text"),
        (r#"{"prompt": "secret", "model": "m", "priority": 4}"#, "1, 2 or 3"),
        (r#"{"prompt": "secret", "model": "m", "request_id": ""}"#, "1 to 256"),
        (r#"{"promt": "secret", "model": "m"}"#, "unknown field `promt`"),
        (r#"{"url": "http://other.test/", "body": {}}"#, "must be a path"),
        (r#"{"url": "/v1/x", "body": {"stream": true}}"#, "streamed"),
        (r#""secret""#, "a JSON object"),
    ] {
        let said = body(gateway.post("/enqueue").body(job)).await["error"]["message"].to_string();
        assert!(said.contains(expected) && !said.contains("secret"), "{said}");
    }
    let least = || {
        gateway
            .post("/enqueue")
            .body("\u{feff}{\"prompt\": \"a\", \"model\": \"m\", \"user_id\": null}\r\n")
    };
    assert_eq!(status(least().header("origin", "https://page.example")).await, 403);
    assert_eq!([status(least()).await, status(least()).await], [202, 503]);
}

#[tokio::test]
async fn dead_letters_raise_an_alert_and_can_be_listed_sent_again_and_purged() {
    let provider = Provider::start(|number, call| match number {
        ..3 => failure(400, json!({"message": "<b>no</b>"})),
        _ => answer(call),
    });
    let provider = provider.await;
    let gateway = Gateway::start(&[
        "--upstream",
        &provider.url,
        "--jobs",
        "sqlite:jobs",
        "--dead-alert",
        "2",
    ])
    .await;
    for id in 0..3 {
        assert_eq!(body(gateway.get("/_leeway/health")).await["status"], "ok");
        assert_eq!(status(gateway.post("/enqueue").body(line(id))).await, 202);
        let failed = body(gateway.get(&format!("/status/{id}?wait=30"))).await;
        assert!(failed["error"]["code"] == "caller_fault" && failed.get("response").is_none());
    }
    for (page, expected) in [
        ("health", "3 dead letters"),
        ("metrics", "leeway_dead_letter_alert 1"),
        ("", "&lt;b&gt;no"),
    ] {
        assert!(
            send(gateway.get(&format!("/_leeway/{page}")))
                .await
                .text()
                .await
                .unwrap()
                .contains(expected)
        );
    }

    let printed = async |arguments| jobs(&gateway, arguments).await.stdout;
    assert_eq!(
        printed("stats").await.parse::<Value>().unwrap()["dead_by_kind"],
        json!({"caller_fault": 3})
    );
    let letter: Value = printed("dead").await.lines().nth(2).unwrap().parse().unwrap();
    assert_eq!([&letter["id"], &letter["payload"]["body"]["messages"][0]["content"]], ["2", "2"]);
    assert_eq!(printed("purge 0").await, "1 purged\n");
    jobs(&gateway, "purge 0").await.expect(1, "no dead letter \"0\"");
    assert_eq!(printed("resend --kind caller_fault").await, "2 sent again\n");
    assert_eq!(body(gateway.get("/status/2?wait=30s")).await["status"], "completed");
}

#[tokio::test]
async fn a_tenants_quota_pays_for_what_jobs_use_and_not_for_repeats() {
    let provider = Provider::start(|_, call| match call.prompt() {
        "sound" => axum::response::IntoResponse::into_response(vec![0xFF_u8]),
        _ => axum::response::IntoResponse::into_response(axum::Json(
            json!({"usage": {"prompt_tokens": 900}}),
        )),
    });
    let provider = provider.await;
    let settings = [&*channel("a", &provider.url), &tenant("ann", "quotas = ['500 tokens/min']")];
    let gateway = Gateway::with_settings(&settings, &["--jobs", "sqlite:jobs"]).await;
    let enqueue = |id| status(gateway.post("/enqueue").bearer_auth("key-of-ann").body(line(id)));
    let result = |id| body(gateway.get(&format!("/status/{id}?wait=30")).bearer_auth("key-of-ann"));
    assert_eq!(
        (enqueue("sound").await, &result("sound").await["response"]),
        (202, &json!({"base64": "/w=="}))
    );
    assert_eq!(
        (enqueue("long").await, &result("long").await["status"]),
        (202, &json!("completed"))
    );
    assert_eq!([enqueue("next").await, enqueue("long").await], [429, 202]);
}

async fn survives_kills(store: &str, mut redis: Option<Redis>) {
    const JOBS: usize = 10_000;
    const WORKERS: usize = 20;
    let provider = Provider::healthy().await;
    let arguments = ["--upstream", &provider.url, "--jobs", store];
    let gateway =
        Gateway::start_in(Folder::with_input(""), &[&arguments[..], &["--workers", "0"]].concat())
            .await;
    let enqueued = stream::iter(0..JOBS).map(|id| status(gateway.post("/enqueue").body(line(id))));
    assert!(enqueued.buffer_unordered(100).all(async |status| status == 202).await);

    let start = || {
        let mut command = leeway();
        command
            .envs(KEYS)
            .current_dir(gateway.folder.path(""))
            .args(["jobs", "work"])
            .args(arguments);
        command
            .args([
                "--workers",
                &WORKERS.to_string(),
                "--lease",
                "2s",
                "--rate",
                "400/s",
                "--burst",
                "20",
            ])
            .spawn()
            .unwrap()
    };
    let (mut workers, mut kills) = ([start(), start()], 0);
    while body(gateway.get("/_leeway/health")).await["jobs"]["completed"] != JOBS {
        sleep(Duration::from_secs(2)).await;
        if let Some(redis) = redis.as_mut().filter(|_| kills == 2) {
            redis.kill().await;
            assert_eq!(body(gateway.get("/_leeway/health")).await["status"], "degraded");
            sleep(Duration::from_secs(3)).await;
            redis.start_again().await;
        }
        workers[kills % 2].kill().await.unwrap();
        workers[kills % 2] = start();
        kills += 1;
    }

    let mut runs = HashMap::<_, usize>::new();
    provider.seen().iter().for_each(|call| *runs.entry(call.prompt().to_owned()).or_default() += 1);
    let repeats = runs.values().sum::<usize>() - JOBS;
    println!("jobs | {store}: {kills} kills, {repeats} jobs ran again");
    assert!(runs.len() == JOBS && kills >= 5 && repeats <= kills * WORKERS);
    let is_right = async |id: usize| {
        body(gateway.get(&format!("/status/{id}"))).await["response"]["echo"] == *id.to_string()
    };
    assert!(stream::iter(0..JOBS).map(is_right).buffer_unordered(100).all(async |it| it).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_job_gets_one_result_though_workers_are_killed() {
    survives_kills("sqlite:jobs", None).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn each_job_gets_one_result_though_workers_and_redis_are_killed() {
    let redis = Redis::start().await;
    survives_kills(&redis.url.clone(), Some(redis)).await;
}
