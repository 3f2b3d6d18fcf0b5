use tower_leeway_core::{
    Admission, Capacity, Cost, Demand, Ending, Moment, Needs, Reason, Refusal, Standing, Time, Wait,
};

use crate::{Quota, QuotaLimiter};

/// Quotas that can be added and removed while in use, as one capacity for a gate of your own.
#[derive(Clone, Debug, Default)]
pub struct QuotaSet(Vec<QuotaLimiter>);

impl QuotaSet {
    /// Replaces the quotas. What was spent of one with the same unit and period stays spent.
    pub fn replace(&mut self, quotas: &[Quota], now: Time) {
        let mut old = std::mem::take(&mut self.0);
        for &quota in quotas {
            let kind = |quota: Quota| (quota.unit, quota.period);
            let same = old.iter().position(|limiter| kind(limiter.quota()) == kind(quota));
            let limiter = same.map_or_else(|| QuotaLimiter::new(quota), |index| old.remove(index));
            self.0.push_mut(limiter).replace(quota, now);
        }
    }
}

impl Capacity for QuotaSet {
    fn needs(&self) -> Needs {
        Needs::ENDINGS
    }

    fn check(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Wait {
        self.0.iter_mut().map(|limiter| limiter.check(moment, demand)).fold(Wait::None, Wait::max)
    }

    fn earliest(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Time {
        self.0
            .iter_mut()
            .map(|limiter| limiter.earliest(moment, demand))
            .fold(Time::ZERO, Time::max)
    }

    fn standing(&mut self, moment: &mut Moment<'_>, cost: Cost) -> Standing {
        let standings = self.0.iter_mut().map(|limiter| limiter.standing(moment, cost));
        standings
            .max_by_key(Standing::gravity)
            .unwrap_or(Standing::MayWait(Refusal::new(Reason::RateLimited)))
    }

    fn charge(&mut self, moment: &mut Moment<'_>, call: &Admission) {
        self.0.iter_mut().for_each(|limiter| limiter.charge(moment, call));
    }

    fn finished(&mut self, moment: &mut Moment<'_>, call: &Admission, ending: &Ending) {
        self.0.iter_mut().for_each(|limiter| limiter.finished(moment, call, ending));
    }

    fn is_at_rest(&mut self, moment: &mut Moment<'_>) -> bool {
        self.0.iter_mut().all(|limiter| limiter.is_at_rest(moment))
    }
}
