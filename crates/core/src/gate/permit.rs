use super::Gate;
use super::admit::Pass;
use crate::{
    AttemptScope, Ending, Event, Failure, Key, Moment, Needs, Outcome, Reading, Usage, Verdict,
};

/// An admitted call. Dropping it ends the call: its slot is freed and its cost stays spent.
///
/// The default permit is empty, and does nothing.
#[derive(Debug, Default)]
#[must_use = "dropping a permit ends the call"]
pub struct Permit(Option<Held>);

#[derive(Debug)]
struct Held {
    gate: Gate,
    pass: Pass,
    verdict: Option<Verdict>,
}

impl Permit {
    #[inline]
    pub(super) fn new(gate: Gate, key: Key, pass: Pass) -> Self {
        let permit = Self(Some(Held { gate, pass, verdict: None }));
        if let Some(Held { gate, .. }) = &permit.0
            && gate.0.listeners.hear_every_call()
        {
            gate.0.listeners.emit(&Event::Admitted { key, cost: pass.admission.cost });
        }
        permit
    }

    #[inline]
    pub(crate) fn is_held(&self) -> bool {
        self.0.is_some()
    }

    /// Reports how the call was answered. `reading` is asked for only if the gate learns budgets.
    #[inline]
    pub fn answered<'a>(&mut self, outcome: &Outcome, reading: impl FnOnce() -> Reading<'a>) {
        let Some(held) = &mut self.0 else { return };
        held.verdict = Some(outcome.verdict);
        let needs = held.gate.0.needs;
        if needs.contains(Needs::ANSWERS) || outcome.verdict == Verdict::Throttled {
            held.answered(outcome, reading);
        }
    }

    /// Ends the call. A `verdict` replaces the answer's, as when a stream fails midway. With
    /// `usage`, token quotas get back what was not used and are charged any excess.
    #[inline]
    pub fn finish(mut self, verdict: Option<Verdict>, usage: Option<Usage>) {
        self.end(Ending { verdict, usage, ..Ending::default() });
    }

    /// Gives back the whole cost of a call that was never made.
    pub fn refund(mut self) {
        self.end(Ending { refunded: true, ..Ending::default() });
    }

    #[inline]
    pub(crate) fn end_as_answered(&mut self) {
        self.end(Ending::default());
    }

    #[inline]
    fn end(&mut self, mut ending: Ending) {
        // Taken first, so that a listener's panic cannot end it twice.
        if let Some(held) = self.0.take() {
            held.finished(&mut ending);
        }
    }
}

impl Held {
    #[inline(never)]
    fn answered<'a>(&self, outcome: &Outcome, reading: impl FnOnce() -> Reading<'a>) {
        let (gate, learns) = (&self.gate, self.gate.0.needs.contains(Needs::READINGS));
        let reading = if learns { reading() } else { Reading::default() };
        let key = gate.locked(|state, moment| {
            state.answered(moment, &self.pass, outcome, &reading);
            state.key(&self.pass)
        });
        for budget in reading.budgets() {
            gate.0.listeners.emit(&Event::BudgetRead { key, budget });
        }
        if outcome.verdict == Verdict::Throttled {
            AttemptScope::report(|report| report.paced |= learns);
            gate.0.listeners.emit(&Event::Throttled { key, wait: outcome.wait });
        }
    }

    fn finished(&self, ending: &mut Ending) {
        let Self { gate, pass, verdict } = self;
        let timed_out =
            AttemptScope::is_timing_out().then_some(Verdict::Failed(Failure::MayHaveRun));
        ending.answer = *verdict;
        ending.verdict = ending.verdict.or(timed_out).or(*verdict);
        let mut moment = Moment::new(gate);
        let key = gate.locked_at(&mut moment, |state, moment| {
            state.finished(moment, pass, ending);
            state.key(pass)
        });
        if gate.0.listeners.hear_every_call() {
            let (latency, Ending { verdict, usage, .. }) =
                (moment.now() - pass.admission.at, *ending);
            gate.0.listeners.emit(&Event::Finished { key, verdict, latency, usage });
        }
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        self.end_as_answered();
    }
}
