//! An axum server that protects itself.

use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use futures_util::future::join_all;
use http::HeaderName;
use serde_json::Value;
use tower_leeway::axum::{IdentifyLayer, RespondLayer};
use tower_leeway::core::{Clock, Time};
use tower_leeway::{ConcurrencyLayer, KeyBy, Line, Quota, RateLimitLayer};
use tower_leeway_tests::{loopback, secs};

/// Makes all calls come at one instant, however slow the sockets are.
#[derive(Debug)]
struct Stopped;

impl Clock for Stopped {
    fn now(&self) -> Time {
        Time::ZERO
    }
}

fn routes() -> Router {
    Router::new().route("/", get(async || "hello")).route("/other", get(async || "hello"))
}

async fn serve(app: Router) -> String {
    let (listener, address) = loopback().await;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    format!("http://{address}")
}

/// Whether each call, with this value of the header, passes a limit of one for each client.
async fn passes(identify: IdentifyLayer, header: &str, values: &[&str]) -> Vec<bool> {
    let limit = RateLimitLayer::keyed(KeyBy::TENANT, Quota::per_hour(1)).line(Line::none());
    let url = serve(routes().layer((identify, RespondLayer, limit))).await;
    let mut passed = Vec::new();
    for value in values {
        let response = reqwest::Client::new().get(&url).header(header, *value).send().await;
        passed.push(response.unwrap().status() == 200);
    }
    passed
}

#[tokio::test]
async fn thirty_connections_and_two_routes_share_one_limit() {
    let limit = RateLimitLayer::new(Quota::per_second(5)).line(Line::none()).clock(Stopped);
    let url = serve(routes().layer((RespondLayer, limit))).await;
    let calls =
        ["/", "/other"].repeat(15).into_iter().map(|path| reqwest::get(format!("{url}{path}")));
    let responses = join_all(calls).await;
    assert_eq!(responses.iter().flatten().filter(|it| it.status() == 200).count(), 5);
    assert_eq!(responses.iter().flatten().filter(|it| it.status() == 429).count(), 25);
}

#[tokio::test]
async fn a_spent_quota_is_a_429_that_says_when_to_return() {
    let limit = RateLimitLayer::new(Quota::new(4, secs(10.0)).burst(1)).line(Line::none());
    let url = serve(routes().layer((RespondLayer, limit.clock(Stopped)))).await;
    reqwest::get(&url).await.unwrap();
    let response = reqwest::get(&url).await.unwrap();
    let names = ["retry-after", "ratelimit", "ratelimit-policy", "content-type"];
    assert_eq!(
        names.map(|name| response.headers()[name].to_str().unwrap()),
        ["3", "\"default\";r=0;t=3", "\"default\";q=4;w=10", "application/problem+json"]
    );
    let problem: Value = serde_json::from_str(&response.text().await.unwrap()).unwrap();
    assert_eq!(problem["status"], 429);
    assert!(problem["type"].as_str().unwrap().ends_with("#quota-exceeded"));
}

#[tokio::test]
async fn overload_is_a_503_with_a_wait() {
    let url =
        serve(routes().layer((RespondLayer, ConcurrencyLayer::new(0).line(Line::none())))).await;
    let response = reqwest::get(&url).await.unwrap();
    assert!(response.status() == 503 && response.headers()["retry-after"] == "1");
}

#[tokio::test]
async fn clients_are_told_apart_by_key() {
    let by_key = IdentifyLayer::by_header(HeaderName::from_static("x-api-key"));
    assert_eq!(passes(by_key, "x-api-key", &["a", "b", "a"]).await, [true, true, false]);
}

#[tokio::test]
async fn forwarded_addresses_count_only_as_far_as_trusted_proxies_wrote_them() {
    let hops = ["192.0.2.1", "192.0.2.2", "192.0.2.9, 192.0.2.1", "2001:db8::1", "2001:db8::2"];
    let untrusting = passes(IdentifyLayer::by_peer(), "x-forwarded-for", &hops).await;
    assert_eq!(untrusting, [true, false, false, false, false]);
    let trusting = IdentifyLayer::by_peer().trusting(["127.0.0.0/8".parse().unwrap()]);
    assert_eq!(passes(trusting, "x-forwarded-for", &hops).await, [true, true, false, true, false]);
}
