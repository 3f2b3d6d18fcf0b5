use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use foldhash::HashMap;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tokio::time::Instant;
use tower::{Layer, Service, service_fn};
use tower_leeway_core::{
    BoxError, Error, Event, Gate, GateState, Key, Listeners, Refusal, Repeat, Verdict,
};
use tower_leeway_llm::{Estimate, LlmLayer, Money};
use tower_leeway_retry::RetryLayer;

use crate::channel::Live;
use crate::plan::Plan;
use crate::route::Route;
use crate::{
    BuildError, Channel, ChannelState, Prompt, Quote, RouterBuilder, Tier, Wallet, attempt,
};

/// The body of a [`Router`]'s response, where its channels' is `B`.
pub type Body<B> = tower_leeway_http::Body<tower_leeway_llm::Body<tower_leeway_http::Body<B>>>;

type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

pub(crate) struct Rules {
    pub(crate) retry: RetryLayer,
    pub(crate) llm: LlmLayer,
    pub(crate) listeners: Listeners,
    pub(crate) places: usize,
    pub(crate) spill_after: Duration,
    pub(crate) max_latency: Option<Duration>,
    pub(crate) complexity: Arc<dyn Fn(&Prompt<'_>) -> Tier + Send + Sync>,
}

/// One version of the settings. A call keeps the one that it began with.
pub(crate) struct Table<S> {
    pub(crate) channels: Vec<(Arc<Channel>, Arc<Live>)>,
    pub(crate) services: Vec<S>,
    /// For calls with no model, for models that are not named, and then for each that is.
    pub(crate) routes: Vec<Route>,
    pub(crate) by_name: HashMap<Arc<str>, usize>,
    /// Calls with a choice of channels queue here for each model, and only the first stands in
    /// the channels' own lines. So a waiter costs the same however many channels there are.
    pub(crate) turnstile: Gate,
    pub(crate) wallet: Wallet,
    pub(crate) rules: Rules,
    pub(crate) origin: Instant,
}

impl<S> Table<S> {
    pub(crate) fn refuse(&self, refusal: Refusal) -> Error {
        self.rules.listeners.forward(&Event::Refused { key: Key::NONE, refusal });
        refusal.into()
    }

    fn gates(&self) -> impl Iterator<Item = &Gate> {
        self.channels.iter().map(|(_, live)| &live.gate)
    }
}

/// Sends each call to one of its channels. Clones share everything.
///
/// It reads a request's body whole, so limit that first if it is not yours. Only the path and query
/// of the request's URI are used. Besides the layers' marks, it reads the request extensions
/// [`Tier`], [`Wallet`] and [`Bill`](crate::Bill), and it leaves [`Routed`](crate::Routed) on the
/// response.
pub struct Router<S>(Arc<ArcSwap<Table<S>>>);

impl<S> Router<S> {
    /// Starts a router with no channels.
    pub fn builder() -> RouterBuilder<S> {
        RouterBuilder::default()
    }

    pub(crate) fn new(table: Table<S>) -> Self {
        Self(Arc::new(ArcSwap::from_pointee(table)))
    }

    /// Changes the settings for calls from now on, or on an error leaves them as they are.
    ///
    /// A channel with the same name and URL keeps its gate: its line, its breakers, what it has
    /// learned and its listeners. What has been spent stays spent.
    pub fn reload(&self, settings: RouterBuilder<S>) -> Result<(), BuildError> {
        self.0.store(Arc::new(settings.into_table(Some(&self.0.load()))?));
        Ok(())
    }

    /// Each channel, as it is now.
    pub fn channels(&self) -> Vec<ChannelState> {
        let state = |(channel, live): &(Arc<Channel>, Arc<Live>)| ChannelState {
            name: channel.name.clone(),
            endpoint: channel.endpoint.clone(),
            gate: live.gate.clone(),
            quotas: channel.quotas.clone(),
            totals: *live.totals.lock(),
        };
        self.0.load().channels.iter().map(state).collect()
    }

    /// The named models that a channel serves, in order, with `auto` if it can choose among them.
    pub fn models(&self) -> Vec<Arc<str>> {
        let table = self.0.load();
        let served = table.routes.iter().filter(|route| !route.targets.is_empty());
        let mut models: Vec<_> =
            served.filter_map(|route| Some(route.spec.as_ref()?.name.clone())).collect();
        models.extend(table.tiered().next().map(|_| crate::plan::AUTO.into()));
        models.sort();
        models
    }

    /// How many calls are waiting for their turn to stand in the channels' lines.
    pub fn waiting(&self) -> usize {
        self.0.load().turnstile.state().waiting
    }

    /// How many calls are in flight over all channels.
    pub fn in_flight(&self) -> usize {
        self.0.load().gates().map(Gate::state).map(|GateState { in_flight, .. }| in_flight).sum()
    }

    /// The most times that it sends a call.
    pub fn attempts(&self) -> u32 {
        self.0.load().rules.retry.get_attempts()
    }

    /// What has been spent over all channels.
    pub fn spent(&self) -> Money {
        self.0.load().wallet.spent()
    }

    /// Refuses all who wait and all who come later. Calls in flight go on to their end.
    pub fn close(&self) {
        let table = self.0.load();
        table.gates().chain([&table.turnstile]).for_each(Gate::close);
    }

    /// Estimates a call. Give the estimate to the request as an extension, and it is not made again.
    pub fn estimate(&self, request: &Request<Bytes>) -> Estimate {
        self.0.load().estimate(request)
    }

    /// What a call would take on each channel that it could go to, without making it.
    pub fn quote(&self, request: &Request<Bytes>) -> Result<Vec<Quote>, Refusal> {
        let table = self.0.load_full();
        let estimate = table.estimate(request);
        Plan::new(table, request, estimate)?.quotes()
    }
}

impl<S, B> Router<S>
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    /// Makes a call whose body is at hand.
    pub fn send(&self, request: Request<Bytes>) -> BoxFuture<Result<Response<Body<B>>, Error>> {
        self.send_with(request, |retry| retry)
    }

    /// Makes a call with its own settings for retries. The retry budget stays shared.
    pub fn send_with(
        &self,
        mut request: Request<Bytes>,
        change: impl FnOnce(RetryLayer) -> RetryLayer,
    ) -> BoxFuture<Result<Response<Body<B>>, Error>> {
        let table = self.0.load_full();
        let given = request.extensions_mut().remove::<Estimate>();
        let estimate = given.unwrap_or_else(|| table.estimate(&request));
        if estimate.is_stateless {
            request.extensions_mut().get_or_insert(Repeat::Stateless);
        }
        let plan = match Plan::new(table.clone(), &request, estimate) {
            Ok(plan) => Arc::new(plan),
            Err(refusal) => return Box::pin(std::future::ready(Err(table.refuse(refusal)))),
        };
        let attempts = service_fn(move |request| {
            Box::pin(attempt::make(plan.clone(), request)) as BoxFuture<_>
        });
        // A function is always ready.
        Box::pin(change(table.rules.retry.clone()).layer(attempts).call(request))
    }
}

impl<S, B, ReqBody> Service<Request<ReqBody>> for Router<S>
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    ReqBody: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body<B>>;
    type Error = Error;
    type Future = BoxFuture<Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let (router, (parts, body)) = (self.clone(), request.into_parts());
        Box::pin(async move {
            let unreadable = |error| Error::judged(error, |_| Verdict::CallerFault.into());
            let body = body.collect().await.map_err(unreadable)?.to_bytes();
            router.send(Request::from_parts(parts, body)).await
        })
    }
}

impl<S> Clone for Router<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for Router<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Router").field(&self.channels()).finish()
    }
}
