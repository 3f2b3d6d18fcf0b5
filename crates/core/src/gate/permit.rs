use super::Gate;
use super::admit::Pass;
use crate::{AttemptScope, Ending, Event, Failure, Needs, Outcome, Reading, Usage, Verdict};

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
    pub(super) fn new(gate: Gate, pass: Pass) -> Self {
        let permit = Self(Some(Held { gate, pass, verdict: None }));
        if let Some(Held { gate, .. }) = &permit.0
            && gate.0.listeners.hear_every_call()
        {
            gate.0.listeners.emit(&Event::Admitted { key: pass.key, cost: pass.admission.cost });
        }
        permit
    }

    /// Reports how the call was answered. `reading` is asked for only if the gate learns budgets.
    #[inline]
    pub fn answered<'a>(&mut self, outcome: &Outcome, reading: impl FnOnce() -> Reading<'a>) {
        let Some(held) = &mut self.0 else { return };
        held.verdict = Some(outcome.verdict);
        let needs = held.gate.0.needs;
        if needs.contains(Needs::ANSWERS) || outcome.verdict == Verdict::Throttled {
            let learns = needs.contains(Needs::READINGS);
            held.answered(outcome, &if learns { reading() } else { Reading::default() });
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
    fn end(&mut self, mut ending: Ending) {
        let Some(Held { gate, pass, verdict }) = self.0.take() else { return };
        let timed_out =
            AttemptScope::is_timing_out().then_some(Verdict::Failed(Failure::MayHaveRun));
        ending.answer = verdict;
        ending.verdict = ending.verdict.or(timed_out).or(verdict);
        gate.locked(|state, moment, _| state.finished(moment, &pass, &ending));
        if gate.0.listeners.hear_every_call() {
            let latency = gate.0.clock.now() - pass.admission.at;
            let Ending { verdict, usage, .. } = ending;
            gate.0.listeners.emit(&Event::Finished { key: pass.key, verdict, latency, usage });
        }
    }
}

impl Held {
    fn answered(&self, outcome: &Outcome, reading: &Reading<'_>) {
        let (gate, key) = (&self.gate, self.pass.key);
        gate.locked(|state, moment, _| state.answered(moment, &self.pass, outcome, reading));
        for budget in reading.budgets() {
            gate.0.listeners.emit(&Event::BudgetRead { key, budget });
        }
        if outcome.verdict == Verdict::Throttled {
            AttemptScope::report(|report| report.paced |= gate.0.needs.contains(Needs::READINGS));
            gate.0.listeners.emit(&Event::Throttled { key, wait: outcome.wait });
        }
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.end(Ending::default());
        }
    }
}
