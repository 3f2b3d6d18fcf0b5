//! Where a batch's calls go: one address behind the preset, or channels behind the router.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use tower::util::{BoxCloneService, BoxCloneSyncService};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_leeway::core::Gate;
use tower_leeway::redis::Fleet;
use tower_leeway::retry::Attempted;
use tower_leeway::router::{Caps, Endpoint, Routed, Router, Wallet};
use tower_leeway::{BoxError, Breaker, Error, Leeway, LeewayBuilder, RetryLayer, Stats, Verdict};
use tower_leeway_sim::{Provider, Scenario};

use super::Arguments;
use super::contact::Contact;
use crate::settings;
use crate::stores::UPSTREAM;
use crate::text::say;

/// A provider that wants a longer wait than this ends the run, which can be resumed later.
pub const LONGEST_WAIT: Duration = Duration::from_secs(3_660);
pub const EMBEDDED: &str = "embedded";
const ATTEMPTS: u32 = 5;

pub type Answer = Response<UnsyncBoxBody<Bytes, BoxError>>;
pub type Sender = BoxCloneService<Request<Bytes>, Answer, Error>;
type Client = BoxCloneSyncService<Request<Full<Bytes>>, Answer, BoxError>;

pub struct Upstream {
    pub sender: Sender,
    pub gates: Vec<Gate>,
    pub router: Option<Router<Client>>,
    pub simulator: Option<Provider>,
    pub stats: Stats,
    pub contact: Arc<Mutex<Contact>>,
    /// By channel, where there are channels.
    endpoints: Vec<(Option<Arc<str>>, Endpoint)>,
}

fn boxed<B>(response: Response<B>) -> Answer
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    response.map(|body| body.map_err(Into::into).boxed_unsync())
}

fn watched<S, B>(client: S, contact: Arc<Mutex<Contact>>) -> Client
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    BoxCloneSyncService::new(client.map_err(Into::into).map_result(
        move |result: Result<_, BoxError>| {
            let result = result.map(boxed);
            contact.lock().observe(&result);
            result
        },
    ))
}

fn endpoint(arguments: &Arguments) -> anyhow::Result<Endpoint> {
    let url = arguments.url.as_deref().unwrap_or("http://simulated.invalid");
    let variable = arguments.api_key_env.as_deref().filter(|_| !arguments.dry_run);
    let endpoint = Endpoint::new(url).context("--url")?;
    let mut endpoint =
        endpoint.key_from_env(variable, &settings::variable).context("--api-key-env")?;
    if !endpoint.has_key() && endpoint.url().scheme_str() == Some("https") && !arguments.dry_run {
        say("no key is sent; to send one, name its variable with --api-key-env");
    }
    for (number, header) in (1..).zip(&arguments.header) {
        let added = header
            .split_once(':')
            .and_then(|(name, value)| endpoint.clone().header(name, value).ok());
        endpoint = added.with_context(|| {
            format!("--header number {number} is not of the form `Name: value`")
        })?;
    }
    Ok(arguments.auth.into_iter().fold(endpoint, Endpoint::auth))
}

impl Upstream {
    pub fn new(arguments: &Arguments, fleet: Option<&Fleet>) -> anyhow::Result<Self> {
        let (stats, contact) = (Stats::default(), Arc::<Mutex<Contact>>::default());
        // Most of the quota is spent at the start, so that even a short file shows the pacing.
        let simulator =
            arguments.simulate.then(|| Scenario::openai(3_000, 250_000).starting_with(0.1).start());
        let client = match &simulator {
            Some(provider) => watched(provider.clone(), contact.clone()),
            None => watched(settings::client()?, contact.clone()),
        };
        let breaker =
            Breaker::default().open_for(Duration::from_secs(1)).growing_to(Duration::from_secs(8));
        let patient = |retry: RetryLayer| {
            let retry =
                retry.policy(Attempted::default_decision).wait_out_outages().attempts(ATTEMPTS);
            let retry = retry.attempt_timeout(arguments.timeout).body_timeout(arguments.timeout);
            retry.longest_wait(LONGEST_WAIT).deadline(None)
        };

        let Some(path) = &arguments.config else {
            let endpoint = endpoint(arguments)?;
            let mut builder = arguments.rates.quotas().fold(Leeway::llm(), LeewayBuilder::quota);
            builder = arguments
                .concurrency
                .map(usize::from)
                .into_iter()
                .fold(builder, LeewayBuilder::concurrency);
            builder = fleet
                .iter()
                .fold(builder, |it, fleet| it.fleet(fleet, &format!("channel:{UPSTREAM}")));
            let leeway = builder.breaker(breaker).retry(patient).listener(stats.clone()).build()?;
            let (service, aimed) = (leeway.layer(client), Arc::new(endpoint.clone()));
            let sender = BoxCloneService::new(service_fn(move |mut request: Request<Bytes>| {
                let unusable = |error| Error::judged(error, |_| Verdict::CallerFault.into());
                match aimed.aim(&mut request) {
                    Ok(()) => {
                        service.clone().oneshot(request.map(Full::new)).map_ok(boxed).left_future()
                    }
                    Err(error) => std::future::ready(Err(unusable(error))).right_future(),
                }
            }));
            let (gates, endpoints) = (vec![leeway.gate().clone()], vec![(None, endpoint)]);
            return Ok(Self { sender, gates, router: None, simulator, stats, contact, endpoints });
        };

        let file = settings::read(path)?;
        let variable = |name: &str| {
            if arguments.dry_run { Some("unused".into()) } else { settings::variable(name) }
        };
        let builder = file.router(client, &variable).with_context(|| path.display().to_string())?;
        let builder =
            fleet.into_iter().fold(builder, |it, fleet| it.store(Arc::new(fleet.clone())));
        let builder = builder.max_waiting(usize::MAX);
        let router = builder.breaker(breaker).retry(patient).listener(stats.clone()).build()?;
        let (channels, routed) = (router.channels(), router.clone());
        let of_this_run = Wallet::new(Caps { total: arguments.max_spend, daily: None });
        let send = service_fn(move |mut request: Request<Bytes>| {
            request.extensions_mut().insert(of_this_run.clone());
            routed.send(request).map_ok(boxed)
        });
        Ok(Self {
            sender: BoxCloneService::new(send),
            gates: channels.iter().map(|channel| channel.gate.clone()).collect(),
            endpoints: channels
                .into_iter()
                .map(|channel| (Some(channel.name), channel.endpoint))
                .collect(),
            router: Some(router),
            simulator,
            stats,
            contact,
        })
    }

    pub fn close(&self) {
        self.router.iter().for_each(Router::close);
        self.gates.iter().for_each(Gate::close);
    }

    pub fn in_flight(&self) -> usize {
        self.gates.iter().map(|gate| gate.state().in_flight).sum()
    }

    /// The names recorded with simulated answers, so that only the same provider resumes them:
    /// that of the channel which answered, or else all.
    pub fn names(&self, routed: Option<&Routed>) -> impl Iterator<Item = &str> {
        let answered = move |name: &Option<Arc<str>>| {
            routed.is_none_or(|it| name.as_ref() == Some(&it.channel))
        };
        self.endpoints.iter().filter(move |(name, _)| answered(name)).map(|(_, endpoint)| {
            let authority = endpoint.url().authority().filter(|_| self.simulator.is_none());
            authority.map_or(EMBEDDED, |authority| authority.as_str())
        })
    }

    /// Some servers quote the key back in their errors.
    pub fn without_keys(&self, text: &str) -> String {
        self.endpoints
            .iter()
            .fold(text.to_owned(), |text, (_, endpoint)| endpoint.without_key(&text))
    }
}
