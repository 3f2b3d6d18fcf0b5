use std::time::Duration;

/// What became of one attempt. Every layer acts on the same verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It worked.
    Success,
    /// The request was wrong, and would be again.
    CallerFault,
    /// The upstream does not accept the credential.
    KeyRefused,
    /// The upstream asks us to slow down.
    Throttled,
    /// The account has nothing left, and a short wait will not change that.
    QuotaSpent,
    /// The call is larger than a limit, so it can never pass.
    TooLarge,
    /// The upstream, or the way to it, failed. Only this counts towards a breaker.
    Failed(Failure),
    /// One of our own layers turned it away, so it was never sent.
    Refused,
    /// The caller's own deadline passed, which says nothing about the upstream.
    Abandoned,
}

/// How far a failed call got, which decides whether it may be repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Failure {
    /// No connection was made.
    NotSent,
    /// The upstream declined to process it, as with 503.
    TurnedAway,
    /// The upstream answered with an error, as with 500.
    Errored,
    /// It was sent and no complete answer came, as with a timeout.
    MayHaveRun,
}

impl Verdict {
    /// Whether the upstream surely did no work on the call, for a reason that can pass.
    pub fn is_unprocessed(self) -> bool {
        use Failure::{NotSent, TurnedAway};
        matches!(self, Self::Throttled | Self::Refused | Self::Failed(NotSent | TurnedAway))
    }

    /// A short, fixed name for logs and metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::CallerFault => "caller_fault",
            Self::KeyRefused => "key_refused",
            Self::Throttled => "throttled",
            Self::QuotaSpent => "quota_spent",
            Self::TooLarge => "too_large",
            Self::Failed(Failure::NotSent) => "not_sent",
            Self::Failed(Failure::TurnedAway) => "turned_away",
            Self::Failed(Failure::Errored) => "errored",
            Self::Failed(Failure::MayHaveRun) => "may_have_run",
            Self::Refused => "refused",
            Self::Abandoned => "abandoned",
        }
    }
}

/// A [`Verdict`], with what the other side said about trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// What became of the attempt.
    pub verdict: Verdict,
    /// The wait that was asked for, as by `Retry-After`.
    pub wait: Option<Duration>,
    /// An explicit yes or no to a retry, as by `x-should-retry`. It overrides the verdict.
    pub should_retry: Option<bool>,
}

impl Outcome {
    /// A plain success.
    pub const SUCCESS: Self = Self::new(Verdict::Success);

    /// A verdict with no advice.
    pub const fn new(verdict: Verdict) -> Self {
        Self { verdict, wait: None, should_retry: None }
    }

    /// Adds the wait that was asked for.
    #[must_use]
    pub fn with_wait(self, wait: impl Into<Option<Duration>>) -> Self {
        Self { wait: wait.into(), ..self }
    }

    /// Whether the same call may succeed later, leaving aside whether repeating it is safe.
    pub fn is_transient(&self) -> bool {
        use Verdict::{Failed, Refused, Throttled};
        self.should_retry.unwrap_or(matches!(self.verdict, Throttled | Failed(_) | Refused))
    }
}

impl From<Verdict> for Outcome {
    fn from(verdict: Verdict) -> Self {
        Self::new(verdict)
    }
}
