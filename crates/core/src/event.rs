use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{Level, debug, trace, warn};

use crate::{Budget, Cost, Key, Refusal, Usage, Verdict};

/// Something that happened in a layer. Events hold no credential, URL or body.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Event<'a> {
    /// A gate let a call through.
    Admitted { key: Key, cost: Cost },
    /// A call was admitted after `wait` in the line.
    Waited { key: Key, wait: Duration },
    /// A gate turned a call away.
    Refused { key: Key, refusal: Refusal },
    /// Attempt number `attempt` starts after `delay`. `after` is the verdict on the one before,
    /// or `None` for a hedge, which does not wait for it.
    Retried { attempt: u32, delay: Duration, after: Option<Verdict> },
    /// The upstream throttled a call, and perhaps named a `wait`.
    Throttled { key: Key, wait: Option<Duration> },
    /// A response reported a budget.
    BudgetRead { key: Key, budget: &'a Budget<'a> },
    /// A circuit breaker changed state.
    BreakerChanged { key: Key, from: BreakerState, to: BreakerState },
    /// An admitted call ended, `latency` after it was admitted. It has no `verdict` if it was
    /// dropped before an answer came.
    Finished { key: Key, verdict: Option<Verdict>, latency: Duration, usage: Option<Usage> },
}

/// Where a circuit breaker stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerState {
    /// Calls flow.
    Closed,
    /// Calls are refused.
    Open,
    /// A few probes may pass, to see whether the upstream is back.
    HalfOpen,
}

impl BreakerState {
    /// A short, fixed name for logs and metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Open => "open",
            Self::HalfOpen => "half_open",
        }
    }
}

/// Hears [`Event`]s. Any `Fn(&Event<'_>)` is one.
///
/// It runs on the caller's task with no lock held, so it may use the layer's handle. Keep it quick.
pub trait Listener: Send + Sync + 'static {
    /// Called once for each event.
    fn on_event(&self, event: &Event<'_>);
}

impl<F: Fn(&Event<'_>) + Send + Sync + 'static> Listener for F {
    fn on_event(&self, event: &Event<'_>) {
        self(event);
    }
}

/// Where a layer's events go: to `tracing`, under the target `leeway`, and to each listener.
#[derive(Clone, Default)]
pub struct Listeners(Vec<Arc<dyn Listener>>);

impl Listeners {
    /// Adds a listener.
    pub fn push(&mut self, listener: impl Listener) {
        self.0.push(Arc::new(listener));
    }

    /// Adds each of another's listeners.
    pub fn extend(&mut self, others: &Listeners) {
        self.0.extend_from_slice(&others.0);
    }

    /// Whether anyone wants the events that every call makes. If not, skip building them.
    #[inline]
    pub(crate) fn hear_every_call(&self) -> bool {
        !self.0.is_empty() || Level::TRACE <= LevelFilter::current()
    }

    /// Sends an event to all.
    pub fn emit(&self, event: &Event<'_>) {
        log(event);
        self.forward(event);
    }

    /// Whether there are no listeners.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends an event that has been logged already to the listeners alone.
    #[doc(hidden)]
    pub fn forward(&self, event: &Event<'_>) {
        for listener in &self.0 {
            listener.on_event(event);
        }
    }
}

impl fmt::Debug for Listeners {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listeners").field(&self.0.len()).finish()
    }
}

fn log(event: &Event<'_>) {
    match event {
        Event::Admitted { key, cost } => trace!(target: "leeway", ?key, ?cost, "admitted"),
        Event::Waited { key, wait } => debug!(target: "leeway", ?key, ?wait, "waited"),
        Event::Refused { key, refusal } => debug!(target: "leeway", ?key, %refusal, "refused"),
        Event::Retried { attempt, delay, after } => {
            debug!(target: "leeway", attempt, ?delay, ?after, "retried");
        }
        Event::Throttled { key, wait } => debug!(target: "leeway", ?key, ?wait, "throttled"),
        Event::BudgetRead { key, budget } => {
            let Budget { name, limit, remaining, reset, .. } = budget;
            debug!(target: "leeway", ?key, ?name, limit, remaining, ?reset, "budget read");
        }
        Event::BreakerChanged { key, from, to } => {
            warn!(target: "leeway", ?key, from = from.as_str(), to = to.as_str(), "breaker changed");
        }
        Event::Finished { key, verdict, latency, usage } => {
            trace!(target: "leeway", ?key, ?verdict, ?latency, ?usage, "finished");
        }
    }
}
