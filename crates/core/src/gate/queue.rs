//! The order of a line: by priority, then by turns between tenants, then by arrival.
//!
//! Waiters are grouped by lane. A lane that its own capacities hold back is parked, so it costs
//! nothing and blocks nobody; the others compete for the global capacities in ticket order.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::lanes::LaneId;
use crate::{Cost, Demand, Key, Priority, Time};

pub(super) type WaiterId = usize;

/// A place in the order. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    pub(super) priority: Priority,
    turn: u64,
    arrival: u64,
    pub(super) waiter: WaiterId,
}

/// What the queue knows of a waiter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) ticket: Ticket,
    pub(super) lane: LaneId,
    pub(super) tenant: Key,
    pub(super) cost: Cost,
}

#[derive(Clone, Copy)]
enum Parking {
    /// Listed in `ready` under this ticket.
    Ready(Ticket),
    /// Listed in `timed`.
    Until(Time),
    Unlisted,
}

struct LaneQueue {
    tickets: BTreeSet<Ticket>,
    queued: ByPriority,
    parking: Parking,
}

#[derive(Default)]
struct ByPriority([Demand; 3]);

impl ByPriority {
    fn at(&mut self, priority: Priority) -> &mut Demand {
        &mut self.0[priority as usize]
    }

    /// What surely goes before a newcomer. Its own priority counts only if nobody takes turns.
    fn ahead_of(&self, priority: Priority, one_tenant: bool) -> Demand {
        let ahead = &self.0[..priority as usize + usize::from(one_tenant)];
        ahead.iter().fold(Demand::default(), |sum, demand| sum + *demand)
    }
}

struct Tenant {
    last_turn: u64,
    waiting: usize,
}

#[derive(Default)]
pub(super) struct Queue {
    lanes: HashMap<LaneId, LaneQueue>,
    /// Lanes that are not parked, by their first ticket.
    ready: BTreeSet<(Ticket, LaneId)>,
    timed: BTreeSet<(Time, LaneId)>,
    tenants: [HashMap<Key, Tenant>; 3],
    /// The turn being served at each priority.
    turn: [u64; 3],
    arrivals: u64,
}

impl Queue {
    /// Gives a newcomer its ticket: one turn after its tenant's last, or the next to be served.
    pub(super) fn ticket(&mut self, priority: Priority, tenant: Key, waiter: WaiterId) -> Ticket {
        let level = priority as usize;
        let tenant =
            self.tenants[level].entry(tenant).or_insert(Tenant { last_turn: 0, waiting: 0 });
        tenant.last_turn = tenant.last_turn.max(self.turn[level]) + 1;
        tenant.waiting += 1;
        self.arrivals += 1;
        Ticket { priority, turn: tenant.last_turn, arrival: self.arrivals, waiter }
    }

    /// Ends a ticket's life, after it has been removed.
    pub(super) fn retire(&mut self, place: &Place, served: bool) {
        let level = place.ticket.priority as usize;
        if served {
            self.turn[level] = self.turn[level].max(place.ticket.turn);
        }
        if let Some(tenant) = self.tenants[level].get_mut(&place.tenant) {
            tenant.waiting -= 1;
            if tenant.waiting == 0 {
                self.tenants[level].remove(&place.tenant);
            }
        }
    }

    pub(super) fn insert(&mut self, place: &Place) {
        let lane = self.lanes.entry(place.lane).or_insert_with(|| LaneQueue {
            tickets: BTreeSet::new(),
            queued: ByPriority::default(),
            parking: Parking::Unlisted,
        });
        lane.tickets.insert(place.ticket);
        *lane.queued.at(place.ticket.priority) += place.cost;
        if lane.tickets.first() == Some(&place.ticket) {
            self.unpark(place.lane);
        }
    }

    pub(super) fn remove(&mut self, place: &Place) {
        let Some(lane) = self.lanes.get_mut(&place.lane) else { return };
        let was_first = lane.tickets.first() == Some(&place.ticket);
        lane.tickets.remove(&place.ticket);
        *lane.queued.at(place.ticket.priority) -= place.cost;
        if was_first {
            self.unpark(place.lane);
        }
    }

    /// The first waiter of any lane that is not parked.
    pub(super) fn first(&self) -> Option<Ticket> {
        self.ready.first().map(|&(ticket, _)| ticket)
    }

    /// Whether a newcomer must queue behind someone.
    pub(super) fn has_ahead(&self, lane: LaneId, priority: Priority) -> bool {
        let in_lane = self.lanes.get(&lane).and_then(|lane| lane.tickets.first().copied());
        in_lane.into_iter().chain(self.first()).any(|ticket| ticket.priority <= priority)
    }

    /// What surely goes before a newcomer. Other lanes may yet be held by their own capacities.
    pub(super) fn demand_ahead(&self, lane: LaneId, priority: Priority, tenant: Key) -> Demand {
        let tenants = &self.tenants[priority as usize];
        let one_tenant = tenants.len() == 1 && tenants.contains_key(&tenant);
        let ahead = |lane: &LaneQueue| lane.queued.ahead_of(priority, one_tenant);
        self.lanes.get(&lane).map_or_default(ahead)
    }

    pub(super) fn has_one_lane(&self) -> bool {
        self.lanes.len() == 1
    }

    /// Sets a lane aside until `time`, or until [`unpark`](Self::unpark).
    pub(super) fn park(&mut self, lane: LaneId, time: Option<Time>) {
        self.relist(lane, |_| time.map_or(Parking::Unlisted, Parking::Until));
    }

    pub(super) fn unpark(&mut self, lane: LaneId) {
        self.relist(lane, Parking::Ready);
    }

    pub(super) fn unpark_due(&mut self, now: Time) {
        while let Some(&(_, lane)) = self.timed.first().filter(|(time, _)| *time <= now) {
            self.unpark(lane);
        }
    }

    pub(super) fn unpark_all(&mut self) {
        for lane in self.lanes.keys().copied().collect::<Vec<_>>() {
            self.unpark(lane);
        }
    }

    pub(super) fn next_due(&self) -> Option<Time> {
        self.timed.first().map(|&(time, _)| time)
    }

    fn relist(&mut self, id: LaneId, parking: impl FnOnce(Ticket) -> Parking) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        match lane.parking {
            Parking::Ready(ticket) => self.ready.remove(&(ticket, id)),
            Parking::Until(time) => self.timed.remove(&(time, id)),
            Parking::Unlisted => false,
        };
        let Some(&first) = lane.tickets.first() else {
            self.lanes.remove(&id);
            return;
        };
        lane.parking = parking(first);
        match lane.parking {
            Parking::Ready(ticket) => self.ready.insert((ticket, id)),
            Parking::Until(time) => self.timed.insert((time, id)),
            Parking::Unlisted => false,
        };
    }
}
