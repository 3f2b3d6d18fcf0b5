//! What a call gives back when it is never sent.

use std::future::pending;

use futures_util::FutureExt;
use http::Request;
use tokio::time::{advance, timeout};
use tower::limit::ConcurrencyLimit;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_leeway::circuit_breaker::BreakerState;
use tower_leeway::{
    Breaker, Call, CircuitBreakerLayer, ConcurrencyLayer, Cost, Event, Failure, Key, Line, Quota,
    RateLimitLayer, Reason, Verdict,
};
use tower_leeway_tests::secs;
use tower_leeway_tests::upstream::{Mark, Upstream, get, reason, send};

fn costing(tokens: u64) -> Request<String> {
    get("a").with(Cost::tokens(tokens))
}

#[tokio::test(start_paused = true)]
async fn a_call_that_an_inner_layer_refuses_gets_its_tokens_back() {
    let outer = RateLimitLayer::new(Quota::per_day(100).tokens());
    let inner = ConcurrencyLayer::new(0).line(Line::none());
    let service = ServiceBuilder::new().layer(&outer).layer(inner).service(Upstream::ok());
    assert_eq!(reason(&send(&service, costing(60)).await), Some(Reason::Busy));
    assert_eq!(outer.handle().quotas(Key::NONE)[0].remaining, 100);
}

#[tokio::test(start_paused = true)]
async fn a_call_dropped_while_the_inner_service_is_not_ready_has_spent_nothing() {
    let layer = RateLimitLayer::new(Quota::per_day(100).tokens()).and(Quota::per_second(1));
    let mut inner = ConcurrencyLimit::new(Upstream::ok(), 1);
    drop(layer.gate().try_acquire(Call::default()));
    let mut service = layer.layer(inner.clone());
    let call = ServiceExt::<Request<String>>::ready(&mut service).await.unwrap().call(costing(60));
    ServiceExt::<Request<String>>::ready(&mut inner).await.unwrap();
    let admitted = async {
        tokio::time::sleep(secs(2.0)).await;
        assert_eq!(layer.gate().state().in_flight, 1);
        pending::<()>().await
    };
    timeout(secs(3.0), async { tokio::join!(call.map(drop), admitted) }).await.unwrap_err();
    assert_eq!(layer.handle().quotas(Key::NONE)[0].remaining, 100);
}

#[tokio::test(start_paused = true)]
async fn a_listener_that_panics_at_a_change_of_state_leaks_no_probe() {
    let layer = CircuitBreakerLayer::new(Breaker::failures_in_a_row(1).probes(1, 1)).listener(
        |event: &Event<'_>| {
            assert!(!matches!(event, Event::BreakerChanged { to: BreakerState::HalfOpen, .. }));
        },
    );
    let call = |verdict| layer.gate().try_acquire(Call::default()).unwrap().finish(verdict, None);
    call(Some(Verdict::Failed(Failure::Errored)));
    advance(secs(60.0)).await;
    call(Some(Verdict::Success));
    assert_eq!(layer.handle().state(Key::NONE), BreakerState::Closed);
}
