//! What every layer owes to tower, in any order.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use proptest::prelude::*;
use tokio::time::timeout;
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_leeway::core::Gate;
use tower_leeway::{
    Backoff, BoxError, Breaker, Call, CircuitBreakerLayer, ConcurrencyLayer, Cost, Custom, Error,
    Failure, HeaderBudgetLayer, Leeway, LlmService, Quota, RateLimitLayer, RetryLayer,
    SettingsError, Verdict,
};
use tower_leeway_tests::upstream::{Upstream, get, send, send_together, status};
use tower_leeway_tests::{assert_times, millis, paused, secs, seeded};

type Stack = BoxCloneSyncService<Request<String>, Response<UnsyncBoxBody<Bytes, BoxError>>, Error>;

fn boxed<S, B>(service: S) -> Stack
where
    S: Service<Request<String>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let service = service.map_response(|response: Response<B>| {
        response.map(|body| body.map_err(Into::into).boxed_unsync())
    });
    BoxCloneSyncService::new(service.map_err(Error::not_sent))
}

/// Fails the test if it is called without having been readied.
struct Strict(Upstream, bool);

impl Clone for Strict {
    fn clone(&self) -> Self {
        Self(self.0.clone(), false)
    }
}

impl Service<Request<String>> for Strict {
    type Response = <Upstream as Service<Request<String>>>::Response;
    type Error = std::io::Error;
    type Future = <Upstream as Service<Request<String>>>::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        self.1 = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<String>) -> Self::Future {
        assert!(std::mem::take(&mut self.1), "called without poll_ready");
        self.0.call(request)
    }
}

fn stack(order: &[usize], upstream: Upstream) -> (Stack, [Gate; 4]) {
    let retry = RetryLayer::new(Backoff::constant(millis(70))).seed(0);
    let breaker = CircuitBreakerLayer::new(Breaker::failures_in_a_row(50));
    let (slots, rate) =
        (ConcurrencyLayer::new(3), RateLimitLayer::new(Quota::per_second(20).burst(2)));
    let budget = HeaderBudgetLayer::default();
    let service = order.iter().fold(boxed(Strict(upstream, false)), |inner, layer| match layer {
        0 => boxed(retry.layer(inner)),
        1 => boxed(breaker.layer(inner)),
        2 => boxed(slots.layer(inner)),
        3 => boxed(rate.layer(inner)),
        _ => boxed(budget.layer(inner)),
    });
    (service, [breaker.gate(), slots.gate(), rate.gate(), budget.gate()].map(Gate::clone))
}

proptest! {
    #![proptest_config(seeded(240))]

    #[test]
    fn in_any_order_calls_dropped_at_any_moment_leak_nothing(
        order in Just(vec![0, 1, 2, 3, 4]).prop_shuffle(),
        patience in prop::collection::vec(0..1_500_u64, 30),
    ) {
        paused(async {
            let upstream = Upstream::new(|count, _| {
                status(if count % 7 == 3 { 500 } else { 200 }).after(millis(40)).frame(millis(40), "x")
            });
            let (service, gates) = stack(&order, upstream.clone());
            join_all(patience.iter().map(|&limit| timeout(millis(limit), send(&service, get("a"))))).await;
            assert_eq!(upstream.open(), 0);
            assert!(gates.iter().all(|gate| gate.state().waiting + gate.state().in_flight == 0));

            let results = send_together(&service, (0..20).map(|_| get("a"))).await;
            assert!(results.into_iter().all(|result| result.unwrap().status() == 200));
            assert!(upstream.most_open() <= 3);
        });
    }
}

#[tokio::test(start_paused = true)]
async fn layers_mix_with_towers_own() {
    let upstream = Upstream::replying([status(503), status(200).after(secs(1.0))]);
    let service = ServiceBuilder::new()
        .timeout(secs(60.0))
        .layer(RetryLayer::default())
        .concurrency_limit(2)
        .layer(RateLimitLayer::new(Quota::per_second(1)))
        .concurrency_limit(1)
        .service(upstream.clone());
    let results = send_together(&service, (0..8).map(|_| get("a"))).await;
    assert!(results.into_iter().all(|result| result.unwrap().status() == 200));
    assert_eq!(upstream.calls(), 9);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_not_http_uses_the_same_layers() {
    let protocol = Custom::<u64, Option<u64>>::new()
        .describe(|rows| Call::from(Cost::requests(*rows)))
        .judge(|answer| {
            answer.map_or(Verdict::Failed(Failure::TurnedAway), |_| Verdict::Success).into()
        });
    let (started, times) = (tokio::time::Instant::now(), parking_lot::Mutex::new(Vec::new()));
    let database = tower::service_fn(|rows| {
        times.lock().push(started.elapsed().as_secs_f64());
        std::future::ready(Ok::<_, BoxError>((times.lock().len() > 1).then_some(rows)))
    });
    let service = ServiceBuilder::new()
        .layer(RetryLayer::new(Backoff::constant(secs(1.0))).protocol(protocol.clone()))
        .layer(CircuitBreakerLayer::default().protocol(protocol.clone()))
        .layer(ConcurrencyLayer::new(1).protocol(protocol.clone()))
        .layer(RateLimitLayer::new(Quota::per_minute(60)).protocol(protocol))
        .service(database);
    assert_eq!(service.oneshot(40).await.unwrap(), Some(40));
    assert_times(&times.lock(), &[0.0, 20.0]);
}

#[tokio::test(start_paused = true)]
async fn the_preset_can_be_named_stored_and_sent_to_another_task() {
    #[derive(Clone)]
    struct App {
        client: LlmService<Upstream>,
    }
    let app =
        std::sync::Arc::new(App { client: Leeway::llm().build().unwrap().layer(Upstream::ok()) });
    let response = tokio::spawn(async move { app.client.clone().oneshot(get("a")).await });
    assert_eq!(response.await.unwrap().unwrap().status(), 200);
}

#[test]
fn the_preset_rejects_settings_that_admit_nothing() {
    assert_eq!(Leeway::llm().concurrency(0).build().unwrap_err(), SettingsError::NoSlots);
    let empty = Quota::per_second(5).burst(0);
    assert_eq!(Leeway::http().quota(empty).build().unwrap_err(), SettingsError::EmptyQuota(empty));
}
