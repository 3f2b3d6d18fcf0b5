use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http_body_util::Full;
use tokio_util::sync::CancellationToken;
use tower_leeway::redis::Fleet;
use tower_leeway::router::{
    BuildError, Local, Router, RouterBuilder, Settings, SettingsError, Store, TenantSettings,
};

use crate::Jobs;
use crate::intake::Intake;
use crate::monitor::Monitors;
use crate::tenant::Tenants;
use crate::usage_log::UsageLog;

/// The client that a gateway calls its channels with.
pub type Client = tower_leeway::hyper::Client<Full<Bytes>>;

/// What a gateway serves, and to whom. It can be replaced while the gateway runs.
#[non_exhaustive]
pub struct Setup {
    /// The channels.
    pub router: RouterBuilder<Client>,
    /// Who may call. With none, anyone may.
    pub tenants: Vec<TenantSettings>,
    /// The key to the gateway's own pages.
    pub admin_key: Option<String>,
    /// The JSON with which to answer an inference call that is not streamed, when no channel can.
    pub fallback: Option<String>,
}

impl Setup {
    /// These channels, for anyone.
    pub fn new(router: RouterBuilder<Client>) -> Self {
        Self { router, tenants: Vec::new(), admin_key: None, fallback: None }
    }

    /// What a settings file describes, with keys read through `env`.
    pub fn from_settings(
        settings: &Settings,
        client: Client,
        env: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, SettingsError> {
        Ok(Self {
            router: settings.router(client, env)?,
            tenants: settings.tenants(env)?,
            admin_key: settings.admin_key(env)?,
            fallback: settings.fallback().map(str::to_owned),
        })
    }

    /// Checks that it is safe to serve on this address.
    pub fn check(&self, address: SocketAddr) -> Result<(), SetupError> {
        if self.router.holds_keys() && self.tenants.is_empty() && !is_loopback(address) {
            return Err(SetupError::KeysExposed(address));
        }
        let is_json = |text: &String| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
        if self.fallback.iter().all(is_json) { Ok(()) } else { Err(SetupError::FallbackNotJson) }
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setup").field("tenants", &self.tenants).finish_non_exhaustive()
    }
}

/// What stays the same while a gateway runs.
#[non_exhaustive]
pub struct Options {
    /// Where it listens.
    pub address: SocketAddr,
    /// How long calls have to end once it is told to stop. The default is 30 s.
    pub grace: Duration,
    /// The most open connections. The default is 20,000.
    pub max_connections: usize,
    /// The largest body of a request. The default is 64 MiB.
    pub max_body: usize,
    /// The most bytes in the bodies of calls that have no answer yet. The default is 1 GiB.
    pub max_held: usize,
    /// Where to write a line of JSON for each call.
    pub usage_log: Option<Box<dyn Write + Send>>,
    /// The fleet with which it shares its channels' and tenants' limits.
    pub fleet: Option<Fleet>,
    /// Its job queue, which adds `POST /enqueue` and `GET /status/{id}`.
    pub jobs: Option<Jobs>,
}

impl Options {
    /// The defaults, for a gateway on this address.
    pub fn new(address: SocketAddr) -> Self {
        let grace = Duration::from_secs(30);
        Self {
            address,
            grace,
            max_connections: 20_000,
            max_body: 64 << 20,
            max_held: 1 << 30,
            usage_log: None,
            fleet: None,
            jobs: None,
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("address", &self.address).finish_non_exhaustive()
    }
}

/// Who may do what.
pub(crate) struct Policy {
    pub(crate) tenants: Tenants,
    pub(crate) admin_key: Option<String>,
    pub(crate) fallback: Option<Bytes>,
    pub(crate) holds_keys: bool,
}

pub(crate) struct Shared {
    pub(crate) router: Router<Client>,
    pub(crate) policy: ArcSwap<Policy>,
    pub(crate) monitors: Arc<Monitors>,
    pub(crate) intake: Intake,
    pub(crate) usage_log: Option<UsageLog>,
    pub(crate) fleet: Option<Fleet>,
    pub(crate) jobs: Option<Jobs>,
    store: Arc<dyn Store>,
    pub(crate) stopping: CancellationToken,
    pub(crate) is_loopback: bool,
    pub(crate) grace: Duration,
    pub(crate) max_connections: usize,
    /// In seconds since the epoch.
    pub(crate) started: u64,
    address: SocketAddr,
}

impl Shared {
    /// Writes down what only this process knows yet.
    pub(crate) async fn finish(&self) {
        const LAST_WRITES: Duration = Duration::from_secs(2);
        if let Some(log) = &self.usage_log {
            let _ = tokio::time::timeout(LAST_WRITES, log.flush()).await;
        }
        if let Some(fleet) = &self.fleet {
            fleet.leave().await;
        }
    }
}

/// A gateway. Clones share it.
#[derive(Clone)]
pub struct Gateway(pub(crate) Arc<Shared>);

impl Setup {
    fn open(
        self,
        monitors: &Arc<Monitors>,
        store: &Arc<dyn Store>,
        old: Option<&Tenants>,
    ) -> (RouterBuilder<Client>, Policy) {
        let (holds_keys, monitors) = (self.router.holds_keys(), monitors.clone());
        let router = self
            .router
            .store(store.clone())
            .gates(move |name, gate| gate.listener(monitors.listener(name)));
        let (tenants, fallback) =
            (Tenants::new(self.tenants, &**store, old), self.fallback.map(Bytes::from));
        (router, Policy { tenants, admin_key: self.admin_key, fallback, holds_keys })
    }
}

impl Gateway {
    /// Makes a gateway, unless it would let strangers spend its keys.
    pub fn new(setup: Setup, options: Options) -> Result<Self, SetupError> {
        let Options { address, grace, max_connections, max_body, max_held, usage_log, fleet, jobs } =
            options;
        let store = fleet.clone().map_or(Arc::new(Local) as Arc<dyn Store>, |it| Arc::new(it));
        setup.check(address)?;
        let monitors = Arc::new(Monitors::new());
        let (router, policy) = setup.open(&monitors, &store, None);
        let router = router.build()?;
        policy.tenants.apply_limits(&*store);
        Ok(Self(Arc::new(Shared {
            router,
            policy: ArcSwap::from_pointee(policy),
            monitors,
            intake: Intake::new(max_body, max_held),
            usage_log: usage_log.map(UsageLog::start),
            fleet,
            jobs,
            store,
            stopping: CancellationToken::new(),
            is_loopback: is_loopback(address),
            grace,
            max_connections,
            started: crate::monitor::now(),
            address,
        })))
    }

    /// Replaces the setup, or on an error leaves it as it is. No call is dropped, and channels and
    /// tenants that keep their names keep what they have learned and spent.
    pub fn reload(&self, setup: Setup) -> Result<(), SetupError> {
        let shared = &self.0;
        setup.check(shared.address)?;
        let old = shared.policy.load_full();
        let (router, policy) = setup.open(&shared.monitors, &shared.store, Some(&old.tenants));
        shared.router.reload(router)?;
        policy.tenants.apply_limits(&*shared.store);
        shared.policy.store(Arc::new(policy));
        Ok(())
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gateway").field(&self.0.address).finish()
    }
}

/// A setup that cannot be served.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SetupError {
    /// It holds provider keys, has no tenants, and this address is not loopback.
    KeysExposed(SocketAddr),
    /// The fallback is not JSON.
    FallbackNotJson,
    /// The channels make no router.
    Router(BuildError),
}

impl From<BuildError> for SetupError {
    fn from(error: BuildError) -> Self {
        Self::Router(error)
    }
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::KeysExposed(address) => write!(
                f,
                "anyone who reaches {address} could spend the provider keys; listen on loopback, \
                 or give the settings a [[tenant]] with a key"
            ),
            Self::FallbackNotJson => f.write_str("`fallback` is not valid JSON"),
            Self::Router(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for SetupError {}
