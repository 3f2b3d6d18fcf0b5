//! Measures a limit that no header shows.
//!
//! A limiter is empty whenever it refuses. So what it accepted between two refusals, over the time
//! between them, is its rate. We run a little under that and creep over it, to measure it again.

use std::collections::VecDeque;

use crate::ledger::{REORDERING, Seconds};

/// A settled rate is tested once in about this many calls.
const CYCLE: f64 = 250.0;
/// Calls vary in size, so a limit on tokens seldom settles, and a shorter cycle measures only noise.
const CYCLE_OF_TOKENS: f64 = 150.0;
/// A run of cycles with fewer calls than this shows that refusals do not depend on our rate.
const SHORT_CYCLE: f64 = 30.0;
const SHORT_CYCLES_OF_CHANCE: u32 = 10;
/// So does being refused at an ever lower rate, so many times, since one cycle measures a limiter.
const SETBACKS_OF_CHANCE: u32 = 6;
const SETBACK: f64 = 0.85;
/// After a setback the rate doubles within this many calls. A limiter soon refuses that, and chance
/// seldom does.
const CHALLENGE: f64 = 10.0;
/// More refusals than this to a cycle are the sign of a window, which a challenge would overrun.
const LONE_REFUSALS: f64 = 1.5;
/// A first refusal that comes at once says only that bursts are small.
const LEAST_FIRST_RATE: f64 = 4.0;
/// When 503s outlast a pause this long, they are taken for an outage.
const LONGEST_LIMITER_503: Seconds = 0.4;
/// Refusals that last this long show a window too long to spread calls over.
const LONG_BLOCK: Seconds = 1.2;
const MOST_MARKS: usize = 16;
/// While every call is refused, pauses double from the first of these to the second.
const BACKOFF: (Seconds, Seconds) = (0.1, 8.0);

#[derive(Clone, Debug)]
pub(crate) struct HiddenLimit {
    /// Moments when the limiter was empty, the latest last.
    marks: VecDeque<Mark>,
    estimate: f64,
    /// The estimate before the last refusal, and the rate at which that came.
    previous: (f64, f64),
    /// The rates at the start and the end of a cycle. After it, the rate climbs ever faster.
    climb: (f64, f64),
    cycle: Seconds,
    /// Refusals of calls sent before this belong to a round that has been dealt with.
    cut_at: Seconds,
    resumes_at: Seconds,
    backoff: Seconds,
    /// When the present run of refusals began.
    blocked_from: Seconds,
    /// How long every call has been refused in this run, and in the run before.
    blocked_for: (Seconds, Seconds),
    /// After a pause, one call goes ahead by this long, to be refused alone.
    head_start: Seconds,
    /// The last refusal came later than planned, so the estimate was on the low side.
    outlasted_cycle: bool,
    short_cycles: u32,
    setbacks: u32,
    /// A refusal below this rate is the next setback.
    thought_safe: f64,
    /// The rate before the short cycles began.
    rate_before: f64,
}

#[derive(Clone, Copy, Debug)]
struct Mark {
    at: Seconds,
    accepted: f64,
    refused: u64,
    /// The pause asked for here. The limiter may have been full for part of it.
    paused: Seconds,
}

/// A refusal that no budget explains.
#[derive(Default)]
pub(crate) struct Refused {
    pub(crate) sent_at: Seconds,
    /// How many calls had been sent with it, how many of those in its last second, and how many
    /// have been refused.
    pub(crate) sent: u64,
    pub(crate) sent_lately: f64,
    pub(crate) refused: u64,
    /// How many usual calls' worth the limiter should have put by before we go on.
    pub(crate) size: f64,
    pub(crate) wait: Option<Seconds>,
    /// It was a 503 or the like, which is how an outage looks too.
    pub(crate) may_be_outage: bool,
}

/// Refusals have proved to come at any rate.
pub(crate) struct Chance {
    pub(crate) share: f64,
    pub(crate) rate_before: f64,
}

impl Refused {
    fn mark(&self) -> Mark {
        let accepted = self.sent.saturating_sub(self.refused) as f64;
        Mark { at: self.sent_at, accepted, refused: self.refused, paused: self.wait.unwrap_or(0.0) }
    }
}

impl HiddenLimit {
    pub(crate) fn new(now: Seconds, refusal: &Refused, rate_before: f64) -> Self {
        // Much of what just passed may have been saved up, so start well below it and search upwards.
        let estimate = (refusal.sent_lately / 3.0).max(LEAST_FIRST_RATE);
        let mut limit = Self {
            marks: VecDeque::from([refusal.mark()]),
            estimate,
            previous: (estimate, rate_before),
            climb: (estimate, 2.0 * estimate),
            cycle: 0.7,
            cut_at: now,
            resumes_at: now,
            backoff: 0.0,
            blocked_from: refusal.sent_at,
            blocked_for: (0.0, 0.0),
            head_start: 0.0,
            outlasted_cycle: false,
            short_cycles: 0,
            setbacks: 0,
            thought_safe: 0.0,
            rate_before,
        };
        limit.pause(now, 2.0 * BACKOFF.0, refusal);
        limit
    }

    pub(crate) fn estimate(&self) -> f64 {
        self.estimate
    }

    pub(crate) fn rate(&self, now: Seconds) -> f64 {
        let (progress, (from, to)) = ((now - self.resumes_at).max(0.0) / self.cycle, self.climb);
        from + (to - from) * progress + self.estimate * (progress / 2.0).powi(4)
    }

    pub(crate) fn resumes_at(&self) -> Seconds {
        self.resumes_at
    }

    pub(crate) fn take_head_start(&mut self) -> Seconds {
        std::mem::take(&mut self.head_start)
    }

    pub(crate) fn has_dealt_with(&self, refusal: &Refused) -> bool {
        refusal.sent_at <= self.cut_at
    }

    fn pause(&mut self, now: Seconds, ours: Seconds, refusal: &Refused) {
        self.cut_at = now;
        self.resumes_at = now + refusal.wait.unwrap_or(0.0).max(ours);
    }

    /// Begins a new cycle, unless refusals have proved to be chance.
    pub(crate) fn cut(&mut self, now: Seconds, refusal: &Refused) -> Option<Chance> {
        let (mark, last) = (refusal.mark(), self.marks.back_mut()?);
        let in_cycle = mark.accepted - last.accepted;
        // Refusals come back out of order, so the count can be off by one or two.
        let is_blocked = in_cycle < 1.0
            || refusal.sent_at < self.resumes_at + REORDERING
            || (in_cycle < 3.0 && refusal.sent_at < self.resumes_at + self.cycle / 50.0);
        if is_blocked && refusal.may_be_outage && self.backoff >= LONGEST_LIMITER_503 {
            // An outage says nothing about the limit, so the search begins anew after it.
            let refusal = Refused { sent_lately: 3.0 * self.previous.0, ..*refusal };
            *self = Self { backoff: self.backoff, ..Self::new(now, &refusal, self.rate_before) };
            self.pause(now, self.backoff, &refusal);
            return None;
        }
        if is_blocked {
            // A window is spent. The last refusal before it ends marks it best.
            *last = mark;
            self.backoff = (2.0 * self.backoff).clamp(BACKOFF.0, BACKOFF.1);
            self.blocked_for.0 = refusal.sent_at - self.blocked_from;
            self.head_start = (1.5 * (now - refusal.sent_at)).min(1.0);
            let (so_far, last_time) = self.blocked_for;
            if so_far.max(last_time) < LONG_BLOCK {
                self.plan(refusal);
            } else {
                self.plan_for_long_windows(mark.accepted);
                self.backoff = self.backoff.max(last_time / 4.0).min(BACKOFF.1);
            }
            self.pause(now, self.backoff.max(0.9 * last_time - so_far), refusal);
            return None;
        }

        self.short_cycles = if in_cycle < SHORT_CYCLE { self.short_cycles + 1 } else { 0 };
        let is_setback = self.rate(refusal.sent_at) < self.thought_safe;
        self.setbacks += u32::from(is_setback);
        if self.short_cycles > SHORT_CYCLES_OF_CHANCE || self.setbacks >= SETBACKS_OF_CHANCE {
            let first =
                self.marks.get(self.marks.len().saturating_sub(SHORT_CYCLES_OF_CHANCE as usize))?;
            let refused = (mark.refused - first.refused) as f64;
            return Some(Chance {
                share: refused / (refused + mark.accepted - first.accepted),
                rate_before: self.rate_before,
            });
        }
        let last_time = Some(self.blocked_for.0).filter(|time| *time >= LONG_BLOCK);
        (self.blocked_from, self.blocked_for) = (refusal.sent_at, (0.0, last_time.unwrap_or(0.0)));
        self.marks.push_back(mark);
        self.marks.drain(..self.marks.len().saturating_sub(MOST_MARKS));
        (self.previous, self.backoff) = ((self.estimate, self.rate(refusal.sent_at)), 0.0);
        self.outlasted_cycle =
            self.short_cycles == 0 && refusal.sent_at > self.resumes_at + 1.15 * self.cycle;
        self.plan(refusal);
        if is_setback && (self.setbacks > 1 || self.refusals_per_cycle() < LONE_REFUSALS) {
            // Chance only ever measures our own rate, so unchallenged it would drag that down.
            self.climb = (self.estimate, 2.0 * self.estimate);
            self.cycle = CHALLENGE / self.estimate;
        }
        if self.short_cycles == 0 {
            self.rate_before = self.estimate;
        }
        if in_cycle > CYCLE / 2.0 {
            self.setbacks = self.setbacks.saturating_sub(1);
        }
        if is_setback || SETBACK * self.estimate > self.thought_safe {
            self.thought_safe = SETBACK * self.estimate;
        }
        let to_put_by = refusal.size * f64::from(1 + self.short_cycles.min(3)) / self.estimate;
        self.pause(now, to_put_by.min(1.0_f64.max(2.0 / self.estimate)), refusal);
        None
    }

    fn refusals_per_cycle(&self) -> f64 {
        let cycles = self.marks.len() - 1;
        (self.marks[cycles].refused - self.marks[0].refused) as f64 / cycles as f64
    }

    /// The rate up to the last mark, and how many calls it rests on.
    fn measure(&self) -> Option<(f64, f64)> {
        let last = self.marks.len() - 1;
        let calls_since = |from: usize| self.marks[last].accepted - self.marks[from].accepted;
        let rate_since = |from: usize, extra: f64| {
            let paused: Seconds = self.marks.range(from..last).map(|mark| mark.paused).sum();
            let elapsed = self.marks[last].at - self.marks[from].at;
            (calls_since(from) + extra) / (elapsed - paused.min(elapsed) / 2.0).max(1e-3)
        };
        // Look back as far as precision needs, unless the last cycle shows that the limit has moved.
        let mut from = last.checked_sub(1)?;
        let plausible = rate_since(from, -2.0)..=rate_since(from, 2.0) * 1.1;
        while from > 0
            && calls_since(from) < CYCLE / 2.0
            && plausible.contains(&rate_since(from - 1, 0.0))
        {
            from -= 1;
        }
        Some((rate_since(from, 0.0), calls_since(from))).filter(|(rate, _)| *rate > 0.0)
    }

    /// What a long window leaves unspent is lost, and the block may have been a passing one. So go
    /// on well above the average, and wait out each block with few calls.
    fn plan_for_long_windows(&mut self, accepted: f64) {
        let (previous, refused_at) = self.previous;
        let (average, calls) =
            self.measure().unwrap_or((previous / 8.0, accepted.min(previous * 10.0)));
        let rate = (4.0 * average).max(previous / 2.0).min(refused_at);
        (self.estimate, self.climb) = (rate, (rate, 1.1 * rate));
        self.cycle = (2.0 * calls / rate).max(1.0);
    }

    fn plan(&mut self, refusal: &Refused) {
        let Some((measured, sample)) = self.measure() else { return };
        let (previous, refused_at) = self.previous;
        // A limiter that allows no burst saves nothing up, so all that it shows is the refusal.
        let measured = if self.outlasted_cycle {
            measured.max(0.9 * refused_at.min(1.5 * measured))
        } else {
            measured
        };
        // No limiter refuses a rate below its own. And a few calls prove little, since they may
        // be only the end of a window.
        let estimate =
            measured.max(if sample < SHORT_CYCLE { previous / 3.0 } else { 0.0 }).min(refused_at);
        // One that was full for part of the time gives too low an estimate. Until two agree,
        // climb quickly to the rate that was refused, since the truth lies between.
        let is_settled = refused_at < 1.15 * estimate || (estimate / previous).ln().abs() < 0.05;
        let depth = (0.03 + 0.03 * f64::from(self.short_cycles)).min(0.5);
        let (top, calls) = match is_settled {
            true if refused_at > 1.3 * estimate && self.backoff == 0.0 => {
                (estimate * (1.0 + depth), (4.0 * sample + 8.0).min(CYCLE / 6.0))
            }
            true => (estimate * (1.0 + depth), (4.0 * sample + 8.0).min(CYCLE)),
            false => {
                (refused_at.min(3.0 * estimate), (4.0 * sample + 8.0).min(2.0 * estimate + 4.0))
            }
        };
        let counts_tokens = refusal.size > 1.5 && self.marks.len() > 2;
        let calls = if counts_tokens { calls.max(CYCLE_OF_TOKENS) } else { calls };
        let start = if self.outlasted_cycle { estimate } else { estimate * (1.0 - depth) };
        (self.estimate, self.climb) = (estimate, (start, top));
        // A pause that the provider asks for is the price of each test, so test less often.
        self.cycle =
            (calls / estimate).max(refusal.wait.unwrap_or(0.0).min(2.0) * 15.0 * calls / CYCLE);
    }
}
