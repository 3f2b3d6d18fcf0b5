use tower_leeway_core::{
    Admission, Capacity, Cost, Demand, Ending, Moment, Needs, Outcome, Reading, Reason, Refusal,
    Standing, Wait,
};

use crate::adaptive::{Adaptive, Search};

/// A concurrency limit as a capacity, for a gate of your own.
/// Make one from a number or from [`Adaptive`].
#[derive(Clone, Debug)]
pub struct Slots {
    in_use: usize,
    limit: Limit,
}

#[derive(Clone, Debug)]
enum Limit {
    Fixed(usize),
    Adaptive(Box<Search>),
}

/// Where a concurrency limit stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotsState {
    /// How many calls may be in flight just now.
    pub limit: usize,
    /// How many are.
    pub in_use: usize,
}

impl Slots {
    /// Where it stands.
    #[inline]
    pub fn state(&self) -> SlotsState {
        let limit = match &self.limit {
            Limit::Fixed(limit) => *limit,
            Limit::Adaptive(search) => search.limit(),
        };
        SlotsState { limit, in_use: self.in_use }
    }

    /// Its limit, unless that is adaptive.
    pub fn fixed_limit(&self) -> Option<usize> {
        matches!(self.limit, Limit::Fixed(_)).then(|| self.state().limit)
    }

    pub(crate) fn set_limit(&mut self, limit: usize) {
        match &mut self.limit {
            Limit::Fixed(fixed) => *fixed = limit,
            Limit::Adaptive(search) => search.set_most(limit),
        }
    }
}

impl From<usize> for Slots {
    fn from(limit: usize) -> Self {
        Self { in_use: 0, limit: Limit::Fixed(limit) }
    }
}

impl From<Adaptive> for Slots {
    fn from(bounds: Adaptive) -> Self {
        Self { in_use: 0, limit: Limit::Adaptive(Box::new(Search::new(bounds))) }
    }
}

impl Capacity for Slots {
    fn needs(&self) -> Needs {
        match self.limit {
            Limit::Fixed(_) => Needs::ENDINGS,
            Limit::Adaptive(_) => Needs::ANSWERS | Needs::TIME,
        }
    }

    fn check(&mut self, _: &mut Moment<'_>, demand: &Demand) -> Wait {
        let free = self.state().limit.saturating_sub(self.in_use);
        if demand.calls() <= free as u64 { Wait::None } else { Wait::Release }
    }

    fn standing(&mut self, _: &mut Moment<'_>, _: Cost) -> Standing {
        Standing::MayWait(Refusal::new(Reason::Busy))
    }

    fn charge(&mut self, _: &mut Moment<'_>, call: &Admission) {
        self.in_use += 1;
        if let Limit::Adaptive(search) = &mut self.limit {
            search.admitted(call, self.in_use);
        }
    }

    fn answered(
        &mut self,
        moment: &mut Moment<'_>,
        call: &Admission,
        outcome: &Outcome,
        _: &Reading<'_>,
    ) {
        if let Limit::Adaptive(search) = &mut self.limit {
            search.answered(moment.now(), call, Some(outcome.verdict), self.in_use);
        }
    }

    fn finished(&mut self, moment: &mut Moment<'_>, call: &Admission, ending: &Ending) {
        if let Limit::Adaptive(search) = &mut self.limit
            && ending.answer.is_none()
        {
            search.answered(moment.now(), call, ending.verdict, self.in_use);
        }
        self.in_use -= 1;
    }

    fn is_at_rest(&mut self, _: &mut Moment<'_>) -> bool {
        true
    }
}
