use std::time::Duration;

use tower_leeway_core::{
    Admission, BreakerState, Capacity, Cost, Demand, Ending, Event, Moment, Needs, Outcome,
    Reading, Reason, Refusal, Standing, Time, Verdict, Wait,
};

use crate::Breaker;
use crate::run::Run;
use crate::settings::Trip;
use crate::tally::Tally;

/// The wait hint while probes are out, when nobody knows how long they will take.
const PROBING_HINT: Duration = Duration::from_secs(1);

/// An operator's override of a breaker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BreakerMode {
    /// It follows the results of calls.
    #[default]
    Automatic,
    /// It refuses every call.
    ForcedOpen,
    /// It refuses none, and counts nothing.
    ForcedClosed,
    /// It changes state and reports that as usual, but refuses none.
    ObserveOnly,
}

/// One [`Breaker`] as a capacity, for a gate of your own.
#[derive(Clone, Debug)]
pub struct Circuit {
    settings: Breaker,
    mode: BreakerMode,
    phase: Phase,
    open_period: Duration,
    last_serial: u64,
    /// Calls up to this one began in an earlier phase, so they say nothing about this one.
    stale_serial: u64,
}

#[derive(Clone, Debug)]
enum Phase {
    Closed { run: Run, tallies: Option<Box<Tallies>> },
    Open { until: Time },
    HalfOpen { probes: u32, successes: u32 },
}

#[derive(Clone, Debug, Default)]
struct Tallies {
    failed: Tally,
    slow: Tally,
}

const CLOSED: Phase = Phase::Closed { run: Run::NONE, tallies: None };

impl Phase {
    fn state(&self) -> BreakerState {
        match self {
            Self::Closed { .. } => BreakerState::Closed,
            Self::Open { .. } => BreakerState::Open,
            Self::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }
}

impl Circuit {
    /// A closed breaker.
    pub fn new(settings: Breaker) -> Self {
        let (mode, open_period) = (BreakerMode::Automatic, settings.open_for);
        Self { settings, mode, phase: CLOSED, open_period, last_serial: 0, stale_serial: 0 }
    }

    pub(crate) fn state(&mut self, moment: &mut Moment<'_>) -> BreakerState {
        self.advance(moment);
        self.phase.state()
    }

    pub(crate) fn set_mode(&mut self, moment: &mut Moment<'_>, mode: BreakerMode) {
        let was_forced_open = std::mem::replace(&mut self.mode, mode) == BreakerMode::ForcedOpen;
        if mode == BreakerMode::ForcedOpen {
            self.enter(moment, Phase::Open { until: Time::ZERO + Duration::MAX });
        } else if mode == BreakerMode::ForcedClosed || was_forced_open {
            self.enter(moment, CLOSED);
        }
    }

    #[inline]
    fn advance(&mut self, moment: &mut Moment<'_>) {
        if matches!(self.phase, Phase::Open { until } if until <= moment.now()) {
            self.enter(moment, Phase::HalfOpen { probes: 0, successes: 0 });
        }
    }

    fn enter(&mut self, moment: &mut Moment<'_>, phase: Phase) {
        let (from, to) = (self.phase.state(), phase.state());
        (self.phase, self.stale_serial) = (phase, self.last_serial);
        if from != to {
            moment.emit(Event::BreakerChanged { key: moment.key(), from, to });
        }
    }

    fn open(&mut self, moment: &mut Moment<'_>) {
        let Breaker { open_for, open_at_most, .. } = self.settings;
        self.open_period = match self.phase {
            Phase::HalfOpen { .. } => {
                self.open_period.saturating_mul(2).min(open_at_most).max(open_for)
            }
            _ => open_for,
        };
        let until = moment.now() + self.open_period;
        self.enter(moment, Phase::Open { until });
    }

    #[inline]
    fn counts(&self, call: &Admission) -> bool {
        call.serial > self.stale_serial && self.mode != BreakerMode::ForcedClosed
    }
}

/// Whether the upstream failed, or `None` if the verdict says nothing about its health.
#[inline]
fn upstream_failed(verdict: Option<Verdict>) -> Option<bool> {
    match verdict? {
        Verdict::Success => Some(false),
        Verdict::Failed(_) => Some(true),
        _ => None,
    }
}

impl Capacity for Circuit {
    fn needs(&self) -> Needs {
        if self.settings.slow_calls.is_some() {
            Needs::ANSWERS | Needs::TIME
        } else {
            Needs::ENDINGS
        }
    }

    fn check(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Wait {
        self.advance(moment);
        match self.phase {
            _ if self.mode == BreakerMode::ObserveOnly => Wait::None,
            Phase::Open { until } => Wait::Until(until),
            Phase::HalfOpen { probes, .. }
                if u64::from(probes) + demand.calls() > self.settings.probes.into() =>
            {
                Wait::Release
            }
            Phase::Closed { .. } | Phase::HalfOpen { .. } => Wait::None,
        }
    }

    fn earliest(&mut self, _: &mut Moment<'_>, _: &Demand) -> Time {
        match self.phase {
            Phase::Open { until } if self.mode == BreakerMode::Automatic => until,
            _ => Time::ZERO,
        }
    }

    fn standing(&mut self, moment: &mut Moment<'_>, _: Cost) -> Standing {
        let wait = match self.phase {
            _ if self.mode == BreakerMode::ForcedOpen => None,
            Phase::Open { until } => Some(until - moment.now()),
            _ => Some(PROBING_HINT.min(self.open_period)),
        };
        Standing::NoNewCalls(Refusal::new(Reason::BreakerOpen).with_wait(wait))
    }

    fn charge(&mut self, _: &mut Moment<'_>, call: &Admission) {
        self.last_serial = call.serial;
        match &mut self.phase {
            Phase::Closed { run, .. } => run.sent(),
            Phase::HalfOpen { probes, .. } => *probes = probes.saturating_add(1),
            Phase::Open { .. } => {}
        }
    }

    fn answered(
        &mut self,
        moment: &mut Moment<'_>,
        call: &Admission,
        outcome: &Outcome,
        _: &Reading<'_>,
    ) {
        let Some((threshold, rate)) = self.settings.slow_calls else { return };
        if !self.counts(call) || upstream_failed(Some(outcome.verdict)).is_none() {
            return;
        }
        let slow = moment.now() - call.at > threshold;
        let trips = match &mut self.phase {
            Phase::Closed { tallies, .. } => {
                tallies.get_or_insert_default().slow.count(moment.now(), slow, &rate)
            }
            Phase::HalfOpen { .. } => slow,
            Phase::Open { .. } => false,
        };
        if trips {
            self.open(moment);
        }
    }

    fn finished(&mut self, moment: &mut Moment<'_>, call: &Admission, ending: &Ending) {
        if !self.counts(call) {
            return;
        }
        match (&mut self.phase, upstream_failed(ending.verdict)) {
            (Phase::Closed { run, tallies }, Some(failed)) => {
                let trips = match &self.settings.failures {
                    Trip::InARow(count) => run.count(call.serial, failed) >= *count && failed,
                    Trip::Rate(rate) => {
                        tallies.get_or_insert_default().failed.count(moment.now(), failed, rate)
                    }
                };
                if trips {
                    self.open(moment);
                }
            }
            (Phase::HalfOpen { .. }, Some(true)) => self.open(moment),
            (Phase::HalfOpen { probes, successes }, verdict) => {
                *probes = probes.saturating_sub(1);
                *successes += u32::from(verdict.is_some());
                if verdict.is_some() && *successes >= self.settings.successes_to_close {
                    self.enter(moment, CLOSED);
                }
            }
            (Phase::Closed { .. } | Phase::Open { .. }, _) => {}
        }
    }

    fn is_at_rest(&mut self, moment: &mut Moment<'_>) -> bool {
        // A key that is never called again must not hold its place for ever.
        self.state(moment) != BreakerState::Open || self.mode == BreakerMode::ForcedOpen
    }
}
