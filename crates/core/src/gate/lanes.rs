//! The table of keys. Each key has a lane, which holds its own capacities.

use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::builder::Pattern;
use crate::{Capacity, Cost, Demand, Key, Moment, Standing, Time, Wait};

/// How many lanes a new key may look at for one to replace. It bounds the time under the lock.
const EVICTION_SCAN: usize = 64;

/// Capacities that are asked together.
pub(super) struct Capacities(SmallVec<Box<dyn Capacity>, 2>);

impl Capacities {
    pub(super) fn new(capacities: impl Iterator<Item = Box<dyn Capacity>>) -> Self {
        Self(capacities.collect())
    }

    #[inline]
    pub(super) fn each(
        &mut self,
        moment: &mut Moment<'_>,
        key: Key,
        mut visit: impl FnMut(&mut dyn Capacity, &mut Moment<'_>),
    ) {
        moment.key = key;
        for capacity in &mut self.0 {
            visit(&mut **capacity, moment);
        }
    }

    #[inline]
    pub(super) fn fits(&mut self, moment: &mut Moment<'_>, key: Key, demand: &Demand) -> bool {
        moment.key = key;
        self.0.iter_mut().all(|capacity| matches!(capacity.check(moment, demand), Wait::None))
    }

    pub(super) fn check(&mut self, moment: &mut Moment<'_>, key: Key, demand: &Demand) -> Wait {
        let mut wait = Wait::None;
        self.each(moment, key, |capacity, moment| wait = wait.max(capacity.check(moment, demand)));
        wait
    }

    pub(super) fn earliest(&mut self, moment: &mut Moment<'_>, key: Key, demand: &Demand) -> Time {
        let mut time = Time::ZERO;
        self.each(moment, key, |capacity, moment| {
            time = time.max(capacity.earliest(moment, demand))
        });
        time
    }

    /// The gravest standing among the capacities that `cost` does not fit.
    pub(super) fn standing(
        &mut self,
        moment: &mut Moment<'_>,
        key: Key,
        cost: Cost,
    ) -> Option<Standing> {
        let mut gravest = None;
        self.each(moment, key, |capacity, moment| {
            if capacity.check(moment, &cost.into()) != Wait::None {
                gravest = graver(gravest, Some(capacity.standing(moment, cost)));
            }
        });
        gravest
    }
}

pub(super) fn graver(a: Option<Standing>, b: Option<Standing>) -> Option<Standing> {
    a.into_iter().chain(b).max_by_key(Standing::gravity)
}

pub(super) type LaneId = usize;

pub(super) struct Lane {
    pub(super) key: Key,
    pub(super) capacities: Capacities,
    /// Waiters and permits that point here. A lane in use is never replaced.
    pub(super) users: usize,
}

pub(super) struct Lanes {
    lanes: Vec<Lane>,
    by_key: HashMap<Key, LaneId>,
    patterns: Vec<Box<dyn Pattern>>,
    max: usize,
    /// Where the search for a lane to replace goes on from.
    hand: LaneId,
}

impl Lanes {
    pub(super) fn new(patterns: Vec<Box<dyn Pattern>>, max: usize) -> Self {
        let mut lanes =
            Self { lanes: Vec::new(), by_key: HashMap::default(), patterns, max, hand: 0 };
        if lanes.patterns.is_empty() {
            lanes.lanes.push(lanes.fresh(Key::NONE));
        }
        lanes
    }

    pub(super) fn fresh(&self, key: Key) -> Lane {
        let capacities = Capacities::new(self.patterns.iter().map(|pattern| pattern.copy()));
        Lane { key, capacities, users: 0 }
    }

    #[inline]
    pub(super) fn find(&self, key: Key) -> Option<LaneId> {
        // With nothing kept per key, all keys share one lane. Most other gates see one key only.
        if self.patterns.is_empty() || self.lanes.first().is_some_and(|lane| lane.key == key) {
            return Some(0);
        }
        self.by_key.get(&key).copied()
    }

    /// Makes a lane for a new key, unless the table is full of keys that cannot be forgotten.
    #[cold]
    pub(super) fn open(&mut self, moment: &mut Moment<'_>, key: Key) -> Option<LaneId> {
        let id = if self.lanes.len() < self.max {
            self.lanes.push(self.fresh(key));
            self.lanes.len() - 1
        } else {
            let id = self.find_at_rest(moment)?;
            self.by_key.remove(&self.lanes[id].key);
            self.lanes[id] = self.fresh(key);
            id
        };
        self.by_key.insert(key, id);
        Some(id)
    }

    fn find_at_rest(&mut self, moment: &mut Moment<'_>) -> Option<LaneId> {
        (0..EVICTION_SCAN.min(self.lanes.len())).find_map(|_| {
            let id = self.hand;
            self.hand = (id + 1) % self.lanes.len();
            let lane = &mut self.lanes[id];
            let mut at_rest = lane.users == 0;
            lane.capacities.each(moment, lane.key, |capacity, moment| {
                at_rest = at_rest && capacity.is_at_rest(moment);
            });
            at_rest.then_some(id)
        })
    }

    /// Visits the capacities of every key, and those that new keys start from.
    pub(super) fn each(
        &mut self,
        moment: &mut Moment<'_>,
        visit: &mut dyn FnMut(&mut dyn Capacity, &mut Moment<'_>),
    ) {
        moment.key = Key::NONE;
        for pattern in &mut self.patterns {
            visit(&mut **pattern, moment);
        }
        for lane in &mut self.lanes {
            lane.capacities.each(moment, lane.key, &mut *visit);
        }
    }

    pub(super) fn keys(&self) -> impl ExactSizeIterator<Item = Key> {
        self.by_key.keys().copied()
    }
}

impl Index<LaneId> for Lanes {
    type Output = Lane;

    #[inline]
    fn index(&self, id: LaneId) -> &Lane {
        &self.lanes[id]
    }
}

impl IndexMut<LaneId> for Lanes {
    #[inline]
    fn index_mut(&mut self, id: LaneId) -> &mut Lane {
        &mut self.lanes[id]
    }
}
