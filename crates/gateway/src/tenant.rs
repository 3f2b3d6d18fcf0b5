use std::sync::Arc;

use foldhash::HashMap;
use http::Extensions;
use tower_leeway::core::{Gate, Permit};
use tower_leeway::rate_limit::QuotaSet;
use tower_leeway::router::{TenantSettings, Wallet};
use tower_leeway::{Cost, Error, Key, Line, Priority, Share};

use crate::access::is_same_key;

pub(crate) struct Tenant {
    pub(crate) settings: TenantSettings,
    pub(crate) wallet: Wallet,
    gate: Gate,
}

impl Tenant {
    /// Charges a call to its quotas, and marks the call as its own.
    pub(crate) async fn admit(&self, cost: Cost, marks: &mut Extensions) -> Result<Permit, Error> {
        let permit = self.gate.acquire(cost).await?;
        let asked = marks.get::<Priority>().copied().unwrap_or_default();
        // A higher priority compares as less.
        marks.insert(asked.max(self.settings.max_priority));
        marks.insert(tower_leeway::Tenant::new(&*self.settings.name));
        marks.insert(self.wallet.clone());
        if let Some(tier) = self.settings.tier {
            marks.insert(tier);
        }
        Ok(permit)
    }
}

#[derive(Default)]
pub(crate) struct Tenants {
    by_key: HashMap<Key, Arc<Tenant>>,
    by_name: HashMap<Arc<str>, Arc<Tenant>>,
}

impl Tenants {
    /// Each keeps the quotas and the wallet of an old tenant with its name.
    pub(crate) fn new(all: Vec<TenantSettings>, old: Option<&Self>) -> Self {
        let mut tenants = Self::default();
        for settings in all {
            let (wallet, gate) = match old.and_then(|old| old.named(&settings.name)) {
                Some(old) => (old.wallet.clone(), old.gate.clone()),
                None => (
                    Wallet::new(settings.caps),
                    Gate::builder().line(Line::none()).global(QuotaSet::default()).build(),
                ),
            };
            let tenant = Arc::new(Tenant { settings, wallet, gate });
            tenants.by_key.insert(Key::of(tenant.settings.key.as_bytes()), tenant.clone());
            tenants.by_name.insert(tenant.settings.name.clone(), tenant);
        }
        tenants
    }

    /// Done apart from [`new`](Self::new), so that a reload which fails has changed nothing.
    pub(crate) fn apply_limits(&self) {
        for Tenant { settings, wallet, gate } in self.iter() {
            wallet.set_caps(settings.caps);
            gate.update(Share::Global, |set: &mut QuotaSet, moment| {
                set.replace(&settings.quotas, moment.now())
            });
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
