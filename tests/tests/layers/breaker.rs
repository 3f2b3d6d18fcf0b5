use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceBuilder};
use tower_leeway::circuit_breaker::BreakerState::{Closed, HalfOpen, Open};
use tower_leeway::circuit_breaker::{BreakerMode, BreakerState, CircuitBreaker};
use tower_leeway::{
    Breaker, CircuitBreakerLayer, Deadline, Event, Key, KeyBy, Reason, RetryLayer, Tenant, Timeout,
};
use tower_leeway_tests::upstream::{Mark, Upstream, get, reason, send, send_together, status};
use tower_leeway_tests::{millis, secs};

/// Answers with the status that the path names, after any `@millis`.
fn obliging() -> Upstream {
    Upstream::new(|_, request| {
        let path = &request.uri.path()[1..];
        let (code, delay) = path.split_once('@').unwrap_or((path, "0"));
        status(code.parse().unwrap()).after(millis(delay.parse().unwrap()))
    })
}

struct Rig {
    layer: CircuitBreakerLayer,
    service: CircuitBreaker<Upstream>,
    changes: Arc<Mutex<Vec<BreakerState>>>,
}

impl Rig {
    fn new(breaker: Breaker) -> Self {
        let changes = Arc::<Mutex<Vec<_>>>::default();
        let heard = changes.clone();
        let layer = CircuitBreakerLayer::new(breaker).listener(move |event: &Event<'_>| {
            if let Event::BreakerChanged { to, .. } = event {
                heard.lock().push(*to);
            }
        });
        Self { service: layer.layer(obliging()), layer, changes }
    }

    async fn after(&self, paths: &str) -> BreakerState {
        for path in paths.split_whitespace() {
            send(&self.service, get(path)).await.unwrap();
        }
        self.layer.handle().state(Key::NONE)
    }

    async fn refusal_wait(&self) -> Option<std::time::Duration> {
        let error = send(&self.service, get("200")).await.unwrap_err();
        assert_eq!(error.refusal().unwrap().reason, Reason::BreakerOpen);
        error.refusal().unwrap().wait
    }
}

#[tokio::test(start_paused = true)]
async fn by_default_five_failures_open_it_for_a_minute_and_two_successes_close_it() {
    let rig = Rig::new(Breaker::default());
    assert_eq!(rig.after("500 500 500 500 200 500 500 500 500").await, Closed);
    assert_eq!(rig.after("503").await, Open);
    assert_eq!(rig.refusal_wait().await, Some(secs(60.0)));
    sleep(secs(60.0)).await;
    assert_eq!(rig.after("200").await, HalfOpen);
    assert_eq!(rig.after("200").await, Closed);
    assert_eq!(*rig.changes.lock(), [Open, HalfOpen, Closed]);
}

#[tokio::test(start_paused = true)]
async fn throttles_and_callers_faults_neither_count_nor_reset_the_count() {
    let rig = Rig::new(Breaker::failures_in_a_row(3));
    assert_eq!(rig.after("500 500 429 400 401 404 429").await, Closed);
    assert_eq!(rig.after("500").await, Open);
}

#[tokio::test(start_paused = true)]
async fn slow_answers_from_before_an_outage_do_not_hide_it_nor_do_they_invent_one() {
    for (pattern, expected) in
        [(&["500"][..], Open), (&["500", "200@9000", "200@9000", "200@9000", "200@9000"], Closed)]
    {
        let rig = Rig::new(Breaker::failures_in_a_row(5));
        let paths = ["200@3050"; 30].into_iter().chain(pattern.iter().copied().cycle().take(30));
        let call = async |(index, path)| {
            sleep(millis(100) * index).await;
            send(&rig.service, get(path)).await
        };
        let results = futures_util::future::join_all((0..).zip(paths).map(call)).await;
        let sent = results.iter().flatten().count();
        assert_eq!((rig.after("").await, sent), (expected, if expected == Open { 35 } else { 60 }));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_needs_its_minimum_count_within_the_window() {
    let rig = Rig::new(Breaker::failure_rate(0.5, secs(10.0), 6));
    assert_eq!(rig.after("500 500 500 500 500").await, Closed);
    sleep(secs(11.0)).await;
    assert_eq!(rig.after("200 200 200 200 500 500 500").await, Closed);
    assert_eq!(rig.after("500").await, Open);
}

#[tokio::test(start_paused = true)]
async fn slow_successes_open_it() {
    let rig = Rig::new(Breaker::default().or_slow_rate(secs(1.0), 0.5, secs(60.0), 4));
    assert_eq!(rig.after("200@900 200@900 200@900 200@1100 200@1100").await, Closed);
    assert_eq!(rig.after("200@1100").await, Open);
}

#[tokio::test(start_paused = true)]
async fn the_open_period_grows_on_failed_probes_and_starts_over_once_closed() {
    let breaker = Breaker::failures_in_a_row(1).open_for(secs(1.0)).growing_to(secs(5.0));
    let rig = Rig::new(breaker);
    for period in [1.0, 2.0, 4.0, 5.0, 5.0] {
        rig.after("500").await;
        assert_eq!(rig.refusal_wait().await, Some(secs(period)));
        sleep(secs(period)).await;
    }
    rig.after("200 200 500").await;
    assert_eq!(rig.refusal_wait().await, Some(secs(1.0)));
}

#[tokio::test(start_paused = true)]
async fn clones_cannot_all_take_the_one_probe() {
    let rig = Rig::new(Breaker::failures_in_a_row(1).open_for(secs(10.0)).probes(1, 1));
    rig.after("500").await;
    sleep(secs(10.0)).await;
    let results = send_together(&rig.service, (0..50).map(|_| get("200@3000"))).await;
    assert_eq!(results.iter().filter(|it| reason(it) == Some(Reason::BreakerOpen)).count(), 49);
    assert_eq!(rig.service.get_ref().calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_probe_with_no_verdict_frees_its_place() {
    for is_dropped in [false, true] {
        let rig = Rig::new(Breaker::failures_in_a_row(1).open_for(secs(1.0)).probes(1, 1));
        rig.after("500").await;
        sleep(secs(1.0)).await;
        if is_dropped {
            timeout(secs(1.0), send(&rig.service, get("200@9000"))).await.unwrap_err();
        } else {
            assert_eq!(rig.after("400").await, HalfOpen);
        }
        assert_eq!(rig.after("200").await, Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_result_from_before_it_opened_is_not_taken_for_a_probe() {
    let rig = Rig::new(Breaker::failures_in_a_row(1).open_for(secs(1.0)).probes(1, 1));
    let probe_later = async {
        sleep(secs(2.0)).await;
        rig.after("").await
    };
    tokio::join!(send_together(&rig.service, [get("200@5000"), get("500")]), probe_later);
    assert_eq!(rig.after("").await, HalfOpen);
}

#[tokio::test(start_paused = true)]
async fn a_callers_own_deadline_does_not_count_but_an_attempts_timeout_does() {
    let rig = Rig::new(Breaker::failures_in_a_row(3));
    let retry = RetryLayer::default().attempts(1).attempt_timeout(secs(2.0));
    let service = ServiceBuilder::new().layer(retry).service(rig.service.clone());
    for _ in 0..10 {
        let hurried = get("200@200").with(Deadline::after(millis(20)));
        assert_eq!(send(&service, hurried).await.unwrap_err().timeout(), Some(Timeout::Deadline));
    }
    assert_eq!(rig.after("200@200").await, Closed);
    send_together(&service, (0..3).map(|_| get("200@9000"))).await;
    assert_eq!(rig.after("").await, Open);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_fails_midway_counts() {
    let layer = CircuitBreakerLayer::new(Breaker::failures_in_a_row(2));
    let service = layer.layer(Upstream::replying([status(200).body("start").breaking()]));
    send_together(&service, [get("a"), get("b")]).await;
    assert_eq!(layer.handle().state(Key::NONE), Open);
}

#[tokio::test(start_paused = true)]
async fn each_key_has_its_own_breaker() {
    let layer = CircuitBreakerLayer::keyed(KeyBy::TENANT, Breaker::failures_in_a_row(1));
    let service = layer.layer(obliging());
    let call = |tenant, path| send(&service, get(path).with(Tenant::new(tenant)));
    call("a", "500").await.unwrap();
    assert_eq!(reason(&call("a", "200").await), Some(Reason::BreakerOpen));
    assert_eq!(reason(&call("b", "200").await), None);
}

#[tokio::test(start_paused = true)]
async fn operators_can_force_it_or_only_watch() {
    let rig = Rig::new(Breaker::failures_in_a_row(1));
    let handle = rig.layer.handle();
    handle.set_mode(BreakerMode::ForcedOpen);
    sleep(secs(3_600.0)).await;
    assert_eq!(rig.refusal_wait().await, None);
    handle.set_mode(BreakerMode::ForcedClosed);
    assert_eq!(rig.after("500 500 500").await, Closed);
    handle.set_mode(BreakerMode::ObserveOnly);
    assert_eq!(rig.after("500 200 200").await, Open);
    handle.set_mode(BreakerMode::Automatic);
    assert_eq!(rig.refusal_wait().await, Some(secs(60.0)));
    assert_eq!(*rig.changes.lock(), [Open, Closed, Open]);
}
