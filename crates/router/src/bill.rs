//! What a call leaves on record.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tower_leeway_core::{Usage, Verdict};
use tower_leeway_llm::Money;

/// A response extension: who answered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Routed {
    /// The channel's name.
    pub channel: Arc<str>,
    /// The model, under the name that callers use.
    pub model: Option<Arc<str>>,
    /// A cheaper model stood in for the one that was asked for.
    pub is_degraded: bool,
}

/// One sending of a call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attempt {
    /// Where it went.
    pub routed: Routed,
    /// How it ended, or `None` if it was dropped before an answer came.
    pub verdict: Option<Verdict>,
    /// The tokens that its answer reported.
    pub usage: Option<Usage>,
    /// What it cost, if it has a price. One that may have run and reported no usage costs its
    /// estimate.
    pub cost: Option<Money>,
    /// How long it waited for a channel.
    pub wait: Duration,
    /// From sending it to its end.
    pub latency: Duration,
}

/// Attempts, added up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Totals {
    /// How many there were.
    pub attempts: u64,
    /// How many succeeded.
    pub succeeded: u64,
    /// The tokens that they reported.
    pub usage: Usage,
    /// What those with a price cost.
    pub cost: Option<Money>,
    /// How long they waited.
    pub wait: Duration,
}

impl Totals {
    pub(crate) fn add(&mut self, attempt: &Attempt) {
        self.attempts += 1;
        self.succeeded += u64::from(attempt.verdict == Some(Verdict::Success));
        self.usage += attempt.usage.unwrap_or_default();
        self.cost = self.cost.into_iter().chain(attempt.cost).reduce(|sum, cost| sum + cost);
        self.wait = self.wait.saturating_add(attempt.wait);
    }
}

/// Every attempt of one call. Put one on a request, and each attempt is added to it as it ends,
/// the last with the response's body. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Bill(Arc<Mutex<SmallVec<Attempt, 1>>>);

impl Bill {
    /// The attempts that have ended.
    pub fn attempts(&self) -> Vec<Attempt> {
        self.0.lock().to_vec()
    }

    /// Visits those attempts, without copying them.
    pub fn for_each(&self, visit: impl FnMut(&Attempt)) {
        self.0.lock().iter().for_each(visit);
    }

    /// Those attempts, added up.
    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.0.lock().iter().for_each(|attempt| totals.add(attempt));
        totals
    }

    pub(crate) fn add(&self, attempt: Attempt) {
        self.0.lock().push(attempt);
    }
}
