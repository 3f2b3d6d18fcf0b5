//! The life of a waiter: it joins, is granted room, and claims it.
//!
//! A grant only sets room aside. The charge is made at the claim, just before the call is sent,
//! so a waiter that is dropped has spent nothing and an unclaimed grant is simply lent on.

use std::collections::{BTreeSet, VecDeque};
use std::task::Waker;
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use tokio::runtime::{Handle, Id};
use tokio::sync::OwnedSemaphorePermit;

use super::super::WhenFull;
use super::super::lanes::LaneId;
use super::super::queue::{Place, Queue, Ticket, WaiterId};
use super::super::timers::Timers;
use super::{Pass, State};
use crate::{Call, Demand, Key, Moment, Priority, Reason, Refusal, Standing, Time, Wait};

/// How long a waiter has to claim its grant before it is lent to the next.
const GRACE: Duration = Duration::from_millis(50);
/// Even with no line, this many calls may wait for a shared store's answer.
const BRIEF_PLACES: usize = 10_000;

#[derive(Default)]
pub(super) struct Waiting {
    waiters: Slab<Waiter>,
    /// Waiters that hold a place: all but those refused and not yet told.
    len: usize,
    queue: Queue,
    deadlines: BTreeSet<(Time, WaiterId)>,
    /// Every ticket, kept only where the last may be evicted.
    evictable: BTreeSet<Ticket>,
    granted: Demand,
    granted_by_lane: HashMap<LaneId, Demand>,
    /// When each grant lapses. Entries of grants since claimed are skipped.
    lapses: VecDeque<(Time, WaiterId)>,
    timers: Timers,
}

struct Waiter {
    place: Place,
    since: Time,
    deadline: Option<Time>,
    status: Status,
    waker: Option<Waker>,
    runtime: Option<Id>,
    /// It waits only for a shared store's answer.
    is_brief: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Queued,
    Granted {
        lapses: Time,
    },
    /// Its grant lapsed. It returns to its old place when it is next polled.
    Absent,
    Refused(Refusal),
}

pub(in crate::gate) enum Claim {
    Admitted { pass: Pass, waited: Duration },
    Refused(Refusal),
}

impl Waiting {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The room set aside in a lane, and in all.
    pub(super) fn granted(&self, lane: LaneId) -> [Demand; 2] {
        [self.granted_by_lane.get(&lane).copied().unwrap_or_default(), self.granted]
    }

    pub(super) fn has_ahead(&self, lane: LaneId, priority: Priority) -> bool {
        self.queue.has_ahead(lane, priority)
    }

    pub(super) fn unpark_all(&mut self) {
        self.queue.unpark_all();
    }

    /// The one place where a status changes, so that the indexes always agree with it.
    fn set_status(&mut self, id: WaiterId, status: Status) {
        let waiter = &mut self.waiters[id];
        let place = waiter.place;
        match std::mem::replace(&mut waiter.status, status) {
            Status::Queued => self.queue.remove(&place),
            Status::Granted { .. } => {
                self.granted -= place.cost;
                let in_lane = self.granted_by_lane.entry(place.lane).or_default();
                *in_lane -= place.cost;
                if in_lane.calls() == 0 {
                    self.granted_by_lane.remove(&place.lane);
                }
                self.queue.unpark(place.lane);
            }
            Status::Absent | Status::Refused(_) => {}
        }
        match status {
            Status::Queued => self.queue.insert(&place),
            Status::Granted { lapses } => {
                self.granted += place.cost;
                *self.granted_by_lane.entry(place.lane).or_default() += place.cost;
                self.lapses.push_back((lapses, id));
            }
            Status::Absent | Status::Refused(_) => {}
        }
    }

    /// Takes back the grants that have lapsed, and says when the next will.
    fn lend_on(&mut self, now: Time) -> Option<Time> {
        while let Some(&(lapses, id)) = self.lapses.front() {
            if self
                .waiters
                .get(id)
                .is_some_and(|waiter| waiter.status == Status::Granted { lapses })
            {
                if now < lapses {
                    return Some(lapses);
                }
                self.set_status(id, Status::Absent);
            }
            self.lapses.pop_front();
        }
        None
    }
}

fn tenant_of(call: &Call) -> Key {
    if call.tenant == Key::NONE { call.key } else { call.tenant }
}

impl State {
    #[inline]
    pub(in crate::gate) fn has_line(&self) -> bool {
        self.waiting.len > 0
    }

    pub(in crate::gate) fn timers(&mut self) -> &mut Timers {
        &mut self.waiting.timers
    }

    #[inline]
    pub(super) fn lane_changed(&mut self, lane: LaneId) {
        if self.has_line() {
            self.waiting.queue.unpark(lane);
        }
    }

    /// The least time that a newcomer would wait.
    fn forecast(&mut self, moment: &mut Moment<'_>, lane: LaneId, call: &Call) -> Duration {
        let ahead = self.waiting.queue.demand_ahead(lane, call.priority, tenant_of(call));
        self.earliest(moment, lane, &(ahead + call.cost)) - moment.now()
    }

    fn earliest(&mut self, moment: &mut Moment<'_>, lane: LaneId, demand: &Demand) -> Time {
        let lane = &mut self.lanes[lane];
        let of_lane = lane.capacities.earliest(moment, lane.key, demand);
        of_lane.max(self.global.earliest(moment, Key::NONE, demand))
    }

    /// Explains why a call cannot go now, with the wait that it would have had.
    pub(super) fn with_forecast(
        &mut self,
        moment: &mut Moment<'_>,
        lane: LaneId,
        call: &Call,
        standing: Option<Standing>,
    ) -> Standing {
        let refusal = match standing {
            Some(turned_away @ (Standing::Hopeless(_) | Standing::NoNewCalls(_))) => {
                return turned_away;
            }
            Some(Standing::MayWait(refusal)) => refusal,
            None => Refusal::new(Reason::Busy),
        };
        let forecast = Some(self.forecast(moment, lane, call)).filter(|wait| !wait.is_zero());
        Standing::MayWait(refusal.with_wait(refusal.wait.max(forecast)))
    }

    /// Puts a call that has no room in the line, or says why not.
    /// `reserve` finds it a place, where producers wait for one.
    pub(in crate::gate) fn join(
        &mut self,
        moment: &mut Moment<'_>,
        lane: LaneId,
        call: &Call,
        reserve: impl FnOnce() -> Option<OwnedSemaphorePermit>,
    ) -> Result<(WaiterId, Option<OwnedSemaphorePermit>), Refusal> {
        let standing = self.standing(moment, lane, call.cost);
        let turned_away = match standing {
            Some(Standing::Hopeless(_)) => true,
            Some(Standing::NoNewCalls(_)) => !call.is_returning,
            Some(Standing::MayWait(_)) | None => false,
        };
        let is_brief = self.line.places == 0
            && self.waiting.len < BRIEF_PLACES
            && standing.is_none_or(|it| it.refusal().reason == Reason::Asking);
        if turned_away || (self.line.places == 0 && !is_brief) {
            return Err(self.with_forecast(moment, lane, call, standing).refusal());
        }

        let patience = call.deadline.map(|deadline| deadline.remaining());
        let patience = patience.into_iter().chain(self.line.longest_wait).min();
        let too_late =
            patience.is_some_and(|patience| self.forecast(moment, lane, call) > patience);
        let reserved = if too_late { None } else { reserve() };
        let has_place = match self.line.when_full {
            _ if too_late => false,
            _ if is_brief => true,
            WhenFull::Wait => reserved.is_some(),
            _ => self.waiting.len < self.line.places || self.evict_below(call.priority, moment),
        };
        if !has_place {
            let reason = if too_late { Reason::Deadline } else { Reason::LineFull };
            return Err(Refusal {
                reason,
                ..self.with_forecast(moment, lane, call, standing).refusal()
            });
        }

        let (waiting, since, tenant) = (&mut self.waiting, moment.now(), tenant_of(call));
        let id = waiting.waiters.vacant_key();
        let ticket = waiting.queue.ticket(call.priority, tenant, id);
        let deadline = patience.map(|patience| since + patience);
        let place = Place { ticket, lane, tenant, cost: call.cost };
        let status = Status::Absent;
        waiting.waiters.insert(Waiter {
            place,
            since,
            deadline,
            status,
            waker: None,
            runtime: None,
            is_brief,
        });
        waiting.set_status(id, Status::Queued);
        waiting.len += 1;
        waiting.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        if self.line.when_full == WhenFull::EvictLowest {
            waiting.evictable.insert(ticket);
        }
        self.lanes[lane].users += 1;
        Ok((id, reserved))
    }

    fn evict_below(&mut self, priority: Priority, moment: &mut Moment<'_>) -> bool {
        let last =
            self.waiting.evictable.last().filter(|ticket| ticket.priority > priority).copied();
        if let Some(ticket) = last {
            self.refuse(ticket.waiter, Refusal::new(Reason::Evicted), moment);
        }
        last.is_some()
    }

    /// Frees a waiter's place. Its entry stays until its future has been told.
    fn vacate(&mut self, id: WaiterId, refusal: Option<Refusal>) {
        let waiting = &mut self.waiting;
        waiting.set_status(id, refusal.map_or(Status::Absent, Status::Refused));
        let waiter = &mut waiting.waiters[id];
        waiting.len -= 1;
        waiting.queue.retire(&waiter.place, refusal.is_none());
        waiting.evictable.remove(&waiter.place.ticket);
        if let Some(deadline) = waiter.deadline {
            waiting.deadlines.remove(&(deadline, id));
        }
        if let Some(runtime) = waiter.runtime.take() {
            waiting.timers.leave(runtime);
        }
        if waiting.len == 0 {
            waiting.lapses.clear();
        }
        self.lanes[waiter.place.lane].users -= 1;
    }

    fn refuse(&mut self, id: WaiterId, refusal: Refusal, moment: &mut Moment<'_>) {
        self.vacate(id, Some(refusal));
        moment.afterwards().wake.extend(self.waiting.waiters[id].waker.take());
    }

    /// Removes a waiter whose future was dropped. The caller drops the waker, outside the lock.
    pub(in crate::gate) fn leave(&mut self, id: WaiterId) -> Option<Waker> {
        if !matches!(self.waiting.waiters[id].status, Status::Refused(_)) {
            self.vacate(id, Some(Refusal::new(Reason::Closed)));
        }
        self.waiting.waiters.remove(id).waker
    }

    pub(in crate::gate) fn close(&mut self, moment: &mut Moment<'_>) {
        self.closed = true;
        let waiters = self.waiting.waiters.iter();
        let in_line = waiters.filter(|(_, waiter)| !matches!(waiter.status, Status::Refused(_)));
        for id in in_line.map(|(id, _)| id).collect::<Vec<_>>() {
            self.refuse(id, Refusal::new(Reason::Closed), moment);
        }
    }

    /// Polls a waiter. `waker` is swapped for the old one, to be dropped outside the lock.
    pub(in crate::gate) fn claim(
        &mut self,
        moment: &mut Moment<'_>,
        id: WaiterId,
        waker: &mut Option<Waker>,
        runtime: Option<&Handle>,
    ) -> Option<Claim> {
        let Waiter { place, since, status, deadline, .. } = self.waiting.waiters[id];
        let now = moment.now();
        match status {
            Status::Refused(refusal) => {
                self.waiting.waiters.remove(id);
                return Some(Claim::Refused(refusal));
            }
            _ if deadline.is_some_and(|deadline| deadline <= now) => {
                *waker = self.leave(id);
                return Some(Claim::Refused(Refusal::new(Reason::Deadline)));
            }
            // A pause or an open breaker may have come since the grant.
            Status::Granted { .. } if self.fits_alone(moment, place.lane, place.cost) => {
                moment.waiting_since = Some(since);
                let pass = self.admit(moment, place.lane, place.cost, true);
                self.vacate(id, None);
                *waker = self.waiting.waiters.remove(id).waker;
                return Some(Claim::Admitted { pass, waited: now - since });
            }
            Status::Granted { .. } | Status::Absent => self.waiting.set_status(id, Status::Queued),
            Status::Queued => {}
        }
        let waiter = &mut self.waiting.waiters[id];
        std::mem::swap(&mut waiter.waker, waker);
        if let Some(runtime) = runtime.filter(|runtime| waiter.runtime != Some(runtime.id())) {
            self.waiting.timers.join(runtime);
            if let Some(previous) = waiter.runtime.replace(runtime.id()) {
                self.waiting.timers.leave(previous);
            }
        }
        None
    }

    /// Grants room to all who can have it, refuses those who never will, and sets the timer.
    #[cold]
    pub(in crate::gate) fn serve(&mut self, moment: &mut Moment<'_>) {
        let now = moment.now();
        self.waiting.queue.unpark_due(now);
        self.waiting.lend_on(now);
        self.refuse_due_before(now + Duration::from_nanos(1), None, moment);
        let mut global_wait = Wait::None;
        while global_wait == Wait::None
            && let Some(ticket) = self.waiting.queue.first()
        {
            global_wait = self.serve_first(moment, ticket.waiter);
        }

        let waiting = &mut self.waiting;
        let deadline = waiting.deadlines.first().map(|&(time, _)| time);
        let times = [global_wait.time(), waiting.queue.next_due(), waiting.lend_on(now), deadline];
        if let Some(time) = times.into_iter().flatten().min() {
            waiting.timers.set(time, now, &mut moment.afterwards().arm);
        }
    }

    /// Deals with the first waiter. Returns a wait if the global capacities hold it, and so all.
    fn serve_first(&mut self, moment: &mut Moment<'_>, id: WaiterId) -> Wait {
        let Waiter { place: Place { lane, cost, .. }, deadline, is_brief, .. } =
            self.waiting.waiters[id];
        let [in_lane, global] = self.waiting.granted(lane);
        let key = self.lanes[lane].key;
        let lane_wait = self.lanes[lane].capacities.check(moment, key, &(in_lane + cost));
        let global_wait = self.global.check(moment, Key::NONE, &(global + cost));
        let now = moment.now();
        if (lane_wait, global_wait) == (Wait::None, Wait::None) {
            self.waiting.set_status(id, Status::Granted { lapses: now + GRACE });
            moment.afterwards().wake.extend(self.waiting.waiters[id].waker.take());
            return Wait::None;
        }

        let is_final = |standing: &Standing| {
            matches!(standing, Standing::Hopeless(_))
                || (is_brief && standing.refusal().reason != Reason::Asking)
        };
        if let Some(standing) = self.standing(moment, lane, cost).filter(is_final) {
            self.refuse(id, standing.refusal(), moment);
            return Wait::None;
        }
        if !self.waiting.deadlines.is_empty() {
            let earliest = self.earliest(moment, lane, &cost.into());
            if deadline.is_some_and(|deadline| deadline < earliest) {
                self.refuse(id, Refusal::new(Reason::Deadline).with_wait(earliest - now), moment);
                return Wait::None;
            }
            if self.waiting.queue.has_one_lane() && self.waiting.granted.calls() == 0 {
                self.refuse_due_before(earliest, Some(earliest - now), moment);
            }
        }
        if lane_wait == Wait::None {
            return global_wait;
        }
        self.waiting.queue.park(lane, lane_wait.time());
        Wait::None
    }

    fn refuse_due_before(&mut self, time: Time, wait: Option<Duration>, moment: &mut Moment<'_>) {
        while let Some(&(_, id)) = self.waiting.deadlines.first().filter(|(due, _)| *due < time) {
            self.refuse(id, Refusal::new(Reason::Deadline).with_wait(wait), moment);
        }
    }
}
