//! Spaces calls out: while we first find our feet, and under a limit that no header shows.
//!
//! A limiter is empty whenever it refuses. So what it accepted between two refusals, over the time
//! between them, is its rate. We run a little under that and creep over it, to measure it again.

use std::collections::VecDeque;

use crate::ledger::Seconds;

/// The first call goes alone for this long. Then more follow, twice as many each second.
const FIRST_CALL_ALONE: Seconds = 1.0;
const FASTEST_UNANSWERED: f64 = 16.0;
const AFTER_FIRST_ANSWER: f64 = 10.0;
/// Each answer lets this many more calls be in flight.
const WIDENING: f64 = 5.0;
/// Past this many calls a second, nothing is paced.
const UNLIMITED: f64 = 100_000.0;
/// A learned rate is tested once in about this many calls.
const CYCLE: f64 = 250.0;
/// A cycle of fewer calls suggests that refusals do not depend on our rate.
const SHORT_CYCLE: f64 = 30.0;
const SHORT_CYCLES_OF_NOISE: u32 = 10;
/// While every call is refused, pauses double up to this.
const LONGEST_BACKOFF: Seconds = 8.0;
/// Timers fire late, and that much may be made up for.
const TIMER_SLACK: Seconds = 0.003;

#[derive(Clone, Debug)]
pub(crate) struct Pacer {
    phase: Phase,
    /// When the next call may go.
    next_at: Seconds,
    /// A rate that the known budgets can bear, below which widening need not start.
    floor: f64,
    refused: u64,
    /// The share of recent calls that were refused, and the share that is put down to chance.
    refused_share: f64,
    tolerated_share: f64,
}

#[derive(Clone, Debug)]
enum Phase {
    Unanswered { first_sent: Option<Seconds> },
    Widening { rate: f64 },
    Limited(Box<Limit>),
}

#[derive(Clone, Debug)]
struct Limit {
    /// Moments when the limiter was empty, the latest last.
    marks: VecDeque<Mark>,
    estimate: f64,
    /// How far under the estimate a cycle starts, and how long until it is as far over.
    depth: f64,
    cycle: Seconds,
    /// Refusals of calls sent before this belong to a round that has been dealt with.
    cut_at: Seconds,
    resumes_at: Seconds,
    backoff: Seconds,
    /// After a pause, one call goes ahead by this long, to be refused alone.
    head_start: Seconds,
    short_cycles: u32,
    /// The rate before the short cycles began.
    rate_before: f64,
}

#[derive(Clone, Copy, Debug)]
struct Mark {
    at: Seconds,
    accepted: f64,
    refused: u64,
    /// The pauses asked for so far. The limiter may have been full for part of each.
    paused: Seconds,
}

/// A refusal that no budget explains.
pub(crate) struct Refused {
    pub(crate) sent_at: Seconds,
    /// How many calls had been sent with it, and how many of those in its last second.
    pub(crate) sent: u64,
    pub(crate) sent_lately: f64,
    pub(crate) wait: Option<Seconds>,
}

impl Pacer {
    pub(crate) fn new(start_slowly: bool) -> Self {
        let phase = if start_slowly {
            Phase::Unanswered { first_sent: None }
        } else {
            Phase::Widening { rate: UNLIMITED }
        };
        Self {
            phase,
            next_at: f64::MIN,
            floor: 0.0,
            refused: 0,
            refused_share: 0.0,
            tolerated_share: 0.0,
        }
    }

    fn rate(&self, now: Seconds) -> f64 {
        match &self.phase {
            Phase::Unanswered { first_sent } => first_sent
                .map_or(1.0 / FIRST_CALL_ALONE, |first| {
                    (now - first).exp2().min(FASTEST_UNANSWERED)
                }),
            Phase::Widening { rate } => rate.max(self.floor),
            Phase::Limited(limit) => limit.rate(now),
        }
    }

    /// The rate learned from refusals, if there is one.
    pub(crate) fn learned_rate(&self) -> Option<f64> {
        match &self.phase {
            Phase::Limited(limit) => Some(limit.estimate),
            _ => None,
        }
    }

    pub(crate) fn set_floor(&mut self, floor: f64) {
        self.floor = floor;
    }

    pub(crate) fn is_widening(&self) -> bool {
        matches!(self.phase, Phase::Widening { rate } if rate < UNLIMITED)
    }

    pub(crate) fn fits_at(&self, now: Seconds, calls: u64) -> Seconds {
        let rate = self.rate(now);
        if rate >= UNLIMITED {
            now
        } else {
            self.start(now, rate) + calls.saturating_sub(1) as f64 / rate
        }
    }

    /// A few calls may go together while we widen, so that a handful is not strung out.
    fn start(&self, now: Seconds, rate: f64) -> Seconds {
        let together = if matches!(self.phase, Phase::Widening { .. }) { 3.0 / rate } else { 0.0 };
        self.next_at.max(now - TIMER_SLACK - together)
    }

    pub(crate) fn sent(&mut self, now: Seconds) {
        let rate = self.rate(now);
        self.next_at = self.start(now, rate) + 1.0 / rate;
        match &mut self.phase {
            Phase::Unanswered { first_sent } => *first_sent = first_sent.or(Some(now)),
            Phase::Limited(limit) => {
                self.next_at =
                    self.next_at.max(now + std::mem::take(&mut limit.head_start) - TIMER_SLACK)
            }
            Phase::Widening { .. } => {}
        }
    }

    pub(crate) fn accepted(&mut self, now: Seconds, latency: Seconds) {
        self.refused_share *= 31.0 / 32.0;
        // Chance must keep proving itself, or a real limit would hide behind it.
        self.tolerated_share =
            self.tolerated_share.min(self.tolerated_share * 0.99 + self.refused_share * 0.03);
        let rate = self.rate(now);
        match &self.phase {
            Phase::Unanswered { .. } => {
                self.phase = Phase::Widening { rate: rate.max(AFTER_FIRST_ANSWER) };
                self.next_at = f64::MIN;
            }
            Phase::Widening { .. } => {
                // Where answers are instant, this bound gives refusals time to come back.
                let step = (WIDENING / latency).min(WIDENING + rate / 200.0);
                self.phase = Phase::Widening { rate: (rate + step).min(UNLIMITED) };
            }
            Phase::Limited(limit) if rate > 16.0 * limit.estimate.max(AFTER_FIRST_ANSWER) => {
                self.phase = Phase::Widening {
                    rate: rate.min(32.0 * limit.estimate.max(AFTER_FIRST_ANSWER)),
                };
            }
            Phase::Limited(_) => {}
        }
    }

    /// Counts a refusal that a budget explains, which the limiter here did not accept either.
    pub(crate) fn refused_elsewhere(&mut self) {
        self.refused += 1;
    }

    pub(crate) fn refused(&mut self, now: Seconds, refusal: &Refused) {
        self.refused += 1;
        self.refused_share += (1.0 - self.refused_share) / 32.0;
        let accepted = refusal.sent.saturating_sub(self.refused) as f64;
        let mark = Mark { at: refusal.sent_at, accepted, refused: self.refused, paused: 0.0 };
        let rate = self.rate(now);
        if self.refused_share < self.tolerated_share {
            return;
        }
        match &mut self.phase {
            Phase::Limited(limit) if refusal.sent_at <= limit.cut_at => return,
            Phase::Limited(limit) => {
                if let Some(share) = limit.cut(now, mark, refusal) {
                    self.tolerated_share = (2.0 * share + 0.05).min(0.75);
                    self.refused_share = share;
                    self.phase = Phase::Widening { rate: limit.rate_before };
                    return;
                }
            }
            _ => self.phase = Phase::Limited(Box::new(Limit::new(now, mark, refusal, rate))),
        }
        if let Phase::Limited(limit) = &self.phase {
            self.next_at = limit.resumes_at;
        }
    }
}

impl Limit {
    fn new(now: Seconds, mark: Mark, refusal: &Refused, rate_before: f64) -> Self {
        // Much of what just passed was saved up, so start well below it and search upwards.
        let estimate = (refusal.sent_lately / 3.0).max(1.0);
        let mut limit = Self {
            marks: VecDeque::from([mark]),
            estimate,
            depth: 0.0,
            cycle: 0.5_f64.max(2.0 / estimate),
            cut_at: now,
            resumes_at: now,
            backoff: 0.0,
            head_start: 0.0,
            short_cycles: 0,
            rate_before,
        };
        limit.pause(now, 0.25, refusal);
        limit
    }

    fn rate(&self, now: Seconds) -> f64 {
        let progress = (now - self.resumes_at).max(0.0) / self.cycle;
        self.estimate * (1.0 + self.depth * (2.0 * progress - 1.0) + (progress / 2.0).powi(4))
    }

    fn pause(&mut self, now: Seconds, ours: Seconds, refusal: &Refused) {
        self.cut_at = now;
        self.resumes_at = now + refusal.wait.unwrap_or(0.0).max(ours);
        if let Some(mark) = self.marks.back_mut() {
            mark.paused += refusal.wait.unwrap_or(0.0);
        }
    }

    /// Begins a new cycle. Returns the share refused, if refusals have proved to be chance.
    fn cut(&mut self, now: Seconds, mut mark: Mark, refusal: &Refused) -> Option<f64> {
        let last = *self.marks.back()?;
        let in_cycle = mark.accepted - last.accepted;
        if in_cycle < 1.0 {
            // Nothing passes at all: a window is spent, and our rate is beside the point.
            self.backoff = (2.0 * self.backoff).max(0.25).min(LONGEST_BACKOFF);
            self.head_start = (2.0 * (now - refusal.sent_at)).min(1.0);
            self.pause(now, self.backoff, refusal);
            return None;
        }

        let rate_since = |from: &Mark, extra: f64| {
            let paused: Seconds = self
                .marks
                .iter()
                .filter(|other| other.at >= from.at)
                .map(|other| other.paused)
                .sum();
            let elapsed = mark.at - from.at;
            (mark.accepted - from.accepted + extra)
                / (elapsed - paused.min(elapsed) / 2.0).max(1e-3)
        };
        // Look back as far as precision needs, unless this cycle shows that the limit has moved.
        let (least, most) = (rate_since(&last, -2.0), rate_since(&last, 2.0));
        let mut from = last;
        for earlier in self.marks.iter().rev().skip(1) {
            if mark.accepted - from.accepted >= CYCLE / 2.0
                || !(least..=most * 1.1).contains(&rate_since(earlier, 0.0))
            {
                break;
            }
            from = *earlier;
        }
        let (sample, estimate) = (mark.accepted - from.accepted, rate_since(&from, 0.0));

        if in_cycle >= SHORT_CYCLE {
            (self.short_cycles, self.rate_before) = (0, estimate);
        } else if self.short_cycles == SHORT_CYCLES_OF_NOISE {
            let first =
                self.marks.get(self.marks.len().saturating_sub(SHORT_CYCLES_OF_NOISE as usize))?;
            let refused = (mark.refused - first.refused) as f64;
            return Some(refused / (refused + mark.accepted - first.accepted));
        } else {
            self.short_cycles += 1;
        }
        self.estimate = estimate;
        self.depth = (0.03 + 0.04 * f64::from(self.short_cycles)).min(0.5);
        let calls = (4.0 * sample + 8.0).min(CYCLE);
        // A pause that the provider asks for is the price of each test, so test less often.
        self.cycle =
            (calls / estimate).max(refusal.wait.unwrap_or(0.0).min(2.0) * 15.0 * calls / CYCLE);
        self.backoff = 0.0;
        mark.paused = 0.0;
        self.marks.push_back(mark);
        self.marks.drain(..self.marks.len().saturating_sub(16));
        self.pause(now, 2.0 / estimate, refusal);
        None
    }
}
