use std::collections::VecDeque;
use std::time::Duration;

use tower_leeway_core::Time;

use crate::Quota;

/// Past this many entries, neighbours are merged under the later time. That bounds the log at
/// twice this, and can only delay a call, by at most this fraction of the period.
const EXACT_ENTRIES: u32 = 65_536;

/// An exact sliding window: a log of what was taken in the last period.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    limit: u64,
    period: Duration,
    log: VecDeque<Entry>,
    total: u64,
}

#[derive(Clone, Debug)]
struct Entry {
    taken_at: Time,
    /// The first call in this entry.
    serial: u64,
    amount: u64,
}

impl Window {
    pub(crate) fn new(quota: &Quota) -> Self {
        Self { limit: quota.limit, period: quota.period, log: VecDeque::new(), total: 0 }
    }

    pub(crate) fn resize(&mut self, quota: &Quota) {
        (self.limit, self.period) = (quota.limit, quota.period);
    }

    pub(crate) fn spent(&mut self, now: Time) -> u64 {
        while let Some(entry) = self.log.pop_front_if(|entry| entry.taken_at + self.period <= now) {
            self.total = self.total.saturating_sub(entry.amount);
        }
        self.total
    }

    pub(crate) fn fits_at(&mut self, now: Time, amount: u64) -> Time {
        let mut excess = self.spent(now).saturating_add(amount).saturating_sub(self.limit);
        if excess == 0 {
            return now;
        }
        let last_to_expire = self.log.iter().find(|entry| {
            excess = excess.saturating_sub(entry.amount);
            excess == 0
        });
        last_to_expire.map_or(now, |entry| entry.taken_at) + self.period
    }

    /// A lower bound on when many calls will all have fitted, without walking the log.
    pub(crate) fn all_fit_no_sooner_than(&mut self, now: Time, amount: u64) -> Time {
        let windows = self.spent(now).saturating_add(amount).saturating_sub(1) / self.limit.max(1);
        let start = self.log.front().map_or(now, |entry| entry.taken_at);
        now.max(start + self.period.saturating_mul(windows.try_into().unwrap_or(u32::MAX)))
    }

    pub(crate) fn take(&mut self, now: Time, serial: u64, amount: u64) {
        self.total = self.total.saturating_add(amount);
        let crowded = self.log.len() >= EXACT_ENTRIES as usize;
        let taken_at = if crowded { now + self.period / EXACT_ENTRIES } else { now };
        match self.log.back_mut() {
            Some(last) if now <= last.taken_at => last.amount = last.amount.saturating_add(amount),
            last => {
                let serial = last.map_or(serial, |last| serial.max(last.serial));
                self.log.push_back(Entry { taken_at, serial, amount });
            }
        }
    }

    /// Nothing comes back from a call that has left the window.
    pub(crate) fn give_back(&mut self, serial: u64, amount: u64) {
        let after = self.log.partition_point(|entry| entry.serial <= serial);
        if let Some(entry) = after.checked_sub(1).and_then(|index| self.log.get_mut(index)) {
            let amount = amount.min(entry.amount);
            entry.amount -= amount;
            self.total = self.total.saturating_sub(amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowded_log_stays_bounded_and_frees_nothing_early() {
        let (period, calls) = (Duration::from_secs(1), 400_000);
        let mut window = Window::new(&Quota::new(calls, period));
        (0..calls).for_each(|call| window.take(Time::from_nanos(2_000 * call), call, 1));
        assert!(window.log.len() <= 2 * EXACT_ENTRIES as usize);
        // Half of the calls were taken by then, and a merged entry holds eight.
        let left = window.spent(Time::from_nanos(calls * 1_000) + period);
        assert!((calls / 2 - 1..calls / 2 + 9).contains(&left), "{left}");
    }
}
