use std::sync::Arc;

use foldhash::HashMap;
use http::Extensions;
use tower_leeway::core::{Gate, Permit};
use tower_leeway::router::{Store, TenantSettings, Wallet};
use tower_leeway::{Cost, Error, Key, Line, Priority, Unit, Usage};

use crate::access::is_same_key;

pub(crate) struct Tenant {
    pub(crate) settings: TenantSettings,
    pub(crate) wallet: Wallet,
    gate: Gate,
}

impl Tenant {
    pub(crate) async fn charge(&self, cost: Cost) -> Result<Permit, Error> {
        self.gate.acquire(cost).await
    }

    /// Charges what a job used beyond the estimate that was charged when it was accepted, unless
    /// its quotas are in debt already.
    pub(crate) async fn charge_excess(&self, estimate: Cost, usage: Usage) {
        let over = |unit, used: u64| used.saturating_sub(estimate.amount(unit));
        let excess = Usage::new(
            over(Unit::InputTokens, usage.input),
            over(Unit::OutputTokens, usage.output),
        );
        if let Ok(permit) = self.charge(Cost::requests(0)).await {
            permit.finish(None, Some(excess));
        }
    }

    pub(crate) fn allowed(&self, asked: Priority) -> Priority {
        // A higher priority compares as less.
        asked.max(self.settings.max_priority)
    }

    /// Marks a call as its own.
    pub(crate) fn mark(&self, marks: &mut Extensions) {
        marks.insert(self.allowed(marks.get().copied().unwrap_or_default()));
        marks.insert(tower_leeway::Tenant::new(&*self.settings.name));
        marks.insert(self.wallet.clone());
        if let Some(tier) = self.settings.tier {
            marks.insert(tier);
        }
    }
}

#[derive(Default)]
pub(crate) struct Tenants {
    by_key: HashMap<Key, Arc<Tenant>>,
    by_name: HashMap<Arc<str>, Arc<Tenant>>,
}

impl Tenants {
    /// Each keeps the quotas and the wallet of an old tenant with its name.
    pub(crate) fn new(all: Vec<TenantSettings>, store: &dyn Store, old: Option<&Self>) -> Self {
        let mut tenants = Self::default();
        for settings in all {
            let (wallet, gate) = match old.and_then(|old| old.named(&settings.name)) {
                Some(old) => (old.wallet.clone(), old.gate.clone()),
                None => {
                    let name = format!("tenant:{}", settings.name);
                    let gate = store.add_limits(&name, Gate::builder().line(Line::none()));
                    (Wallet::in_store(settings.caps, store, &name), gate.build())
                }
            };
            let tenant = Arc::new(Tenant { settings, wallet, gate });
            tenants.by_key.insert(Key::of(tenant.settings.key.as_bytes()), tenant.clone());
            tenants.by_name.insert(tenant.settings.name.clone(), tenant);
        }
        tenants
    }

    /// Done apart from [`new`](Self::new), so that a reload which fails has changed nothing.
    pub(crate) fn apply_limits(&self, store: &dyn Store) {
        for Tenant { settings, wallet, gate } in self.iter() {
            wallet.set_caps(settings.caps);
            store.set_limits(gate, &settings.quotas, None);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Tenant> {
        self.by_name.values().map(|tenant| &**tenant)
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.by_name.get(name)
    }

    pub(crate) fn with_key(&self, key: &[u8]) -> Option<&Arc<Tenant>> {
        self.by_key.get(&Key::of(key)).filter(|tenant| is_same_key(key, &tenant.settings.key))
    }
}
