use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::DropGuard;

use crate::{Call, Deadline};

/// What a retry layer tells the gates beneath it about the attempt that it is polling.
///
/// It travels in a thread-local for the length of one call or poll, because writing a request
/// extension would allocate on every call. It does not cross a `Buffer` or a spawned task.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttemptScope {
    /// The deadline over all attempts.
    pub deadline: Option<Deadline>,
    /// The call has been sent before, so it is no newcomer to a line.
    pub is_retry: bool,
}

/// What the gates tell the retry layer in return.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AttemptReport {
    /// The attempt is in a line, so it has not been sent.
    pub waiting: bool,
    /// The attempt was throttled, and a gate will pace the next.
    pub paced: bool,
    /// The throttle was the price of a gate's measuring a limit that no header shows.
    pub was_measuring: bool,
    /// The next attempt would go to another upstream.
    pub has_alternative: bool,
}

thread_local! {
    static SCOPE: Cell<AttemptScope> = const { Cell::new(AttemptScope { deadline: None, is_retry: false }) };
    static REPORT: Cell<AttemptReport> = const { Cell::new(AttemptReport { waiting: false, paced: false, was_measuring: false, has_alternative: false }) };
    static TIMED_OUT: Cell<bool> = const { Cell::new(false) };
}

/// The guard of [`AttemptScope::enter`].
#[derive(Debug)]
#[must_use = "dropping it leaves the scope"]
#[doc(hidden)]
pub struct EnteredScope {
    scope: AttemptScope,
    report: AttemptReport,
    on_this_thread: PhantomData<*const ()>,
}

impl EnteredScope {
    /// Leaves the scope, and gives what the gates reported in it.
    #[inline]
    pub fn report(self) -> AttemptReport {
        REPORT.get()
    }
}

impl Drop for EnteredScope {
    #[inline]
    fn drop(&mut self) {
        SCOPE.set(self.scope);
        REPORT.set(self.report);
    }
}

impl AttemptScope {
    /// Makes this the scope of a call or poll of the inner service, until the guard is dropped.
    #[inline]
    #[doc(hidden)]
    pub fn enter(self) -> EnteredScope {
        EnteredScope {
            scope: SCOPE.replace(self),
            report: REPORT.take(),
            on_this_thread: PhantomData,
        }
    }

    /// Runs `drop_attempt`, so that permits dropped in it count as upstream failures and not
    /// as a caller's change of mind.
    #[doc(hidden)]
    pub fn time_out(drop_attempt: impl FnOnce()) {
        let _restore = DropGuard::new(TIMED_OUT.replace(true), |outer| TIMED_OUT.set(outer));
        drop_attempt();
    }

    /// The scope of the attempt that is being called or polled.
    #[inline]
    pub fn current() -> Self {
        SCOPE.get()
    }

    /// Gives a call the attempt's deadline, and marks a retry as returning.
    #[inline]
    pub fn apply(self, call: Call) -> Call {
        Call { is_returning: call.is_returning || self.is_retry, ..call.deadline(self.deadline) }
    }

    /// Whether what is being dropped is so within [`time_out`](Self::time_out).
    #[inline]
    #[doc(hidden)]
    pub fn is_timing_out() -> bool {
        TIMED_OUT.get()
    }

    /// Adds to what the retry layer is told about the present poll.
    pub fn report(change: impl FnOnce(&mut AttemptReport)) {
        let mut report = REPORT.get();
        change(&mut report);
        REPORT.set(report);
    }
}
