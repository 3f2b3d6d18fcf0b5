use std::time::Duration;

use tower_leeway_core::{
    Admission, Capacity, Cost, Demand, Ending, Moment, Needs, Reason, Refusal, Standing, Time,
    Verdict, Wait,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(60);

/// Takes a channel out while its account is spent or its key is refused. It is kept for each model,
/// since some providers' quotas and keys are.
#[derive(Clone, Debug, Default)]
pub(crate) struct Account {
    /// Off where there is no other channel, since the provider's own answer says more than ours.
    pub(crate) takes_out: bool,
    next_probe: Option<Time>,
    last_serial: u64,
    /// Calls up to this one were sent before it went out.
    stale_serial: u64,
}

impl Account {
    pub(crate) fn is_out(&self) -> bool {
        self.next_probe.is_some()
    }

    pub(crate) fn bring_back(&mut self) {
        (self.next_probe, self.stale_serial) = (None, self.last_serial);
    }
}

impl Capacity for Account {
    fn needs(&self) -> Needs {
        Needs::ENDINGS
    }

    fn check(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Wait {
        match self.next_probe {
            None => Wait::None,
            Some(_) if demand.calls() > 1 => Wait::Release,
            Some(time) => Wait::until(time, moment.now()),
        }
    }

    fn standing(&mut self, moment: &mut Moment<'_>, _: Cost) -> Standing {
        let wait = self.next_probe.map(|time| time - moment.now());
        Standing::Hopeless(Refusal::new(Reason::ChannelsOut).with_wait(wait))
    }

    fn charge(&mut self, moment: &mut Moment<'_>, call: &Admission) {
        self.last_serial = call.serial;
        self.next_probe = self.next_probe.map(|_| moment.now() + PROBE_INTERVAL);
    }

    fn finished(&mut self, moment: &mut Moment<'_>, call: &Admission, ending: &Ending) {
        match ending.verdict.filter(|_| call.serial > self.stale_serial) {
            Some(Verdict::QuotaSpent | Verdict::KeyRefused) if self.takes_out => {
                self.next_probe = Some(moment.now() + PROBE_INTERVAL);
                self.stale_serial = self.last_serial;
            }
            Some(Verdict::Success) => self.next_probe = None,
            _ => {}
        }
    }

    fn is_at_rest(&mut self, moment: &mut Moment<'_>) -> bool {
        self.next_probe.is_none_or(|time| time <= moment.now())
    }
}
