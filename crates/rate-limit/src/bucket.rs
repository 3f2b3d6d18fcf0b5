use std::time::Duration;

use tower_leeway_core::Time;

use crate::Quota;

/// A token bucket in exact integers. One unit of the quota is as many parts as its period has
/// nanoseconds, so that `limit` parts drain each nanosecond and nothing is rounded.
#[derive(Clone, Debug)]
pub(crate) struct Bucket {
    parts_per_unit: u64,
    parts_per_nano: u64,
    size: u128,
    spent: u128,
    spent_at: Time,
}

impl Bucket {
    pub(crate) fn new(quota: &Quota) -> Self {
        let parts_per_unit = (Time::ZERO + quota.period).as_nanos();
        let size = u128::from(quota.size()) * u128::from(parts_per_unit);
        Self { parts_per_unit, parts_per_nano: quota.limit, size, spent: 0, spent_at: Time::ZERO }
    }

    #[inline]
    fn parts(&self, amount: u64) -> u128 {
        u128::from(amount) * u128::from(self.parts_per_unit)
    }

    #[inline]
    fn spent_parts(&self, now: Time) -> u128 {
        let elapsed = now.as_nanos().saturating_sub(self.spent_at.as_nanos());
        self.spent.saturating_sub(u128::from(elapsed) * u128::from(self.parts_per_nano))
    }

    fn time_to_drain(&self, parts: u128) -> Duration {
        let nanos = if self.parts_per_nano == 0 {
            u128::MAX
        } else {
            parts.div_ceil(self.parts_per_nano.into())
        };
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }

    pub(crate) fn spent(&self, now: Time) -> u64 {
        self.spent_parts(now).div_ceil(self.parts_per_unit.into()).try_into().unwrap_or(u64::MAX)
    }

    #[inline]
    pub(crate) fn fits_at(&self, now: Time, amount: u64) -> Time {
        match self.spent_parts(now).saturating_add(self.parts(amount)).checked_sub(self.size) {
            None | Some(0) => now,
            Some(excess) => now + self.time_to_drain(excess),
        }
    }

    #[inline]
    pub(crate) fn take(&mut self, time: Time, amount: u64) {
        self.spent = self.spent_parts(time).saturating_add(self.parts(amount));
        self.spent_at = self.spent_at.max(time);
    }

    pub(crate) fn give_back(&mut self, amount: u64) {
        self.spent = self.spent.saturating_sub(self.parts(amount));
    }
}
