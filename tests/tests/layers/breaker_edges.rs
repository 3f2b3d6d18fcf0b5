//! A breaker's edges, reached with permits and no service.

use futures_util::FutureExt;
use tokio::time::advance;
use tower_leeway::circuit_breaker::BreakerMode;
use tower_leeway::circuit_breaker::BreakerState::{Closed, HalfOpen, Open};
use tower_leeway::core::Permit;
use tower_leeway::{
    Breaker, Call, CircuitBreakerLayer, Deadline, Failure, Key, KeyBy, Keys, Line, Reason, Verdict,
};
use tower_leeway_tests::secs;
use tower_leeway_tests::upstream::reason;

const FAILED: Verdict = Verdict::Failed(Failure::Errored);

fn start(layer: &CircuitBreakerLayer) -> Permit {
    layer.gate().try_acquire(Call::default()).unwrap()
}

fn end(mut permit: Permit, verdict: Verdict) {
    permit.answered(&verdict.into(), Default::default);
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_an_open_breaker_if_it_could_close_in_time() {
    let layer = CircuitBreakerLayer::new(Breaker::failures_in_a_row(1)).line(Line::default());
    end(start(&layer), FAILED);
    let refusal_within = |seconds| {
        let call = Call::default().returning().deadline(Deadline::after(secs(seconds)));
        reason(&layer.gate().acquire(call).now_or_never()?)
    };
    assert_eq!([59.0, 61.0].map(refusal_within), [Some(Reason::Deadline), None]);
    layer.handle().set_mode(BreakerMode::ForcedClosed);
    assert_eq!(layer.handle().state(Key::NONE), Closed);
    layer.handle().set_mode(BreakerMode::ForcedOpen);
    assert_eq!(refusal_within(1.0), None, "an operator may close it at any time");
}

#[tokio::test(start_paused = true)]
async fn an_open_key_is_forgotten_only_once_it_would_be_probed() {
    let keys = Keys::by(KeyBy::TENANT).max(1);
    let layer = CircuitBreakerLayer::keyed(keys, Breaker::failures_in_a_row(1));
    let refusal = |key| reason(&layer.gate().try_acquire(Call::default().key(Key::of(key))));
    end(start(&layer), FAILED);
    assert_eq!(refusal("a"), Some(Reason::TooManyKeys));
    advance(secs(60.0)).await;
    assert_eq!(refusal("a"), None);
    layer.handle().set_mode(BreakerMode::ForcedOpen);
    assert_eq!(refusal("b"), Some(Reason::BreakerOpen));
}

#[tokio::test(start_paused = true)]
async fn the_last_call_before_it_opened_is_no_probe() {
    let layer = CircuitBreakerLayer::new(Breaker::failures_in_a_row(1));
    let (first, last) = (start(&layer), start(&layer));
    end(first, FAILED);
    advance(secs(60.0)).await;
    assert_eq!(layer.handle().state(Key::NONE), HalfOpen);
    end(last, FAILED);
    assert_eq!(layer.handle().state(Key::NONE), HalfOpen);
}

#[tokio::test(start_paused = true)]
async fn slow_is_past_the_threshold_and_a_slow_throttle_does_not_count() {
    let breaker = Breaker::default().or_slow_rate(secs(1.0), 0.0, secs(60.0), 1);
    let layer = CircuitBreakerLayer::new(breaker);
    for (seconds, verdict, expected) in [
        (1.0, Verdict::Success, Closed),
        (2.0, Verdict::Throttled, Closed),
        (2.0, Verdict::Success, Open),
    ] {
        let permit = start(&layer);
        advance(secs(seconds)).await;
        end(permit, verdict);
        assert_eq!(layer.handle().state(Key::NONE), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_of_failures_outlasts_old_successes_while_half_of_those_sent_since_have_failed() {
    for (sent_since, expected) in [(3, Open), (4, Closed), (6, Closed)] {
        let layer = CircuitBreakerLayer::new(Breaker::failures_in_a_row(2));
        let old = start(&layer);
        end(start(&layer), FAILED);
        let mut since = Vec::from_iter((0..sent_since).map(|_| start(&layer)));
        end(old, Verdict::Success);
        end(since.remove(0), FAILED);
        assert_eq!(layer.handle().state(Key::NONE), expected);
    }
}
