//! When a budget has room for calls.

use tower_leeway_core::{Refill, Unit};

use super::{DEFAULT_PAUSE, Openings, Tracker, Traffic};
use crate::ledger::{Amounts, Seconds};

const LARGEST_RESERVE: f64 = 0.3;
/// While only the reserve is left, one call goes in the time that this many would.
const SCOUT_EVERY: f64 = 8.0;

impl Tracker {
    /// When calls with these amounts fit, or `None` if only an answer can tell.
    pub(crate) fn fits_at(
        &self,
        now: Seconds,
        amounts: &Amounts,
        calls: u64,
        traffic: &Traffic,
    ) -> Option<Seconds> {
        let price = self.price(amounts);
        let [fixed, per_unconfirmed, per_second] = self.reserve;
        let age = (self.last_sent - self.anchor.1).max(0.0);
        let reserve = (fixed + per_second * age).min(LARGEST_RESERVE * self.limit)
            + per_unconfirmed * self.unconfirmed;
        // Output is charged as it is produced, and calls in flight are halfway on average.
        let needed = price + reserve + self.owed_per_call * traffic.in_flight as f64 / 2.0;
        if self.is_windowed() {
            return self.fits_in_window_at(now, price, needed, calls, traffic);
        }
        // Our price is an estimate, so a call that seems too large is tried on a full budget.
        let needed = if calls == 1 && (traffic.in_flight == 0 || price > self.limit) {
            needed.min(self.limit)
        } else {
            needed
        };
        let time_of = |level: f64| now + (level - self.level(now)) / self.safe_drift();
        let mut refilled = time_of(needed);
        if calls == 1 {
            // Only a reading can shrink the reserve, so now and then a call may go from it.
            let interval =
                (SCOUT_EVERY * (price + self.owed_per_call) / self.usual_rate()).max(0.1);
            let room = (needed - reserve + price).min(self.limit) + self.step / 2.0;
            refilled = refilled.min(time_of(room).max(self.last_sent + interval));
        }
        let knows_nothing =
            self.schedule.is_guess && !self.limit_is_stated && traffic.in_flight == 0 && calls == 1;
        Some(if knows_nothing {
            refilled.min(self.last_read.max(self.last_sent) + DEFAULT_PAUSE)
        } else {
            refilled
        })
    }

    fn fits_in_window_at(
        &self,
        now: Seconds,
        price: f64,
        needed: f64,
        calls: u64,
        traffic: &Traffic,
    ) -> Option<Seconds> {
        if let Some(opened) = self.opened_at {
            let is_first = self.last_sent < opened && calls == 1;
            match self.openings {
                _ if is_first
                    || (traffic.in_flight == 0
                        && calls == 1
                        && self.openings != Openings::Whole) =>
                {
                    return Some(now);
                }
                Openings::Whole => {}
                // A refusal of the first call would have come by then.
                Openings::Untried if now >= opened + (self.schedule.period / 50.0).max(0.25) => {}
                Openings::Untried => return Some(opened + (self.schedule.period / 50.0).max(0.25)),
                Openings::Partial => return None,
            }
        }
        // What is left over at a window's end is lost, so spend what is surely there.
        let usual_in_flight = self.price(&traffic.on_sending) * traffic.in_flight as f64;
        let in_flight = usual_in_flight.max(self.unconfirmed);
        let margin = if self.unit == Unit::Requests { 1.0 } else { 1.3 };
        let is_sure = self.lowest.is_finite()
            && self.safe_drift() == 0.0
            && self.lowest + 0.5 >= (in_flight + price) * margin;
        let by_own_count = self.own_count.0 - self.price(&self.own_count.1);
        let is_likely = self.level(now) + 0.5 >= needed && by_own_count + 0.5 >= price;
        Some(if is_sure || is_likely { now } else { self.window_end() })
    }

    /// A time before which calls with these amounts surely cannot all have gone.
    pub(crate) fn earliest(&self, now: Seconds, amounts: &Amounts) -> Seconds {
        let shortfall = 0.8 * self.price(amounts) - self.level(now) - self.unconfirmed;
        match self.schedule.refill {
            Refill::Windowed if self.lowest == 0.0 => self.window_end(),
            Refill::Continuous if !self.schedule.is_guess => now + shortfall / self.usual_rate(),
            _ => now,
        }
    }

    /// The calls a second that surely waste none of this budget.
    pub(crate) fn sustainable_rate(&self, now: Seconds, traffic: &Traffic) -> f64 {
        let rate = match self.schedule.refill {
            Refill::Continuous => self.safe_drift(),
            Refill::Windowed if self.has_proved_windows() => f64::INFINITY,
            Refill::Windowed => 2.0 * self.limit / (self.window_end() - now).max(0.1),
        };
        rate / (self.price(&traffic.on_sending) + self.owed_per_call).max(1e-9)
    }
}
