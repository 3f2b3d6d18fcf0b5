use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use crate::{Failure, Outcome, Unit, Verdict};

/// Any error, as tower passes it.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// The error of every layer: a refusal, a timeout, or the inner service's own error.
///
/// It is not generic, so reordering layers changes no types.
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    cause: Cause,
    outcome: Outcome,
    attempts: Option<u32>,
}

#[derive(Debug)]
enum Cause {
    Refused(Refusal),
    TimedOut(Timeout),
    Inner(BoxError),
}

impl Error {
    fn new(cause: Cause, outcome: Outcome) -> Self {
        Self(Box::new(Details { cause, outcome, attempts: None }))
    }

    /// Wraps an inner service's error with the outcome that `judge` gives it. An [`Error`] from
    /// a layer further in has been judged already, and comes back as it is.
    pub fn judged(error: impl Into<BoxError>, judge: impl FnOnce(&BoxError) -> Outcome) -> Self {
        match error.into().downcast::<Self>() {
            Ok(ours) => *ours,
            Err(inner) => {
                let outcome = Self::find(&*inner).map_or_else(|| judge(&inner), Self::outcome);
                Self::new(Cause::Inner(inner), outcome)
            }
        }
    }

    /// Wraps an error that came before anything was sent, such as one from `poll_ready`.
    pub fn not_sent(error: impl Into<BoxError>) -> Self {
        Self::judged(error, |_| Verdict::Failed(Failure::NotSent).into())
    }

    /// Finds our error in a chain of sources, as when a client library has wrapped it.
    pub fn find<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Self> {
        std::iter::successors(Some(error), |&error| error.source()).find_map(|e| e.downcast_ref())
    }

    /// Why one of our layers turned the call away, if one did.
    pub fn refusal(&self) -> Option<&Refusal> {
        match &self.0.cause {
            Cause::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    /// Which time limit passed, if one did.
    pub fn timeout(&self) -> Option<Timeout> {
        match self.0.cause {
            Cause::TimedOut(timeout) => Some(timeout),
            _ => None,
        }
    }

    /// The inner service's error, if it is one.
    pub fn into_inner(self) -> Result<BoxError, Self> {
        match self.0.cause {
            Cause::Inner(inner) => Ok(inner),
            _ => Err(self),
        }
    }

    /// The verdict on the last attempt, and the wait that goes with it.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome
    }

    /// Replaces the outcome, as a classifier does.
    #[must_use]
    pub fn with_outcome(mut self, outcome: Outcome) -> Self {
        self.0.outcome = outcome;
        self
    }

    /// Whether the upstream may have processed, and billed, the last attempt.
    pub fn may_have_run(&self) -> bool {
        matches!(self.outcome().verdict, Verdict::Failed(Failure::MayHaveRun) | Verdict::Abandoned)
    }

    /// How many times the call was sent, or tried to be.
    pub fn attempts(&self) -> u32 {
        self.0.attempts.unwrap_or(u32::from(self.refusal().is_none()))
    }

    /// Records how many attempts were made.
    #[must_use]
    pub fn with_attempts(mut self, attempts: u32) -> Self {
        self.0.attempts = Some(attempts);
        self
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let mut outcome = Outcome::new(Verdict::Refused).with_wait(refusal.wait);
        outcome.should_retry = Some(refusal.reason.passes_with_time());
        Self::new(Cause::Refused(refusal), outcome)
    }
}

impl From<Timeout> for Error {
    fn from(timeout: Timeout) -> Self {
        let verdict = match timeout {
            Timeout::Connect => Verdict::Failed(Failure::NotSent),
            Timeout::Attempt | Timeout::Body => Verdict::Failed(Failure::MayHaveRun),
            Timeout::Deadline => Verdict::Abandoned,
        };
        Self::new(Cause::TimedOut(timeout), verdict.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.cause {
            Cause::Refused(refusal) => refusal.fmt(f)?,
            Cause::TimedOut(timeout) => timeout.fmt(f)?,
            Cause::Inner(_) => f.write_str("the call failed")?,
        }
        if self.attempts() > 1 {
            write!(f, " after {} attempts", self.attempts())?;
        }
        if self.may_have_run() {
            f.write_str(", and it may have been processed")?;
        }
        Ok(())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.0.cause {
            Cause::Inner(inner) => Some(&**inner),
            _ => None,
        }
    }
}

/// Which time limit passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timeout {
    /// No connection was made in time.
    Connect,
    /// The response's head did not come in time.
    Attempt,
    /// The response's body stalled.
    Body,
    /// The call's deadline passed while it was in flight.
    Deadline,
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Connect => "connecting timed out",
            Self::Attempt => "the call timed out",
            Self::Body => "the response stalled",
            Self::Deadline => "the call's deadline passed",
        })
    }
}

/// A call that we turned away before sending it.
///
/// It spent nothing, except in a layer further out that has only quotas of requests: such a layer
/// does not follow its calls to their end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// Why.
    pub reason: Reason,
    /// How long until such a call could pass, where that is known.
    pub wait: Option<Duration>,
    /// The size and period of the quota that was in the way, if one was.
    pub quota: Option<(u64, Duration)>,
}

impl Refusal {
    /// A refusal with no wait hint.
    pub const fn new(reason: Reason) -> Self {
        Self { reason, wait: None, quota: None }
    }

    /// Adds a wait hint.
    #[must_use]
    pub fn with_wait(self, wait: impl Into<Option<Duration>>) -> Self {
        Self { wait: wait.into(), ..self }
    }

    /// Names the quota that was in the way.
    #[must_use]
    pub fn with_quota(self, limit: u64, period: Duration) -> Self {
        Self { quota: Some((limit, period)), ..self }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reason.fmt(f)?;
        self.wait.map_or(Ok(()), |wait| write!(f, "; try again in {wait:.1?}"))
    }
}

impl StdError for Refusal {}

/// Why a call was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// A quota is spent, and the gate does not wait.
    RateLimited,
    /// Every slot is taken, and the gate does not wait.
    Busy,
    /// The upstream asked for a pause, and the gate does not wait that long.
    Paused,
    /// The circuit breaker is open.
    BreakerOpen,
    /// The line is full.
    LineFull,
    /// A call of higher priority took its place in a full line.
    Evicted,
    /// It could not start before its deadline, or within the line's longest wait.
    Deadline,
    /// Its cost is more than a limit can ever hold.
    TooLarge {
        /// The call's cost.
        cost: u64,
        /// The most that the limit holds.
        limit: u64,
        /// What both are counted in.
        unit: Unit,
    },
    /// The table of keys is full.
    TooManyKeys,
    /// The gate was closed.
    Closed,
    /// No channel serves its model.
    UnknownModel,
    /// Each channel for it has a spent account or a refused key.
    ChannelsOut,
    /// Its estimated price would pass a spend cap.
    SpendCap,
    /// It is under a spend cap, and its price is not known.
    Unpriced,
    /// A shared store has yet to answer. Only a call that cannot wait at all is refused for this.
    Asking,
    /// A shared store cannot be reached.
    StoreAway,
}

impl Reason {
    /// Shed load is not retried: coming back would only add to it.
    fn passes_with_time(self) -> bool {
        matches!(self, Self::RateLimited | Self::Paused | Self::BreakerOpen)
    }

    /// A short, fixed name for logs and metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::RateLimited => "rate_limited",
            Self::Busy => "busy",
            Self::Paused => "paused",
            Self::BreakerOpen => "breaker_open",
            Self::LineFull => "line_full",
            Self::Evicted => "evicted",
            Self::Deadline => "deadline",
            Self::TooLarge { .. } => "too_large",
            Self::TooManyKeys => "too_many_keys",
            Self::Closed => "closed",
            Self::UnknownModel => "unknown_model",
            Self::ChannelsOut => "channels_out",
            Self::SpendCap => "spend_cap",
            Self::Unpriced => "unpriced",
            Self::Asking => "asking",
            Self::StoreAway => "store_away",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RateLimited => "the rate limit is spent",
            Self::Busy => "too many calls are in flight",
            Self::Paused => "the upstream asked for a pause",
            Self::BreakerOpen => "the circuit breaker is open",
            Self::LineFull => "too many calls are waiting",
            Self::Evicted => "a call of higher priority took this one's place in the line",
            Self::Deadline => "the call could not start in time",
            Self::TooLarge { cost, limit, unit } => {
                return write!(f, "a cost of {cost} {unit} can never fit a limit of {limit}");
            }
            Self::TooManyKeys => "too many keys are in use",
            Self::Closed => "the gate is closed",
            Self::UnknownModel => "no channel serves the model",
            Self::ChannelsOut => "each channel's account is spent or its key refused",
            Self::SpendCap => {
                "the call, with the most output that it may give, could pass a spend cap"
            }
            Self::Unpriced => "a spend cap applies, and the call has no price",
            Self::Asking => "the shared limits have yet to answer",
            Self::StoreAway => "the shared limits cannot be reached",
        })
    }
}
