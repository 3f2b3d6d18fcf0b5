//! The small types that every layer speaks in.

use std::collections::HashSet;
use std::error::Error as _;
use std::time::{Duration, SystemTime};

use tower::{Layer, Service};
use tower_leeway::circuit_breaker::BreakerState;
use tower_leeway::core::{Demand, Listeners, Reading, Refill, Reset, Standing, Time, Wait};
use tower_leeway::retry::{ByFactory, ByRecording, Replay};
use tower_leeway::{
    Call, ConcurrencyLayer, Cost, Custom, Deadline, Error, Event, Failure, Key, KeyBy, Outcome,
    Priority, Quota, Reason, Refusal, RetryLayer, Timeout, Unit, Usage, Verdict,
};
use tower_leeway_tests::secs;
use tower_leeway_tests::upstream::{Upstream, get};

const UNITS: [Unit; 4] = [Unit::Requests, Unit::Tokens, Unit::InputTokens, Unit::OutputTokens];

#[test]
fn costs_and_usage_add_up_in_each_unit() {
    let cost = Cost::tokens(30).with_output(12).with_requests(3);
    assert_eq!(UNITS.map(|unit| cost.amount(unit)), [3, 42, 30, 12]);
    assert_eq!(Cost::tokens(u64::MAX).amount(Unit::Tokens), u64::from(u32::MAX));

    let mut demand = Demand::from(cost) + Cost::requests(2) + Cost::default().with_output(5);
    demand += Cost::default();
    assert_eq!((demand.calls(), demand.unpriced_calls()), (4, 2));
    demand -= cost;
    assert_eq!(UNITS.map(|unit| demand.amount(unit)), [4, 5, 0, 5]);

    let mut usage = Usage::new(7, 2);
    usage += Usage::new(3, 1);
    assert_eq!(UNITS.map(|unit| usage.amount(unit)), [None, Some(13), Some(10), Some(3)]);
}

#[test]
fn quotas_and_priorities_are_read_from_text() {
    for (text, quota) in [
        ("5/s", Quota::new(5, secs(1.0))),
        (" 1_000 / MIN", Quota::new(1_000, secs(60.0))),
        ("1 tokens/hour", Quota::new(1, secs(3_600.0)).tokens()),
        ("9 input-tokens/day", Quota::new(9, secs(86_400.0)).counting(Unit::InputTokens)),
    ] {
        assert_eq!(text.parse(), Ok(quota));
    }
    for text in ["0/s", "5", "5/week", "5 apples/s"] {
        assert!(text.parse::<Quota>().unwrap_err().to_string().contains("such as 50/s"));
    }
    let quota = Quota::new(7, Duration::MAX);
    assert_eq!((quota.limit(), quota.period().as_secs()), (7, 3_153_600_000));
    assert!(quota.sliding_window().is_sliding_window() && !quota.is_sliding_window());
    assert_eq!([quota.burst(2).size(), Quota::per_day(0).burst(2).size()], [2, 0]);

    let priorities = ["HIGH", "2", "low"].map(|text| text.parse::<Priority>().unwrap());
    assert_eq!(priorities, [Priority::High, Priority::Normal, Priority::Low]);
    let error = "0".parse::<Priority>().unwrap_err();
    assert_eq!(error.to_string(), "expected one of `high`, `normal`, `low`");
}

#[test]
fn an_error_says_what_happened_and_what_it_may_have_cost() {
    let refusal = Refusal::new(Reason::RateLimited).with_wait(secs(1.5));
    let broken = Error::judged("broken", |_| Verdict::Failed(Failure::MayHaveRun).into());
    assert_eq!(broken.source().unwrap().to_string(), "broken");
    for (error, text) in [
        (Error::from(refusal), "the rate limit is spent; try again in 1.5s"),
        (Timeout::Connect.into(), "connecting timed out"),
        (Error::not_sent("x").with_attempts(2), "the call failed after 2 attempts"),
        (broken, "the call failed, and it may have been processed"),
    ] {
        assert_eq!(error.to_string(), text);
    }
    assert_eq!(Error::not_sent("inner").into_inner().unwrap().to_string(), "inner");
    assert_eq!(Error::from(refusal).into_inner().unwrap_err().refusal(), Some(&refusal));
    let names =
        [Reason::LineFull.as_str(), Verdict::Throttled.as_str(), BreakerState::Open.as_str()];
    assert_eq!(names, ["line_full", "throttled", "open"]);
    assert!(!Outcome::from(Verdict::CallerFault).is_transient());
}

#[test]
fn keys_differ_by_each_part_and_are_the_same_in_every_process() {
    let [a, b, c] = ["a", "b", "c"].map(Key::of);
    let keys = [a, b, a.and(b), b.and(a), a.and(c), c.and(b), Key::NONE];
    assert_eq!(HashSet::<u64>::from_iter(keys.map(u64::from)).len(), keys.len());
    assert_eq!([a.and(Key::NONE), Key::NONE.and(a)], [a, a]);
    assert_eq!(Call::default().key(a).and_key(b), Call::default().key(a.and(b)));
    assert_eq!(
        u64::from(a.and(b)),
        11_697_079_491_662_123_700,
        "fleets of mixed versions would no longer share limits"
    );
    assert_eq!(KeyBy::HOST | KeyBy::CREDENTIAL | KeyBy::MODEL | KeyBy::HOST, KeyBy::UPSTREAM);
    assert!(KeyBy::UPSTREAM.contains(KeyBy::HOST) && !KeyBy::HOST.contains(KeyBy::UPSTREAM));
}

#[test]
fn a_reading_is_bounded_and_knows_when_its_spent_windows_end() {
    let (mut reading, date) = (Reading::default(), SystemTime::UNIX_EPOCH);
    reading.date = Some(date);
    for (name, remaining, refill, reset) in [
        ("a", 0.0, Refill::Windowed, Reset::After(secs(3.0))),
        ("b", 0.0, Refill::Windowed, Reset::At(date + secs(7.0))),
        ("c", 0.0, Refill::Continuous, Reset::After(secs(60.0))),
        ("d", 1.0, Refill::Windowed, Reset::After(secs(90.0))),
    ] {
        let budget = reading.entry(name).unwrap();
        (budget.remaining, budget.refill, budget.reset) = (Some(remaining), refill, Some(reset));
    }
    assert_eq!(reading.clone().into_owned(), reading);
    assert_eq!(reading.spent_for(), Some(secs(7.0)));
    reading.retain(|budget| budget.name != "b");
    assert_eq!(reading.spent_for(), Some(secs(3.0)));
    let added = (0..99).filter(|name| reading.entry(name.to_string()).is_some()).count();
    assert!(added + 3 == Reading::MAX_BUDGETS && reading.entry("a").is_some());
}

#[tokio::test(start_paused = true)]
async fn times_saturate_and_standings_are_ordered() {
    let time = Time::from_nanos(5);
    assert_eq!([time - Duration::from_nanos(2), time - secs(1.0)], [3, 0].map(Time::from_nanos));
    assert_eq!(
        [Wait::until(time, time).time(), Wait::until(time, Time::ZERO).time()],
        [None, Some(time)]
    );
    assert_eq!(Deadline::after(Duration::MAX).remaining().as_secs(), 946_080_000);

    let (busy, asking) = (Refusal::new(Reason::Busy), Refusal::new(Reason::Asking));
    let standings = [
        Standing::MayWait(asking.with_wait(secs(9.0))),
        Standing::MayWait(busy),
        Standing::MayWait(busy.with_wait(secs(9.0))),
        Standing::NoNewCalls(busy.with_wait(secs(2.0))),
        Standing::Hopeless(busy.with_wait(secs(1.0))),
        Standing::Hopeless(busy),
    ];
    assert!(standings.is_sorted_by(|a, b| a.gravity() < b.gravity()));
}

#[tokio::test]
async fn debug_output_names_the_type_and_holds_no_request() {
    let (layer, retry) = (ConcurrencyLayer::new(0), RetryLayer::default());
    let mut listeners = Listeners::default();
    assert!(listeners.is_empty());
    listeners.push(|_: &Event<'_>| {});
    assert!(!listeners.is_empty());
    for (text, name) in [
        (format!("{:?}", layer.gate()), "waiting: 0"),
        (format!("{:?}", layer.gate().acquire(Call::default())), "waiting: true"),
        (format!("{:?}", layer.layer(Upstream::ok()).call(get("secret"))), "ResponseFuture"),
        (format!("{:?}", retry.layer(Upstream::ok()).call(get("secret"))), "attempts: 1"),
        (format!("{retry:?}"), "attempts: 3"),
        (format!("{listeners:?}"), "Listeners(1)"),
        (format!("{:?}", Custom::<(), ()>::new()), "Custom"),
        (format!("{:?}", ByFactory::new(|(): &()| None)), "ByFactory"),
        (format!("{:?}", ByRecording::new(1).prepare(get("secret")).body()), "RecordedBody"),
    ] {
        assert!(text.contains(name) && !text.contains("secret"), "{text}");
    }
}
