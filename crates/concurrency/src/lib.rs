//! Limits the calls in flight, to a number that you give or one that it finds.
//!
//! Use it where the upstream counts open calls, or to bound your own sockets and memory.
//!
//! ```
//! use tower_leeway_concurrency::{Adaptive, ConcurrencyLayer};
//! # let client = tower::service_fn(|_: http::Request<String>| async {
//! #     Ok::<_, std::io::Error>(http::Response::new(String::new()))
//! # });
//!
//! let fixed = tower::ServiceBuilder::new().layer(ConcurrencyLayer::new(20)).service(client);
//! let found = ConcurrencyLayer::adaptive(Adaptive::between(1, 500));
//! ```
//!
//! # Beside tower's `ConcurrencyLimit`
//!
//! A slot is held until the response's body ends, so streams count. It is taken in `call`, so a
//! clone that is readied and never called holds none. Every service that the layer wraps shares
//! the one limit. Waiters form a bounded line with priorities.
//!
//! # Where it goes
//!
//! Beneath `RetryLayer`, so that backoff holds no slot. A fixed limit goes above the rate layers.
//! An adaptive one goes beneath them, or it would take their waiting for the upstream's latency.

mod adaptive;
mod latency;
mod slots;

use tower_leeway_core::{Gate, GateLayer, Gated, Key, Keys, Share, gate_layer};
use tower_leeway_http::Http;

pub use adaptive::Adaptive;
pub use slots::{Slots, SlotsState};

/// The service that [`ConcurrencyLayer`] makes.
pub type Concurrency<S, P = Http> = Gated<S, P>;

/// Admits a call when a slot is free, and frees the slot when the response has ended.
#[derive(Clone, Debug)]
pub struct ConcurrencyLayer<P = Http>(GateLayer<P>);

gate_layer!(ConcurrencyLayer);

impl ConcurrencyLayer {
    /// At most `limit` calls at once. With zero, calls wait until the limit is raised.
    pub fn new(limit: usize) -> Self {
        Self(GateLayer::new(Gate::builder().global(Slots::from(limit)), Http::new()))
    }

    /// As many calls at once as the upstream can take.
    pub fn adaptive(bounds: Adaptive) -> Self {
        Self(GateLayer::new(Gate::builder().global(Slots::from(bounds)), Http::new()))
    }

    /// A limit for each key, a number or [`Adaptive`], and none over all.
    pub fn keyed(keys: impl Into<Keys>, limit: impl Into<Slots>) -> Self {
        Self(GateLayer::new(Gate::builder(), Http::new())).per_key(keys, limit)
    }
}

impl<P> ConcurrencyLayer<P> {
    /// Adds a limit for each key: a number or [`Adaptive`].
    #[must_use]
    pub fn per_key(self, keys: impl Into<Keys>, limit: impl Into<Slots>) -> Self {
        Self(self.0.configure(|gate| gate.keys(keys).per_key(limit.into())))
    }

    /// A handle to read and change the limits while they are in use.
    pub fn handle(&self) -> ConcurrencyHandle {
        ConcurrencyHandle::from(self.gate().clone())
    }
}

/// Reads and changes the concurrency limits of a gate.
#[derive(Clone, Debug)]
pub struct ConcurrencyHandle(Gate);

impl ConcurrencyHandle {
    /// Where each limit stands for a call with this key: the global one, then the key's own.
    pub fn slots(&self, key: Key) -> Vec<SlotsState> {
        let mut states = Vec::new();
        self.0.inspect(key, |slots: &mut Slots, _| states.push(slots.state()));
        states
    }

    /// Changes a fixed limit, or the most that an adaptive one may reach. Calls in flight go on.
    pub fn set_limit(&self, share: Share, limit: usize) {
        self.0.update(share, |slots: &mut Slots, _| slots.set_limit(limit));
    }
}

impl From<Gate> for ConcurrencyHandle {
    fn from(gate: Gate) -> Self {
        Self(gate)
    }
}
