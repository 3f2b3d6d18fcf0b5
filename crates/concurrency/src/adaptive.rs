//! Finds an upstream's capacity from two signs of having passed it.
//!
//! One that refuses the excess gives overloads in runs, and each takes one slot away. One that
//! queues the excess gives higher latency, which is judged a whole round of calls at a time, so
//! that long answers count as much as short ones.

use tower_leeway_core::{Admission, Failure, Time, Verdict};

use crate::latency::LogLatency;

/// Latency may rise by this factor before it counts as queueing.
const TOLERANCE: f64 = 1.25;
/// A round that has more overloads than this is over capacity, even if they came singly.
const OVERLOAD_SHARE: f64 = 0.1;
/// A round stops waiting for calls that take this many times the usual.
const STRAGGLER: f64 = 16.0;

/// The bounds of a concurrency limit that follows the upstream. The default is 1 to 1,000.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adaptive {
    least: usize,
    most: usize,
    start: usize,
}

impl Adaptive {
    /// Keeps the limit from `least`, which is at least one, to `most`.
    pub fn between(least: usize, most: usize) -> Self {
        Self { least: least.max(1), most, start: 4 }
    }

    /// Starts here, and not at 4. Start below the capacity: the first latencies are the baseline.
    #[must_use]
    pub fn starting_at(self, start: usize) -> Self {
        Self { start, ..self }
    }
}

impl Default for Adaptive {
    fn default() -> Self {
        Self::between(1, 1_000)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Search {
    bounds: Adaptive,
    limit: f64,
    /// The share by which a clean round raises the limit.
    growth: f64,
    /// True until the first sign of a ceiling.
    starting: bool,
    last_was_overload: bool,
    round: Round,
    /// Latency with no queueing, and the limit under which it was measured.
    baseline: LogLatency,
    baseline_limit: f64,
    /// The limit and mean latency at which the present run of cuts began.
    cuts_from: Option<(f64, f64)>,
}

/// The next so many calls to be admitted.
#[derive(Clone, Debug, Default)]
struct Round {
    serials: Option<(u64, u64)>,
    to_admit: usize,
    unanswered: usize,
    last_admitted: Time,
    latency: LogLatency,
    overloads: f64,
    filled_limit: bool,
    was_cut: bool,
}

impl Search {
    pub(crate) fn new(bounds: Adaptive) -> Self {
        let mut search = Self {
            bounds,
            limit: 0.0,
            growth: 1.0,
            starting: true,
            last_was_overload: false,
            round: Round::default(),
            baseline: LogLatency::default(),
            baseline_limit: f64::INFINITY,
            cuts_from: None,
        };
        search.set(bounds.start as f64);
        search.start_round();
        search
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit as usize
    }

    pub(crate) fn set_most(&mut self, most: usize) {
        self.bounds.most = most;
        self.set(self.limit);
    }

    fn set(&mut self, limit: f64) {
        self.limit = limit.max(self.bounds.least as f64).min(self.bounds.most as f64);
    }

    fn cut_to(&mut self, limit: f64) {
        self.set(limit);
        (self.starting, self.growth, self.round.was_cut) = (false, 0.0, true);
    }

    fn start_round(&mut self) {
        // Enough calls to know the mean latency within a tenth, however much it varies.
        let for_precision = (self.baseline.variance() * 100.0).clamp(48.0, 400.0);
        let size = self.limit.max(if self.starting { for_precision / 2.0 } else { for_precision });
        self.round = Round { to_admit: size as usize, ..Round::default() };
    }

    pub(crate) fn admitted(&mut self, call: &Admission, in_use: usize) {
        self.round.filled_limit |= in_use >= self.limit();
        let round = &mut self.round;
        if round.to_admit > 0 {
            round.serials =
                Some((round.serials.map_or(call.serial, |(first, _)| first), call.serial));
            round.to_admit -= 1;
            round.unanswered += 1;
            round.last_admitted = call.at;
        }
    }

    pub(crate) fn answered(
        &mut self,
        now: Time,
        call: &Admission,
        verdict: Option<Verdict>,
        in_use: usize,
    ) {
        use Failure::{MayHaveRun, TurnedAway};
        let overload =
            matches!(verdict, Some(Verdict::Throttled | Verdict::Failed(TurnedAway | MayHaveRun)));
        // A lone overload is noise: had we passed the capacity, its replacement would fail too.
        if std::mem::replace(&mut self.last_was_overload, overload) && overload {
            self.cut_to(self.limit.min(in_use as f64).floor() - 1.0);
        }

        let round = &mut self.round;
        if round.serials.is_some_and(|(first, last)| (first..=last).contains(&call.serial)) {
            round.unanswered = round.unanswered.saturating_sub(1);
            round.overloads += f64::from(overload);
            if verdict == Some(Verdict::Success) {
                round.latency.add(now - call.at);
            }
        }
        let overdue =
            || (now - round.last_admitted).as_secs_f64() > STRAGGLER * round.latency.mean().exp();
        if round.to_admit == 0 && (round.unanswered == 0 || overdue()) {
            for _ in 0..round.unanswered {
                round.latency.add(now - round.last_admitted);
            }
            self.judge_round();
            self.start_round();
        }
    }

    fn judge_round(&mut self) {
        let Round { latency, overloads, filled_limit, was_cut, .. } = self.round;
        let overload_share = overloads / (overloads + latency.count()).max(1.0);
        if overload_share > OVERLOAD_SHARE && !was_cut {
            self.cut_to(self.limit * (1.0 - overload_share).max(0.5));
        } else if latency.count() >= 8.0
            && !self.judge_latency(&latency)
            && filled_limit
            && !was_cut
        {
            self.set(self.limit + (self.limit * self.growth).max(1.0));
            if !self.starting {
                self.growth = (2.0 * self.growth).clamp(0.02, 0.4);
            }
        }
    }

    /// Cuts the limit if a round shows queueing, and says whether it did.
    fn judge_latency(&mut self, latency: &LogLatency) -> bool {
        let excess =
            if self.baseline.count() == 0.0 { 0.0 } else { latency.mean() - self.baseline.mean() };
        let noise = latency.noise_against(&self.baseline);
        if excess <= TOLERANCE.ln() + 2.0 * noise {
            self.cuts_from = None;
            // A baseline that took in rounds at ever higher limits would creep up with them.
            if self.limit <= self.baseline_limit
                || self.baseline.is_imprecise()
                || excess < if self.starting { noise } else { -2.0 * noise }
            {
                self.baseline.merge(latency);
                let weight = latency.count() / self.baseline.count();
                self.baseline_limit =
                    self.limit * weight + self.baseline_limit.min(self.limit) * (1.0 - weight);
            }
            return false;
        }

        let (limit_before, mean_before) =
            *self.cuts_from.get_or_insert((self.limit, latency.mean()));
        let cut = (limit_before / self.limit).ln();
        let can_cut = self.limit() > self.bounds.least && self.round.filled_limit;
        if (cut > 0.7 && mean_before - latency.mean() < cut / 2.0) || !can_cut {
            // Cutting did not help, so the calls themselves have become slower.
            (self.baseline, self.baseline_limit, self.cuts_from) = (*latency, self.limit, None);
            self.set(limit_before);
        } else {
            self.cut_to(self.limit * (1.1 * (-excess).exp()).clamp(0.5, 0.9));
        }
        true
    }
}
