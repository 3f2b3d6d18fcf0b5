//! Learns a provider's limits from its responses, and paces calls to use all of them.
//!
//! Use it for any API whose limits you do not control. It needs no numbers and no provider's name.
//!
//! ```
//! use tower_leeway_header_budget::HeaderBudgetLayer;
//! # let client = tower::service_fn(|_: http::Request<String>| async {
//! #     Ok::<_, std::io::Error>(http::Response::new(String::new()))
//! # });
//!
//! let service = tower::ServiceBuilder::new().layer(HeaderBudgetLayer::default()).service(client);
//! ```
//!
//! - It starts with one call and speeds up as calls succeed.
//! - For each budget that responses report, it projects the level now, and admits a call only
//!   when its `Cost` fits. With no cost given, it uses the average that the readings show.
//! - `Retry-After` on a refusal pauses every call with the same key.
//! - Where refusals come that no budget explains, it learns a rate from them.
//!
//! All of that is kept apart for each host, credential and model. Each reading is reported through
//! `tracing`, at the debug level under the target `leeway`.
//!
//! # Beside tower
//!
//! tower's limits are numbers that you give it. Nothing there reads a response.
//!
//! # Where it goes
//!
//! Innermost, where its charge is closest to the real send, and beneath `RetryLayer`.

mod filter;
mod hidden;
mod learner;
mod ledger;
mod pacer;
mod schedule;
mod tracker;

use tower_leeway_core::{Gate, GateLayer, Gated, Key, KeyBy, Keys, gate_layer};
use tower_leeway_http::Http;

pub use learner::{Learned, Learner};
pub use tracker::BudgetState;

/// The service that [`HeaderBudgetLayer`] makes.
pub type HeaderBudget<S, P = Http> = Gated<S, P>;

/// Admits a call when the provider will, as far as its responses tell.
#[derive(Clone, Debug)]
pub struct HeaderBudgetLayer<P = Http>(GateLayer<P>);

gate_layer!(HeaderBudgetLayer);

impl HeaderBudgetLayer {
    /// Learns with these settings, for each host, credential and model.
    pub fn new(learner: Learner) -> Self {
        Self(GateLayer::new(Gate::builder().keys(KeyBy::UPSTREAM).per_key(learner), Http::new()))
    }
}

impl Default for HeaderBudgetLayer {
    fn default() -> Self {
        Self::new(Learner::default())
    }
}

impl<P> HeaderBudgetLayer<P> {
    /// Keeps budgets apart by other parts of a request, as for models that share one pool.
    #[must_use]
    pub fn keys(self, keys: impl Into<Keys>) -> Self {
        Self(self.0.configure(|gate| gate.keys(keys)))
    }

    /// A handle to read what has been learned.
    pub fn handle(&self) -> HeaderBudgetHandle {
        HeaderBudgetHandle::from(self.gate().clone())
    }
}

/// Reads what a gate has learned.
#[derive(Clone, Debug)]
pub struct HeaderBudgetHandle(Gate);

impl HeaderBudgetHandle {
    /// What is known for each key.
    pub fn learned(&self) -> Vec<(Key, Learned)> {
        let mut all = Vec::new();
        for key in self.0.keys() {
            self.0.inspect(key, |learner: &mut Learner, moment| {
                all.push((key, learner.learned(moment.now())))
            });
        }
        all
    }
}

impl From<Gate> for HeaderBudgetHandle {
    fn from(gate: Gate) -> Self {
        Self(gate)
    }
}
