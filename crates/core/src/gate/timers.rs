//! The gate's timer. It wakes the gate itself, so no waiter has to be polled for others to pass.
//!
//! There is one for each runtime that has a waiter, which is nearly always one in all: a timer
//! on another runtime would be useless once that runtime is idle or gone.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tokio::runtime::{Handle, Id};
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

use super::{Gate, Shared};
use crate::Time;

/// Longer waits are slept in pieces, which keeps `Instant` from overflowing.
const LONGEST_SLEEP: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(super) struct Timers {
    timers: Vec<Timer>,
    last_serial: u64,
}

struct Timer {
    runtime: Handle,
    waiters: usize,
    set_for: Option<Time>,
    serial: u64,
    sleep: Option<Pin<Box<Sleep>>>,
}

impl Timers {
    pub(super) fn join(&mut self, runtime: &Handle) {
        match self.timers.iter_mut().find(|timer| timer.runtime.id() == runtime.id()) {
            Some(timer) => timer.waiters += 1,
            None => {
                let runtime = runtime.clone();
                self.timers.push(Timer {
                    runtime,
                    waiters: 1,
                    set_for: None,
                    serial: 0,
                    sleep: None,
                });
            }
        }
    }

    pub(super) fn leave(&mut self, runtime: Id) {
        self.timers.retain_mut(|timer| {
            timer.waiters -= usize::from(timer.runtime.id() == runtime);
            timer.waiters > 0
        });
    }

    /// Orders a new sleep for each timer that would not fire by `time`.
    pub(super) fn set(&mut self, time: Time, now: Time, orders: &mut Vec<Order>) {
        for timer in &mut self.timers {
            if timer.set_for.is_none_or(|set_for| time < set_for) {
                self.last_serial += 1;
                (timer.set_for, timer.serial) = (Some(time), self.last_serial);
                let wait = (time - now).min(LONGEST_SLEEP);
                orders.push(Order { runtime: timer.runtime.clone(), serial: timer.serial, wait });
            }
        }
    }

    fn find(&mut self, serial: u64) -> Option<&mut Timer> {
        self.timers.iter_mut().find(|timer| timer.serial == serial)
    }
}

/// A sleep to start once the lock is released: polling one can call its waker on the spot.
pub(super) struct Order {
    runtime: Handle,
    serial: u64,
    wait: Duration,
}

impl Order {
    pub(super) fn start(self, gate: &Gate) {
        let _runtime = self.runtime.enter();
        let deadline = Instant::now() + self.wait;
        let mut sleep = Box::pin(sleep_until(deadline));
        // On a runtime that is shutting down a poll panics, but a reset just ends the sleep early.
        sleep.as_mut().reset(deadline);
        if sleep.is_elapsed() && Instant::now() < deadline {
            return;
        }
        let alarm =
            Waker::from(Arc::new(Alarm { gate: Arc::downgrade(&gate.0), serial: self.serial }));
        let mut cx = Context::from_waker(&alarm);
        if sleep.is_elapsed() || Pin::new(&mut unconstrained(&mut sleep)).poll(&mut cx).is_ready() {
            alarm.wake();
        } else if let Some(timer) = gate.0.state.lock().timers().find(self.serial) {
            timer.sleep = Some(sleep);
        }
    }
}

struct Alarm {
    gate: Weak<Shared>,
    serial: u64,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let Some(gate) = self.gate.upgrade().map(Gate) else { return };
        gate.locked(|state, _| {
            if let Some(timer) = state.timers().find(self.serial) {
                timer.set_for = None;
            }
        });
    }
}
