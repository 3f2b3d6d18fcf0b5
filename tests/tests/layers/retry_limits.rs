//! The edges of retrying: the table of decisions, the budget's books and the longest wait.

use tokio::time::advance;
use tower::{Layer, ServiceBuilder};
use tower_leeway::retry::{Attempted, Decision, Jitter, RetryBudget};
use tower_leeway::{
    Backoff, Deadline, Failure, Line, Outcome, Quota, RateLimitLayer, Reason, Repeat, RetryLayer,
    Verdict,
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
    let (started, times) = (upstream.clone(), parking_lot::Mutex::new(Vec::new()));
    let service = ServiceBuilder::new()
        .layer(each_second().longest_wait(secs(2.5)))
        .map_request(|request| {
            // Another caller is always just ahead.
            drop(gate.try_acquire(tower_leeway::Call::default()));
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
