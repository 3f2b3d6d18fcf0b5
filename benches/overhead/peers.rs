//! The other crates, set to do the same work.

use std::future::{Ready, ready};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use recloser::{AnyError, AsyncRecloser, Recloser, RecloserFuture};
use tower::limit::ConcurrencyLimit;
use tower::retry::budget::{Budget, TpsBudget};
use tower::retry::{Policy, Retry};
use tower::util::MapErr;
use tower::{Layer, Service};
use tower_resilience::bulkhead::BulkheadLayer;
use tower_resilience::circuitbreaker::CircuitBreakerLayer;
use tower_resilience::ratelimiter::RateLimiterLayer;
use tower_resilience::retry::RetryLayer;

use crate::upstream::Answer;
use crate::{A_SECOND, SLOTS};

/// A service with a peer's limiter or breaker in front.
#[derive(Clone)]
pub struct Behind<G, S>(G, S);

type Governor = Arc<DefaultDirectRateLimiter>;

/// It only checks, and has no way to wait.
impl<S: Service<R>, R> Service<R> for Behind<Governor, S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.1.poll_ready(cx)
    }

    fn call(&mut self, request: R) -> S::Future {
        self.0.check().expect("the quota is never reached");
        self.1.call(request)
    }
}

impl<S: Service<R>, R> Service<R> for Behind<AsyncRecloser, S> {
    type Response = S::Response;
    type Error = recloser::Error<S::Error>;
    type Future = RecloserFuture<S::Future, AnyError>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.1.poll_ready(cx).map_err(recloser::Error::Inner)
    }

    fn call(&mut self, request: R) -> Self::Future {
        self.0.call(self.1.call(request))
    }
}

#[derive(Clone, Default)]
pub struct WithinBudget(Arc<TpsBudget>);

impl<R: Clone, E> Policy<R, Answer, E> for WithinBudget {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut R, result: &mut Result<Answer, E>) -> Option<Ready<()>> {
        let has_failed = !matches!(result, Ok(answer) if answer.status().is_success());
        if !has_failed {
            self.0.deposit();
        }
        (has_failed && self.0.withdraw()).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &R) -> Option<R> {
        Some(request.clone())
    }
}

pub fn rate_limit<S>(inner: S) -> Behind<Governor, S> {
    Behind(Arc::new(RateLimiter::direct(Quota::per_second(A_SECOND.try_into().unwrap()))), inner)
}

pub fn breaker<S>(inner: S) -> Behind<AsyncRecloser, S> {
    Behind(Recloser::default().into(), inner)
}

pub fn slots<S>(inner: S) -> ConcurrencyLimit<S> {
    ConcurrencyLimit::new(inner, SLOTS)
}

pub fn retry<S>(inner: S) -> Retry<WithinBudget, S> {
    Retry::new(WithinBudget::default(), inner)
}

type Limited<S> = ConcurrencyLimit<Behind<Governor, Behind<Governor, S>>>;

pub fn stack<S>(inner: S) -> Retry<WithinBudget, Behind<AsyncRecloser, Limited<S>>> {
    retry(breaker(slots(rate_limit(rate_limit(inner)))))
}

/// What the benchmark needs of a service.
pub trait Callable<R>:
    Service<R, Response = Answer, Error: Send + 'static, Future: Send + 'static>
    + Clone
    + Send
    + 'static
{
}

impl<S, R> Callable<R> for S where
    S: Service<R, Response = Answer, Error: Send + 'static, Future: Send + 'static>
        + Clone
        + Send
        + 'static
{
}

pub fn resilient_rate() -> RateLimiterLayer {
    let builder = RateLimiterLayer::builder().limit_for_period(A_SECOND as usize);
    builder.refresh_period(Duration::from_secs(1)).build().unwrap()
}

pub fn resilient_slots() -> BulkheadLayer {
    BulkheadLayer::builder().max_concurrent_calls(SLOTS).build().unwrap()
}

pub fn resilient_breaker<R: Send + 'static>(inner: impl Callable<R>) -> impl Callable<R> {
    CircuitBreakerLayer::builder().build().unwrap().layer(MapErr::new(inner, drop))
}

pub fn resilient_retry<R: Clone + Send + 'static>(inner: impl Callable<R>) -> impl Callable<R> {
    RetryLayer::builder().max_attempts(3).build().layer(MapErr::new(inner, drop))
}

pub fn resilient_stack<R: Clone + Send + 'static>(inner: impl Callable<R>) -> impl Callable<R> {
    resilient_retry(resilient_breaker(
        (resilient_slots(), resilient_rate(), resilient_rate()).layer(inner),
    ))
}
