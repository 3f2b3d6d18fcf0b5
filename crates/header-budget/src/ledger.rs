//! A short log of what we did that a provider might count.

use std::collections::VecDeque;
use std::time::Duration;

use tower_leeway_core::{Cost, Demand, Time, Unit, Usage};

/// Time as the statistics want it. Every decision goes back through [`time`].
pub(crate) type Seconds = f64;

/// Calls sent this close together may reach the provider in either order.
pub(crate) const REORDERING: Seconds = 0.04;

pub(crate) fn seconds(time: Time) -> Seconds {
    time.as_nanos() as f64 / 1e9
}

/// Rounded up, so that a wait is never cut to nothing.
pub(crate) fn time(seconds: Seconds) -> Time {
    Time::from_nanos((seconds * 1e9).ceil() as u64)
}

pub(crate) fn duration(seconds: Seconds) -> Duration {
    time(seconds) - Time::ZERO
}

/// The things that a provider might charge for. A budget learns a price for each.
#[derive(Clone, Copy)]
pub(crate) enum Item {
    // When a call is sent:
    Requests,
    UnpricedCalls,
    Input,
    OutputCap,
    /// The lesser of input and cap, which a charge of "whichever is greater" takes off their sum.
    Overlap,
    // When it ends:
    InputCorrection,
    CachedInput,
    Output,
    ReleasedCap,
}

pub(crate) const ITEMS: usize = Item::ReleasedCap as usize + 1;

/// So much of each [`Item`].
pub(crate) type Amounts = [f64; ITEMS];

pub(crate) fn on_sending(demand: &Demand) -> Amounts {
    let [requests, input, cap] = [Unit::Requests, Unit::InputTokens, Unit::OutputTokens]
        .map(|unit| demand.amount(unit) as f64);
    [requests, demand.unpriced_calls() as f64, input, cap, input.min(cap), 0.0, 0.0, 0.0, 0.0]
}

pub(crate) fn on_ending(cost: Cost, usage: &Usage) -> Amounts {
    let [input, cap] = [Unit::InputTokens, Unit::OutputTokens].map(|unit| cost.amount(unit) as f64);
    let [used, cached, output] = [usage.input, usage.cached_input, usage.output]
        .map(|tokens| tokens.min(u32::MAX.into()) as f64);
    [0.0, 0.0, 0.0, 0.0, 0.0, used - input, cached, output, cap]
}

/// An entry's place in the log, which never changes.
pub(crate) type Position = u64;

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) at: Seconds,
    pub(crate) amounts: Amounts,
    /// The serial of the last call sent by now, and how many calls that makes.
    serial: u64,
    pub(crate) sent: u64,
}

impl Entry {
    pub(crate) fn is_send(&self) -> bool {
        self.amounts[..=Item::OutputCap as usize].iter().any(|amount| *amount > 0.0)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    entries: VecDeque<Entry>,
    first: Position,
    serial: u64,
    sent: u64,
}

impl Ledger {
    /// Enough for a thousand calls a second to take eight seconds each.
    const MOST_ENTRIES: usize = 16_384;
    /// No call that is waited for is older than this.
    const LONGEST: Seconds = 900.0;

    pub(crate) fn end(&self) -> Position {
        self.first + self.entries.len() as u64
    }

    pub(crate) fn record_send(&mut self, at: Seconds, serial: u64, amounts: Amounts) {
        (self.serial, self.sent) = (serial, self.sent + 1);
        self.record(at, amounts);
    }

    pub(crate) fn record(&mut self, at: Seconds, amounts: Amounts) {
        self.entries.push_back(Entry { at, amounts, serial: self.serial, sent: self.sent });
    }

    /// The oldest entry, if it is time to let it go.
    pub(crate) fn overdue(&self, now: Seconds) -> Option<Position> {
        let oldest = self.entries.front()?;
        (self.entries.len() >= Self::MOST_ENTRIES || now - oldest.at > Self::LONGEST)
            .then_some(self.first)
    }

    pub(crate) fn forget_before(&mut self, position: Position) {
        while self.first < position && self.entries.pop_front().is_some() {
            self.first += 1;
        }
    }

    /// Forgets what is before both a position and a time.
    pub(crate) fn forget_old(&mut self, position: Position, time: Seconds) {
        while self.first < position && self.entries.pop_front_if(|entry| entry.at < time).is_some()
        {
            self.first += 1;
        }
    }

    /// The first entry that is not `is_before`. What is asked for is nearly always recent, and a
    /// plain binary search would miss the cache at every step.
    fn first_from_the_end(&self, is_before: impl Fn(&Entry) -> bool) -> usize {
        let (mut low, mut high, mut step) = (0, self.entries.len(), 1);
        while low < high {
            let probe = if low == 0 { high.saturating_sub(step) } else { low.midpoint(high) };
            if is_before(&self.entries[probe]) {
                low = probe + 1
            } else {
                high = probe
            }
            step = step.saturating_mul(2);
        }
        low
    }

    /// Where a call's sending is, unless it has been forgotten.
    pub(crate) fn find(&self, serial: u64) -> Option<Position> {
        let index = self.first_from_the_end(|entry| entry.serial < serial);
        let entry = self.entries.get(index)?;
        (entry.serial == serial && entry.amounts[Item::Output as usize] == 0.0)
            .then_some(self.first + index as u64)
    }

    pub(crate) fn first_since(&self, time: Seconds) -> Position {
        self.first + self.first_from_the_end(|entry| entry.at < time) as u64
    }

    pub(crate) fn get(&self, position: Position) -> Option<&Entry> {
        self.entries.get(position.checked_sub(self.first)? as usize)
    }

    /// Takes a call that the provider did not count off the books.
    pub(crate) fn void(&mut self, position: Position) -> Option<Amounts> {
        let entry = self.entries.get_mut(position.checked_sub(self.first)? as usize)?;
        Some(std::mem::take(&mut entry.amounts))
    }

    pub(crate) fn between(&self, from: Position, to: Position) -> impl Iterator<Item = &Entry> {
        let index = |position: Position| {
            (position.saturating_sub(self.first) as usize).min(self.entries.len())
        };
        self.entries.range(index(from.min(to))..index(to))
    }

    pub(crate) fn sent_between(&self, from: Seconds, to: Seconds) -> f64 {
        let sent_before = |time| {
            let last =
                self.first_since(time).checked_sub(1).and_then(|position| self.get(position));
            last.map_or_else(
                || self.entries.front().map_or(0, |first| first.sent - 1),
                |entry| entry.sent,
            )
        };
        sent_before(to).saturating_sub(sent_before(from)) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_sends(count: u64) -> Ledger {
        let mut ledger = Ledger::default();
        (1..=count).for_each(|serial| ledger.record_send(100.0, 2 * serial, Amounts::default()));
        ledger
    }

    #[test]
    fn the_oldest_entry_is_overdue_by_age_or_by_number() {
        assert_eq!([1_000.0, 1_001.0].map(|now| with_sends(1).overdue(now)), [None, Some(0)]);
        let by_number = [16_383, 16_384].map(|count| with_sends(count).overdue(100.0));
        assert_eq!(by_number, [None, Some(0)]);
    }

    #[test]
    fn positions_outlast_what_is_forgotten() {
        let mut ledger = with_sends(5);
        ledger.forget_before(2);
        assert_eq!([4, 6, 7, 10].map(|serial| ledger.find(serial)), [None, Some(2), None, Some(4)]);
        ledger.forget_old(4, 100.0);
        assert_eq!((ledger.find(6), ledger.end()), (Some(2), 5));
    }
}
