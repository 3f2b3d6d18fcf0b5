//! A `reqwest::Client` behind the layers.
//!
//! ```no_run
//! use tower_leeway::Leeway;
//!
//! # async fn call() -> Result<(), tower_leeway::BoxError> {
//! let plain = reqwest::Client::builder()
//!     .retry(reqwest::retry::never())
//!     .redirect(reqwest::redirect::Policy::none())
//!     .build()?;
//! let client = tower_leeway::reqwest::Client::new(plain.clone(), Leeway::http().build()?);
//! let response = client.execute(plain.get("https://api.github.com/zen").build()?).await?;
//! # Ok(()) }
//! ```
//!
//! Switch off reqwest's own retries and redirects, as above, so that every attempt is counted.
//! reqwest does not say whether a failure to connect came after a redirect, so a `POST` that was
//! redirected to a host that is down would be sent again. A request with a streamed body, such as a
//! multipart upload, is sent once.

mod convert;
#[cfg(feature = "reqwest-middleware")]
mod middleware;

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Extensions;
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, ServiceExt};
use tower_leeway_core::{BoxError, Error};

pub use self::convert::RequestBody;
use self::convert::{
    first_hop, from_http_request, from_http_response, judge_error, to_http_request,
    to_http_response,
};

/// A `reqwest::Client` behind a [`Leeway`](crate::Leeway) or any stack of layers. Clones share it.
///
/// It is also a tower service of `reqwest::Request`.
#[derive(Clone, Debug)]
pub struct Client(BoxCloneSyncService<http::Request<RequestBody>, reqwest::Response, Error>);

impl Client {
    /// Puts `client` behind `layer`.
    pub fn new<L, B>(client: reqwest::Client, layer: L) -> Self
    where
        L: Layer<Transport>,
        L::Service: Service<
                http::Request<RequestBody>,
                Response = http::Response<B>,
                Error: Into<BoxError>,
                Future: Send + 'static,
            > + Clone
            + Send
            + Sync
            + 'static,
        B: http_body::Body<Data: Into<Bytes>, Error: Into<BoxError>> + Send + Sync + 'static,
    {
        let service = layer.layer(Transport(client)).map_response(from_http_response);
        Self(BoxCloneSyncService::new(service.map_err(|error| judge_error(error.into()))))
    }

    /// Sends a request.
    pub async fn execute(&self, request: reqwest::Request) -> Result<reqwest::Response, Error> {
        self.execute_with(request, Extensions::new()).await
    }

    /// Sends a request with marks such as `Priority`, which a `reqwest::Request` cannot be given.
    pub async fn execute_with(
        &self,
        request: reqwest::Request,
        marks: Extensions,
    ) -> Result<reqwest::Response, Error> {
        self.0.clone().oneshot(to_http_request(request, marks)?).await
    }
}

impl Service<reqwest::Request> for Client {
    type Response = reqwest::Response;
    type Error = Error;
    type Future = BoxFuture<'static, Result<reqwest::Response, Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: reqwest::Request) -> Self::Future {
        match to_http_request(request, Extensions::new()) {
            Ok(request) => self.0.call(request),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        }
    }
}

/// A `reqwest::Client` as a service of `http` types, which is what the layers wrap.
#[derive(Clone, Debug)]
pub struct Transport(reqwest::Client);

impl Service<http::Request<RequestBody>> for Transport {
    type Response = http::Response<reqwest::Body>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<RequestBody>) -> Self::Future {
        let sent = from_http_request(request).map(|it| (first_hop(&it), self.0.execute(it)));
        Box::pin(async {
            let (first_hop, sent) = sent?;
            Ok(to_http_response(sent.await.map_err(|error| judge_error(error.into()))?, first_hop))
        })
    }
}
