//! The provider's books: what is left of each limit, and what has happened.

use std::time::Duration;

use crate::{Counts, Limit, Scenario};

/// What a provider has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// Calls that reached it.
    pub received: u64,
    /// Calls that it took on.
    pub admitted: u64,
    /// Calls that it refused for a limit.
    pub refused: u64,
    /// Calls that met an outage.
    pub failed: u64,
    /// From its first call to the last that it took on.
    pub elapsed: Duration,
    /// The least time in which its limits, as they began, allow all that it took on.
    pub ideal: Duration,
}

impl Report {
    /// The calls refused, as a share of those taken on.
    pub fn refused_share(&self) -> f64 {
        self.refused as f64 / self.admitted.max(1) as f64
    }

    /// The time taken over the ideal.
    pub fn time_ratio(&self) -> f64 {
        self.elapsed.div_duration_f64(self.ideal)
    }
}

/// What one call takes.
#[derive(Clone, Copy)]
pub(crate) struct Charge {
    pub(crate) input: f64,
    pub(crate) counted_cap: f64,
    pub(crate) output: f64,
}

impl Charge {
    fn on_arrival(&self, counts: Counts) -> f64 {
        match counts {
            Counts::Requests => 1.0,
            Counts::Tokens => self.input + self.counted_cap,
            Counts::InputTokens => self.input,
            Counts::OutputTokens => 0.0,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Meter {
    pub(crate) limit: Limit,
    pub(crate) level: f64,
    as_begun: Limit,
    /// All that has been taken, and how much of it by the time of the last admission.
    taken: f64,
    taken_by_last_admission: f64,
}

pub(crate) struct Shortfall {
    pub(crate) limit: Limit,
    pub(crate) requested: f64,
    pub(crate) wait: f64,
}

/// Times are seconds on the provider's clock.
#[derive(Debug)]
pub(crate) struct Account {
    pub(crate) meters: Vec<Meter>,
    pub(crate) report: Report,
    pub(crate) now: f64,
    began: f64,
    start_share: f64,
    others_share: f64,
    changes: Vec<(Duration, f64)>,
}

impl Limit {
    fn window_end(&self, now: f64) -> f64 {
        ((now / self.period).floor() + 1.0) * self.period
    }

    fn start_level(&self, share: f64) -> f64 {
        if self.is_hidden { self.size } else { (self.size * share).floor() }
    }
}

impl Meter {
    /// The time until the level is `target`, if nobody takes any.
    pub(crate) fn time_to(&self, target: f64, now: f64) -> f64 {
        if self.limit.is_window {
            self.limit.window_end(now) - now
        } else {
            (target - self.level).max(0.0) * self.limit.period / self.limit.size
        }
    }
}

impl Account {
    pub(crate) fn new(scenario: &Scenario, now: f64) -> Self {
        let Scenario { start_share, others_share, .. } = *scenario;
        let meter = |&limit: &Limit| Meter {
            limit,
            level: limit.start_level(start_share),
            as_begun: limit,
            taken: 0.0,
            taken_by_last_admission: 0.0,
        };
        let (meters, changes) =
            (scenario.limits.iter().map(meter).collect(), scenario.changes.clone());
        Self {
            meters,
            report: Report::default(),
            now,
            began: now,
            start_share,
            others_share,
            changes,
        }
    }

    pub(crate) fn advance(&mut self, now: f64) {
        while let Some((at, factor)) =
            self.changes.pop_if(|(at, _)| self.began + at.as_secs_f64() <= now)
        {
            self.refill(self.began + at.as_secs_f64());
            self.meters
                .iter_mut()
                .for_each(|meter| meter.limit.size = (meter.limit.size * factor).round().max(1.0));
        }
        self.refill(now);
    }

    fn refill(&mut self, now: f64) {
        for Meter { limit, level, .. } in &mut self.meters {
            let (rate, mut from) = (limit.size / limit.period, self.now);
            if limit.is_window && now >= limit.window_end(from) {
                (*level, from) = (limit.size, limit.window_end(now) - limit.period);
            }
            let gain =
                (f64::from(!limit.is_window) - self.others_share) * rate * (now - from).max(0.0);
            *level = (*level + gain).max(level.min(0.0)).min(limit.size);
        }
        self.now = self.now.max(now);
    }

    pub(crate) fn admit(&mut self, charge: &Charge) -> Result<(), Shortfall> {
        let shortfalls = self.meters.iter().filter_map(|meter| {
            let requested = charge.on_arrival(meter.limit.counts).max(1.0);
            (meter.level + 1e-6 < requested).then(|| Shortfall {
                limit: meter.limit,
                requested,
                wait: meter.time_to(requested, self.now),
            })
        });
        if let Some(shortfall) = shortfalls.max_by(|a, b| a.wait.total_cmp(&b.wait)) {
            self.report.refused += 1;
            return Err(shortfall);
        }
        for meter in &mut self.meters {
            let amount = charge.on_arrival(meter.limit.counts);
            (meter.level, meter.taken) = (meter.level - amount, meter.taken + amount);
            meter.taken_by_last_admission = meter.taken;
        }
        self.report.admitted += 1;
        self.report.elapsed = Duration::from_secs_f64(self.now - self.began);
        Ok(())
    }

    pub(crate) fn complete(&mut self, charge: &Charge) {
        for meter in
            self.meters.iter_mut().filter(|meter| meter.limit.counts == Counts::OutputTokens)
        {
            (meter.level, meter.taken) = (meter.level - charge.output, meter.taken + charge.output);
        }
    }

    pub(crate) fn report(&self) -> Report {
        let least_time = |Meter { as_begun: limit, taken_by_last_admission, .. }: &Meter| {
            let beyond_start = taken_by_last_admission - limit.start_level(self.start_share);
            let periods = beyond_start.max(0.0) / (limit.size * (1.0 - self.others_share));
            match limit.is_window && periods > 0.0 {
                true => {
                    limit.window_end(self.began) - self.began
                        + (periods.ceil() - 1.0) * limit.period
                }
                false => periods * limit.period,
            }
        };
        let ideal = self.meters.iter().map(least_time).fold(0.0, f64::max);
        Report { ideal: Duration::try_from_secs_f64(ideal).unwrap_or(Duration::MAX), ..self.report }
    }
}
