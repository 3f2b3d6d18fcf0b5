//! Our projection of one budget.
//!
//! A reading is seconds old when it comes, so it is applied at the moment its call was sent, and
//! the ledger is replayed from there to the present.

mod room;

use std::time::Duration;

use tower_leeway_core::{Refill, Unit};

use crate::filter::{Filter, Stretch};
use crate::ledger::{Amounts, Item, Ledger, Position, REORDERING, Seconds, duration};
use crate::schedule::{Sample, Schedule};

/// The reserve covers this many standard deviations of the projection.
const SAFETY: f64 = 2.5;
/// However much others take, we keep this share of the refill, and so keep getting readings.
const LEAST_SHARE: f64 = 0.05;
/// While a budget is over half full, a reading is learned from at most this often.
const AMPLE_INTERVAL: Seconds = 0.005;
/// How long to hold back when a budget is spent and nothing says for how long.
const DEFAULT_PAUSE: Seconds = 1.0;

/// What has been learned of one budget.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BudgetState {
    /// The provider's name for it.
    pub name: String,
    /// What it counts.
    pub unit: Unit,
    /// Its size: as stated, or else the most ever seen.
    pub limit: f64,
    /// What is thought to be left now.
    pub level: f64,
    /// How it comes back.
    pub refill: Refill,
    /// How long a whole refill, or a window, takes.
    pub period: Duration,
    /// How much others are thought to take from it each second.
    pub used_by_others: f64,
}

/// What the learner knows about the key's calls in general.
#[derive(Clone, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) in_flight: u64,
    /// Moving averages of what a call amounts to.
    pub(crate) on_sending: Amounts,
    pub(crate) on_ending: Amounts,
}

/// Whether a new window can be counted on to bring the whole limit.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Openings {
    Untried,
    Whole,
    /// As with a sliding window, whose reset is only when more comes.
    Partial,
}

#[derive(Clone, Debug)]
pub(crate) struct Tracker {
    pub(crate) name: String,
    unit: Unit,
    limit: f64,
    limit_is_stated: bool,
    step: f64,
    schedule: Schedule,
    filter: Filter,
    /// The filter has taken in the ledger before this entry, and stands at this time.
    anchor: (Position, Seconds),
    /// The projection, as of `level_at`.
    level: f64,
    level_at: Seconds,
    /// What we have spent since the anchor, which no reading confirms.
    unconfirmed: f64,
    last_sent: Seconds,
    last_read: Seconds,
    /// The reserve is `fixed + per_unconfirmed * unconfirmed + per_second * the anchor's age`.
    reserve: [f64; 3],
    /// What each call in flight is expected to be charged when it ends.
    owed_per_call: f64,
    /// Extra reserve from refusals, which fades.
    caution: f64,
    openings: Openings,
    /// When a window opened that no reading has confirmed yet.
    opened_at: Option<Seconds>,
    /// The lowest reading in this window.
    lowest: f64,
    /// What this window had when we came to it, and what we have done since. A call that
    /// overtakes others reads too high, and must not lift the level above what these leave.
    own_count: (f64, Amounts),
}

impl Tracker {
    pub(crate) fn new(
        name: String,
        unit: Unit,
        usual: Refill,
        sample: &Sample,
        position: Position,
        ledger: &Ledger,
    ) -> Self {
        let mut schedule = Schedule::new(sample, usual);
        schedule.observe(sample);
        let limit = sample.limit.unwrap_or(sample.remaining + 1.0);
        let unpriced_call =
            (limit - sample.remaining).min(limit / 50.0).min(4_000.0).max(limit / 2_000.0).max(1.0);
        let mut tracker = Self {
            name,
            unit,
            limit,
            limit_is_stated: sample.limit.is_some(),
            step: sample.step,
            schedule,
            filter: Filter::new(unit, unpriced_call, 0.0),
            anchor: (position + 1, sample.span.sent),
            level: 0.0,
            level_at: 0.0,
            unconfirmed: 0.0,
            last_sent: sample.span.sent,
            last_read: sample.span.answered,
            reserve: [0.0; 3],
            owed_per_call: 0.0,
            caution: 0.0,
            openings: Openings::Untried,
            opened_at: None,
            lowest: sample.remaining,
            own_count: (f64::INFINITY, Amounts::default()),
        };
        if tracker.is_windowed() {
            tracker.own_count =
                (sample.remaining, tracker.replay(ledger, ledger.end(), 0.0).0.amounts);
        }
        tracker.filter.set_level(sample.remaining, sample.step.powi(2) / 12.0);
        tracker.filter.forget_foreign(tracker.foreign_doubt());
        tracker
    }

    /// A guessed refill may be far off, and the error shows as others' use.
    fn foreign_doubt(&self) -> f64 {
        self.usual_rate() * if self.schedule.is_guess { 1.0 } else { 0.2 }
    }

    fn is_windowed(&self) -> bool {
        self.schedule.refill == Refill::Windowed
    }

    fn usual_rate(&self) -> f64 {
        self.limit / self.schedule.period
    }

    /// The level's change in a second, apart from our calls, as the filter has it.
    fn drift(&self) -> f64 {
        (if self.is_windowed() { 0.0 } else { self.usual_rate() }) - self.filter.foreign().0
    }

    /// The same, as far as it is safe to count on.
    fn safe_drift(&self) -> f64 {
        let (drift, rate) = (self.drift(), self.usual_rate());
        match self.schedule.refill {
            Refill::Windowed => (drift + 2.0 * self.filter.foreign().1).min(0.0),
            Refill::Continuous if self.schedule.is_guess => drift.max(LEAST_SHARE * rate),
            Refill::Continuous => drift.min(rate).max(LEAST_SHARE * rate),
        }
    }

    fn replay(&self, ledger: &Ledger, to: Position, drift: f64) -> (Stretch, Seconds) {
        let mut stretch = Stretch { level: self.filter.level(), ..Stretch::default() };
        let mut time = self.anchor.1;
        for entry in ledger.between(self.anchor.0, to) {
            let elapsed = (entry.at - time).max(0.0);
            (time, stretch.time) = (time + elapsed, stretch.time + elapsed);
            stretch.level += drift * elapsed;
            if stretch.level > self.limit {
                stretch = Stretch { level: self.limit, was_full: true, ..Stretch::default() };
            }
            stretch.level -= self.charge(&entry.amounts);
            stretch.amounts.iter_mut().zip(entry.amounts).for_each(|(sum, amount)| *sum += amount);
        }
        (stretch, time)
    }

    /// Brings the projection and the reserve up to date with the filter.
    pub(crate) fn project(&mut self, ledger: &Ledger, traffic: &Traffic) {
        let (stretch, time) = self.replay(ledger, ledger.end(), self.safe_drift());
        (self.level, self.level_at) = (stretch.level, time);
        self.owed_per_call = self.price(&traffic.on_ending);
        let sends = ledger.between(self.anchor.0, ledger.end()).filter(|entry| entry.is_send());
        self.unconfirmed = sends
            .map(|entry| self.price(&entry.amounts).min(self.limit) + self.owed_per_call)
            .sum();

        let (rate, (foreign, foreign_deviation)) = (self.usual_rate(), self.filter.foreign());
        let (sending, ending) = (&traffic.on_sending, &traffic.on_ending);
        let whole_call = std::array::from_fn(|item| sending[item] + ending[item]);
        // Until calls have ended, what they are charged then is no help against what is now.
        let call = if self.owed_per_call > 0.0 { &whole_call } else { sending };
        let price_doubt = (self.filter.price_deviation(call) / self.price(call).max(1e-9)).min(1.0);
        // Others may react to the same readings as we do, and reach for the same room.
        let crowd = ((foreign - foreign_deviation) / rate).clamp(0.0, 1.0);
        let jitter = match (self.is_windowed(), self.unit) {
            (false, _) => rate * 3.0 * REORDERING,
            (true, Unit::Requests) => 0.0,
            // The reading misses the calls that its own overtook, and our count is not exact.
            (true, _) => {
                self.price(call) * ledger.sent_between(self.anchor.1 - REORDERING, self.anchor.1)
            }
        };
        let rounding = if self.step > 1.0 { self.step / 2.0 } else { 0.0 };
        self.reserve = [
            jitter
                + rounding
                + self.caution
                + SAFETY * self.filter.level_deviation()
                + crowd * rate * 0.5,
            SAFETY * price_doubt + 4.0 * crowd * crowd,
            (SAFETY * foreign_deviation).min(rate) * if self.is_windowed() { crowd } else { 1.0 },
        ];
    }

    fn level(&self, now: Seconds) -> f64 {
        (self.level + self.safe_drift() * (now - self.level_at).max(0.0)).min(self.limit)
    }

    pub(crate) fn price(&self, amounts: &Amounts) -> f64 {
        // Readings out of order can make a request look cheaper than one.
        let least =
            if self.unit == Unit::Requests { amounts[Item::Requests as usize] } else { 0.0 };
        self.filter.price(amounts).max(least)
    }

    /// No provider takes more for one call than the whole budget, whatever cap the call asks for.
    fn charge(&self, amounts: &Amounts) -> f64 {
        self.filter.price(amounts).min(self.limit).max(-self.limit)
    }

    pub(crate) fn record(&mut self, now: Seconds, amounts: &Amounts, is_send: bool) {
        let price = self.charge(amounts);
        (self.level, self.level_at) = (self.level(now) - price, now);
        self.own_count.1.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += amount);
        if is_send {
            self.unconfirmed += price.max(0.0) + self.owed_per_call;
            self.last_sent = now;
        }
    }

    /// Undoes the charge for a call that the provider did not count.
    pub(crate) fn void(&mut self, position: Position, amounts: &Amounts) {
        if position >= self.anchor.0 {
            self.record(self.level_at, &amounts.map(|amount| -amount), false);
        }
    }

    /// Takes in the ledger up to `position` with no reading, as when readings stop coming.
    pub(crate) fn coast(&mut self, ledger: &Ledger, position: Position, traffic: &Traffic) {
        if position > self.anchor.0 {
            let (stretch, time) = self.replay(ledger, position, self.safe_drift());
            self.filter.coast(&stretch);
            self.anchor = (position, time);
            self.project(ledger, traffic);
        }
    }

    pub(crate) fn anchor(&self) -> (Position, Seconds) {
        self.anchor
    }

    pub(crate) fn last_read(&self) -> Seconds {
        self.last_read
    }

    /// When the window ends. With no reading of it, it is taken to be as long as those before.
    fn window_end(&self) -> Seconds {
        let unread =
            || self.opened_at.unwrap_or(self.anchor.1) + self.schedule.period + DEFAULT_PAUSE;
        self.schedule.window_end().unwrap_or_else(unread)
    }

    /// Starts a new window if the last has ended.
    pub(crate) fn advance(&mut self, now: Seconds, ledger: &Ledger, traffic: &Traffic) {
        if self.is_windowed() && now >= self.window_end() {
            let start = self.window_end();
            self.schedule.close_window();
            self.filter.set_level(self.limit, 0.0);
            // Others may have been at it for a while, but not for as long as we were idle.
            self.anchor = (ledger.first_since(start), start.max(now - 1.0));
            (self.opened_at, self.lowest) = (Some(now), f64::INFINITY);
            self.own_count = (self.limit, Amounts::default());
            self.project(ledger, traffic);
        }
    }

    /// Learns from the reading that came with the call at `position`.
    pub(crate) fn read(
        &mut self,
        sample: &Sample,
        position: Position,
        throttled: bool,
        ledger: &Ledger,
        traffic: &Traffic,
    ) {
        self.last_read = sample.span.answered;
        let is_this_window = self.opened_at.is_none_or(|opened| sample.span.sent >= opened);
        if is_this_window && sample.span.sent >= self.window_start() {
            self.lowest = self.lowest.min(sample.remaining);
        }
        // Each reading costs a replay, so one that adds little to the last is passed over.
        let least_gain = if throttled { 0 } else { (ledger.end() - position) / 16 };
        let is_ample = !throttled && sample.remaining.min(self.level) > self.limit / 2.0;
        if position < self.anchor.0 + least_gain
            || (is_ample && sample.span.sent < self.anchor.1 + AMPLE_INTERVAL)
        {
            return;
        }

        let (old_rate, old_refill, was_guess) =
            (self.usual_rate(), self.schedule.refill, self.schedule.is_guess);
        self.limit = sample.limit.unwrap_or(self.limit.max(sample.remaining + 1.0));
        self.limit_is_stated |= sample.limit.is_some();
        self.step = self.step.min(sample.step);
        self.schedule.observe(sample);
        let rate_changed = !self.is_windowed()
            && self.limit_is_stated
            && (self.usual_rate() / old_rate).ln().abs() > 0.2;
        if rate_changed || old_refill != self.schedule.refill || was_guess != self.schedule.is_guess
        {
            self.filter.forget_foreign(self.foreign_doubt());
        }
        if self.opened_at.take().is_some() && self.limit_is_stated {
            let expected = self.replay(ledger, position + 1, 0.0).0.level;
            self.openings = if sample.remaining >= expected / 2.0 && !throttled {
                Openings::Whole
            } else {
                Openings::Partial
            };
        }

        let (stretch, time) = self.replay(ledger, position + 1, self.drift());
        let call = self.price(&traffic.on_sending);
        let neighbours = (ledger.sent_between(time - REORDERING, time + REORDERING) - 1.0).max(0.0);
        let arrival = if self.is_windowed() { 0.0 } else { self.usual_rate() * REORDERING / 2.0 };
        let noise = self.step.powi(2) / 12.0 + (neighbours * call / 3.0).powi(2) + arrival.powi(2);
        let elapsed = time - self.anchor.1;
        self.filter.observe(&stretch, elapsed, self.usual_rate(), sample.remaining, noise);
        if throttled && sample.remaining < self.filter.level() {
            self.filter.set_level(sample.remaining, noise);
        }
        self.caution *= (-elapsed / 30.0).exp();
        if throttled && !self.is_windowed() && self.is_short_of(call, sample.remaining) {
            self.caution += call;
        }
        self.anchor = (position + 1, time);
        self.project(ledger, traffic);
    }

    fn window_start(&self) -> Seconds {
        if self.is_windowed() {
            self.window_end() - self.schedule.period - self.schedule.period.min(1.0) / 2.0
        } else {
            0.0
        }
    }

    /// Whether this much left could be why a call of this price was refused.
    pub(crate) fn is_short_of(&self, price: f64, remaining: f64) -> bool {
        remaining
            < if self.unit == Unit::Requests {
                price.max(1.0) + 1.0
            } else {
                2.0 * price + self.step
            }
    }

    /// Whether a whole window has been spent, and another has come.
    pub(crate) fn has_proved_windows(&self) -> bool {
        self.is_windowed() && self.openings == Openings::Whole
    }

    pub(crate) fn is_full(&self, now: Seconds) -> bool {
        if self.is_windowed() {
            now >= self.window_end()
        } else {
            now >= self.last_sent + self.schedule.period || self.level(now) >= self.limit
        }
    }

    pub(crate) fn quota(&self) -> (u64, Duration) {
        (self.limit as u64, duration(self.schedule.period))
    }

    pub(crate) fn state(&self, now: Seconds) -> BudgetState {
        BudgetState {
            name: self.name.clone(),
            unit: self.unit,
            limit: self.limit,
            level: self.level(now).max(0.0),
            refill: self.schedule.refill,
            period: duration(self.schedule.period),
            used_by_others: self.filter.foreign().0.max(0.0),
        }
    }
}
