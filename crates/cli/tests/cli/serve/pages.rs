//! Metrics and the usage log.

use axum::response::IntoResponse;
use serde_json::json;

use super::{Gateway, channel, send, status, tenant};
use crate::rig::{Provider, answer};

#[tokio::test]
async fn a_call_shows_in_the_metrics_and_the_usage_log_without_its_key_or_prompt() {
    let budget = [("x-ratelimit-limit-tokens", "900"), ("x-ratelimit-remaining-tokens", "800")];
    let provider = Provider::start(move |_, call| (budget, answer(call)).into_response()).await;
    let settings = [
        &*channel("a\"<b>", &provider.url),
        "[[model]]\nname = 'm'\nprice = { input = 0.1, output = 0.2 }\n",
        &tenant("ann", ""),
    ];
    let gateway = Gateway::with_settings(&settings, &["--usage-log", "out"]).await;
    assert_eq!(status(gateway.chat("secret").bearer_auth("key-of-ann")).await, 200);
    let mut line = gateway.first_logged().await;
    for varying in ["time", "wait_s", "latency_s"] {
        line.as_object_mut().unwrap().remove(varying).unwrap();
    }
    let expected = json!({"tenant": "ann", "channel": "a\"<b>", "model": "m", "degraded": false,
        "status": 200, "outcome": "success", "tokens": {"input": 3, "cached": 0, "output": 4},
        "cost": 0.0000011, "attempts": 1,
        "budgets": [{"name": "tokens", "limit": 900.0, "remaining": 800.0}]});
    assert_eq!(line, expected);

    let metrics = send(gateway.get("/_leeway/metrics")).await.text().await.unwrap();
    for expected in [
        r#"leeway_calls_total{status="2xx",tenant="ann"} 1"#,
        r#"leeway_tokens_total{channel="a\"<b>",kind="output"} 4"#,
    ] {
        assert!(metrics.contains(expected), "{metrics}");
    }
    assert!(!metrics.contains("secret") && !metrics.contains("key-of"));
    let page = send(gateway.get("/_leeway/")).await.text().await.unwrap();
    assert!(page.contains("a&quot;&lt;b&gt;") && !page.contains("<b>"));
}

#[tokio::test]
async fn callers_cannot_add_labels() {
    let provider = Provider::healthy().await;
    let gateway = Gateway::start(&["--upstream", &provider.url]).await;
    let mut lines = Vec::new();
    for name in 0..20 {
        let call =
            gateway.post(&format!("/{name}/embeddings")).json(&json!({"model": name.to_string()}));
        assert_eq!(status(call.bearer_auth(name)).await, 200);
        lines.push(
            send(gateway.get("/_leeway/metrics")).await.text().await.unwrap().lines().count(),
        );
    }
    assert_eq!(lines[1], lines[19]);
}
