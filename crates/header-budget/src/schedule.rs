//! Works out how a budget refills, from how its reset moves.
//!
//! A bucket's reset moves later as it is spent, and gives its rate. A window's stands still.

use std::time::{Duration, SystemTime};

use tower_leeway_core::{Budget, Refill, Reset};

use crate::ledger::Seconds;

/// A reading is usually taken within this long of its request being sent.
const ARRIVAL: Seconds = 0.15;
/// The periods that limits are usually stated for, the likeliest first.
const USUAL_PERIODS: [Seconds; 5] = [60.0, 86_400.0, 3_600.0, 10.0, 1.0];

/// When a call was sent and answered. Its reading was taken somewhere between.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) sent: Seconds,
    pub(crate) answered: Seconds,
}

/// How far the provider's clock is ahead of ours.
///
/// `Date` is cut to seconds and stamped before we see it, so each response only gives bounds.
/// The greatest lower bound can make a reset late, but never early. This machine's wall clock is
/// better still, for as long as no response contradicts it.
#[derive(Clone, Debug, Default)]
pub(crate) struct ServerClock {
    bounds: Option<(Seconds, Seconds)>,
    by_wall_clock: Seconds,
}

fn since_epoch(time: SystemTime) -> Seconds {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl ServerClock {
    pub(crate) fn observe(&mut self, date: Option<SystemTime>, span: Span) {
        let wall_clock = SystemTime::now();
        self.by_wall_clock = since_epoch(wall_clock) - span.answered;
        let date = since_epoch(date.unwrap_or(wall_clock));
        let (least, most) = (date - span.answered, date + 1.0 - span.sent);
        // A server may cache its `Date` for a second. More than that means a clock was set.
        let known = self.bounds.filter(|(known_least, _)| *known_least < most + 1.5);
        self.bounds =
            Some(known.map_or((least, most), |known| (known.0.max(least), known.1.min(most))));
    }

    fn ahead(&self) -> Option<Seconds> {
        let (least, most) = self.bounds?;
        // A little is allowed for clocks that agree only nearly.
        Some(if self.by_wall_clock <= most { least.max(self.by_wall_clock - 0.02) } else { least })
    }
}

/// A reset on our clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct End {
    earliest: Seconds,
    likely: Seconds,
    latest: Seconds,
    /// What the provider rounded it to.
    precision: Seconds,
    /// The least and most that it may have been from the moment of the reading.
    away: (Seconds, Seconds),
}

impl End {
    pub(crate) fn of(budget: &Budget<'_>, span: Span, clock: &ServerClock) -> Option<Self> {
        let precision = |duration: Duration| {
            let is_exact_zero = duration.is_zero() && budget.refill == Refill::Continuous;
            if duration.subsec_nanos() == 0 && !is_exact_zero { 1.0 } else { 1e-3 }
        };
        Some(match budget.reset? {
            Reset::After(wait) => {
                let (precision, wait) = (precision(wait), wait.as_secs_f64());
                let likely = span.answered.min(span.sent + ARRIVAL) + wait;
                let away = (wait - precision, wait + precision);
                Self {
                    earliest: span.sent + away.0,
                    likely,
                    latest: span.answered + wait,
                    precision,
                    away,
                }
            }
            Reset::At(time) => {
                let latest = since_epoch(time) - clock.ahead()?;
                let away = (latest - 2.0 - span.answered, latest + 1.0 - span.sent);
                Self { earliest: latest - 2.0, likely: latest, latest, precision: 1.0, away }
            }
        })
    }

    /// What two readings of the same moment leave possible.
    fn narrowed(self, other: Self) -> Self {
        let (earliest, latest) = (self.earliest.max(other.earliest), self.latest.min(other.latest));
        Self { earliest, likely: self.likely.min(other.likely), latest, ..other }
    }

    fn width(&self) -> Seconds {
        self.latest - self.earliest + self.precision
    }
}

#[derive(Clone, Copy, Debug)]
struct Landmark {
    end: End,
    used: f64,
    at: Seconds,
}

#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) refill: Refill,
    /// How long a whole refill, or a window, takes.
    pub(crate) period: Seconds,
    /// Nothing has shown the period, so it is the usual minute.
    pub(crate) is_guess: bool,
    period_bounds: (Seconds, Seconds),
    /// An earlier reading, to see the reset move against.
    landmark: Option<Landmark>,
    window: Option<End>,
    /// Added to each window's end, once the provider is seen to round resets down.
    lateness: Seconds,
}

/// One reading of a budget, in the terms that matter here.
pub(crate) struct Sample {
    pub(crate) span: Span,
    pub(crate) end: Option<End>,
    pub(crate) stated_period: Option<Seconds>,
    /// Absent if the provider does not state it.
    pub(crate) limit: Option<f64>,
    pub(crate) remaining: f64,
    /// What `remaining` is rounded to.
    pub(crate) step: f64,
}

impl Sample {
    /// The periods that a bucket with this reading could have.
    fn period_bounds(&self) -> Option<(Seconds, Seconds)> {
        let (limit, (least, most)) = (self.limit?, self.end?.away);
        let used = (limit - self.remaining).max(0.0);
        let longest =
            if used > self.step { most * limit / (used - self.step) } else { f64::INFINITY };
        (longest > 0.0).then(|| (least.max(0.0) * limit / (used + self.step), longest))
    }
}

impl Schedule {
    pub(crate) fn new(sample: &Sample, usual: Refill) -> Self {
        let fits_a_bucket =
            sample.stated_period.zip(sample.period_bounds()).zip(sample.end).is_some_and(
                |((period, (least, most)), end)| {
                    (least..=most).contains(&period) && end.away.1 < period / 2.0
                },
            );
        let is_bucket = sample.end.is_none()
            || (sample.limit.is_some() && (usual == Refill::Continuous || fits_a_bucket));
        Self {
            refill: if is_bucket { Refill::Continuous } else { Refill::Windowed },
            period: sample.stated_period.unwrap_or(if is_bucket { USUAL_PERIODS[0] } else { 1.0 }),
            is_guess: is_bucket && sample.stated_period.is_none(),
            period_bounds: (0.0, f64::INFINITY),
            landmark: None,
            window: None,
            lateness: 0.0,
        }
    }

    pub(crate) fn observe(&mut self, sample: &Sample) {
        let Some(end) = sample.end else { return };
        if let Some(limit) = sample.limit {
            self.watch_reset(end, limit - sample.remaining, sample.span);
        }
        match self.refill {
            Refill::Continuous => self.learn_period(sample),
            Refill::Windowed => self.learn_window(sample, end),
        }
    }

    fn watch_reset(&mut self, end: End, used: f64, span: Span) {
        let here = Landmark { end, used, at: span.sent };
        let Some(landmark) =
            self.landmark.filter(|landmark| span.answered < landmark.end.earliest && used > 0.0)
        else {
            self.landmark = Some(here);
            return;
        };
        let move_of_a_bucket =
            (used - landmark.used) * end.away.0.max(0.0) / used + span.sent - landmark.at;
        if end.earliest > landmark.end.latest + end.precision.max(0.05) {
            (self.refill, self.window, self.landmark) = (Refill::Continuous, None, Some(here));
        } else if end.latest + end.precision.max(0.05) < landmark.end.earliest
            || used < landmark.used
        {
            self.landmark = Some(here);
        } else if move_of_a_bucket > 2.0 * (end.width() + landmark.end.width()) + 0.2
            && self.refill != Refill::Windowed
        {
            (self.refill, self.period, self.is_guess) = (Refill::Windowed, 1.0, false);
        }
    }

    fn learn_period(&mut self, sample: &Sample) {
        // An empty bucket may be in debt, which would stretch its period.
        let bounds = sample.period_bounds().filter(|_| sample.remaining > 0.0 || self.is_guess);
        let Some((least, most)) = bounds else { return };
        let narrowed = (least.max(self.period_bounds.0), most.min(self.period_bounds.1));
        let (least, most) = if narrowed.0 <= narrowed.1 { narrowed } else { (least, most) };
        let usual = sample
            .stated_period
            .into_iter()
            .chain(USUAL_PERIODS)
            .find(|period| (least..=most).contains(period));
        self.period =
            usual.unwrap_or(least.midpoint(most.min(4.0 * least))).max(most.min(1.0) / 2.0);
        (self.period_bounds, self.is_guess) = ((least, most), false);
    }

    fn learn_window(&mut self, sample: &Sample, end: End) {
        self.period =
            sample.stated_period.unwrap_or(self.period.max(end.likely - sample.span.sent));
        if end.latest <= sample.span.answered
            && end.latest <= sample.span.sent.max(end.likely)
            && end.away.1 <= end.precision
        {
            self.lateness = end.precision;
        }
        let same = self.window.filter(|window| {
            end.earliest <= window.latest + end.precision
                && window.earliest <= end.latest + end.precision
        });
        self.window = Some(same.map_or(end, |window| window.narrowed(end)));
    }

    /// When the present window ends, if that is known.
    pub(crate) fn window_end(&self) -> Option<Seconds> {
        let end = self.window?;
        // Readings that contradict "taken on arrival" were taken as the answers left.
        let taken_late = end.earliest > end.likely;
        // Opening early costs a window of refusals, so a little time is given up to be sure.
        let on_arrival = end.latest.min(end.likely + self.period / 25.0);
        Some(if taken_late { end.latest } else { on_arrival } + self.lateness)
    }

    pub(crate) fn close_window(&mut self) {
        self.window = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPAN: Span = Span { sent: 10.0, answered: 10.25 };

    fn dated(seconds: f64) -> Option<SystemTime> {
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs_f64(seconds))
    }

    #[test]
    fn each_date_narrows_the_providers_clock_unless_it_was_set_back() {
        let mut clock = ServerClock::default();
        for (date, bounds) in
            [(1_000.0, (989.75, 991.0)), (998.0, (989.75, 989.0)), (997.0, (986.75, 988.0))]
        {
            clock.observe(dated(date), SPAN);
            assert_eq!((clock.bounds, clock.ahead()), (Some(bounds), Some(bounds.0)));
        }
    }

    #[test]
    fn our_wall_clock_is_believed_while_the_date_allows_it() {
        let (mut clock, before) = (ServerClock::default(), since_epoch(SystemTime::now()));
        clock.observe(dated(before), SPAN);
        let on_ours = clock.by_wall_clock + SPAN.answered;
        assert!((before - 1e-3..since_epoch(SystemTime::now()) + 1e-3).contains(&on_ours));

        let clock = ServerClock { bounds: Some((50.0, 51.0)), by_wall_clock: 50.5 };
        assert_eq!(clock.ahead(), Some(50.5 - 0.02));
    }
}
