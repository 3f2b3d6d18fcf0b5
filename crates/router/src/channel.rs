use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tower_leeway_circuit_breaker::{BreakerState, CircuitBreakerHandle};
use tower_leeway_concurrency::{ConcurrencyHandle, Slots};
use tower_leeway_core::{Gate, GateBuilder, Share};
use tower_leeway_llm::Price;
use tower_leeway_rate_limit::Quota;

use crate::account::Account;
use crate::{Caps, Endpoint, Store, Totals, Wallet};

const USUAL_CONCURRENCY: usize = 1_000;

/// One account at one provider, and what it may be used for.
#[derive(Clone, Debug)]
pub struct Channel {
    pub(crate) name: Arc<str>,
    pub(crate) endpoint: Endpoint,
    /// `None` for any model.
    pub(crate) models: Option<Vec<Arc<str>>>,
    pub(crate) renames: HashMap<Arc<str>, Arc<str>>,
    pub(crate) prices: HashMap<Arc<str>, Price>,
    pub(crate) priority: i32,
    pub(crate) weight: u32,
    pub(crate) quotas: Vec<Quota>,
    pub(crate) concurrency: Option<usize>,
    usual_concurrency: usize,
    pub(crate) caps: Caps,
}

impl Channel {
    /// A channel for any model, with priority 0, weight 1 and 1,000 slots. Its limits are learned.
    pub fn new(name: impl Into<Arc<str>>, endpoint: Endpoint) -> Self {
        Self {
            name: name.into(),
            endpoint,
            models: None,
            renames: HashMap::default(),
            prices: HashMap::default(),
            priority: 0,
            weight: 1,
            quotas: Vec::new(),
            concurrency: None,
            usual_concurrency: USUAL_CONCURRENCY,
            caps: Caps::default(),
        }
    }

    /// Serves only these models, and those that it renames.
    #[must_use]
    pub fn models(self, models: impl IntoIterator<Item: Into<Arc<str>>>) -> Self {
        Self { models: Some(models.into_iter().map(Into::into).collect()), ..self }
    }

    /// Asks the provider for `theirs` when a caller asks for `ours`.
    #[must_use]
    pub fn rename(mut self, ours: impl Into<Arc<str>>, theirs: impl Into<Arc<str>>) -> Self {
        self.renames.insert(ours.into(), theirs.into());
        self
    }

    /// Sets its own price for a model.
    #[must_use]
    pub fn price(mut self, model: impl Into<Arc<str>>, price: Price) -> Self {
        self.prices.insert(model.into(), price);
        self
    }

    /// Lower priorities are used first.
    #[must_use]
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Its share of the calls for which several channels of one priority have room.
    #[must_use]
    pub fn weight(self, weight: u32) -> Self {
        Self { weight, ..self }
    }

    /// Adds a quota over all of its models, on top of whatever is learned.
    #[must_use]
    pub fn quota(mut self, quota: Quota) -> Self {
        self.quotas.push(quota);
        self
    }

    /// Limits its calls in flight.
    #[must_use]
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency: Some(concurrency), ..self }
    }

    /// Changes the 1,000 slots that it has when it is given no [limit](Self::concurrency). Unlike
    /// a limit, they are each process's own, and are not shared through a [`Store`].
    #[must_use]
    pub fn usual_concurrency(self, usual_concurrency: usize) -> Self {
        Self { usual_concurrency, ..self }
    }

    /// Caps what is spent on it.
    #[must_use]
    pub fn caps(self, caps: Caps) -> Self {
        Self { caps, ..self }
    }

    pub(crate) fn slots(&self) -> usize {
        self.concurrency.unwrap_or(self.usual_concurrency)
    }

    pub(crate) fn serves(&self, model: Option<&str>) -> bool {
        let (Some(models), Some(model)) = (&self.models, model) else {
            return self.models.is_none();
        };
        self.renames.contains_key(model) || models.iter().any(|served| **served == *model)
    }

    pub(crate) fn named_models(&self) -> impl Iterator<Item = &Arc<str>> {
        self.models.iter().flatten().chain(self.renames.keys()).chain(self.prices.keys())
    }
}

/// What a channel has learned and spent. It outlives a reload.
#[derive(Debug)]
pub(crate) struct Live {
    pub(crate) gate: Gate,
    pub(crate) wallet: Wallet,
    pub(crate) totals: Arc<Mutex<Totals>>,
}

impl Live {
    /// A channel that has `moved` to another URL keeps only its accounts.
    pub(crate) fn new(
        name: &str,
        gate: GateBuilder,
        store: &dyn Store,
        moved: Option<&Self>,
    ) -> Self {
        let name = format!("channel:{name}");
        let gate = store.add_limits(&name, gate.global(Slots::from(0)));
        let gate = gate.per_key(Account::default()).build();
        let wallet = moved.map_or_else(
            || Wallet::in_store(Caps::default(), store, &name),
            |it| it.wallet.clone(),
        );
        Self { gate, wallet, totals: moved.map_or_default(|it| it.totals.clone()) }
    }

    pub(crate) fn configure(
        &self,
        channel: &Channel,
        store: &dyn Store,
        places: usize,
        has_others: bool,
    ) {
        let gate = &self.gate;
        gate.set_places(places);
        store.set_limits(gate, &channel.quotas, channel.concurrency);
        gate.update(Share::PerKey, |account: &mut Account, _| {
            account.takes_out = has_others && !channel.endpoint.uses_callers_key();
            // New settings may well have a new key.
            account.bring_back();
        });
        ConcurrencyHandle::from(gate.clone()).set_limit(Share::Global, channel.slots());
        self.wallet.set_caps(channel.caps);
    }
}

/// A channel in use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChannelState {
    /// Its name.
    pub name: Arc<str>,
    /// Its address and key.
    pub endpoint: Endpoint,
    /// Its gate, for its counts, and to make a handle from.
    pub gate: Gate,
    /// The quotas that it was given.
    pub quotas: Vec<Quota>,
    /// Its attempts that have ended.
    pub totals: Totals,
}

impl ChannelState {
    /// The most troubled of its models' breakers.
    pub fn breaker(&self) -> BreakerState {
        let handle = CircuitBreakerHandle::from(self.gate.clone());
        let states = self.gate.keys().into_iter().map(|key| handle.state(key));
        let trouble =
            |state: &BreakerState| (*state == BreakerState::Open, *state == BreakerState::HalfOpen);
        states.max_by_key(trouble).unwrap_or(BreakerState::Closed)
    }

    /// Whether its account is spent, or its key refused, for any model.
    pub fn is_out(&self) -> bool {
        let mut is_out = false;
        for key in self.gate.keys() {
            self.gate.inspect(key, |account: &mut Account, _| is_out |= account.is_out());
        }
        is_out
    }
}
