use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use tower_leeway_core::{
    Admission, Capacity, Cost, Demand, Failure, Key, Moment, Needs, Outcome, Reading, Reason,
    Refusal, Standing, Time, Verdict, Wait,
};

use crate::Fleet;
use crate::wire::{duration, millis};

/// A longer pause may be a mistake, so each process is left to find it out after `DOUBTFUL`.
const LONGEST: Duration = Duration::from_secs(3_660);
const DOUBTFUL: Duration = Duration::from_secs(60);

/// The pauses that a process knows of.
#[derive(Debug, Default)]
pub(crate) struct Pauses {
    until: HashMap<u64, Instant>,
    /// Each with when it was asked for.
    untold: HashMap<u64, Instant>,
}

impl Pauses {
    fn extend(&mut self, id: u64, until: Instant) {
        let known = self.until.entry(id).or_insert(until);
        *known = until.max(*known);
    }

    /// Those that the server has not been told of, and what is left of each.
    pub(crate) fn report(&mut self, now: Instant) -> Vec<(String, f64)> {
        self.until.retain(|_, until| now < *until);
        self.untold.retain(|id, _| self.until.contains_key(id));
        let left = |id| Some((id, millis(*self.until.get(id)? - now)));
        self.untold.keys().filter_map(left).map(|(id, left)| (id.to_string(), left)).collect()
    }

    /// Takes in the answer to a report that was made at `sent`.
    pub(crate) fn hear(&mut self, pauses: &[(String, f64)], sent: Instant, now: Instant) {
        self.untold.retain(|_, asked| *asked >= sent);
        for (id, left) in pauses.iter().filter_map(|(id, left)| Some((id.parse().ok()?, *left))) {
            self.extend(id, now + duration(left));
        }
    }
}

/// A capacity that holds calls back while any process of a [`Fleet`] has been told to wait, as by
/// `Retry-After`. Among a gate's per-key capacities, each key has its own.
#[derive(Clone, Debug)]
pub struct SharedPause {
    pub(crate) fleet: Fleet,
    pub(crate) name: Key,
}

impl SharedPause {
    fn left(&self, moment: &Moment<'_>) -> Duration {
        let until =
            self.fleet.0.pauses.read().until.get(&self.name.and(moment.key()).into()).copied();
        until.map_or(Duration::ZERO, |until| until - Instant::now())
    }
}

impl Capacity for SharedPause {
    fn needs(&self) -> Needs {
        Needs::ANSWERS
    }

    fn check(&mut self, moment: &mut Moment<'_>, _: &Demand) -> Wait {
        match self.left(moment) {
            Duration::ZERO => Wait::None,
            left => Wait::Until(moment.now() + left),
        }
    }

    fn earliest(&mut self, moment: &mut Moment<'_>, _: &Demand) -> Time {
        moment.now() + self.left(moment)
    }

    fn standing(&mut self, moment: &mut Moment<'_>, _: Cost) -> Standing {
        Standing::MayWait(Refusal::new(Reason::Paused).with_wait(self.left(moment)))
    }

    fn charge(&mut self, _: &mut Moment<'_>, _: &Admission) {}

    fn answered(
        &mut self,
        moment: &mut Moment<'_>,
        _: &Admission,
        outcome: &Outcome,
        _: &Reading<'_>,
    ) {
        let asks =
            matches!(outcome.verdict, Verdict::Throttled | Verdict::Failed(Failure::TurnedAway));
        let Some(wait) = outcome.wait.filter(|wait| asks && !wait.is_zero()) else { return };
        let until = Instant::now() + if wait > LONGEST { DOUBTFUL } else { wait };
        let (id, pauses) = (self.name.and(moment.key()).into(), &mut *self.fleet.0.pauses.write());
        pauses.extend(id, until);
        pauses.untold.insert(id, Instant::now());
        self.fleet.0.urgent.notify_one();
    }

    fn is_at_rest(&mut self, _: &mut Moment<'_>) -> bool {
        true
    }
}
