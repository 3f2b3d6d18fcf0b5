use std::time::Duration;

use tower_leeway_core::{
    Admission, Capacity, Cost, Demand, Ending, Moment, Needs, Reason, Refusal, Standing, Time,
    Unit, Wait,
};

use crate::Quota;
use crate::bucket::Bucket;
use crate::quota::Shape;
use crate::window::Window;

/// Timers fire a millisecond or two late. A bucket charges a waiter as of up to this long ago,
/// or even pacing would lose that much on every call.
const TIMER_SLACK: Duration = Duration::from_millis(5);

/// One [`Quota`] as a capacity, for a gate of your own.
#[derive(Clone, Debug)]
pub struct QuotaLimiter {
    quota: Quota,
    meter: Meter,
    last_serial: u64,
}

#[derive(Clone, Debug)]
enum Meter {
    Bucket(Bucket),
    Window(Window),
}

/// Where a quota stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuotaState {
    /// The quota.
    pub quota: Quota,
    /// How much could be taken now.
    pub remaining: u64,
}

impl QuotaLimiter {
    /// A limiter with nothing spent.
    pub fn new(quota: Quota) -> Self {
        let meter = match quota.shape {
            Shape::Bucket { .. } => Meter::Bucket(Bucket::new(&quota)),
            Shape::SlidingWindow => Meter::Window(Window::new(&quota)),
        };
        Self { quota, meter, last_serial: 0 }
    }

    pub(crate) fn quota(&self) -> Quota {
        self.quota
    }

    pub(crate) fn state(&mut self, now: Time) -> QuotaState {
        QuotaState {
            quota: self.quota,
            remaining: self.quota.size().saturating_sub(self.spent(now)),
        }
    }

    pub(crate) fn replace(&mut self, quota: Quota, now: Time) {
        if let (Meter::Window(window), Shape::SlidingWindow) = (&mut self.meter, quota.shape) {
            window.resize(&quota);
            self.quota = quota;
        } else if quota != self.quota {
            // A smaller bucket starts empty at worst, and not in debt.
            let spent = self.spent(now).min(quota.size());
            *self = Self { last_serial: self.last_serial, ..Self::new(quota) };
            self.take(now, spent);
        }
    }

    fn spent(&mut self, now: Time) -> u64 {
        match &mut self.meter {
            Meter::Bucket(bucket) => bucket.spent(now),
            Meter::Window(window) => window.spent(now),
        }
    }

    #[inline]
    fn fits_at(&mut self, now: Time, amount: u64) -> Time {
        match &mut self.meter {
            Meter::Bucket(bucket) => bucket.fits_at(now, amount),
            Meter::Window(window) => window.fits_at(now, amount),
        }
    }

    #[inline]
    fn take(&mut self, time: Time, amount: u64) {
        match &mut self.meter {
            Meter::Bucket(bucket) => bucket.take(time, amount),
            Meter::Window(window) => window.take(time, self.last_serial, amount),
        }
    }
}

impl Capacity for QuotaLimiter {
    fn needs(&self) -> Needs {
        if self.quota.unit == Unit::Requests { Needs::TIME } else { Needs::TIME | Needs::ENDINGS }
    }

    fn check(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Wait {
        let now = moment.now();
        Wait::until(self.fits_at(now, self.quota.amount(demand)), now)
    }

    fn earliest(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Time {
        let (amount, has_cap) = (self.quota.amount(demand), self.quota.output_in(demand) > 0);
        match &mut self.meter {
            // Most of an output cap usually comes back, so no forecast from it is sure.
            _ if has_cap => Time::ZERO,
            Meter::Window(window) if demand.calls() > 1 => {
                window.all_fit_no_sooner_than(moment.now(), amount)
            }
            _ => self.fits_at(moment.now(), amount),
        }
    }

    fn standing(&mut self, moment: &mut Moment<'_>, cost: Cost) -> Standing {
        if let Some(refusal) = self.quota.too_large(cost) {
            return Standing::Hopeless(refusal);
        }
        let Quota { limit, period, .. } = self.quota;
        let (cost, now) = (self.quota.amount(&cost.into()), moment.now());
        let wait = self.fits_at(now, cost) - now;
        Standing::MayWait(
            Refusal::new(Reason::RateLimited).with_wait(wait).with_quota(limit, period),
        )
    }

    fn charge(&mut self, moment: &mut Moment<'_>, call: &Admission) {
        let time = match (&self.meter, moment.waiting_since()) {
            (Meter::Bucket(_), Some(since)) => since.max(moment.now() - TIMER_SLACK),
            _ => moment.now(),
        };
        self.last_serial = call.serial;
        self.take(time, self.quota.amount(&call.cost.into()));
    }

    fn finished(&mut self, moment: &mut Moment<'_>, call: &Admission, ending: &Ending) {
        let Some(used) = ending.used(self.quota.unit) else { return };
        let charged = self.quota.amount(&call.cost.into());
        match &mut self.meter {
            // One absurd report must not put the quota in debt for longer than a refill.
            _ if used > charged => self.take(moment.now(), (used - charged).min(self.quota.size())),
            Meter::Bucket(bucket) => bucket.give_back(charged - used),
            Meter::Window(window) => window.give_back(call.serial, charged - used),
        }
    }

    fn is_at_rest(&mut self, moment: &mut Moment<'_>) -> bool {
        self.spent(moment.now()) == 0
    }
}
