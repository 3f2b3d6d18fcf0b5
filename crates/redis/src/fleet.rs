use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, oneshot};
use tower_leeway_concurrency::ConcurrencyLayer;
use tower_leeway_core::{Gate, Key, KeyBy, Keys, ParseChoiceError, parse_choice};
use tower_leeway_header_budget::{HeaderBudgetLayer, Learner};
use tower_leeway_rate_limit::{Quota, RateLimitLayer};
use tower_leeway_retry::RetryBudget;

use crate::lease::Lease;
use crate::pause::Pauses;
use crate::sync::Syncer;
use crate::{Connection, RedisError, SharedLimits, SharedPause};

/// What a process does while it cannot reach Redis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenAway {
    /// Go on with each limit divided by the number of processes that there last were.
    #[default]
    Share,
    /// Refuse every call that is under a shared limit.
    Refuse,
    /// Apply no shared limit.
    Allow,
}

impl FromStr for WhenAway {
    type Err = ParseChoiceError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_choice(
            text,
            &[("share", Self::Share), ("refuse", Self::Refuse), ("allow", Self::Allow)],
        )
    }
}

/// How a [`Fleet`] stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FleetState {
    /// The last try to reach Redis failed.
    pub is_away: bool,
    /// How many processes there were when it last answered.
    pub members: u64,
}

/// The settings of a [`Fleet`].
#[derive(Clone, Debug)]
#[must_use = "call `connect` to get the fleet"]
pub struct FleetBuilder {
    name: String,
    when_away: WhenAway,
}

impl FleetBuilder {
    /// Keeps this fleet apart from others on the same Redis. The default is `default`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Chooses what happens while Redis cannot be reached.
    pub fn when_away(self, when_away: WhenAway) -> Self {
        Self { when_away, ..self }
    }

    /// Joins the fleet at a `redis://` or `rediss://` URL, which may be any node of a cluster.
    ///
    /// It fails if Redis cannot be reached now, since it would not know its share.
    pub async fn connect(self, url: &str) -> Result<Fleet, RedisError> {
        let fleet = Fleet(Arc::new(Shared { when_away: self.when_away, ..Shared::default() }));
        let mut syncer = Syncer::new(Connection::new(url, &self.name, "limits")?);
        syncer.sync(&fleet.0, false).await?;
        tokio::spawn(syncer.run(Arc::downgrade(&fleet.0), fleet.0.urgent.clone()));
        Ok(fleet)
    }
}

/// This process's part in a fleet. Clones share it, and its task ends with the last of them.
#[derive(Clone)]
pub struct Fleet(pub(crate) Arc<Shared>);

#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) when_away: WhenAway,
    pub(crate) is_away: AtomicBool,
    pub(crate) members: AtomicU64,
    /// Leases that have something to report or to renew.
    pub(crate) listed: Mutex<VecDeque<Arc<Lease>>>,
    /// Every lease, so that all can report what they last heard if the keys are lost.
    pub(crate) leases: Mutex<Vec<Weak<Lease>>>,
    /// Spend caps, whose figures are kept fresh for the time when Redis is away.
    pub(crate) purses: Mutex<Vec<Weak<Lease>>>,
    pub(crate) pauses: RwLock<Pauses>,
    /// Each with the balance that it was left with by the last sync.
    pub(crate) budgets: Mutex<HashMap<String, (RetryBudget, f64)>>,
    pub(crate) urgent: Arc<Notify>,
    pub(crate) leaving: Mutex<Vec<oneshot::Sender<()>>>,
}

impl Fleet {
    /// Starts with the default settings.
    pub fn builder() -> FleetBuilder {
        FleetBuilder { name: "default".to_owned(), when_away: WhenAway::default() }
    }

    /// Joins with the default settings. See [`FleetBuilder::connect`].
    pub async fn connect(url: &str) -> Result<Self, RedisError> {
        Self::builder().connect(url).await
    }

    /// Quotas over all the calls of all processes.
    pub fn rate_limit(
        &self,
        name: &str,
        quotas: impl IntoIterator<Item = Quota>,
    ) -> RateLimitLayer {
        Gate::builder().global(self.limits(name, &Vec::from_iter(quotas), None)).into()
    }

    /// Quotas for each key, over all processes.
    pub fn keyed_rate_limit(
        &self,
        name: &str,
        keys: impl Into<Keys>,
        quotas: impl IntoIterator<Item = Quota>,
    ) -> RateLimitLayer {
        Gate::builder().keys(keys).per_key(self.limits(name, &Vec::from_iter(quotas), None)).into()
    }

    /// At most `limit` calls at once over all processes. A dead one's slots come free in 5 s.
    pub fn concurrency(&self, name: &str, limit: usize) -> ConcurrencyLayer {
        Gate::builder().global(self.limits(name, &[], Some(limit))).into()
    }

    /// Learns as usual, and also pauses a key when another process is told to.
    pub fn header_budget(&self, name: &str) -> HeaderBudgetLayer {
        Gate::builder()
            .keys(KeyBy::UPSTREAM)
            .per_key(Learner::default())
            .per_key(self.pause(name))
            .into()
    }

    /// Pools what a retry budget earns and spends with those of the same name, and gives it an
    /// equal part of the pool. Its reserve still comes back by itself.
    pub fn share_budget(&self, name: &str, budget: &RetryBudget) {
        if let Some(balance) = budget.balance() {
            self.0.budgets.lock().insert(name.to_owned(), (budget.clone(), balance));
        }
    }

    /// Shared quotas and slots, for a gate of your own.
    pub fn limits(&self, name: &str, quotas: &[Quota], slots: Option<usize>) -> SharedLimits {
        let mut limits = SharedLimits::new(self, name);
        limits.replace(quotas, slots);
        limits
    }

    /// Shared pauses, for a gate of your own.
    pub fn pause(&self, name: &str) -> SharedPause {
        SharedPause { fleet: self.clone(), name: Key::of(name) }
    }

    /// Whether Redis can be reached, and how many processes there are.
    pub fn state(&self) -> FleetState {
        FleetState {
            is_away: self.0.is_away.load(Relaxed),
            members: self.0.members.load(Relaxed).max(1),
        }
    }

    /// Reports what has been spent, gives back what has not, and stops syncing. Call it before the
    /// process ends; otherwise what it had leased is counted as spent.
    pub async fn leave(&self) {
        let (sender, left) = oneshot::channel();
        self.0.leaving.lock().push(sender);
        self.0.urgent.notify_one();
        // The sender is dropped when it is done. The task may be gone already, with its runtime.
        let _ = tokio::time::timeout(crate::books::LEASE, left).await;
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fleet").field(&self.state()).finish()
    }
}
