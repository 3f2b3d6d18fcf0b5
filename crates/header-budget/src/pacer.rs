//! Spaces calls out: while we first find our feet, and under a limit that no header shows.

use tower_leeway_core::{Demand, Unit};

use crate::hidden::{HiddenLimit, Refused};
use crate::ledger::Seconds;

/// The first call goes alone for a second. Then more follow, twice as many each second, up to this.
const FASTEST_UNANSWERED: f64 = 16.0;
const AFTER_FIRST_ANSWER: f64 = 10.0;
/// Each answer lets this many more calls be in flight.
const WIDENING: f64 = 5.0;
/// Refusals are taken to come back within this long, or as fast as answers do.
const REFUSAL_LATENCY: Seconds = 0.05;
/// Past this many calls a second, nothing is paced.
const UNLIMITED: f64 = 100_000.0;
/// Timers fire late, and that much may be made up for.
const TIMER_SLACK: Seconds = 0.003;

#[derive(Clone, Debug)]
pub(crate) struct Pacer {
    phase: Phase,
    /// When the next call of the usual size may go.
    next_at: Seconds,
    /// A rate that the known budgets can bear, below which widening need not start.
    floor: f64,
    /// A rate at which meeting a limit would still cost only a few refusals.
    ceiling: f64,
    accepted: f64,
    refused: u64,
    /// The share of recent calls that were refused, and the share that is put down to chance.
    refused_share: f64,
    tolerated_share: f64,
    usual_tokens: Average<500>,
    /// The size of refused calls over the usual. Well above one, the limit is on tokens.
    refused_size: Average<32>,
}

#[derive(Clone, Debug)]
enum Phase {
    Unanswered { first_sent: Option<Seconds> },
    Widening { rate: f64 },
    Limited(Box<HiddenLimit>),
}

/// The mean of the last `N` values or so.
#[derive(Clone, Debug, Default)]
struct Average<const N: u32> {
    mean: f64,
    count: u32,
}

impl<const N: u32> Average<N> {
    fn add(&mut self, value: f64) {
        self.count = N.min(self.count + 1);
        self.mean += (value - self.mean) / f64::from(self.count);
    }
}

impl Pacer {
    pub(crate) fn new(start_slowly: bool) -> Self {
        Self {
            phase: if start_slowly {
                Phase::Unanswered { first_sent: None }
            } else {
                Phase::Widening { rate: UNLIMITED }
            },
            next_at: f64::MIN,
            floor: 0.0,
            ceiling: 0.0,
            accepted: 0.0,
            refused: 0,
            refused_share: 0.0,
            tolerated_share: 0.0,
            usual_tokens: Average::default(),
            refused_size: Average { mean: 1.0, count: 6 },
        }
    }

    fn rate(&self, now: Seconds) -> f64 {
        match &self.phase {
            Phase::Unanswered { first_sent } => {
                first_sent.map_or(1.0, |first| (now - first).exp2().min(FASTEST_UNANSWERED))
            }
            Phase::Widening { rate } => rate.max(self.floor),
            Phase::Limited(limit) => limit.rate(now),
        }
    }

    /// The rate learned from refusals, if there is one.
    pub(crate) fn learned_rate(&self) -> Option<f64> {
        match &self.phase {
            Phase::Limited(limit) => Some(limit.estimate()),
            _ => None,
        }
    }

    /// Once a whole window has been spent without meeting a hidden limit, one is less to be feared.
    pub(crate) fn set_floor(&mut self, floor: f64, has_spent_a_window: bool) {
        self.floor = floor.min(self.ceiling * if has_spent_a_window { 8.0 } else { 1.0 });
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        matches!(self.phase, Phase::Widening { rate } if rate >= UNLIMITED)
    }

    pub(crate) fn is_widening(&self) -> bool {
        matches!(self.phase, Phase::Widening { rate } if rate < UNLIMITED)
    }

    /// Whether the provider is plainly serving us, so that a refusal says little about its call.
    pub(crate) fn is_mostly_accepted(&self) -> bool {
        self.accepted >= 30.0 && self.refused_share < 0.5
    }

    /// How sure we are that the hidden limit counts tokens, from 0 to 1.
    fn counts_tokens(&self) -> f64 {
        if self.usual_tokens.mean > 0.0 {
            ((self.refused_size.mean - 1.35) / 0.45).clamp(0.0, 1.0)
        } else {
            0.0
        }
    }

    fn relative_size(&self, tokens: f64) -> f64 {
        (tokens / self.usual_tokens.mean.max(1.0)).min(50.0)
    }

    /// How many usual calls `demand` is worth.
    fn weight(&self, demand: &Demand) -> f64 {
        let calls = demand.calls() as f64;
        match self.phase {
            Phase::Limited(_) => {
                calls
                    + self.counts_tokens()
                        * (self.relative_size(demand.amount(Unit::Tokens) as f64) - calls)
            }
            _ => calls,
        }
    }

    pub(crate) fn fits_at(&self, now: Seconds, demand: &Demand) -> Seconds {
        let rate = self.rate(now);
        let extra = (self.weight(demand) - 1.0).max(0.0) / rate;
        match demand.calls() {
            _ if rate >= UNLIMITED => now,
            1 => self.next_at + extra,
            _ => self.start(now, rate) + extra,
        }
    }

    /// A few calls may go together while we widen, so that a handful is not strung out.
    fn start(&self, now: Seconds, rate: f64) -> Seconds {
        let together = if matches!(self.phase, Phase::Widening { .. }) { 3.0 / rate } else { 0.0 };
        self.next_at.max(now - TIMER_SLACK - together)
    }

    pub(crate) fn sent(&mut self, now: Seconds, call: &Demand) {
        if !self.is_unlimited() {
            let (rate, weight) = (self.rate(now), self.weight(call));
            self.next_at = self.start(now - (weight - 1.0).max(0.0) / rate, rate) + weight / rate;
        }
        self.usual_tokens.add(call.amount(Unit::Tokens) as f64);
        match &mut self.phase {
            Phase::Unanswered { first_sent } => *first_sent = first_sent.or(Some(now)),
            Phase::Limited(limit) => {
                self.next_at = self.next_at.max(now + limit.take_head_start() - TIMER_SLACK)
            }
            Phase::Widening { .. } => {}
        }
    }

    pub(crate) fn accepted(&mut self, now: Seconds, latency: Seconds) {
        self.accepted += 1.0;
        if self.is_unlimited() && self.refused == 0 {
            return;
        }
        // Whatever is sent before the first refusal comes back is refused too.
        self.ceiling = (6.0 + self.accepted / 40.0) / latency.clamp(1e-4, REFUSAL_LATENCY);
        self.refused_share *= 31.0 / 32.0;
        // Chance must keep proving itself, or a real limit would hide behind it.
        self.tolerated_share =
            self.tolerated_share.min(self.tolerated_share * 0.997 + self.refused_share * 0.012);
        let rate = self.rate(now);
        let rate = match &self.phase {
            Phase::Unanswered { .. } => {
                self.next_at = f64::MIN;
                rate.max(AFTER_FIRST_ANSWER)
            }
            Phase::Widening { .. } => (rate + (WIDENING / latency).min(WIDENING + rate / 200.0))
                .min(self.ceiling.max(rate)),
            Phase::Limited(limit) => {
                let long_gone = 16.0 * limit.estimate().max(AFTER_FIRST_ANSWER);
                if rate < long_gone {
                    return;
                }
                long_gone
            }
        };
        self.phase = Phase::Widening { rate: rate.min(UNLIMITED) };
    }

    /// Counts a refusal that a budget explains, which the limiter here did not accept either.
    pub(crate) fn refused_elsewhere(&mut self) {
        self.refused += 1;
    }

    /// Takes in a refusal that no budget explains, of a call with so many `tokens`.
    pub(crate) fn refused(&mut self, now: Seconds, mut refusal: Refused, tokens: f64) {
        self.refused += 1;
        self.refused_share += (1.0 - self.refused_share) / 32.0;
        if self.refused_share < self.tolerated_share {
            return;
        }
        let size = self.relative_size(tokens).min(8.0);
        self.refused_size.add(size);
        (refusal.refused, refusal.size) = (self.refused, 1.0 + 2.0 * self.counts_tokens() * size);
        let rate = self.rate(now);
        match &mut self.phase {
            Phase::Limited(limit) if limit.has_dealt_with(&refusal) => return,
            Phase::Limited(limit) => {
                if let Some(chance) = limit.cut(now, &refusal) {
                    (self.tolerated_share, self.refused_share) =
                        ((2.0 * chance.share + 0.05).min(0.75), chance.share);
                    self.phase = Phase::Widening { rate: chance.rate_before };
                }
            }
            _ => self.phase = Phase::Limited(Box::new(HiddenLimit::new(now, &refusal, rate))),
        }
        if let Phase::Limited(limit) = &self.phase {
            self.next_at = limit.resumes_at();
        }
    }
}
