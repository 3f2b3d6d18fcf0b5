use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

use super::admit::{Claim, Pass};
use super::queue::WaiterId;
use super::{Gate, Permit};
use crate::{Call, Error, Event, Key, Moment, Needs, Reason, Refusal};

enum Arrival {
    Admitted(Pass),
    Joined(WaiterId, Option<OwnedSemaphorePermit>),
}

impl Gate {
    /// The usual case: there is room. Unless `must_hold` is set, the permit is empty where nobody
    /// cares how the call ends.
    #[inline]
    pub(crate) fn enter_at_once(&self, call: &Call, must_hold: bool) -> Option<Permit> {
        if call.is_overdue() {
            return None;
        }
        let observed = self.0.listeners.hear_every_call();
        let hold = must_hold || observed || self.0.needs.contains(Needs::ENDINGS);
        let mut moment = Moment::new(self);
        if observed || self.0.needs.contains(Needs::TIME) {
            moment.now();
        }
        let pass = self.locked_at(&mut moment, |state, moment| {
            let lane = state.lane(moment, call.key).ok()?;
            state.has_room(moment, lane, call).then(|| state.admit(moment, lane, call.cost, hold))
        })?;
        Some(if hold { Permit::new(self.clone(), call.key, pass) } else { Permit::default() })
    }

    /// Admits a call, lines it up or refuses it. `place` is the one that `poll_ready` reserved.
    pub(crate) fn enter(&self, call: &Call, mut place: Option<OwnedSemaphorePermit>) -> Acquire {
        if call.is_overdue() {
            return Acquire::ready(Err(self.refused(call.key, Refusal::new(Reason::Deadline))));
        }
        let arrival = self.locked(|state, moment| {
            moment.now();
            let lane = state.lane(moment, call.key)?;
            if state.has_room(moment, lane, call) {
                return Ok(Arrival::Admitted(state.admit(moment, lane, call.cost, true)));
            }
            let reserve = || place.take().or_else(|| self.places()?.try_acquire_owned().ok());
            let (id, place) = state.join(moment, lane, call, reserve)?;
            Ok(Arrival::Joined(id, place))
        });
        match arrival {
            Ok(Arrival::Admitted(pass)) => {
                Acquire::ready(Ok(Permit::new(self.clone(), call.key, pass)))
            }
            Ok(Arrival::Joined(id, place)) => Acquire(Stage::Waiting(Waiter {
                gate: self.clone(),
                id,
                key: call.key,
                _place: place,
            })),
            Err(refusal) => Acquire::ready(Err(self.refused(call.key, refusal))),
        }
    }
}

/// The future of [`Gate::acquire`]. Waiting for time to pass needs a tokio runtime with timers.
#[must_use = "dropping it gives up the place in line"]
pub struct Acquire(Stage);

enum Stage {
    Waiting(Waiter),
    Ready(Option<Result<Permit, Error>>),
}

struct Waiter {
    gate: Gate,
    id: WaiterId,
    key: Key,
    _place: Option<OwnedSemaphorePermit>,
}

impl Acquire {
    pub(super) fn ready(result: Result<Permit, Error>) -> Self {
        Self(Stage::Ready(Some(result)))
    }
}

impl Future for Acquire {
    type Output = Result<Permit, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Waiter { gate, id, .. } = match &mut self.0 {
            Stage::Waiting(waiter) => waiter,
            Stage::Ready(result) => return result.take().map_or(Poll::Pending, Poll::Ready),
        };
        let (mut waker, runtime) = (Some(cx.waker().clone()), Handle::try_current().ok());
        let claim =
            gate.locked(|state, moment| state.claim(moment, *id, &mut waker, runtime.as_ref()));
        let over = |claim| (claim, std::mem::replace(&mut self.0, Stage::Ready(None)));
        let Some((claim, Stage::Waiting(Waiter { gate, key, .. }))) = claim.map(over) else {
            return Poll::Pending;
        };
        Poll::Ready(match claim {
            Claim::Admitted { pass, waited } => {
                let permit = Permit::new(gate.clone(), key, pass);
                gate.0.listeners.emit(&Event::Waited { key, wait: waited });
                Ok(permit)
            }
            Claim::Refused(refusal) => Err(gate.refused(key, refusal)),
        })
    }
}

impl Drop for Acquire {
    fn drop(&mut self) {
        if let Stage::Waiting(Waiter { gate, id, .. }) = &self.0 {
            drop(gate.locked(|state, _| state.leave(*id)));
        }
    }
}

impl fmt::Debug for Acquire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").field("waiting", &matches!(self.0, Stage::Waiting(_))).finish()
    }
}
