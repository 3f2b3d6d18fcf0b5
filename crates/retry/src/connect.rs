use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::timeout;
use tower_layer::Layer;
use tower_leeway_core::{BoxError, Error, Timeout};
use tower_service::Service;

/// Limits the time that a client's connector may take, TLS included.
///
/// Wrap the connector, not the client. Its errors are marked "not sent", so `RetryLayer` repeats
/// the call whatever its method, which it could not do after the attempt's own timeout.
#[derive(Clone, Copy, Debug)]
pub struct ConnectTimeoutLayer(Duration);

impl ConnectTimeoutLayer {
    /// Allows this long for each connection.
    pub fn new(limit: Duration) -> Self {
        Self(limit)
    }
}

impl Default for ConnectTimeoutLayer {
    /// Ten seconds.
    fn default() -> Self {
        Self(Duration::from_secs(10))
    }
}

impl<S> Layer<S> for ConnectTimeoutLayer {
    type Service = ConnectTimeout<S>;

    fn layer(&self, inner: S) -> ConnectTimeout<S> {
        ConnectTimeout { inner, limit: self.0 }
    }
}

/// The connector that [`ConnectTimeoutLayer`] makes.
#[derive(Clone, Debug)]
pub struct ConnectTimeout<S> {
    inner: S,
    limit: Duration,
}

/// The future of [`ConnectTimeout`], boxed because hyper wants a connector's to be `Unpin`.
pub type ConnectFuture<T> = Pin<Box<dyn Future<Output = Result<T, Error>> + Send>>;

impl<S, Target> Service<Target> for ConnectTimeout<S>
where
    S: Service<Target, Error: Into<BoxError>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ConnectFuture<S::Response>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::not_sent)
    }

    fn call(&mut self, target: Target) -> Self::Future {
        let (limit, connecting) = (self.limit, self.inner.call(target));
        Box::pin(async move {
            timeout(limit, connecting).await.map_err(|_| Timeout::Connect)?.map_err(Error::not_sent)
        })
    }
}
