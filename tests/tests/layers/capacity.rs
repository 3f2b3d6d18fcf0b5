//! What a gate promises to a capacity, a clock or a protocol of the user's own.

use std::sync::Arc;
use std::task::Waker;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::advance;
use tower::{Layer, ServiceExt, service_fn};
use tower_leeway::concurrency::Slots;
use tower_leeway::core::{
    Admission, Capacity, Clock, Demand, Ending, Gate, GateLayer, Moment, Needs, Reading, Standing,
    Time, Wait,
};
use tower_leeway::{
    Adaptive, Backoff, Call, ConcurrencyLayer, Cost, Custom, Deadline, Event, Failure, Http, Key,
    KeyBy, Keys, Line, Outcome, Quota, RateLimitLayer, Reason, Refusal, Repeat, RetryLayer, Share,
    Timeout, Verdict,
};
use tower_leeway_tests::secs;
use tower_leeway_tests::upstream::{Upstream, get, reason, send, status};

/// A capacity that is opened and shut from outside, and notes what it is told.
#[derive(Clone, Debug, Default)]
struct Valve(Arc<Mutex<Inside>>);

#[derive(Debug, Default)]
struct Inside {
    needs: Needs,
    shut: Option<Reason>,
    waker: Option<Waker>,
    charges: Vec<(Key, Time, Option<Time>)>,
    answers: usize,
    endings: usize,
}

impl Valve {
    fn set(&self, shut: Option<Reason>) {
        self.0.lock().shut = shut;
        let waker = self.0.lock().waker.take();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Capacity for Valve {
    fn needs(&self) -> Needs {
        self.0.lock().needs
    }

    fn check(&mut self, moment: &mut Moment<'_>, _: &Demand) -> Wait {
        self.0.lock().waker = Some(moment.waker());
        self.0.lock().shut.map_or(Wait::None, |_| Wait::Release)
    }

    fn standing(&mut self, _: &mut Moment<'_>, _: Cost) -> Standing {
        Standing::MayWait(Refusal::new(self.0.lock().shut.unwrap()))
    }

    fn charge(&mut self, moment: &mut Moment<'_>, call: &Admission) {
        self.0.lock().charges.push((moment.key(), call.at, moment.waiting_since()));
    }

    fn answered(&mut self, _: &mut Moment<'_>, _: &Admission, _: &Outcome, _: &Reading<'_>) {
        self.0.lock().answers += 1;
    }

    fn finished(&mut self, _: &mut Moment<'_>, _: &Admission, _: &Ending) {
        self.0.lock().endings += 1;
    }

    fn is_at_rest(&mut self, _: &mut Moment<'_>) -> bool {
        true
    }
}

#[derive(Debug)]
struct Stopped;

const NOON: Time = Time::from_nanos(12);

impl Clock for Stopped {
    fn now(&self) -> Time {
        NOON
    }
}

fn of(key: &str) -> Call {
    Call::default().key(Key::of(key))
}

#[tokio::test(start_paused = true)]
async fn it_is_told_what_it_needs_and_no_more() {
    for (needs, time, answers, endings) in [
        (Needs::NOTHING, Time::ZERO, 0, 0),
        (Needs::TIME, NOON, 0, 0),
        (Needs::ENDINGS, Time::ZERO, 0, 1),
        (Needs::ANSWERS, Time::ZERO, 1, 1),
    ] {
        let valve = Valve::default();
        valve.0.lock().needs = needs;
        let settings = Gate::builder().clock(Stopped).global(valve.clone());
        assert!(format!("{settings:?}").contains("GateBuilder"));
        send(&GateLayer::new(settings, Http::new()).layer(Upstream::ok()), get("a")).await.unwrap();
        let told = valve.0.lock();
        assert_eq!((told.charges[0].1, told.answers, told.endings), (time, answers, endings));
    }
}

#[tokio::test(start_paused = true)]
async fn its_waker_has_its_keys_waiters_looked_at_again() {
    let valve = Valve::default();
    let gate = Gate::builder().clock(Stopped).per_key(valve.clone()).build();
    drop(gate.try_acquire(of("a")));
    valve.set(Some(Reason::Busy));
    let mut waiter = gate.acquire(of("a"));
    assert!((&mut waiter).now_or_never().is_none());
    valve.set(None);
    drop(waiter.now_or_never().unwrap().unwrap());
    let key = Key::of("a");
    assert_eq!(valve.0.lock().charges, [(key, NOON, None), (key, NOON, Some(NOON))]);
}

#[tokio::test(start_paused = true)]
async fn with_no_line_a_bounded_few_still_wait_for_a_stores_answer() {
    let valve = Valve::default();
    let gate = Gate::builder().global(valve.clone()).line(Line::none()).build();
    valve.set(Some(Reason::Asking));
    let mut waiters = Vec::from_iter((0..10_001).map(|_| gate.acquire(Call::default())));
    assert_eq!(reason(&waiters.pop().unwrap().now_or_never().unwrap()), Some(Reason::Asking));
    assert_eq!(gate.state().waiting, 10_000);
    valve.set(Some(Reason::RateLimited));
    assert_eq!(reason(&waiters.remove(0).now_or_never().unwrap()), Some(Reason::RateLimited));
}

#[tokio::test(start_paused = true)]
async fn a_parked_key_is_passed_by_others_and_freed_by_a_change_and_then_forgotten() {
    let layer = ConcurrencyLayer::keyed(Keys::by(KeyBy::TENANT).max(2), 1);
    let (gate, held) = (layer.gate(), layer.gate().try_acquire(of("a")).unwrap());
    let waiter = gate.acquire(of("a"));
    let _passed = gate.try_acquire(of("b")).unwrap();
    layer.handle().set_limit(Share::PerKey, 2);
    drop((waiter.now_or_never().unwrap().unwrap(), held));
    drop(gate.try_acquire(of("c")).unwrap());
    let limits = [Slots::from(3), Adaptive::default().into()].map(|it| it.fixed_limit());
    assert_eq!(limits, [Some(3), None]);
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_turn_comes_at_its_deadline_waits_and_is_not_sent_after_it() {
    let layer = RateLimitLayer::new(Quota::per_second(1));
    drop(layer.gate().try_acquire(Call::default()));
    let _waiter = layer.gate().acquire(Call::default().deadline(Deadline::after(secs(1.0))));
    assert_eq!(layer.gate().state().waiting, 1);

    let layer = ConcurrencyLayer::new(1);
    let held = layer.gate().try_acquire(Call::default());
    let granted = layer.gate().acquire(Call::default().deadline(Deadline::after(secs(0.01))));
    drop(held);
    advance(secs(0.02)).await;
    assert_eq!(reason(&granted.await), Some(Reason::Deadline));
}

#[tokio::test(start_paused = true)]
async fn a_listener_hears_a_call_to_its_end_with_its_key() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let notes = heard.clone();
    let layer = RateLimitLayer::keyed(KeyBy::TENANT, Quota::per_second(9));
    let layer = layer.listener(move |event: &Event<'_>| match event {
        Event::Throttled { key, .. } | Event::Finished { key, .. } => notes.lock().push(*key),
        _ => {}
    });
    let mut call = get("a");
    call.extensions_mut().insert(Key::of("a"));
    send(&layer.layer(Upstream::replying([status(429)])), call).await.unwrap();
    assert_eq!(*heard.lock(), [Key::of("a"); 2]);
}

#[tokio::test(start_paused = true)]
async fn a_custom_protocol_says_what_is_repeated_and_for_how_long() {
    let failing = service_fn(async |_: u8| Err::<(), _>("broken"));
    let retry = |protocol| RetryLayer::new(Backoff::constant(secs(1.0))).protocol(protocol);
    let not_sent = || Custom::new().judge_error(|_| Verdict::Failed(Failure::NotSent).into());
    for (protocol, attempts) in
        [(Custom::new(), 1), (Custom::new().repeat(|_| Repeat::Safe), 3), (not_sent(), 3)]
    {
        let error = retry(protocol).layer(failing).oneshot(0).await.unwrap_err();
        assert_eq!(error.attempts(), attempts);
    }
    let deadline = Deadline::after(secs(5.0));
    let hurried = Custom::new().describe(move |_| Call::default().deadline(deadline));
    let silent = service_fn(|_: u8| std::future::pending::<Result<(), &str>>());
    let error = retry(hurried).layer(silent).oneshot(0).await.unwrap_err();
    assert_eq!(error.timeout(), Some(Timeout::Deadline));
}
