//! What a gate says of a call's wait, and the deadlines that it acts on early.

use std::assert_matches;

use futures_util::FutureExt;
use tokio::time::{Instant, advance};
use tower_leeway::core::{Gate, Standing, Time};
use tower_leeway::rate_limit::QuotaSet;
use tower_leeway::{
    Call, Cost, Deadline, Key, KeyBy, Line, Priority, Quota, RateLimitLayer, Reason, Share, Usage,
};
use tower_leeway_tests::upstream::reason;
use tower_leeway_tests::{assert_times, secs};

fn wait_of(gate: &Gate, call: impl Into<Call>) -> Option<f64> {
    Some(gate.obstacle(call.into())?.refusal().wait.unwrap_or_default().as_secs_f64())
}

fn within(seconds: f64) -> Call {
    Call::default().deadline(Deadline::after(secs(seconds)))
}

#[tokio::test(start_paused = true)]
async fn a_forecast_counts_only_those_who_surely_go_first() {
    let layer = RateLimitLayer::new(Quota::per_second(1));
    let (gate, of) = (layer.gate(), |tenant| Call::default().tenant(Key::of(tenant)));
    assert_eq!(wait_of(gate, of("a")), None);
    drop(gate.try_acquire(of("a")));
    let waiting = [Priority::High, Priority::Normal, Priority::Normal]
        .map(|priority| gate.acquire(of("a").priority(priority)));
    let calls =
        [of("b").priority(Priority::High), of("b"), of("a"), of("b").priority(Priority::Low)];
    assert_eq!(calls.map(|call| wait_of(gate, call).unwrap()), [1.0, 2.0, 4.0, 4.0]);

    let other = gate.acquire(of("b"));
    assert_eq!(wait_of(gate, of("a")), Some(2.0), "tenants take turns");
    drop(other);
    assert_eq!(wait_of(gate, of("a")), Some(4.0));
    drop(waiting);
    assert_eq!(wait_of(gate, of("a").priority(Priority::Low)), Some(1.0));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_held_by_its_own_quota_is_in_no_others_forecast() {
    let layer =
        RateLimitLayer::new(Quota::per_second(1)).per_key(KeyBy::TENANT, Quota::per_minute(1));
    let (gate, of) = (layer.gate(), |key| Call::default().key(Key::of(key)));
    let last = |key| wait_of(gate, of(key).priority(Priority::Low)).unwrap();
    drop(gate.try_acquire(of("a")));
    let _first = gate.acquire(of("b"));
    let [gone, _held] = [(); 2].map(|()| gate.acquire(of("a")));
    assert!(last("c") <= 2.0);
    assert_eq!(last("a"), 180.0);
    drop(gone);
    assert_eq!((last("a"), gate.keys().len(), gate.state().keys), (120.0, 3, 3));
}

#[tokio::test(start_paused = true)]
async fn a_window_is_forecast_in_whole_periods() {
    let layer = RateLimitLayer::new(Quota::new(2, secs(10.0)).sliding_window());
    let (gate, mut waiting, mut waits) = (layer.gate(), Vec::new(), Vec::new());
    drop(gate.try_acquire(Call::default()));
    advance(secs(3.0)).await;
    drop(gate.try_acquire(Call::default()));
    assert!(gate.acquire(within(7.5)).now_or_never().is_none());
    assert_eq!(
        reason(&gate.acquire(within(9.0).cost(Cost::requests(2))).await),
        Some(Reason::Deadline)
    );
    for _ in 0..5 {
        waits.push(wait_of(gate, Call::default()).unwrap());
        waiting.push(gate.acquire(Call::default()));
    }
    assert_eq!(waits, [7.0, 7.0, 17.0, 17.0, 27.0]);
}

#[tokio::test(start_paused = true)]
async fn an_output_cap_is_only_a_ceiling_and_forecasts_nothing() {
    let layer = RateLimitLayer::new(Quota::per_minute(100).tokens());
    let (gate, capped) = (layer.gate(), |input| Cost::tokens(input).with_output(500));
    assert_eq!(reason(&gate.try_acquire(capped(100))).unwrap().as_str(), "too_large");
    let permit = gate.try_acquire(capped(99)).unwrap();
    let hurried = gate.acquire(within(1.0).cost(Cost::tokens(10).with_output(40)));
    permit.finish(None, Some(Usage::new(30, 10)));
    drop(hurried.await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn waiters_are_refused_as_soon_as_a_change_makes_them_too_late() {
    let layer = RateLimitLayer::new(Quota::per_second(1));
    let (gate, started) = (layer.gate(), Instant::now());
    drop(gate.try_acquire(Call::default()));
    let [first, patient, behind, just_in_time] =
        [5.0, 100.0, 8.0, 10.0].map(|seconds| gate.acquire(within(seconds)));
    assert!(layer.handle().set_quota(Share::Global, Quota::new(1, secs(10.0))));
    for late in [first, behind] {
        let error = late.now_or_never().unwrap().unwrap_err();
        assert_eq!(error.refusal().unwrap().wait, Some(secs(10.0)));
    }
    assert_eq!(gate.state().waiting, 2);
    drop((just_in_time, patient.await.unwrap()));
    assert_times(&[started.elapsed().as_secs_f64()], &[10.0]);
}

#[tokio::test(start_paused = true)]
async fn one_keys_long_wait_refuses_no_call_of_another() {
    let layer = RateLimitLayer::keyed(KeyBy::TENANT, Quota::per_second(10));
    let (gate, key) = (layer.gate(), Key::of);
    let all = |name| Call::from(Cost::requests(10)).key(key(name));
    drop(["a", "b"].map(|name| gate.try_acquire(all(name))));
    let hurried = gate.acquire(within(0.5).key(key("b")));
    let _slow = gate.acquire(all("a").priority(Priority::High));
    layer.handle().set_quota(Share::PerKey, Quota::per_second(10));
    drop(hurried.await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_changed_quota_replaces_its_own_kind_and_keeps_what_was_spent() {
    let window = |limit| Quota::per_minute(limit).sliding_window();
    let layer = RateLimitLayer::new(Quota::per_second(5)).and(window(50));
    let handle = layer.handle();
    let left = || Vec::from_iter(handle.quotas(Key::NONE).iter().map(|it| it.remaining));
    drop(layer.gate().try_acquire(Cost::requests(4)));
    assert!(!handle.set_quota(Share::Global, Quota::per_second(9).tokens()));
    assert!(handle.set_quota(Share::Global, window(4)));
    assert_eq!((left(), wait_of(layer.gate(), Call::default())), (vec![1, 0], Some(60.0)));
    assert!(handle.set_quota(Share::Global, Quota::per_hour(7)));
    assert_eq!(left(), [3, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_set_of_quotas_acts_as_its_members_do_and_can_be_replaced() {
    let gate = Gate::builder().keys(tower_leeway::Keys::by(KeyBy::TENANT).max(1));
    let gate = gate.per_key(QuotaSet::default()).line(Line::new(9)).build();
    let replace = |quotas: &[Quota]| {
        gate.update(Share::PerKey, |set: &mut QuotaSet, moment| set.replace(quotas, moment.now()));
    };
    replace(&[Quota::per_second(9), Quota::per_minute(60).tokens()]);
    gate.try_acquire(Cost::tokens(60)).unwrap().finish(None, Some(Usage::new(50, 0)));
    assert_eq!([10, 12].map(|tokens| wait_of(&gate, Cost::tokens(tokens))), [None, Some(2.0)]);
    assert_matches!(gate.obstacle(Cost::tokens(61).into()), Some(Standing::Hopeless(_)));
    let hurried = gate.acquire(within(1.0).cost(Cost::tokens(12))).now_or_never().unwrap();
    assert_eq!(reason(&hurried), Some(Reason::Deadline));

    replace(&[Quota::per_minute(120).tokens()]);
    assert_eq!([70, 72].map(|tokens| wait_of(&gate, Cost::tokens(tokens))), [None, Some(1.0)]);
    let other = Call::default().key(Key::of("other"));
    assert_eq!(reason(&gate.try_acquire(other)), Some(Reason::TooManyKeys));
    advance(secs(25.0)).await;
    drop(gate.try_acquire(other).unwrap());
    gate.inspect(Key::NONE, |_: &mut QuotaSet, moment| {
        assert_eq!(moment.now(), Time::ZERO + secs(25.0));
        assert!(format!("{moment:?}").contains("Moment"));
    });
}
