use std::pin::Pin;
use std::task::{Context, Poll};

use http::{HeaderName, HeaderValue, Response};
use http_body_util::Either;
use tower::{Layer, Service, ServiceExt};
use tower_leeway_core::{BoxError, Error, Reason, Verdict};
use tower_leeway_http::ResponseExt;

/// The header on every degraded answer: `cheaper-model` or `fallback`.
pub const DEGRADED_HEADER: HeaderName = HeaderName::from_static("x-leeway-degraded");

/// A response for which a fallback's `Spare` can stand in, and which then shows that it did.
///
/// It is implemented for `http::Response`, which gets the [`DEGRADED_HEADER`].
pub trait Degradable<Spare> {
    /// What the caller gets either way.
    type Output;

    /// Whether this response only says that the service cannot answer now.
    fn is_unavailable(&self) -> bool {
        false
    }

    /// Passes on a real response.
    fn real(self) -> Self::Output;

    /// Marks the fallback's response.
    fn degraded(spare: Spare) -> Self::Output;
}

fn means_unavailable(verdict: Verdict) -> bool {
    use Verdict::{Failed, KeyRefused, QuotaSpent, Refused, Throttled};
    matches!(verdict, Failed(_) | Refused | Throttled | QuotaSpent | KeyRefused)
}

impl<A, B> Degradable<Response<B>> for Response<A> {
    type Output = Response<Either<A, B>>;

    fn is_unavailable(&self) -> bool {
        means_unavailable(self.outcome().verdict)
            || self.status().is_server_error()
            || self.status() == 429
    }

    fn real(self) -> Self::Output {
        self.map(Either::Left)
    }

    fn degraded(mut spare: Response<B>) -> Self::Output {
        spare.headers_mut().insert(DEGRADED_HEADER, HeaderValue::from_static("fallback"));
        spare.map(Either::Right)
    }
}

/// Answers from a second service when the first is overloaded, out or failing.
///
/// A caller's own fault is returned as it is, as is a spend cap's refusal. So is the first
/// service's result, if the fallback fails too. Put it outermost, above any retries.
#[derive(Clone, Debug)]
pub struct FallbackLayer<F>(F);

impl<F> FallbackLayer<F> {
    /// Falls back to this service, which gets a copy of the request.
    pub fn new(fallback: F) -> Self {
        Self(fallback)
    }
}

impl<S, F: Clone> Layer<S> for FallbackLayer<F> {
    type Service = Fallback<S, F>;

    fn layer(&self, inner: S) -> Fallback<S, F> {
        Fallback { inner, fallback: self.0.clone() }
    }
}

/// The service that [`FallbackLayer`] makes.
#[derive(Clone, Debug)]
pub struct Fallback<S, F> {
    inner: S,
    fallback: F,
}

impl<S, F, Req> Service<Req> for Fallback<S, F>
where
    Req: Clone + Send + 'static,
    S: Service<Req, Error: Into<BoxError>, Future: Send + 'static>,
    S::Response: Degradable<F::Response> + Send,
    F: Service<Req, Future: Send> + Clone + Send + 'static,
{
    type Response = <S::Response as Degradable<F::Response>>::Output;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::not_sent)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (sent, fallback) = (self.inner.call(request.clone()), self.fallback.clone());
        Box::pin(async move {
            let may_have_run =
                |_: &BoxError| Verdict::Failed(tower_leeway_core::Failure::MayHaveRun).into();
            let result = sent.await.map_err(|error| Error::judged(error, may_have_run));
            let is_unavailable = result.as_ref().map_or_else(
                |error| {
                    let reason = error.refusal().map(|refusal| refusal.reason);
                    let is_callers = matches!(
                        reason,
                        Some(
                            Reason::TooLarge { .. }
                                | Reason::UnknownModel
                                | Reason::Unpriced
                                | Reason::SpendCap
                        )
                    );
                    means_unavailable(error.outcome().verdict) && !is_callers
                },
                Degradable::is_unavailable,
            );
            if is_unavailable && let Ok(spare) = fallback.oneshot(request).await {
                return Ok(S::Response::degraded(spare));
            }
            result.map(Degradable::real)
        })
    }
}
