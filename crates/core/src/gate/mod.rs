mod acquire;
mod admit;
mod builder;
mod lanes;
mod line;
mod lock;
mod permit;
mod queue;
mod timers;

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use smallvec::SmallVec;
use tokio::sync::Semaphore;

pub use self::acquire::Acquire;
use self::admit::State;
pub use self::builder::GateBuilder;
pub use self::line::{Line, WhenFull};
use self::lock::Mutex;
pub use self::permit::Permit;
use crate::time::TimeSource;
use crate::{
    Call, Capacity, Error, Event, Key, KeyBy, Listeners, Moment, Needs, Refusal, Standing, Time,
};

/// Capacities behind one lock and one bounded line. It admits a call to all of them or to none.
///
/// Clones share everything. A layer's gate is its handle: read its state, change its limits, or
/// take permits from it with no tower service at all.
#[derive(Clone)]
pub struct Gate(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    clock: TimeSource,
    needs: Needs,
    key_by: KeyBy,
    listeners: Listeners,
    /// The line's places, where producers wait for one.
    places: Option<Arc<Semaphore>>,
}

/// Which capacities of a gate are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// Those that all calls share.
    Global,
    /// Those of every key, present and future.
    PerKey,
}

/// A gate's counts at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GateState {
    /// Calls in the line.
    pub waiting: usize,
    /// Permits that are held. A layer with only request quotas holds none, having no need to.
    pub in_flight: usize,
    /// Keys in the table.
    pub keys: usize,
}

/// Work that must wait until the lock is released, because it runs other people's code.
#[derive(Default)]
pub(crate) struct Afterwards {
    wake: SmallVec<Waker, 2>,
    arm: Vec<timers::Order>,
    pub(crate) events: Vec<Event<'static>>,
}

/// Has a key's waiters looked at again.
struct Nudge {
    gate: Weak<Shared>,
    key: Key,
}

impl Wake for Nudge {
    fn wake(self: Arc<Self>) {
        if let Some(gate) = self.gate.upgrade() {
            Gate(gate).locked(|state, _| state.key_changed(self.key));
        }
    }
}

impl Gate {
    /// Starts a gate with no capacities.
    pub fn builder() -> GateBuilder {
        GateBuilder::default()
    }

    /// Takes a permit if there is room now and nobody is ahead. It never waits.
    pub fn try_acquire(&self, call: impl Into<Call>) -> Result<Permit, Error> {
        let call = call.into();
        self.offer(call).map_err(|standing| self.refused(call.key, standing.refusal()))
    }

    /// As [`try_acquire`](Self::try_acquire), for a call that has other gates to try: a miss says
    /// whether it could wait, and is not reported as a refusal.
    pub fn offer(&self, call: Call) -> Result<Permit, Standing> {
        let pass = self.locked(|state, moment| {
            state.room(moment, &call).map(|lane| state.admit(moment, lane, call.cost, true))
        })?;
        Ok(Permit::new(self.clone(), call.key, pass))
    }

    /// What would keep a call from going now, if anything. It takes nothing.
    pub fn obstacle(&self, call: Call) -> Option<Standing> {
        self.locked(|state, moment| state.room(moment, &call).err())
    }

    /// Waits in line for a permit. The place is taken now, and dropping the future gives it up.
    pub fn acquire(&self, call: impl Into<Call>) -> Acquire {
        self.enter(&call.into(), None)
    }

    /// How many calls wait and run.
    pub fn state(&self) -> GateState {
        self.0.state.lock().counts()
    }

    /// Changes the line's places, unless producers wait for them. Nobody loses a place by it.
    pub fn set_places(&self, places: usize) {
        if self.0.places.is_none() {
            self.0.state.lock().set_places(places);
        }
    }

    /// Refuses all who wait and all who come later. Calls in flight go on to their end.
    pub fn close(&self) {
        self.locked(|state, moment| state.close(moment));
        if let Some(places) = &self.0.places {
            places.close();
        }
    }

    /// Changes every capacity of type `C` in `share`, with effect on those already waiting.
    ///
    /// `change` runs under the gate's lock, so it must not use the gate.
    pub fn update<C: Capacity>(
        &self,
        share: Share,
        mut change: impl FnMut(&mut C, &mut Moment<'_>),
    ) {
        self.locked(|state, moment| {
            state.update(share, moment, &mut |capacity, moment| {
                if let Some(capacity) = (capacity as &mut dyn Any).downcast_mut() {
                    change(capacity, moment);
                }
            });
        });
    }

    /// Visits each capacity of type `C` that a call with this key would meet: the global ones,
    /// then the key's. A key that is not in the table shows as new.
    ///
    /// `visit` runs under the gate's lock, so it must not use the gate.
    pub fn inspect<C: Capacity>(&self, key: Key, mut visit: impl FnMut(&mut C, &mut Moment<'_>)) {
        self.locked(|state, moment| {
            state.inspect(key, moment, &mut |capacity, moment| {
                if let Some(capacity) = (capacity as &mut dyn Any).downcast_mut() {
                    visit(capacity, moment);
                }
            });
        });
    }

    /// The keys in the table.
    pub fn keys(&self) -> Vec<Key> {
        self.0.state.lock().keys()
    }

    #[inline]
    pub(crate) fn key_by(&self) -> KeyBy {
        self.0.key_by
    }

    #[inline]
    pub(crate) fn now(&self) -> Time {
        self.0.clock.now()
    }

    pub(crate) fn waker(&self, key: Key) -> Waker {
        Arc::new(Nudge { gate: Arc::downgrade(&self.0), key }).into()
    }

    pub(crate) fn places(&self) -> Option<Arc<Semaphore>> {
        self.0.places.clone()
    }

    fn refused(&self, key: Key, refusal: Refusal) -> Error {
        self.0.listeners.emit(&Event::Refused { key, refusal });
        refusal.into()
    }

    #[inline]
    fn locked<T>(&self, change: impl FnOnce(&mut State, &mut Moment<'_>) -> T) -> T {
        self.locked_at(&mut Moment::new(self), change)
    }

    /// Makes one change to the state, and then serves the line.
    #[inline]
    fn locked_at<T>(
        &self,
        moment: &mut Moment<'_>,
        change: impl FnOnce(&mut State, &mut Moment<'_>) -> T,
    ) -> T {
        let mut state = self.0.state.lock();
        let result = change(&mut state, moment);
        if state.has_line() {
            state.serve(moment);
        }
        drop(state);
        if moment.afterwards.is_some() {
            self.carry_out(moment);
        }
        result
    }

    #[cold]
    fn carry_out(&self, moment: &mut Moment<'_>) {
        let Afterwards { wake, arm, events } = moment.afterwards.take().unwrap_or_default();
        wake.into_iter().for_each(Waker::wake);
        arm.into_iter().for_each(|order| order.start(self));
        for event in &events {
            // The caller has yet to take what it was given under the lock, and would leak it.
            let _ = catch_unwind(AssertUnwindSafe(|| self.0.listeners.emit(event)));
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gate").field(&self.state()).finish()
    }
}
