use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

use super::admit::{Claim, Pass};
use super::queue::WaiterId;
use super::{Gate, Permit};
use crate::{AttemptScope, Call, Error, Event, Key, Needs, Reason, Refusal};

/// How a call fares on arrival.
pub(crate) enum Entry {
    Admitted(Permit),
    Waiting(Acquire),
    Refused(Error),
}

enum Arrival {
    Admitted(Pass),
    Joined(WaiterId, Option<OwnedSemaphorePermit>),
}

impl Gate {
    /// Admits a call, lines it up or refuses it. `place` is the one that `poll_ready` reserved.
    /// Unless `must_hold` is set, the permit is empty where nobody cares how the call ends.
    #[inline]
    pub(crate) fn enter(
        &self,
        call: Call,
        scope: AttemptScope,
        place: Option<OwnedSemaphorePermit>,
        must_hold: bool,
    ) -> Entry {
        let observed = self.0.listeners.hear_every_call();
        let hold = must_hold || observed || self.0.needs.contains(Needs::ENDINGS);
        let timed = observed || self.0.needs.contains(Needs::TIME);
        let call = scope.apply(call);
        if call.deadline.is_some_and(|deadline| deadline.remaining().is_zero()) {
            return Entry::Refused(self.refused(call.key, Refusal::new(Reason::Deadline)));
        }

        let mut place = place;
        let arrival = self.locked(|state, moment, afterwards| {
            if timed {
                moment.now();
            }
            let lane = state.lane(moment, call.key)?;
            if state.has_room(moment, lane, &call) {
                let pass = state.charge(moment, lane, call.cost);
                if hold {
                    state.hold(&pass);
                }
                return Ok(Arrival::Admitted(pass));
            }
            let reserve = || place.take().or_else(|| self.places()?.try_acquire_owned().ok());
            let (id, place) = state.join(moment, afterwards, lane, &call, reserve)?;
            Ok(Arrival::Joined(id, place))
        });
        match arrival {
            Ok(Arrival::Admitted(pass)) if hold => Entry::Admitted(Permit::new(self.clone(), pass)),
            Ok(Arrival::Admitted(_)) => Entry::Admitted(Permit::default()),
            Ok(Arrival::Joined(id, place)) => {
                let waiter = Waiter { gate: self.clone(), id, key: call.key, _place: place };
                Entry::Waiting(Acquire { waiter: Some(waiter), result: None })
            }
            Err(refusal) => Entry::Refused(self.refused(call.key, refusal)),
        }
    }
}

/// The future of [`Gate::acquire`]. Waiting for time to pass needs a tokio runtime with timers.
#[must_use = "dropping it gives up the place in line"]
pub struct Acquire {
    waiter: Option<Waiter>,
    result: Option<Result<Permit, Error>>,
}

struct Waiter {
    gate: Gate,
    id: WaiterId,
    key: Key,
    _place: Option<OwnedSemaphorePermit>,
}

impl Acquire {
    pub(super) fn ready(result: Result<Permit, Error>) -> Self {
        Self { waiter: None, result: Some(result) }
    }
}

impl Future for Acquire {
    type Output = Result<Permit, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(Waiter { gate, id, .. }) = &self.waiter else {
            return self.result.take().map_or(Poll::Pending, Poll::Ready);
        };
        let (mut waker, runtime) = (Some(cx.waker().clone()), Handle::try_current().ok());
        let claim =
            gate.locked(|state, moment, _| state.claim(moment, *id, &mut waker, runtime.as_ref()));
        let Some((claim, Waiter { gate, key, .. })) =
            claim.and_then(|claim| Some((claim, self.waiter.take()?)))
        else {
            return Poll::Pending;
        };
        Poll::Ready(match claim {
            Claim::Admitted { pass, waited } => {
                let permit = Permit::new(gate.clone(), pass);
                gate.0.listeners.emit(&Event::Waited { key, wait: waited });
                Ok(permit)
            }
            Claim::Refused(refusal) => Err(gate.refused(key, refusal)),
        })
    }
}

impl Drop for Acquire {
    fn drop(&mut self) {
        if let Some(Waiter { gate, id, .. }) = &self.waiter {
            drop(gate.locked(|state, _, _| state.leave(*id)));
        }
    }
}

impl fmt::Debug for Acquire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").field("waiting", &self.waiter.is_some()).finish()
    }
}
