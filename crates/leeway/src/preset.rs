use std::fmt;
use std::time::Duration;

use tower::Layer;
use tower::layer::util::Identity;
use tower_leeway_circuit_breaker::{Breaker, Circuit, CircuitBreakerHandle};
use tower_leeway_concurrency::{ConcurrencyHandle, Slots};
use tower_leeway_core::{
    Clock, Gate, GateBuilder, GateLayer, Gated, KeyBy, Keys, Line, Listener, Listeners,
};
use tower_leeway_header_budget::{HeaderBudgetHandle, Learner};
use tower_leeway_http::Http;
use tower_leeway_llm::{Llm, LlmLayer};
use tower_leeway_rate_limit::{Quota, QuotaLimiter, RateLimitHandle};
use tower_leeway_retry::{ByClone, Retry, RetryLayer};

const DEFAULT_CONCURRENCY: usize = 1_000;
const LLM_TIMEOUT: Duration = Duration::from_secs(600);

/// A service behind [`Leeway::http`].
pub type HttpService<S, R = ByClone> = Retry<Gated<S, Http>, Http, R>;
/// A service behind [`Leeway::llm`].
pub type LlmService<S> = Llm<HttpService<S>>;

/// All five layers as one: retries around a single gate that holds every limit.
///
/// A call is admitted to all limits or to none, so it never holds a slot while it waits for
/// tokens. Budgets and breakers are kept for each host, credential and model. Clones, and all
/// the services that it wraps, share them.
///
/// It differs from the layers' own defaults in three ways. At most 1,000 calls are in flight. The
/// breaker opens for 1 s, doubling to 60 s. And calls already in line wait for it to close.
#[derive(Clone, Debug)]
pub struct Leeway<Outer = LlmLayer, R = ByClone> {
    outer: Outer,
    retry: RetryLayer<Http, R>,
    gate: GateLayer<Http>,
}

impl Leeway {
    /// For LLM APIs. It estimates each call's tokens, settles them against the real usage, and
    /// allows 600 s for a response's head and between the frames of its body.
    pub fn llm() -> LeewayBuilder<LlmLayer> {
        LeewayBuilder::new(LlmLayer::default())
            .retry(|retry| retry.attempt_timeout(LLM_TIMEOUT).body_timeout(LLM_TIMEOUT))
    }

    /// For any other HTTP API.
    pub fn http() -> LeewayBuilder<Identity> {
        LeewayBuilder::new(Identity::new())
    }
}

impl<Outer, R> Leeway<Outer, R> {
    /// Copies requests for retries in another way than by `Clone`. The limits stay shared.
    pub fn replay<Q>(self, replay: Q) -> Leeway<Outer, Q> {
        Leeway { outer: self.outer, retry: self.retry.replay(replay), gate: self.gate }
    }

    /// Reads calls with other rules than those it was built with. The limits stay shared.
    #[must_use]
    pub fn protocol(self, protocol: Http) -> Self {
        Self {
            outer: self.outer,
            retry: self.retry.protocol(protocol.clone()),
            gate: self.gate.protocol(protocol),
        }
    }

    /// The gate: its counts, and the way to close it.
    pub fn gate(&self) -> &Gate {
        self.gate.gate()
    }

    /// A handle to what has been learned.
    pub fn budgets(&self) -> HeaderBudgetHandle {
        self.gate().clone().into()
    }

    /// A handle to the configured quotas.
    pub fn quotas(&self) -> RateLimitHandle {
        self.gate().clone().into()
    }

    /// A handle to the concurrency limit.
    pub fn concurrency(&self) -> ConcurrencyHandle {
        self.gate().clone().into()
    }

    /// A handle to the breakers.
    pub fn breakers(&self) -> CircuitBreakerHandle {
        self.gate().clone().into()
    }
}

impl<S, Outer: Layer<HttpService<S, R>>, R: Clone> Layer<S> for Leeway<Outer, R> {
    type Service = Outer::Service;

    fn layer(&self, inner: S) -> Self::Service {
        self.outer.layer(self.retry.layer(self.gate.layer(inner)))
    }
}

/// The settings of a [`Leeway`]. None is needed.
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the layer"]
pub struct LeewayBuilder<Outer> {
    outer: Outer,
    retry: RetryLayer,
    gate: GateBuilder,
    protocol: Http,
    slots: Option<Slots>,
    breaker: Breaker,
    learner: Option<Learner>,
    listeners: Listeners,
    quotas: Vec<Quota>,
    quotas_per_key: Vec<Quota>,
    #[cfg(feature = "redis")]
    fleet: Option<(tower_leeway_redis::Fleet, String)>,
}

impl LeewayBuilder<LlmLayer> {
    /// Replaces the layer that estimates and settles, as to give it a tokenizer.
    pub fn llm_layer(self, layer: LlmLayer) -> Self {
        Self { outer: layer, ..self }
    }
}

impl<Outer> LeewayBuilder<Outer> {
    fn new(outer: Outer) -> Self {
        Self {
            outer,
            retry: RetryLayer::default(),
            gate: Gate::builder().keys(KeyBy::UPSTREAM),
            protocol: Http::new(),
            slots: None,
            breaker: Breaker::default()
                .open_for(Duration::from_secs(1))
                .growing_to(Duration::from_secs(60)),
            learner: Some(Learner::default()),
            listeners: Listeners::default(),
            quotas: Vec::new(),
            quotas_per_key: Vec::new(),
            #[cfg(feature = "redis")]
            fleet: None,
        }
    }

    /// Adds a quota over all calls, on top of whatever is learned.
    pub fn quota(mut self, quota: Quota) -> Self {
        self.quotas.push(quota);
        self
    }

    /// Adds a quota for each key.
    pub fn quota_per_key(mut self, quota: Quota) -> Self {
        self.quotas_per_key.push(quota);
        self
    }

    /// Shares the quotas, any concurrency limit that is set, pauses and the retry budget with the
    /// processes of a fleet that give the same name. The handles then reach only what is local.
    #[cfg(feature = "redis")]
    pub fn fleet(self, fleet: &tower_leeway_redis::Fleet, name: &str) -> Self {
        Self { fleet: Some((fleet.clone(), name.to_owned())), ..self }
    }

    /// Says which parts of a request make its key, in place of host, credential and model.
    pub fn keys(self, keys: impl Into<Keys>) -> Self {
        Self { gate: self.gate.keys(keys), ..self }
    }

    /// Limits the calls in flight over all keys: a number or an [`Adaptive`](crate::Adaptive).
    pub fn concurrency(self, limit: impl Into<Slots>) -> Self {
        Self { slots: Some(limit.into()), ..self }
    }

    /// Replaces the breaker's settings.
    pub fn breaker(self, breaker: Breaker) -> Self {
        Self { breaker, ..self }
    }

    /// Replaces the settings for learning. With `None`, only configured limits apply.
    pub fn learner(self, learner: impl Into<Option<Learner>>) -> Self {
        Self { learner: learner.into(), ..self }
    }

    /// Changes the settings for retries, timeouts and the deadline.
    pub fn retry(self, change: impl FnOnce(RetryLayer) -> RetryLayer) -> Self {
        Self { retry: change(self.retry), ..self }
    }

    /// Sets how many calls may wait, for how long, and what happens to the rest.
    pub fn line(self, line: Line) -> Self {
        Self { gate: self.gate.line(line), ..self }
    }

    /// Reads calls with these rules, as to add a dialect.
    pub fn protocol(self, protocol: Http) -> Self {
        Self { protocol, ..self }
    }

    /// Adds a listener for every event.
    pub fn listener(mut self, listener: impl Listener) -> Self {
        self.listeners.push(listener);
        self
    }

    /// Replaces the gate's clock, which by default is tokio's.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { gate: self.gate.clock(clock), ..self }
    }

    fn with_limits(&self, gate: GateBuilder) -> GateBuilder {
        #[cfg(feature = "redis")]
        if let Some((fleet, name)) = &self.fleet {
            fleet.share_budget(name, self.retry.get_budget());
            let slots = self.slots.as_ref().and_then(Slots::fixed_limit);
            let of_keys = fleet.limits(&format!("{name}:key"), &self.quotas_per_key, None);
            return gate
                .global(fleet.limits(name, &self.quotas, slots))
                .per_key(of_keys)
                .per_key(fleet.pause(name));
        }
        let gate =
            self.quotas.iter().copied().map(QuotaLimiter::new).fold(gate, GateBuilder::global);
        self.quotas_per_key.iter().copied().map(QuotaLimiter::new).fold(gate, GateBuilder::per_key)
    }

    /// Makes the layer, unless the settings would let no call through.
    pub fn build(self) -> Result<Leeway<Outer>, SettingsError> {
        if let Some(quota) =
            self.quotas.iter().chain(&self.quotas_per_key).find(|it| it.size() == 0)
        {
            return Err(SettingsError::EmptyQuota(*quota));
        }
        let slots = self.slots.clone().unwrap_or(DEFAULT_CONCURRENCY.into());
        if slots.state().limit == 0 {
            return Err(SettingsError::NoSlots);
        }
        let gate = self.with_limits(self.gate.clone()).listeners(&self.listeners);
        let gate = gate.global(slots).per_key(Circuit::new(self.breaker));
        let gate = self.learner.into_iter().fold(gate, GateBuilder::per_key);
        let retry = self.retry.listeners(&self.listeners).protocol(self.protocol.clone());
        Ok(Leeway { outer: self.outer, retry, gate: GateLayer::new(gate, self.protocol) })
    }
}

/// Settings under which no call could ever pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingsError {
    /// This quota's limit or burst is zero.
    EmptyQuota(Quota),
    /// The concurrency limit is zero.
    NoSlots,
}

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EmptyQuota(quota) => {
                write!(
                    f,
                    "the quota of {} per {:?} has a limit or burst of zero",
                    quota.unit(),
                    quota.period()
                )
            }
            Self::NoSlots => f.write_str("the concurrency limit is zero"),
        }
    }
}

impl std::error::Error for SettingsError {}
