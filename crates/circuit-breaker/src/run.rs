/// Failures in a row.
///
/// Slow answers from before an outage keep coming well into it. They do not break the run, as
/// long as most of the calls sent since it began have failed.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    failures: u32,
    first_serial: u64,
    sent_since: u32,
}

impl Run {
    pub(crate) const NONE: Self = Self { failures: 0, first_serial: 0, sent_since: 0 };

    #[inline]
    pub(crate) fn sent(&mut self) {
        self.sent_since = self.sent_since.saturating_add(1);
    }

    /// Counts a call's result, and gives the length of the run.
    #[inline]
    pub(crate) fn count(&mut self, serial: u64, failed: bool) -> u32 {
        if !failed {
            if serial > self.first_serial || self.sent_since / 2 > self.failures {
                self.failures = 0;
            }
        } else if self.failures == 0 {
            *self = Self { failures: 1, first_serial: serial, sent_since: 0 };
        } else {
            self.failures = self.failures.saturating_add(1);
        }
        self.failures
    }
}
