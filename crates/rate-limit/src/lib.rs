//! Keeps calls within quotas that you know: of requests or tokens, per second or per day.
//!
//! Use it for limits that are yours to set, such as a tenant's share or a server's own
//! protection. For a provider's limits, `HeaderBudgetLayer` needs no numbers.
//!
//! ```
//! use tower_leeway_rate_limit::{Quota, RateLimitLayer};
//! # let client = tower::service_fn(|_: http::Request<String>| async {
//! #     Ok::<_, std::io::Error>(http::Response::new(String::new()))
//! # });
//!
//! let limits = RateLimitLayer::new(Quota::per_minute(500)).and(Quota::per_minute(30_000).tokens());
//! let service = tower::ServiceBuilder::new().layer(limits).service(client);
//! ```
//!
//! # Beside tower's `RateLimit`
//!
//! This one is `Clone` with no `Buffer`, and all its clones and services share one limit. It
//! takes weighted costs, several quotas at once and a quota per key. It refills evenly, where
//! tower's resets a fixed window. Its waiters form a bounded line with priorities.
//!
//! # Where it goes
//!
//! Beneath `RetryLayer`, so that each attempt pays, and beneath `ConcurrencyLayer`, so that the
//! charge is made close to the real send.

mod bucket;
mod limiter;
mod quota;
mod set;
mod window;

use tower_leeway_core::{Gate, GateLayer, Gated, Key, Keys, Share, gate_layer};
use tower_leeway_http::Http;

pub use limiter::{QuotaLimiter, QuotaState};
pub use quota::{ParseQuotaError, Quota};
pub use set::QuotaSet;

/// The service that [`RateLimitLayer`] makes.
pub type RateLimit<S, P = Http> = Gated<S, P>;

/// Admits a call when it fits every quota, and charges all of them or none.
///
/// Calls wait their turn by default. With `.line(Line::none())` they are refused instead.
#[derive(Clone, Debug)]
pub struct RateLimitLayer<P = Http>(GateLayer<P>);

gate_layer!(RateLimitLayer);

impl RateLimitLayer {
    /// One quota for all calls.
    pub fn new(quota: Quota) -> Self {
        Self(GateLayer::new(Gate::builder(), Http::new())).and(quota)
    }

    /// A quota for each key, and none over all.
    pub fn keyed(keys: impl Into<Keys>, quota: Quota) -> Self {
        Self(GateLayer::new(Gate::builder(), Http::new())).per_key(keys, quota)
    }
}

impl<P> RateLimitLayer<P> {
    /// Adds a quota for all calls.
    #[must_use]
    pub fn and(self, quota: Quota) -> Self {
        Self(self.0.configure(|gate| gate.global(QuotaLimiter::new(quota))))
    }

    /// Adds a quota for each key. A layer has one kind of key, which is the last one given.
    #[must_use]
    pub fn per_key(self, keys: impl Into<Keys>, quota: Quota) -> Self {
        Self(self.0.configure(|gate| gate.keys(keys).per_key(QuotaLimiter::new(quota))))
    }

    /// A handle to read and change the quotas while they are in use.
    pub fn handle(&self) -> RateLimitHandle {
        RateLimitHandle::from(self.gate().clone())
    }
}

/// Reads and changes the quotas of a gate.
#[derive(Clone, Debug)]
pub struct RateLimitHandle(Gate);

impl RateLimitHandle {
    /// Where each quota stands for a call with this key: the global ones, then the key's own.
    pub fn quotas(&self, key: Key) -> Vec<QuotaState> {
        let mut states = Vec::new();
        self.0.inspect(key, |limiter: &mut QuotaLimiter, moment| {
            states.push(limiter.state(moment.now()))
        });
        states
    }

    /// Replaces the quota with the same unit and period, or failing that those with the same
    /// unit. What is spent stays spent. Returns whether there was one to replace.
    pub fn set_quota(&self, share: Share, quota: Quota) -> bool {
        [true, false].into_iter().any(|same_period| {
            let mut replaced = false;
            self.0.update(share, |limiter: &mut QuotaLimiter, moment| {
                let old = limiter.quota();
                if old.unit == quota.unit && (old.period == quota.period || !same_period) {
                    limiter.replace(quota, moment.now());
                    replaced = true;
                }
            });
            replaced
        })
    }
}

impl From<Gate> for RateLimitHandle {
    fn from(gate: Gate) -> Self {
        Self(gate)
    }
}
