use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tower_layer::Layer;
use tower_leeway_core::{BoxError, Error, Listener, Listeners, ReadRequest, ReadResponse};
use tower_leeway_http::Http;
use tower_service::Service;

use crate::policy::Settings;
use crate::{Attempted, Backoff, ByClone, Decision, Replay, ResponseFuture, RetryBudget};

/// Repeats failed calls. See the [crate's page](crate) for which.
///
/// By default a call has 3 attempts of 30 s each, waits at most 120 s between them, and has no
/// deadline. Every service that one layer wraps shares its [`RetryBudget`].
#[derive(Clone, Debug)]
pub struct RetryLayer<P = Http, R = ByClone> {
    pub(crate) settings: Arc<Settings>,
    pub(crate) protocol: P,
    pub(crate) replay: R,
}

impl RetryLayer {
    /// The defaults, with this backoff.
    pub fn new(backoff: Backoff) -> Self {
        Self { settings: Arc::new(Settings::new(backoff)), protocol: Http::new(), replay: ByClone }
    }
}

impl Default for RetryLayer {
    fn default() -> Self {
        Self::new(Backoff::default())
    }
}

impl<P, R> RetryLayer<P, R> {
    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.settings));
        self
    }

    /// Sets the backoff.
    #[must_use]
    pub fn backoff(self, backoff: Backoff) -> Self {
        self.set(|settings| settings.backoff = backoff)
    }

    /// Sends a call at most this many times, hedges included. One turns retries off.
    ///
    /// A bare 429 that a gate beneath drew by measuring a hidden limit counts as half.
    #[must_use]
    pub fn attempts(self, attempts: u32) -> Self {
        self.set(|settings| settings.attempts = attempts.max(1))
    }

    /// Sets the budget. Give several layers clones of one to make them share it.
    #[must_use]
    pub fn budget(self, budget: RetryBudget) -> Self {
        self.set(|settings| settings.budget = budget)
    }

    /// Its budget.
    pub fn get_budget(&self) -> &RetryBudget {
        &self.settings.budget
    }

    /// The most times that it sends a call.
    pub fn get_attempts(&self) -> u32 {
        self.settings.attempts
    }

    /// Limits the time from sending an attempt to its response's head. `None` lifts the limit.
    #[must_use]
    pub fn attempt_timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        self.set(|settings| settings.attempt_timeout = limit.into())
    }

    /// Fails a response's body that gives no frame for this long. By default there is no limit.
    #[must_use]
    pub fn body_timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        self.set(|settings| settings.body_timeout = limit.into())
    }

    /// Limits the time to a response's head over all attempts and waits. A request's own
    /// `Deadline` can only shorten it.
    #[must_use]
    pub fn deadline(self, limit: impl Into<Option<Duration>>) -> Self {
        self.set(|settings| settings.deadline = limit.into())
    }

    /// Returns at once when asked to wait longer than this. It also caps the total that one call
    /// waits on refusals by other layers.
    #[must_use]
    pub fn longest_wait(self, limit: Duration) -> Self {
        self.set(|settings| settings.longest_wait = limit)
    }

    /// Sends a second copy of a call that is safe to repeat and unanswered after this long. The
    /// first good answer wins. A hedge uses an attempt, and is paid from the budget.
    #[must_use]
    pub fn hedge_after(self, delay: Duration) -> Self {
        self.set(|settings| settings.hedge_after = Some(delay))
    }

    /// Gives each call that is not idempotent a random `Idempotency-Key`, the same on every
    /// attempt, which makes it safe to repeat. Use it only where the server honours the header.
    #[must_use]
    pub fn idempotency_keys(self) -> Self {
        self.set(|settings| settings.idempotency_keys = true)
    }

    /// For work that must get done however long it takes, such as a batch.
    ///
    /// While three or more calls have failed and none sent since has succeeded, failures use up
    /// no attempts. Otherwise a call that was not processed uses an eighth of one. A call waits
    /// for the budget where it would have given up. What may be repeated does not change.
    #[must_use]
    pub fn wait_out_outages(self) -> Self {
        self.set(|settings| settings.outage = Some(Arc::default()))
    }

    /// Replaces the rule for what is repeated. [`Attempted::default_decision`] gives the usual.
    #[must_use]
    pub fn policy(self, policy: impl Fn(&Attempted) -> Decision + Send + Sync + 'static) -> Self {
        self.set(|settings| settings.policy = Arc::new(policy))
    }

    /// Adds a listener for this layer's events.
    #[must_use]
    pub fn listener(self, listener: impl Listener) -> Self {
        self.set(|settings| settings.listeners.push(listener))
    }

    /// Adds each of these listeners.
    #[must_use]
    pub fn listeners(self, listeners: &Listeners) -> Self {
        self.set(|settings| settings.listeners.extend(listeners))
    }

    /// Seeds the jitter, so that a test runs the same each time.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        self.set(|settings| settings.rng = Arc::new(Mutex::new(SmallRng::seed_from_u64(seed))))
    }

    /// Reads calls with another protocol than plain HTTP.
    pub fn protocol<Q>(self, protocol: Q) -> RetryLayer<Q, R> {
        RetryLayer { settings: self.settings, protocol, replay: self.replay }
    }

    /// Copies requests in another way than by `Clone`.
    pub fn replay<Q>(self, replay: Q) -> RetryLayer<P, Q> {
        RetryLayer { settings: self.settings, protocol: self.protocol, replay }
    }
}

impl<S, P: Clone, R: Clone> Layer<S> for RetryLayer<P, R> {
    type Service = Retry<S, P, R>;

    fn layer(&self, inner: S) -> Self::Service {
        Retry { inner, layer: self.clone() }
    }
}

/// The service that [`RetryLayer`] makes.
#[derive(Clone, Debug)]
pub struct Retry<S, P = Http, R = ByClone> {
    pub(crate) inner: S,
    pub(crate) layer: RetryLayer<P, R>,
}

impl<S, P, R> Retry<S, P, R> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Unwraps the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, P, R, Req> Service<Req> for Retry<S, P, R>
where
    R: Replay<Req> + Clone,
    S: Service<R::Request, Error: Into<BoxError>> + Clone,
    P: ReadRequest<R::Request> + ReadResponse<S::Response> + Clone,
{
    type Response = P::Response;
    type Error = Error;
    type Future = ResponseFuture<S, P, R, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::not_sent)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        ResponseFuture::start(self, request)
    }
}
