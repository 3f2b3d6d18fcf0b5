//! Every interleaving of a few threads at a real gate. A lost wake-up shows as a deadlock.
//!
//! Run it with `RUSTFLAGS="--cfg leeway_loom"`, which gives the gate loom's lock.
#![cfg(leeway_loom)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use loom::future::block_on;
use loom::thread::spawn;
use tower_leeway_circuit_breaker::{Breaker, BreakerState, Circuit, CircuitBreakerHandle};
use tower_leeway_concurrency::{ConcurrencyHandle, Slots};
use tower_leeway_core::{Clock, Cost, Failure, Gate, Key, Permit, Share, Time, Verdict};

const FAILED: Option<Verdict> = Some(Verdict::Failed(Failure::Errored));

/// In seconds.
#[derive(Clone, Debug, Default)]
struct ByHand(Arc<AtomicU64>);

impl Clock for ByHand {
    fn now(&self) -> Time {
        Time::ZERO + Duration::from_secs(self.0.load(SeqCst))
    }
}

fn slots(limit: usize) -> (Gate, ByHand) {
    let clock = ByHand::default();
    (Gate::builder().clock(clock.clone()).global(Slots::from(limit)).build(), clock)
}

fn take(gate: &Gate) -> Permit {
    gate.try_acquire(Cost::default()).unwrap()
}

/// Its one slot is free: not leaked, and not freed twice.
fn assert_whole(gate: &Gate) {
    assert_eq!((gate.state().in_flight, gate.state().waiting), (0, 0));
    let _only = take(gate);
    assert!(gate.try_acquire(Cost::default()).is_err());
}

#[test]
fn a_release_wakes_each_waiter_and_only_one_holds_the_slot() {
    loom::model(|| {
        let (gate, _) = slots(1);
        let held = take(&gate);
        let waiters = [gate.clone(), gate.clone()].map(|gate| {
            spawn(move || {
                let _permit = block_on(gate.acquire(Cost::default())).unwrap();
                assert_eq!(gate.state().in_flight, 1);
            })
        });
        drop(held);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
        assert_whole(&gate);
    });
}

#[test]
fn a_cancel_that_races_its_grant_passes_it_on() {
    loom::model(|| {
        let (gate, _) = slots(1);
        let held = take(&gate);
        let (first, second) = (gate.acquire(Cost::default()), gate.acquire(Cost::default()));
        let others = [spawn(move || drop(first)), spawn(move || drop(held))];
        drop(block_on(second).unwrap());
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_whole(&gate);
    });
}

#[test]
fn a_grant_that_lapses_as_it_is_claimed_is_used_once() {
    loom::model(|| {
        let (gate, clock) = slots(1);
        let held = take(&gate);
        let waiters = [gate.clone(), gate.clone()].map(|gate| {
            let acquire = gate.acquire(Cost::default());
            move || {
                let _permit = block_on(acquire).unwrap();
                assert_eq!(gate.state().in_flight, 1);
            }
        });
        drop(held);
        let waiters = waiters.map(spawn);
        gate.update(Share::Global, |_: &mut Slots, _| clock.0.store(1, SeqCst));
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
        assert_whole(&gate);
    });
}

#[test]
fn a_waiter_hears_of_a_raised_limit_or_a_close() {
    loom::model(|| {
        let (gate, _) = slots(0);
        let (raising, closing) = (ConcurrencyHandle::from(gate.clone()), gate.clone());
        let others =
            [spawn(move || raising.set_limit(Share::Global, 1)), spawn(move || closing.close())];
        drop(block_on(gate.acquire(Cost::default())));
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!((gate.state().in_flight, gate.state().waiting), (0, 0));
    });
}

#[test]
fn one_probe_goes_whatever_a_stale_call_reports_meanwhile() {
    loom::model(|| {
        let (clock, breaker) = (ByHand::default(), Breaker::failures_in_a_row(1).probes(1, 1));
        let gate = Gate::builder().clock(clock.clone()).global(Circuit::new(breaker)).build();
        let stale = take(&gate);
        take(&gate).finish(FAILED, None);
        clock.0.store(60, SeqCst);

        let probes = [gate.clone(), gate.clone()]
            .map(|gate| spawn(move || gate.try_acquire(Cost::default())));
        stale.finish(FAILED, None);
        let probes =
            Vec::from_iter(probes.into_iter().filter_map(|probe| probe.join().unwrap().ok()));
        let [probe] = <[Permit; 1]>::try_from(probes).unwrap();
        probe.finish(Some(Verdict::Success), None);
        assert_eq!(CircuitBreakerHandle::from(gate).state(Key::NONE), BreakerState::Closed);
    });
}
