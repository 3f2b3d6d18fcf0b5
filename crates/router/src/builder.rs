use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;
use tower_leeway_circuit_breaker::{Breaker, Circuit};
use tower_leeway_concurrency::Slots;
use tower_leeway_core::{Event, Gate, GateBuilder, Line, Listener, Listeners, Verdict, WhenFull};
use tower_leeway_header_budget::Learner;
use tower_leeway_llm::LlmLayer;
use tower_leeway_retry::{Decision, RetryLayer};

use crate::channel::Live;
use crate::plan::AUTO;
use crate::route::Route;
use crate::router::{Rules, Table};
use crate::{Caps, Channel, Local, ModelSpec, Prompt, Router, Store, Tier, Wallet};

const LLM_TIMEOUT: Duration = Duration::from_secs(600);

type Extend = dyn Fn(&str, GateBuilder) -> GateBuilder + Send + Sync;

/// The settings of a [`Router`] whose channels are services of the type `S`.
#[must_use = "call `build` to get the router"]
pub struct RouterBuilder<S> {
    channels: Vec<(Channel, S)>,
    models: Vec<ModelSpec>,
    rules: Rules,
    caps: Caps,
    breaker: Breaker,
    learner: Learner,
    extensions: Vec<Box<Extend>>,
    store: Arc<dyn Store>,
}

impl<S> Default for RouterBuilder<S> {
    fn default() -> Self {
        let retry = RetryLayer::default().attempt_timeout(LLM_TIMEOUT).body_timeout(LLM_TIMEOUT);
        let retry = retry.policy(|attempted| match attempted.outcome.verdict {
            Verdict::Refused => Decision::Stop,
            _ => attempted.default_decision(),
        });
        Self {
            channels: Vec::new(),
            models: Vec::new(),
            rules: Rules {
                retry,
                llm: LlmLayer::default(),
                listeners: Listeners::default(),
                places: 10_000,
                spill_after: Duration::from_secs(5),
                max_latency: None,
                complexity: Arc::new(|prompt| prompt.tier_by_length()),
            },
            caps: Caps::default(),
            breaker: Breaker::default()
                .open_for(Duration::from_secs(1))
                .growing_to(Duration::from_secs(16)),
            learner: Learner::default(),
            extensions: Vec::new(),
            store: Arc::new(Local),
        }
    }
}

impl<S> RouterBuilder<S> {
    /// Adds a channel, and the service that makes its calls.
    pub fn channel(mut self, channel: Channel, service: S) -> Self {
        self.channels.push((channel, service));
        self
    }

    /// Describes a model.
    pub fn model(mut self, model: ModelSpec) -> Self {
        self.models.push(model);
        self
    }

    /// Uses the next priority too when a call would wait longer than this. The default is 5 s.
    pub fn spill_after(mut self, wait: Duration) -> Self {
        self.rules.spill_after = wait;
        self
    }

    /// Lets this many calls wait, in place of 10,000. In a full line, a call takes the place of
    /// one of lower priority, or is refused.
    pub fn max_waiting(mut self, places: usize) -> Self {
        self.rules.places = places;
        self
    }

    /// Keeps `auto` from models whose answers have lately taken longer than this to start.
    pub fn max_latency(mut self, bound: Duration) -> Self {
        self.rules.max_latency = Some(bound);
        self
    }

    /// Replaces the rule for the tier that a prompt needs, [`Prompt::tier_by_length`].
    pub fn complexity(
        mut self,
        rule: impl Fn(&Prompt<'_>) -> Tier + Send + Sync + 'static,
    ) -> Self {
        self.rules.complexity = Arc::new(rule);
        self
    }

    /// Caps what is spent over all channels.
    pub fn caps(self, caps: Caps) -> Self {
        Self { caps, ..self }
    }

    /// Changes the attempts, deadline and retry budget that cover all channels. They start as the
    /// LLM preset's, except that a call which we refuse is not tried again.
    pub fn retry(mut self, change: impl FnOnce(RetryLayer) -> RetryLayer) -> Self {
        self.rules.retry = change(self.rules.retry);
        self
    }

    /// Replaces the layer that estimates and settles, as to give it a tokenizer.
    pub fn llm_layer(mut self, layer: LlmLayer) -> Self {
        self.rules.llm = layer;
        self
    }

    /// Replaces the breakers' settings, which open them for 1 s, doubling to 16 s.
    pub fn breaker(self, breaker: Breaker) -> Self {
        Self { breaker, ..self }
    }

    /// Replaces the settings for learning limits.
    pub fn learner(self, learner: Learner) -> Self {
        Self { learner, ..self }
    }

    /// Adds a listener for every event of every channel.
    pub fn listener(mut self, listener: impl Listener) -> Self {
        self.rules.listeners.push(listener);
        self
    }

    /// Adds to each channel's gate, by its name: a capacity of your own, or a listener. A call may
    /// stand in several lines, so a gate's `Waited` and `Refused` events are not the call's.
    pub fn gates(
        mut self,
        extend: impl Fn(&str, GateBuilder) -> GateBuilder + Send + Sync + 'static,
    ) -> Self {
        self.extensions.push(Box::new(extend));
        self
    }

    /// Keeps the quotas, concurrency limits, pauses, retry budget and spend caps in a store, such
    /// as a fleet's. Channels are shared by their names. A reload must give the same store.
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { store, ..self }
    }

    /// Whether any channel calls with a key of its own, or with a header or query that may be one.
    pub fn holds_keys(&self) -> bool {
        self.channels.iter().any(|(channel, _)| channel.endpoint.may_hold_a_key())
    }

    /// Makes the router.
    pub fn build(self) -> Result<Router<S>, BuildError> {
        self.into_table(None).map(Router::new)
    }

    fn check(&self) -> Result<(), BuildError> {
        let fault = |name: &Arc<str>, fault| Err(BuildError { name: Some(name.clone()), fault });
        if self.channels.is_empty() {
            return Err(BuildError { name: None, fault: "there is no channel" });
        }
        for (index, (channel, _)) in self.channels.iter().enumerate() {
            if self.channels[..index].iter().any(|(earlier, _)| earlier.name == channel.name) {
                return fault(&channel.name, "is the name of two channels");
            }
            let is_empty = channel.quotas.iter().any(|quota| quota.size() == 0);
            if is_empty || channel.weight == 0 || channel.slots() == 0 {
                return fault(&channel.name, "has a weight, concurrency or quota of zero");
            }
            if !channel.serves(None) && !channel.named_models().any(|it| channel.serves(Some(it))) {
                return fault(&channel.name, "serves no model");
            }
            if channel.prices.keys().any(|model| !channel.serves(Some(model))) {
                return fault(&channel.name, "has a price for a model that it does not serve");
            }
        }
        let is_served = |name: &str| self.channels.iter().any(|(it, _)| it.serves(Some(name)));
        for (index, model) in self.models.iter().enumerate() {
            if *model.name == *AUTO || self.models[..index].iter().any(|it| it.name == model.name) {
                return fault(&model.name, "cannot be the name of another model");
            }
            let cheaper =
                |name: &Arc<str>| self.models.iter().find(|it| it.name == *name)?.cheaper.clone();
            let mut chain =
                std::iter::successors(model.cheaper.clone(), cheaper).take(self.models.len());
            if chain.any(|name| name == model.name || !is_served(&name)) {
                return fault(
                    &model.name,
                    "has a cheaper model that no channel serves, or that leads back to it",
                );
            }
        }
        Ok(())
    }

    /// Whether any of a channel's calls could go elsewhere.
    fn has_stand_in(&self, channel: &Channel) -> bool {
        let covers = |one: &Channel, other: &Channel| {
            one.serves(None) || other.named_models().any(|model| one.serves(Some(model)))
        };
        let swaps_models = self.models.iter().any(|it| it.tier.is_some() || it.cheaper.is_some());
        let mut others = self.channels.iter().filter(|(other, _)| other.name != channel.name);
        others.any(|(other, _)| swaps_models || covers(other, channel) || covers(channel, other))
    }

    fn new_live(&self, name: &str, moved: Option<&Live>) -> Live {
        let listeners = self.rules.listeners.clone();
        // With no line, a slow start would refuse what it means only to hold back.
        let learner = self.learner.clone();
        let learner = if self.rules.places == 0 { learner.without_slow_start() } else { learner };
        let mut gate = line().per_key(learner);
        if !listeners.is_empty() {
            gate = gate.listener(move |event: &Event<'_>| {
                if !matches!(event, Event::Waited { .. } | Event::Refused { .. }) {
                    listeners.forward(event);
                }
            });
        }
        let gate = self.extensions.iter().fold(gate, |gate, extend| extend(name, gate));
        Live::new(name, gate.per_key(Circuit::new(self.breaker)), &*self.store, moved)
    }

    pub(crate) fn into_table(self, old: Option<&Table<S>>) -> Result<Table<S>, BuildError> {
        self.check()?;
        let open = |(channel, _): &(Channel, S)| {
            let mut old = old.iter().flat_map(|old| &old.channels);
            let live = match old.find(|(old, _)| old.name == channel.name) {
                Some((old, live)) if old.endpoint.url() == channel.endpoint.url() => live.clone(),
                moved => Arc::new(self.new_live(&channel.name, moved.map(|(_, live)| &**live))),
            };
            live.configure(channel, &*self.store, self.rules.places, self.has_stand_in(channel));
            (Arc::new(channel.clone()), live)
        };
        let channels: Vec<_> = self.channels.iter().map(open).collect();

        let serving = |spec: Option<ModelSpec>, serves: &dyn Fn(&Channel) -> bool| {
            Route::new(
                spec,
                channels.iter().enumerate().filter(|(_, (channel, _))| serves(channel)),
            )
        };
        let mut routes = vec![serving(None, &|_| true), serving(None, &|it| it.serves(None))];
        let mut by_name = HashMap::default();
        let cheaper = self.models.iter().flat_map(|model| &model.cheaper);
        let undescribed =
            channels.iter().flat_map(|(channel, _)| channel.named_models()).chain(cheaper);
        for spec in self.models.iter().cloned().chain(undescribed.cloned().map(ModelSpec::new)) {
            by_name.entry(spec.name.clone()).or_insert_with_key(|name| {
                routes.push(serving(Some(spec), &|channel| channel.serves(Some(name))));
                routes.len() - 1
            });
        }

        let turnstile =
            old.map_or_else(|| line().per_key(Slots::from(1)).build(), |old| old.turnstile.clone());
        turnstile.set_places(self.rules.places);
        let wallet = old.map_or_else(
            || Wallet::in_store(self.caps, &*self.store, "all"),
            |old| old.wallet.clone(),
        );
        wallet.set_caps(self.caps);
        let mut rules = self.rules;
        rules.retry = rules.retry.listeners(&rules.listeners);
        self.store.add_budget(rules.retry.get_budget());
        let services = self.channels.into_iter().map(|(_, service)| service).collect();
        Ok(Table {
            channels,
            services,
            routes,
            by_name,
            turnstile,
            wallet,
            rules,
            origin: Instant::now(),
        })
    }
}

fn line() -> GateBuilder {
    Gate::builder().line(Line::default().when_full(WhenFull::EvictLowest))
}

impl<S> fmt::Debug for RouterBuilder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouterBuilder").field("models", &self.models).finish_non_exhaustive()
    }
}

/// Settings that make no router.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BuildError {
    /// The channel or model at fault.
    pub(crate) name: Option<Arc<str>>,
    fault: &'static str,
}

impl fmt::Display for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.iter().try_for_each(|name| write!(f, "{name:?} "))?;
        f.write_str(self.fault)
    }
}

impl std::error::Error for BuildError {}
