//! The edges of retrying: the table of decisions, the budget's books and the longest wait.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::{advance, timeout};
use tower::{Layer, ServiceBuilder};
use tower_leeway::retry::{Attempted, Decision, Jitter, RetryBudget};
use tower_leeway::{
    Backoff, Breaker, Call, CircuitBreakerLayer, Deadline, Event, Failure, Line, Outcome, Quota,
    RateLimitLayer, Reason, Repeat, RetryLayer, Verdict,
};
use tower_leeway_tests::upstream::{Mark, Upstream, get, reason, send, status};
use tower_leeway_tests::{assert_times, secs};

fn each_second() -> RetryLayer {
    RetryLayer::new(Backoff::constant(secs(1.0))).seed(0)
}

#[test]
fn another_upstream_is_tried_at_once_but_never_with_a_call_that_may_have_run() {
    let (elsewhere, errored) = (Decision::RetryAfter(secs(0.0)), Verdict::Failed(Failure::Errored));
    for (verdict, repeat, invited, alone, with_another) in [
        (Verdict::QuotaSpent, Repeat::Unsafe, None, Decision::Stop, elsewhere),
        (Verdict::Throttled, Repeat::Unsafe, None, Decision::Retry, elsewhere),
        (errored, Repeat::Stateless, None, Decision::Retry, elsewhere),
        (errored, Repeat::Unsafe, None, Decision::Stop, Decision::Stop),
        (errored, Repeat::Unsafe, Some(true), Decision::Retry, elsewhere),
        (Verdict::CallerFault, Repeat::Safe, None, Decision::Stop, Decision::Stop),
    ] {
        let mut attempted = Attempted::new(Outcome::new(verdict), repeat, 1);
        attempted.outcome.should_retry = invited;
        assert_eq!(attempted.default_decision(), alone, "{attempted:?}");
        attempted.has_alternative = true;
        assert_eq!(attempted.default_decision(), with_another, "{attempted:?}");
    }
}

#[test]
fn a_backoff_can_be_used_by_itself() {
    let backoff = Backoff::exponential(secs(1.0), secs(100.0)).factor(3.0);
    assert_eq!([0, 2, 9].map(|retries| backoff.after(retries)), [1.0, 9.0, 100.0].map(secs));
    let halves = Backoff::exponential(secs(2.0), secs(100.0)).jitter(Jitter::Decorrelated);
    assert!((0..99).all(|_| (secs(2.0)..=secs(12.0)).contains(&halves.after(2))));
}

#[tokio::test(start_paused = true)]
async fn the_budget_earns_spends_saves_and_refills_as_stated() {
    let budget = RetryBudget::new(0.25, 4);
    let layer = RetryLayer::new(Backoff::constant(secs(0.0))).attempts(99).budget(budget.clone());
    assert_eq!((layer.get_attempts(), layer.get_budget().balance()), (99, Some(4.0)));
    let failing = Upstream::replying([status(503)]);
    send(&layer.layer(failing.clone()), get("a")).await.unwrap();
    assert_eq!((failing.calls(), budget.balance()), (5, Some(0.25)));

    advance(secs(10.0)).await;
    send(&layer.layer(failing.clone()), get("a")).await.unwrap();
    assert_eq!((failing.calls(), budget.balance()), (8, Some(0.5)));

    budget.adjust(2.5);
    assert_eq!((budget.balance(), budget.most_saved()), (Some(3.0), 80.0));
    budget.adjust(999.0);
    send(&layer.layer(Upstream::ok()), get("a")).await.unwrap();
    assert_eq!([budget.balance(), RetryBudget::unlimited().balance()], [Some(80.0), None]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_of_exactly_the_longest_is_kept_and_spread_by_a_tenth() {
    let mut delays = Vec::new();
    for seed in 0..20 {
        let upstream = Upstream::replying([status(429).header("retry-after", 5), status(200)]);
        let layer = each_second().longest_wait(secs(5.0)).seed(seed);
        send(&layer.layer(upstream.clone()), get("a")).await.unwrap();
        delays.push(upstream.times()[1]);
    }
    assert!(delays.iter().all(|it| (5.0..5.502).contains(it)) && delays.iter().any(|it| *it > 5.3));
}

#[tokio::test(start_paused = true)]
async fn a_throttle_with_no_wait_is_retried_when_its_spent_window_ends() {
    let spent = status(429).header("x-ratelimit-remaining", 0).header("x-ratelimit-reset", 8);
    let upstream = Upstream::replying([spent, status(200)]);
    send(&each_second().layer(upstream.clone()), get("a")).await.unwrap();
    assert!((8.0..8.81).contains(&upstream.times()[1]));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_refused_again_backs_off_and_gives_up_after_the_longest_wait() {
    let limit = RateLimitLayer::new(Quota::per_second(10).burst(1)).line(Line::none());
    let (gate, upstream) = (limit.gate().clone(), Upstream::ok());
    let (started, times) = (upstream.clone(), Mutex::new(Vec::new()));
    let service = ServiceBuilder::new()
        .layer(each_second().longest_wait(secs(2.5)))
        .map_request(|request| {
            // Another caller is always just ahead.
            drop(gate.try_acquire(Call::default()));
            times.lock().push((started.elapsed() * 10.0).floor() / 10.0);
            request
        })
        .layer(limit)
        .service(upstream);
    let result = send(&service, get("a")).await;
    assert_eq!((reason(&result), result.unwrap_err().attempts()), (Some(Reason::RateLimited), 0));
    assert_times(&times.lock(), &[0.0, 0.1, 1.1, 2.1]);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_passes_while_a_retry_waits_for_the_budget_gives_the_last_answer() {
    let layer = each_second().wait_out_outages().budget(RetryBudget::new(0.0, 0));
    let upstream = Upstream::replying([status(503)]);
    let call = get("a").with(Deadline::after(secs(4.5)));
    let response = send(&layer.layer(upstream.clone()), call).await.unwrap();
    assert_eq!(tower_leeway::ResponseExt::attempts(&response), 1);
    assert_eq!((response.status().as_u16(), upstream.calls()), (503, 1));
    assert_times(&[upstream.elapsed()], &[4.5]);
}

#[tokio::test(start_paused = true)]
async fn one_calls_failures_are_no_outage_and_unprocessed_ones_cost_an_eighth() {
    for (code, calls) in [(500, 3), (503, 24)] {
        let layer = each_second().wait_out_outages().budget(RetryBudget::unlimited());
        let upstream = Upstream::replying([status(code)]);
        send(&layer.layer(upstream.clone()), get("a")).await.unwrap();
        assert_eq!(upstream.calls(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn callers_own_faults_are_no_outage() {
    let upstream = Upstream::new(|count, _| status(if count < 5 { 400 } else { 500 }));
    let service = each_second().wait_out_outages().layer(upstream.clone());
    for _ in 0..6 {
        let _ = timeout(secs(99.0), send(&service, get("a"))).await;
    }
    assert_eq!(upstream.calls(), 5 + 3);
}

#[tokio::test(start_paused = true)]
async fn retries_and_hedges_are_numbered_from_two() {
    let numbers = Arc::new(Mutex::new(Vec::new()));
    let notes = numbers.clone();
    let layer = each_second().hedge_after(secs(1.0)).listener(move |event: &Event<'_>| {
        if let Event::Retried { attempt, .. } = event {
            notes.lock().push(*attempt);
        }
    });
    let upstream = Upstream::replying([status(503), status(200).after(secs(9.0)), status(200)]);
    send(&layer.layer(upstream), get("a")).await.unwrap();
    assert_eq!(*numbers.lock(), [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_call_in_flight_at_its_deadline_has_made_one_attempt() {
    let service =
        each_second().deadline(secs(1.0)).layer(Upstream::replying([status(200).after(secs(9.0))]));
    assert_eq!(send(&service, get("a")).await.unwrap_err().attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn time_in_line_is_no_part_of_a_timeout_further_out_nor_is_reading_an_errors_body() {
    let limit = RateLimitLayer::new(Quota::per_minute(1));
    drop(limit.gate().try_acquire(Call::default()));
    let once = || each_second().attempts(1).attempt_timeout(secs(0.2));
    let upstream = Upstream::replying([status(400).frame(secs(0.5), "wrong")]);
    let queued = ServiceBuilder::new().layer((once(), once(), limit)).service(Upstream::ok());
    assert!(send(&queued, get("a")).await.is_ok());
    assert!(send(&once().layer(upstream), get("a")).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_blamed_only_on_the_call_that_timed_out() {
    let breaker = CircuitBreakerLayer::new(Breaker::failures_in_a_row(2));
    let silent = breaker.layer(Upstream::replying([status(200).after(secs(99.0))]));
    send(&each_second().attempts(1).layer(silent), get("a")).await.unwrap_err();
    drop(breaker.gate().try_acquire(Call::default()).unwrap());
    assert!(breaker.gate().obstacle(Call::default()).is_none());
}
