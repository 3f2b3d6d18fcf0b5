use parking_lot::Mutex;
use tokio::time::Instant;

/// This many different calls must fail before it is the upstream's fault and not theirs.
const WITNESSES: u32 = 3;

/// Tells an outage from a few calls that would fail at any time.
#[derive(Debug, Default)]
pub(crate) struct OutageWatch(Mutex<Evidence>);

#[derive(Debug, Default)]
struct Evidence {
    /// When the latest call to succeed was sent. Slow answers from before an outage began keep
    /// coming for a while, so order is by sending and not by arrival.
    last_success: Option<Instant>,
    last_failure: Option<Instant>,
    calls_failed_since: u32,
}

impl OutageWatch {
    pub(crate) fn succeeded(&self, sent_at: Instant) {
        let mut evidence = self.0.lock();
        evidence.last_success = evidence.last_success.max(Some(sent_at));
        if evidence.last_success >= evidence.last_failure {
            evidence.calls_failed_since = 0;
        }
    }

    /// Notes a failure, and says whether the upstream is down for everyone.
    pub(crate) fn failed(&self, sent_at: Instant, is_first_failure: bool) -> bool {
        let mut evidence = self.0.lock();
        if is_first_failure && Some(sent_at) > evidence.last_success {
            evidence.last_failure = evidence.last_failure.max(Some(sent_at));
            evidence.calls_failed_since = evidence.calls_failed_since.saturating_add(1);
        }
        evidence.calls_failed_since >= WITNESSES
    }
}
