use std::time::Duration;

use tower_leeway_core::{
    Admission, AttemptScope, Budget, Capacity, Cost, Demand, Ending, Failure, Moment, Needs,
    Outcome, Reading, Reason, Refusal, Reset, Standing, Time, Unit, Verdict, Wait,
};

use crate::hidden::Refused;
use crate::ledger::{self, Amounts, Ledger, Position, Seconds, duration, seconds, time};
use crate::pacer::Pacer;
use crate::schedule::{End, Sample, ServerClock, Span};
use crate::tracker::{BudgetState, Tracker, Traffic};

/// While a key is held for longer than we wait, one call goes this often to see if that is true.
const PROBE_INTERVAL: Seconds = 60.0;
/// A budget that has not been reported for this long, though calls were answered, is run blind.
const BLIND_AFTER: Seconds = 5.0;
/// An idle key may be forgotten after this long, if its budgets are full.
const IDLE: Seconds = 60.0;

/// What is learned of one key's limits, as a capacity. The default knows nothing.
#[derive(Clone, Debug)]
pub struct Learner {
    longest_wait: Seconds,
    starts_slowly: bool,
    pacer: Pacer,
    paused_until: Seconds,
    /// When a call was last sent or answered.
    last_contact: Seconds,
    /// The call that is testing a long hold.
    probe: Option<u64>,
    budgets: Vec<Tracker>,
    ledger: Ledger,
    traffic: Traffic,
    clock: ServerClock,
}

/// What a [`Learner`] knows at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Learned {
    /// The budgets that responses have reported.
    pub budgets: Vec<BudgetState>,
    /// The calls a second that pass a limit which no header shows, if one has been met.
    pub hidden_rate: Option<f64>,
    /// What is left of a pause that the provider asked for.
    pub paused_for: Duration,
}

impl Default for Learner {
    fn default() -> Self {
        Self {
            // Just over an hour, so that hourly windows are waited for.
            longest_wait: 3_660.0,
            starts_slowly: true,
            pacer: Pacer::new(true),
            paused_until: 0.0,
            last_contact: 0.0,
            probe: None,
            budgets: Vec::new(),
            ledger: Ledger::default(),
            traffic: Traffic::default(),
            clock: ServerClock::default(),
        }
    }
}

impl Learner {
    /// Refuses calls, in place of holding them, when the provider wants a longer wait than this.
    /// One call a minute still goes, in case the wait was a mistake. The default is 61 minutes.
    #[must_use]
    pub fn longest_wait(self, limit: Duration) -> Self {
        Self { longest_wait: limit.as_secs_f64(), ..self }
    }

    /// Holds nothing back until a response gives a reason to. Use it where calls are refused in
    /// place of waiting; elsewhere a first burst would go out blind.
    #[must_use]
    pub fn without_slow_start(self) -> Self {
        Self { starts_slowly: false, pacer: Pacer::new(false), ..self }
    }

    pub(crate) fn learned(&mut self, now: Time) -> Learned {
        let now = self.advance(now);
        Learned {
            budgets: self.budgets.iter().map(|budget| budget.state(now)).collect(),
            hidden_rate: self.pacer.learned_rate(),
            paused_for: duration(self.paused_until - now),
        }
    }

    fn advance(&mut self, now: Time) -> Seconds {
        let now = seconds(now);
        self.budgets.iter_mut().for_each(|budget| budget.advance(now, &self.ledger, &self.traffic));
        now
    }

    /// When the provider would take `demand`, or `None` if only an answer can tell.
    fn fits_at(&self, now: Seconds, demand: &Demand) -> Option<Seconds> {
        let amounts = ledger::on_sending(demand);
        let mut budgets = self
            .budgets
            .iter()
            .map(|budget| budget.fits_at(now, &amounts, demand.calls(), &self.traffic));
        budgets.try_fold(self.paused_until.max(self.pacer.fits_at(now, demand)), |latest, time| {
            Some(latest.max(time?))
        })
    }

    fn is_held_too_long(&self, now: Seconds, fits_at: Seconds) -> bool {
        fits_at - now > self.longest_wait && self.traffic.in_flight == 0
            || self.paused_until - now > self.longest_wait
    }

    fn record(&mut self, now: Seconds, amounts: Amounts, serial: Option<u64>) {
        if let Some(oldest) = self.ledger.overdue(now) {
            // In batches, because each budget that still needs the entries must replay the rest.
            let keep_from = oldest + (self.ledger.end() - oldest).div_ceil(8);
            self.budgets
                .iter_mut()
                .for_each(|budget| budget.coast(&self.ledger, keep_from, &self.traffic));
            self.ledger.forget_before(keep_from);
        }
        let average = match serial {
            Some(serial) => {
                self.ledger.record_send(now, serial, amounts);
                &mut self.traffic.on_sending
            }
            None => {
                self.ledger.record(now, amounts);
                &mut self.traffic.on_ending
            }
        };
        let weight = if *average == Amounts::default() { 1.0 } else { 0.05 };
        average
            .iter_mut()
            .zip(amounts)
            .for_each(|(average, amount)| *average += weight * (amount - *average));
        self.budgets.iter_mut().for_each(|budget| budget.record(now, &amounts, serial.is_some()));
    }

    fn void(&mut self, call: &Admission) {
        if let Some((position, amounts)) =
            self.ledger.find(call.serial).and_then(|at| Some((at, self.ledger.void(at)?)))
        {
            self.budgets.iter_mut().for_each(|budget| budget.void(position, &amounts));
        }
    }

    fn refused_without_reason(&mut self, now: Seconds, call: &Admission, refusal: Refused) {
        if let Some(entry) =
            self.ledger.find(call.serial).and_then(|position| self.ledger.get(position))
        {
            let tokens = call.cost.amount(Unit::Tokens) as f64;
            let sent_lately = self.ledger.sent_between(entry.at - 1.0, entry.at);
            self.pacer.refused(
                now,
                Refused { sent_at: entry.at, sent: entry.sent, sent_lately, ..refusal },
                tokens,
            );
        }
    }

    /// Takes in one budget's reading, and says whether it shows too little left for the call.
    fn read(
        &mut self,
        budget: &Budget<'_>,
        call: &Admission,
        (span, position): (Span, Position),
        throttled: bool,
    ) -> bool {
        let (Some(unit), Some(remaining)) = (budget.unit, budget.remaining) else { return false };
        let is_rounded =
            unit != Unit::Requests && remaining % 1_000.0 == 0.0 && budget.limit >= Some(10_000.0);
        let sample = Sample {
            span,
            end: End::of(budget, span, &self.clock),
            stated_period: budget.window.map(|window| window.as_secs_f64().max(1e-3)),
            limit: budget.limit.filter(|limit| *limit >= 1.0).map(|limit| limit.max(remaining)),
            remaining,
            step: if is_rounded { 1_000.0 } else { 1.0 },
        };
        // A success under a limit of zero says that there is no such limit.
        if budget.limit == Some(0.0) && !throttled {
            return false;
        }
        let tracker = match self.budgets.iter().position(|tracker| tracker.name == budget.name) {
            Some(index) => {
                self.budgets[index].read(&sample, position, throttled, &self.ledger, &self.traffic);
                &self.budgets[index]
            }
            None => {
                if self.budgets.len() >= Reading::MAX_BUDGETS {
                    self.budgets.sort_by(|a, b| b.last_read().total_cmp(&a.last_read()));
                    self.budgets.pop();
                }
                let mut tracker = Tracker::new(
                    budget.name.to_string(),
                    unit,
                    budget.refill,
                    &sample,
                    position,
                    &self.ledger,
                );
                tracker.project(&self.ledger, &self.traffic);
                self.budgets.push_mut(tracker)
            }
        };
        throttled
            && tracker.is_short_of(tracker.price(&ledger::on_sending(&call.cost.into())), remaining)
    }
}

impl Capacity for Learner {
    fn needs(&self) -> Needs {
        Needs::READINGS | Needs::TIME
    }

    fn check(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Wait {
        let now = self.advance(moment.now());
        if self.budgets.is_empty() && self.paused_until <= now && self.pacer.is_unlimited() {
            return Wait::None;
        }
        let Some(fits_at) = self.fits_at(now, demand) else { return Wait::Release };
        let may_probe = demand.calls() == 1 && now >= self.last_contact + PROBE_INTERVAL;
        if fits_at <= now || (may_probe && self.is_held_too_long(now, fits_at)) {
            Wait::None
        } else {
            Wait::Until(time(fits_at).max(moment.now() + Duration::from_nanos(1)))
        }
    }

    fn earliest(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Time {
        let (now, amounts) = (self.advance(moment.now()), ledger::on_sending(demand));
        time(
            self.budgets
                .iter()
                .map(|budget| budget.earliest(now, &amounts))
                .fold(self.paused_until, f64::max),
        )
    }

    fn standing(&mut self, moment: &mut Moment<'_>, cost: Cost) -> Standing {
        let (now, amounts) = (seconds(moment.now()), ledger::on_sending(&cost.into()));
        let fits_at = self.fits_at(now, &cost.into());
        let reason = if self.paused_until > now { Reason::Paused } else { Reason::RateLimited };
        let mut refusal = Refusal::new(reason).with_wait(fits_at.map(|time| duration(time - now)));
        let mut budgets = self.budgets.iter();
        refusal.quota = budgets
            .find(|budget| budget.fits_at(now, &amounts, 1, &self.traffic) == fits_at)
            .map(Tracker::quota);
        if fits_at.is_some_and(|time| self.is_held_too_long(now, time)) {
            Standing::Hopeless(refusal)
        } else {
            Standing::MayWait(refusal)
        }
    }

    fn charge(&mut self, moment: &mut Moment<'_>, call: &Admission) {
        let now = seconds(moment.now());
        if now >= self.last_contact + PROBE_INTERVAL
            && self.fits_at(now, &call.cost.into()) > Some(now)
        {
            self.probe = Some(call.serial);
        }
        self.last_contact = now;
        self.traffic.in_flight += 1;
        self.pacer.sent(now, &call.cost.into());
        self.record(now, ledger::on_sending(&call.cost.into()), Some(call.serial));
    }

    fn answered(
        &mut self,
        moment: &mut Moment<'_>,
        call: &Admission,
        outcome: &Outcome,
        reading: &Reading<'_>,
    ) {
        let now = self.advance(moment.now());
        let span = Span { sent: seconds(call.at), answered: now };
        let verdict = outcome.verdict;
        self.last_contact = now;
        if self.probe.take_if(|probe| *probe == call.serial).is_some()
            && verdict == Verdict::Success
        {
            *self = Self {
                longest_wait: self.longest_wait,
                starts_slowly: self.starts_slowly,
                pacer: Pacer::new(self.starts_slowly),
                last_contact: now,
                traffic: self.traffic.clone(),
                ..Self::default()
            };
        }
        // A rejection with no reading came before the limiter, most likely.
        let was_not_counted = verdict == Verdict::CallerFault && reading.budgets().is_empty();
        if verdict.is_unprocessed() || verdict == Verdict::TooLarge || was_not_counted {
            self.void(call);
        }
        // nginx refuses with 503 by default, so with no budgets to go by that is a throttle too.
        let turned_away = verdict == Verdict::Failed(Failure::TurnedAway);
        let throttled = verdict == Verdict::Throttled;
        let wait = outcome.wait.filter(|_| throttled || turned_away).map(|wait| wait.as_secs_f64());
        self.paused_until = self.paused_until.max(wait.map_or(0.0, |wait| now + wait));

        let has_budgets = !(reading.budgets().is_empty() && self.budgets.is_empty());
        let position = has_budgets.then(|| self.ledger.find(call.serial)).flatten();
        let mut is_explained = false;
        if let Some(position) = position {
            if reading.budgets().iter().any(|budget| matches!(budget.reset, Some(Reset::At(_)))) {
                self.clock.observe(reading.date, span);
            }
            for budget in reading.budgets() {
                is_explained |= self.read(budget, call, (span, position), throttled);
            }
            let blind = self.budgets.iter_mut().filter(|budget| {
                span.sent > budget.last_read().max(budget.anchor().1 + 0.5)
                    && now > budget.last_read() + BLIND_AFTER
            });
            blind.for_each(|budget| budget.coast(&self.ledger, position + 1, &self.traffic));
        }

        if (throttled && !is_explained) || (turned_away && self.budgets.is_empty()) {
            let refusal = Refused { wait, may_be_outage: turned_away, ..Refused::default() };
            self.refused_without_reason(now, call, refusal);
            let was_measuring = throttled && wait.is_none() && self.pacer.is_mostly_accepted();
            AttemptScope::report(|report| report.was_measuring |= was_measuring);
        } else if verdict.is_unprocessed() {
            self.pacer.refused_elsewhere();
        } else if matches!(verdict, Verdict::Success | Verdict::CallerFault | Verdict::TooLarge) {
            self.pacer.accepted(now, now - span.sent);
            if self.pacer.is_widening() {
                let rates =
                    self.budgets.iter().map(|budget| budget.sustainable_rate(now, &self.traffic));
                let is_proved = self.budgets.iter().any(Tracker::has_proved_windows);
                self.pacer.set_floor(rates.reduce(f64::min).unwrap_or(0.0), is_proved);
            }
        }
    }

    fn finished(&mut self, moment: &mut Moment<'_>, call: &Admission, ending: &Ending) {
        self.traffic.in_flight = self.traffic.in_flight.saturating_sub(1);
        if ending.refunded {
            self.void(call);
        } else if (ending.answer, ending.verdict)
            == (Some(Verdict::Success), Some(Verdict::Throttled))
        {
            // The refusal came as an event inside a 200 stream.
            self.refused_without_reason(seconds(moment.now()), call, Refused::default());
        } else if let Some(usage) = ending.usage.filter(|_| !self.budgets.is_empty()) {
            self.record(seconds(moment.now()), ledger::on_ending(call.cost, &usage), None);
        }
        if self.traffic.in_flight == 0 {
            let anchors = self.budgets.iter().map(|budget| budget.anchor().0);
            self.ledger
                .forget_old(anchors.fold(Position::MAX, Position::min), self.last_contact - 1.0);
        }
    }

    fn is_at_rest(&mut self, moment: &mut Moment<'_>) -> bool {
        let now = seconds(moment.now());
        now >= self.paused_until.max(self.last_contact + IDLE)
            && self.budgets.iter().all(|budget| budget.is_full(now))
    }
}
