//! The gateway's own answers.

use axum::response::IntoResponse;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{Gateway, channel, send, status, tenant};
use crate::rig::{Provider, failure};

/// The status, the error's code, and whether there is a `Retry-After` and leave to retry.
async fn refusal(request: RequestBuilder) -> (u16, Value, bool, bool) {
    let response = send(request).await;
    let (status, headers) = (response.status().as_u16(), response.headers().clone());
    let code = response.json::<Value>().await.unwrap()["error"]["code"].take();
    (status, code, headers.contains_key("retry-after"), !headers.contains_key("x-should-retry"))
}

#[tokio::test]
async fn a_spent_rate_is_429_in_the_shape_of_each_sdk() {
    let provider = Provider::healthy().await;
    let limits = ["--rate", "1/min", "--burst", "3", "--max-waiting", "0"];
    let gateway = Gateway::start(&[&["--upstream", &*provider.url], &limits[..]].concat()).await;
    for _ in 0..3 {
        assert_eq!(status(gateway.chat("a")).await, 200);
    }
    assert_eq!(refusal(gateway.chat("a")).await, (429, json!("rate_limited"), true, true));
    let anthropics = super::body(gateway.post("/v1/messages").body("{}")).await;
    assert_eq!([&anthropics["type"], &anthropics["error"]["type"]], ["error", "rate_limit_error"]);
    assert_eq!(provider.seen().len(), 3);
}

#[tokio::test]
async fn a_full_line_is_503_and_a_higher_priority_takes_a_lower_ones_place() {
    let provider = Provider::healthy().await;
    provider.hold_from.send_replace(0);
    let arguments = ["--upstream", &provider.url, "--concurrency", "1", "--max-waiting", "2"];
    let gateway = Gateway::start(&arguments).await;
    let call = |priority| gateway.chat(priority).header("x-leeway-priority", priority);
    let first = tokio::spawn(status(gateway.chat("first")));
    provider.has_seen(1).await;
    let (normal, low) = (tokio::spawn(status(call("normal"))), tokio::spawn(refusal(call("low"))));
    gateway.has(1, 2).await;
    assert_eq!(refusal(call("low")).await, (503, json!("line_full"), true, true));
    let high = tokio::spawn(status(call("high")));
    assert_eq!(low.await.unwrap(), (503, json!("evicted"), true, true));

    provider.hold_from.send_replace(usize::MAX);
    for call in [first, normal, high] {
        assert_eq!(call.await.unwrap(), 200);
    }
    let seen = provider.seen();
    assert_eq!(Vec::from_iter(seen.iter().map(|it| it.prompt())), ["first", "high", "normal"]);
    assert_eq!(status(call("urgent")).await, 400);
}

#[tokio::test]
async fn a_timeout_is_504_and_is_repeated_by_nobody() {
    let provider = Provider::healthy().await;
    provider.hold_from.send_replace(0);
    let gateway = Gateway::start(&["--upstream", &provider.url, "--deadline", "1h"]).await;
    let call = gateway.chat("a").header("x-leeway-deadline", "500ms");
    assert_eq!(refusal(call).await, (504, json!("timeout"), false, false));
    assert_eq!(provider.seen().len(), 1);
}

#[tokio::test]
async fn a_broken_upstream_is_502_until_its_breaker_opens() {
    // Bound and not listening, so that no other test can be given the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let gateway = Gateway::with_settings(&["attempts = 1\n", &channel("a", &url)], &[]).await;
    for _ in 0..5 {
        assert_eq!(refusal(gateway.chat("a")).await, (502, json!("not_sent"), false, false));
    }
    assert_eq!(refusal(gateway.chat("a")).await, (503, json!("breaker_open"), true, true));
}

#[tokio::test]
async fn each_tenant_has_its_own_quota_and_spend_cap() {
    let provider = Provider::healthy().await;
    let settings = [
        &*channel("a", &provider.url),
        "[[model]]\nname = 'm'\nmax_output = 4\nprice = { input = 1000, output = 2000 }\n",
        &tenant("ann", "quotas = ['2/min']"),
        &tenant("bob", "max_spend = 0.04"),
    ];
    let gateway = Gateway::with_settings(&settings, &[]).await;
    let call = |key| gateway.chat("a").bearer_auth(key);
    for key in ["key-of-ann", "key-of-ann", "key-of-bob", "key-of-bob", "key-of-bob"] {
        assert_eq!(status(call(key)).await, 200);
    }
    assert_eq!(refusal(call("key-of-ann")).await, (429, json!("rate_limited"), true, true));
    assert_eq!(refusal(call("key-of-bob")).await, (429, json!("insufficient_quota"), true, false));
}

#[tokio::test]
async fn a_tenant_gets_no_higher_priority_than_it_may_and_no_lower_tier() {
    let provider = Provider::healthy().await;
    let settings = [
        &*channel("a", &provider.url),
        "[[model]]\nname = 'small'\ntier = 'fast'\n[[model]]\nname = 'large'\ntier = 'premium'\n",
        &tenant("ann", "max_priority = 'low'"),
        &tenant("bob", "tier = 'premium'"),
    ];
    let gateway = Gateway::with_settings(&settings, &[]).await;
    // A call of high priority would get the top tier.
    for (key, priority, model) in [("key-of-ann", "high", "small"), ("key-of-bob", "low", "large")]
    {
        let call = gateway.post("/v1/chat/completions").json(&json!({"model": "auto"}));
        let response = send(call.header("x-api-key", key).header("x-leeway-priority", priority));
        assert_eq!(response.await.headers()["x-leeway-model"], model);
    }
}

#[tokio::test]
async fn a_fallback_is_marked_and_never_hides_the_callers_fault() {
    let provider = Provider::start(|_, call| {
        failure(call.prompt().parse().unwrap(), json!({})).into_response()
    });
    let provider = provider.await;
    let settings = ["attempts = 1\nfallback = '{\"sorry\": 1}'\n", &channel("a", &provider.url)];
    let gateway = Gateway::with_settings(&settings, &["--usage-log", "out"]).await;
    let response = send(gateway.chat("500")).await;
    assert_eq!(response.headers()["x-leeway-degraded"], "fallback");
    assert_eq!(response.text().await.unwrap(), "{\"sorry\": 1}");
    assert_eq!(gateway.first_logged().await["degraded"], true);
    assert_eq!(status(gateway.chat("400")).await, 400);
}
