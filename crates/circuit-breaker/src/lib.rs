//! Stops calling an upstream that is failing, and probes it until it is back.
//!
//! Use it so that an outage costs a quick refusal and not a timeout for every call, and so that
//! the upstream has room to recover.
//!
//! ```
//! use std::time::Duration;
//! use tower_leeway_circuit_breaker::{Breaker, CircuitBreakerLayer};
//! # let client = tower::service_fn(|_: http::Request<String>| async {
//! #     Ok::<_, std::io::Error>(http::Response::new(String::new()))
//! # });
//!
//! let breaker = Breaker::failure_rate(0.5, Duration::from_secs(30), 20)
//!     .open_for(Duration::from_secs(1))
//!     .growing_to(Duration::from_secs(60));
//! let service = tower::ServiceBuilder::new().layer(CircuitBreakerLayer::new(breaker)).service(client);
//! ```
//!
//! # Beside tower
//!
//! tower has no breaker; its `LoadShed` reacts to readiness, not to results. This one counts only
//! the upstream's failures, a stream that breaks midway among them. Throttles, 4xx answers,
//! callers' own deadlines and other layers' refusals count for nothing.
//!
//! # Where it goes
//!
//! Beneath `RetryLayer`, so that it sees each attempt and its timeout. Above the layers that
//! wait, so that a call is refused before it queues.

mod circuit;
mod run;
mod settings;
mod tally;

use tower_leeway_core::{Gate, GateLayer, Gated, Key, Keys, Line, Share, gate_layer};
use tower_leeway_http::Http;

pub use circuit::{BreakerMode, Circuit};
pub use settings::Breaker;
pub use tower_leeway_core::BreakerState;

/// The service that [`CircuitBreakerLayer`] makes.
pub type CircuitBreaker<S, P = Http> = Gated<S, P>;

/// Refuses calls at once while the upstream is failing.
#[derive(Clone, Debug)]
pub struct CircuitBreakerLayer<P = Http>(GateLayer<P>);

gate_layer!(CircuitBreakerLayer);

impl CircuitBreakerLayer {
    /// One breaker for all calls.
    pub fn new(breaker: Breaker) -> Self {
        Self(GateLayer::new(
            Gate::builder().line(Line::none()).global(Circuit::new(breaker)),
            Http::new(),
        ))
    }

    /// A breaker for each key.
    pub fn keyed(keys: impl Into<Keys>, breaker: Breaker) -> Self {
        let gate = Gate::builder().line(Line::none()).keys(keys).per_key(Circuit::new(breaker));
        Self(GateLayer::new(gate, Http::new()))
    }
}

impl Default for CircuitBreakerLayer {
    fn default() -> Self {
        Self::new(Breaker::default())
    }
}

impl<P> CircuitBreakerLayer<P> {
    /// A handle to read and override the breaker while it is in use.
    pub fn handle(&self) -> CircuitBreakerHandle {
        CircuitBreakerHandle::from(self.gate().clone())
    }
}

/// Reads and overrides the breakers of a gate.
#[derive(Clone, Debug)]
pub struct CircuitBreakerHandle(Gate);

impl CircuitBreakerHandle {
    /// The state of this key's breaker. With one breaker for all calls, any key will do.
    pub fn state(&self, key: Key) -> BreakerState {
        let mut state = BreakerState::Closed;
        self.0.inspect(key, |circuit: &mut Circuit, moment| state = circuit.state(moment));
        state
    }

    /// Sets the mode of every breaker.
    pub fn set_mode(&self, mode: BreakerMode) {
        for share in [Share::Global, Share::PerKey] {
            self.0.update(share, |circuit: &mut Circuit, moment| circuit.set_mode(moment, mode));
        }
    }
}

impl From<Gate> for CircuitBreakerHandle {
    fn from(gate: Gate) -> Self {
        Self(gate)
    }
}
