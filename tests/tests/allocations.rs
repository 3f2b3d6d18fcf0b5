//! An admitted call allocates nothing but retry's copy of its request.

use std::future::ready;
use std::pin::pin;
use std::task::{Context, Waker};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use tower::{Layer, Service, ServiceBuilder, service_fn};
use tower_leeway::header_budget::Learner;
use tower_leeway::{
    CircuitBreakerLayer, ConcurrencyLayer, HeaderBudgetLayer, Leeway, Quota, RateLimitLayer,
    RetryLayer,
};
use tower_leeway_tests::{millis, paused};

type Body = Full<Bytes>;

fn request() -> Request<Body> {
    let request = Request::post("http://host/v1").header("authorization", "Bearer key");
    request.body(Full::from("{}")).unwrap()
}

fn response() -> Response<Body> {
    let response = Response::builder()
        .header("x-ratelimit-limit-requests", "1000000")
        .header("x-ratelimit-remaining-requests", "999999")
        .header("x-ratelimit-reset-requests", "0s");
    response.body(Full::from("{}")).unwrap()
}

/// The allocations of 100 calls, once tables and logs have grown to their working size.
async fn allocations<S, B>(
    mut service: S,
    next_response: &std::cell::Cell<Option<Response<Body>>>,
) -> u64
where
    S: Service<Request<Body>, Response = Response<B>>,
{
    let mut total = 0;
    for round in 0..1_100 {
        tokio::time::advance(millis(10)).await;
        next_response.set(Some(response()));
        let (request, mut cx) = (request(), Context::from_waker(Waker::noop()));
        let counted = allocation_counter::measure(|| {
            assert!(service.poll_ready(&mut cx).is_ready());
            assert!(matches!(
                pin!(service.call(request)).poll(&mut cx),
                std::task::Poll::Ready(Ok(_))
            ));
        });
        total += if round >= 1_000 { counted.count_total } else { 0 };
    }
    total
}

#[test]
fn an_admitted_call_allocates_only_retrys_copy() {
    paused(async {
        let next = std::cell::Cell::new(None);
        let upstream = service_fn(|_| ready(Ok::<_, !>(next.take().unwrap())));
        let learner = || Learner::default().without_slow_start();
        let limits = ServiceBuilder::new()
            .layer(CircuitBreakerLayer::default())
            .layer(ConcurrencyLayer::new(10))
            .layer(RateLimitLayer::new(Quota::per_second(1_000)).and(Quota::per_second(9).tokens()))
            .layer(HeaderBudgetLayer::new(learner()))
            .service(upstream);
        assert_eq!(allocations(limits.clone(), &next).await, 0);

        let request = request();
        let copy = allocation_counter::measure(|| drop(request.clone())).count_total;
        assert_eq!(allocations(RetryLayer::default().layer(limits), &next).await, 100 * copy);
        let preset = Leeway::http().learner(learner()).quota(Quota::per_second(1_000)).build();
        assert_eq!(allocations(preset.unwrap().layer(upstream), &next).await, 100 * copy);
    });
}
