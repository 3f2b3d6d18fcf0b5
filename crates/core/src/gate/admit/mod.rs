//! Everything under a gate's lock. This file admits and releases; `waiting` runs the line.

mod waiting;

pub(super) use self::waiting::Claim;
use self::waiting::Waiting;
use super::lanes::{Capacities, LaneId, Lanes, graver};
use super::{GateState, Line, Share};
use crate::{
    Admission, Call, Capacity, Cost, Demand, Ending, Key, Moment, Outcome, Reading, Reason,
    Refusal, Standing,
};

type Visit<'a> = &'a mut dyn FnMut(&mut dyn Capacity, &mut Moment<'_>);

pub(super) struct State {
    global: Capacities,
    lanes: Lanes,
    last_serial: u64,
    in_flight: usize,
    closed: bool,
    line: Line,
    waiting: Waiting,
}

/// An admission, and where it was made.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub(super) lane: LaneId,
    pub(super) admission: Admission,
}

impl State {
    pub(super) fn new(global: Capacities, lanes: Lanes, line: Line) -> Self {
        let waiting = Waiting::default();
        Self { global, lanes, last_serial: 0, in_flight: 0, closed: false, line, waiting }
    }

    #[inline]
    pub(super) fn lane(&mut self, moment: &mut Moment<'_>, key: Key) -> Result<LaneId, Refusal> {
        if self.closed {
            return Err(Refusal::new(Reason::Closed));
        }
        let lane = self.lanes.find(key).or_else(|| self.lanes.open(moment, key));
        lane.ok_or(Refusal::new(Reason::TooManyKeys))
    }

    /// Whether a newcomer may go now: nobody is ahead of it, and it fits beside the grants.
    #[inline]
    pub(super) fn has_room(&mut self, moment: &mut Moment<'_>, lane: LaneId, call: &Call) -> bool {
        if self.has_line() {
            self.has_room_beside_line(moment, lane, call)
        } else {
            self.fits_alone(moment, lane, call.cost)
        }
    }

    #[inline]
    fn fits_alone(&mut self, moment: &mut Moment<'_>, lane: LaneId, cost: Cost) -> bool {
        let demand = cost.into();
        self.fits(moment, lane, [&demand; 2])
    }

    #[inline(never)]
    fn has_room_beside_line(&mut self, moment: &mut Moment<'_>, lane: LaneId, call: &Call) -> bool {
        let [in_lane, global] = self.waiting.granted(lane);
        !self.waiting.has_ahead(lane, call.priority)
            && self.fits(moment, lane, [&(in_lane + call.cost), &(global + call.cost)])
    }

    #[inline]
    fn fits(
        &mut self,
        moment: &mut Moment<'_>,
        lane: LaneId,
        [in_lane, global]: [&Demand; 2],
    ) -> bool {
        let lane = &mut self.lanes[lane];
        lane.capacities.fits(moment, lane.key, in_lane)
            && self.global.fits(moment, Key::NONE, global)
    }

    #[inline]
    fn each(
        &mut self,
        moment: &mut Moment<'_>,
        lane: LaneId,
        mut visit: impl FnMut(&mut dyn Capacity, &mut Moment<'_>),
    ) {
        self.global.each(moment, Key::NONE, &mut visit);
        let lane = &mut self.lanes[lane];
        lane.capacities.each(moment, lane.key, visit);
    }

    /// Charges a call. Unless it is to `hold` it, the gate hears no more of it.
    #[inline]
    pub(super) fn admit(
        &mut self,
        moment: &mut Moment<'_>,
        lane: LaneId,
        cost: Cost,
        hold: bool,
    ) -> Pass {
        self.last_serial += 1;
        let admission = Admission { serial: self.last_serial, at: moment.time_if_read(), cost };
        self.each(moment, lane, |capacity, moment| capacity.charge(moment, &admission));
        self.in_flight += usize::from(hold);
        self.lanes[lane].users += usize::from(hold);
        Pass { lane, admission }
    }

    #[inline]
    pub(super) fn key(&self, pass: &Pass) -> Key {
        self.lanes[pass.lane].key
    }

    /// The lane in which a call has room now, or else what is in its way.
    pub(super) fn room(
        &mut self,
        moment: &mut Moment<'_>,
        call: &Call,
    ) -> Result<LaneId, Standing> {
        moment.now();
        let lane = self.lane(moment, call.key).map_err(Standing::Hopeless)?;
        if self.has_room(moment, lane, call) {
            return Ok(lane);
        }
        let standing = self.standing(moment, lane, call.cost);
        Err(self.with_forecast(moment, lane, call, standing))
    }

    pub(super) fn set_places(&mut self, places: usize) {
        self.line.places = places;
    }

    fn standing(&mut self, moment: &mut Moment<'_>, lane: LaneId, cost: Cost) -> Option<Standing> {
        let lane = &mut self.lanes[lane];
        let of_lane = lane.capacities.standing(moment, lane.key, cost);
        graver(of_lane, self.global.standing(moment, Key::NONE, cost))
    }

    pub(super) fn answered(
        &mut self,
        moment: &mut Moment<'_>,
        pass: &Pass,
        outcome: &Outcome,
        reading: &Reading<'_>,
    ) {
        self.each(moment, pass.lane, |capacity, moment| {
            capacity.answered(moment, &pass.admission, outcome, reading);
        });
        self.lane_changed(pass.lane);
    }

    #[inline]
    pub(super) fn finished(&mut self, moment: &mut Moment<'_>, pass: &Pass, ending: &Ending) {
        self.in_flight -= 1;
        self.lanes[pass.lane].users -= 1;
        self.each(moment, pass.lane, |capacity, moment| {
            capacity.finished(moment, &pass.admission, ending);
        });
        self.lane_changed(pass.lane);
    }

    pub(super) fn key_changed(&mut self, key: Key) {
        self.lanes.find(key).into_iter().for_each(|lane| self.lane_changed(lane));
    }

    pub(super) fn update(&mut self, share: Share, moment: &mut Moment<'_>, change: Visit<'_>) {
        match share {
            Share::Global => self.global.each(moment, Key::NONE, change),
            Share::PerKey => self.lanes.each(moment, change),
        }
        self.waiting.unpark_all();
    }

    pub(super) fn inspect(&mut self, key: Key, moment: &mut Moment<'_>, visit: Visit<'_>) {
        self.global.each(moment, Key::NONE, &mut *visit);
        match self.lanes.find(key) {
            Some(lane) => self.lanes[lane].capacities.each(moment, key, visit),
            None => self.lanes.fresh(key).capacities.each(moment, key, visit),
        }
    }

    pub(super) fn counts(&self) -> GateState {
        let keys = self.lanes.keys().len();
        GateState { waiting: self.waiting.len(), in_flight: self.in_flight, keys }
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.lanes.keys().collect()
    }
}
