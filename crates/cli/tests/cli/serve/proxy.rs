//! What passes through, and what does not.

use std::sync::Arc;

use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::mpsc;

use super::{Gateway, body, channel, send, status};
use crate::rig::{Provider, answer, failure};

/// A provider whose first answer is an event stream of whatever is sent to it.
async fn streaming() -> (Provider, mpsc::Sender<Bytes>) {
    let (sender, receiver) = mpsc::channel::<Bytes>(1);
    let receiver = Arc::new(Mutex::new(Some(receiver)));
    let provider = Provider::start(move |_, call| {
        let Some(mut receiver) = receiver.lock().take() else { return answer(call) };
        let chunks = futures_util::stream::poll_fn(move |cx| {
            receiver.poll_recv(cx).map(|chunk| chunk.map(Ok::<_, !>))
        });
        ([("content-type", "text/event-stream")], Body::from_stream(chunks)).into_response()
    });
    (provider.await, sender)
}

#[tokio::test]
async fn any_method_path_body_and_credential_passes_over_both_versions() {
    let provider = Provider::healthy().await;
    let gateway = Gateway::start(&["--upstream", &provider.url]).await;
    let http2 = reqwest::Client::builder().http2_prior_knowledge().build().unwrap();
    let odd = "{ \"model\" :\"m\",\r\n \"n\": 1.50, \"é\": \"\\u00e9\" }";
    for (client, method) in [(&gateway.client, "PATCH"), (&http2, "POST")] {
        let url = format!("{}/v1/a%2Fb/embeddings?x=1&x=%20", gateway.url);
        let request = client.request(method.parse().unwrap(), url).bearer_auth("theirs");
        assert_eq!(status(request.header("x-custom", "kept").body(odd)).await, 200);
        let call = provider.seen().pop().unwrap();
        assert_eq!(call.parts.uri, "/v1/a%2Fb/embeddings?x=1&x=%20");
        assert_eq!((call.parts.method.as_str(), &*call.text), (method, odd));
        assert_eq!(call.parts.headers["authorization"], "Bearer theirs");
        assert_eq!(call.parts.headers["x-custom"], "kept");
    }
}

#[tokio::test]
async fn hop_by_hop_headers_stop_here_in_both_directions() {
    let headers = [("connection", "x-down"), ("x-down", "1"), ("keep-alive", "5"), ("x-end", "1")];
    let provider = Provider::start(move |_, _| headers.into_response()).await;
    let gateway = Gateway::start(&["--upstream", &provider.url]).await;
    let head = "GET / HTTP/1.1\r\nhost: localhost\r\nconnection: X-Up\r\nx-up: 1\r\nte: trailers\r\n\
        proxy-authorization: x\r\nx-leeway-priority: low";
    let response = gateway.raw(head).await;
    assert!(response.contains("x-end") && !response.contains("x-down"), "{response}");
    assert!(!response.contains("keep-alive"), "{response}");
    let seen = provider.seen().remove(0).parts.headers;
    assert_eq!(Vec::from_iter(seen.keys()), ["host"]);
}

#[tokio::test]
async fn a_renamed_model_is_the_only_change_and_the_answer_names_its_channel() {
    let provider = Provider::healthy().await;
    let settings = [&*channel("a", &provider.url), "rename = { m = 'theirs' }"];
    let gateway = Gateway::with_settings(&settings, &[]).await;
    let call = gateway.post("/v1/chat/completions").body(r#"{"x": "m",  "model": "m" }"#);
    let response = send(call.header("x-api-key", "the caller's")).await;
    assert_eq!(response.headers()["x-leeway-channel"], "a");
    let seen = provider.seen().remove(0);
    assert_eq!(seen.text, r#"{"x": "m",  "model": "theirs" }"#);
    assert_eq!(seen.parts.headers["authorization"], "Bearer key-of-the-provider");
    assert!(!seen.parts.headers.contains_key("x-api-key"));
    assert_eq!(body(gateway.get("/v1/models")).await["data"][0]["id"], "m");
}

#[tokio::test]
async fn a_stream_passes_chunk_by_chunk_and_holds_its_slot_until_the_caller_hangs_up() {
    let (provider, upstream) = streaming().await;
    let gateway = Gateway::start(&["--upstream", &provider.url, "--concurrency", "1"]).await;
    let mut response = send(gateway.chat("stream")).await;
    for chunk in ["data: {\"a\":", "1}\n\n", ": comment\n\n"] {
        upstream.send(chunk.into()).await.unwrap();
        assert_eq!(response.chunk().await.unwrap().unwrap(), chunk);
    }
    let next = tokio::spawn(status(gateway.chat("next")));
    gateway.has(1, 1).await;
    drop(response);
    upstream.closed().await;
    assert_eq!(next.await.unwrap(), 200);
}

#[tokio::test]
async fn a_caller_that_does_not_read_holds_the_upstream_back() {
    let (provider, upstream) = streaming().await;
    let gateway = Gateway::start(&["--upstream", &provider.url]).await;
    let mut response = send(gateway.chat("stream")).await;
    let (chunk, mut sent) = (Bytes::from(format!(": {}\n\n", "x".repeat(1 << 20))), 0);
    // Each round trip to the gateway gives it the chance to take more.
    for _ in 0..500 {
        sent += usize::from(upstream.try_send(chunk.clone()).is_ok());
        gateway.has(1, 0).await;
    }
    assert!(sent < 50, "{sent} MiB were taken");
    drop(upstream);
    let mut received = 0;
    while let Some(chunk) = response.chunk().await.unwrap() {
        received += chunk.len();
    }
    assert_eq!(received, sent * chunk.len());
}

#[tokio::test]
async fn a_caller_that_hangs_up_leaves_the_line_or_frees_its_slot() {
    let provider = Provider::healthy().await;
    provider.hold_from.send_replace(0);
    let gateway = Gateway::start(&["--upstream", &provider.url, "--concurrency", "1"]).await;
    let running = tokio::spawn(status(gateway.chat("running")));
    provider.has_seen(1).await;
    let waiting = tokio::spawn(status(gateway.chat("waiting")));
    gateway.has(1, 1).await;
    waiting.abort();
    gateway.has(1, 0).await;
    running.abort();
    gateway.has(0, 0).await;
    assert_eq!(provider.seen().len(), 1);
}

#[tokio::test]
async fn the_last_real_answer_is_passed_on_and_the_sdk_is_told_not_to_repeat_it() {
    let provider = Provider::start(|number, _| failure(500, json!({"message": number}))).await;
    let gateway = Gateway::start(&["--upstream", &provider.url]).await;
    let response = send(gateway.chat("a")).await;
    assert_eq!(response.status(), 500);
    assert_eq!(response.headers()["x-should-retry"], "false");
    assert_eq!(response.headers()["x-leeway-attempts"], "3");
    assert_eq!(response.text().await.unwrap(), r#"{"error":{"message":2}}"#);
}

#[tokio::test]
async fn one_credentials_pause_holds_up_no_other() {
    let provider = Provider::start(|_, call| match call.prompt() {
        "hot" => ([("retry-after", "3600")], failure(429, json!({}))).into_response(),
        _ => answer(call),
    });
    let provider = provider.await;
    let gateway = Gateway::start(&["--upstream", &provider.url, "--deadline", "10s"]).await;
    assert_eq!(status(gateway.chat("hot").bearer_auth("one")).await, 429);
    let refused = send(gateway.chat("cold").bearer_auth("one")).await;
    assert!(refused.headers()["retry-after"].to_str().unwrap().parse::<u32>().unwrap() > 3_000);
    assert_eq!(status(gateway.chat("cold").bearer_auth("two")).await, 200);
    assert_eq!(provider.seen().len(), 2);
}
