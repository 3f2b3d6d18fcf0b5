//! Whether and when to try again. Nothing here waits.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::SmallRng;
use tokio::time::Instant;
use tower_leeway_core::{Deadline, Failure, Listeners, Outcome, Repeat, Verdict};

use crate::outage::OutageWatch;
use crate::{Backoff, RetryBudget};

/// When outages are waited out, a call that was never processed uses this part of an attempt.
const PARTS_OF_AN_ATTEMPT: u64 = 8;

/// An attempt that did not succeed, as a policy sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attempted {
    /// How it went.
    pub outcome: Outcome,
    /// What harm sending the call again could do.
    pub repeat: Repeat,
    /// How many attempts have been made, this one included.
    pub attempts: u32,
    /// The next attempt would go to another upstream, as beneath a router.
    pub has_alternative: bool,
}

/// A policy's answer. The attempt count, the deadline and the budget still apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// Give the result to the caller.
    Stop,
    /// Try again after the wait that was asked for, or else after the backoff.
    Retry,
    /// Try again after exactly this long.
    RetryAfter(Duration),
}

impl Attempted {
    /// An attempt that has no other upstream to turn to.
    pub fn new(outcome: Outcome, repeat: Repeat, attempts: u32) -> Self {
        Self { outcome, repeat, attempts, has_alternative: false }
    }

    /// What the built-in policy decides.
    pub fn default_decision(&self) -> Decision {
        let harmless = match self.outcome.verdict {
            Verdict::Failed(Failure::Errored) => {
                matches!(self.repeat, Repeat::Stateless | Repeat::Safe)
            }
            verdict => verdict.is_unprocessed() || self.repeat == Repeat::Safe,
        };
        let invited = self.outcome.should_retry == Some(true);
        let may_pass_elsewhere = match self.outcome.verdict {
            Verdict::QuotaSpent | Verdict::KeyRefused | Verdict::TooLarge => true,
            Verdict::Throttled | Verdict::Failed(_) => harmless || invited,
            _ => false,
        };
        if self.has_alternative && may_pass_elsewhere {
            Decision::RetryAfter(Duration::ZERO)
        } else if invited || (harmless && self.outcome.is_transient()) {
            Decision::Retry
        } else {
            Decision::Stop
        }
    }
}

type Policy = dyn Fn(&Attempted) -> Decision + Send + Sync;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) backoff: Backoff,
    pub(crate) attempts: u32,
    pub(crate) budget: RetryBudget,
    pub(crate) attempt_timeout: Option<Duration>,
    pub(crate) body_timeout: Option<Duration>,
    pub(crate) deadline: Option<Duration>,
    pub(crate) longest_wait: Duration,
    pub(crate) hedge_after: Option<Duration>,
    pub(crate) idempotency_keys: bool,
    pub(crate) outage: Option<Arc<OutageWatch>>,
    pub(crate) policy: Arc<Policy>,
    pub(crate) listeners: Listeners,
    pub(crate) rng: Arc<Mutex<SmallRng>>,
}

impl Settings {
    pub(crate) fn new(backoff: Backoff) -> Self {
        Self {
            backoff,
            attempts: 3,
            budget: RetryBudget::default(),
            attempt_timeout: Some(Duration::from_secs(30)),
            body_timeout: None,
            deadline: None,
            longest_wait: Duration::from_secs(120),
            hedge_after: None,
            idempotency_keys: false,
            outage: None,
            policy: Arc::new(Attempted::default_decision),
            listeners: Listeners::default(),
            rng: Arc::new(Mutex::new(rand::make_rng())),
        }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("backoff", &self.backoff)
            .field("attempts", &self.attempts)
            .field("attempt_timeout", &self.attempt_timeout)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}

/// What the policy needs to know besides [`Attempted`].
pub(crate) struct Circumstances {
    pub(crate) sent_at: Instant,
    pub(crate) deadline: Option<Deadline>,
    /// A gate beneath will hold the next attempt back.
    pub(crate) paced: bool,
    pub(crate) was_measuring: bool,
}

/// A decision to try again.
pub(crate) struct Plan {
    pub(crate) delay: Duration,
    /// The budget was empty, and must be asked again when the delay is over.
    pub(crate) owes_budget: bool,
}

/// What one call has used up so far.
#[derive(Default)]
pub(crate) struct Tab {
    retries: u32,
    last_delay: Duration,
    waited_on_refusals: Duration,
    /// Parts of attempts that are not held against it.
    excused: u64,
    has_failed: bool,
}

impl Tab {
    pub(crate) fn has_attempts_left(&self, settings: &Settings, attempts: u32) -> bool {
        u64::from(attempts) * PARTS_OF_AN_ATTEMPT
            < u64::from(settings.attempts) * PARTS_OF_AN_ATTEMPT + self.excused
    }

    pub(crate) fn plan(
        &mut self,
        settings: &Settings,
        attempted: &Attempted,
        circumstances: &Circumstances,
    ) -> Option<Plan> {
        let Outcome { verdict, wait, .. } = attempted.outcome;
        let refused = verdict == Verdict::Refused;
        let decision = if attempted.repeat == Repeat::Never {
            Decision::Stop
        } else {
            (settings.policy)(attempted)
        };
        if let Some(outage) =
            settings.outage.as_ref().filter(|_| !refused && decision != Decision::Stop)
        {
            let is_first_failure = !std::mem::replace(&mut self.has_failed, true);
            self.excused += match outage.failed(circumstances.sent_at, is_first_failure) {
                true => PARTS_OF_AN_ATTEMPT,
                false if verdict.is_unprocessed() => PARTS_OF_AN_ATTEMPT - 1,
                false => 0,
            };
        } else if circumstances.was_measuring {
            self.excused += PARTS_OF_AN_ATTEMPT / 2;
        }
        if !self.has_attempts_left(settings, attempted.attempts)
            || (wait > Some(settings.longest_wait) && !attempted.has_alternative)
        {
            return None;
        }
        let delay = match (decision, wait.filter(|wait| !wait.is_zero())) {
            (Decision::Stop, _) => return None,
            (Decision::RetryAfter(delay), _) => delay,
            (Decision::Retry, None) => self.backoff(settings),
            // Callers refused together would return together, for the same room.
            (Decision::Retry, Some(wait)) if refused && self.retries > 0 => {
                wait.max(self.backoff(settings))
            }
            (Decision::Retry, Some(wait)) => {
                self.retries = self.retries.saturating_add(1);
                let spread = (wait / 10).min(Duration::from_secs(1));
                wait.saturating_add(spread.mul_f64(settings.rng.lock().random()))
            }
        };
        if circumstances.deadline.is_some_and(|deadline| delay >= deadline.remaining()) {
            return None;
        }

        let patient = settings.outage.is_some();
        if refused {
            // The upstream saw nothing, so it costs no attempt and no budget, only time.
            self.waited_on_refusals =
                self.waited_on_refusals.saturating_add(delay.max(Duration::from_millis(1)));
            let may_wait = patient || self.waited_on_refusals <= settings.longest_wait;
            return may_wait.then_some(Plan {
                delay: delay.max(Duration::from_millis(1)),
                owes_budget: false,
            });
        }
        let paid = circumstances.paced || settings.budget.withdraw();
        (paid || patient).then_some(Plan { delay, owes_budget: !paid })
    }

    fn backoff(&mut self, settings: &Settings) -> Duration {
        self.last_delay =
            settings.backoff.delay(self.retries, self.last_delay, settings.rng.lock().random());
        self.retries = self.retries.saturating_add(1);
        self.last_delay
    }
}
