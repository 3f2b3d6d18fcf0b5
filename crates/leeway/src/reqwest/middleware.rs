use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest_middleware::{Middleware, Next};
use tower::layer::util::Identity;
use tower::{Layer, Service, ServiceExt};
use tower_leeway_core::Error;
use tower_leeway_llm::LlmLayer;

use super::RequestBody;
use super::convert::{
    first_hop, from_http_request, from_http_response, judge_error, to_http_request,
    to_http_response,
};
use crate::Leeway;

/// The middleware that follow us, as a service. Each attempt gets its own copy of the extensions.
#[derive(Clone)]
struct Rest<'a>(Next<'a>);

impl<'a> Service<http::Request<RequestBody>> for Rest<'a> {
    type Response = http::Response<reqwest::Body>;
    type Error = Error;
    type Future = BoxFuture<'a, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<RequestBody>) -> Self::Future {
        let (next, mut extensions) = (self.0.clone(), request.extensions().clone());
        Box::pin(async move {
            let request = from_http_request(request)?;
            let first_hop = first_hop(&request);
            match next.run(request, &mut extensions).await {
                Ok(response) => Ok(to_http_response(response, first_hop)),
                Err(reqwest_middleware::Error::Reqwest(error)) => Err(judge_error(error.into())),
                Err(other) => Err(judge_error(other.into())),
            }
        })
    }
}

/// A failure of reqwest's own goes back as it came, so that `is_connect` and the like still work.
fn to_middleware_error(error: Error) -> reqwest_middleware::Error {
    let is_reqwests =
        std::error::Error::source(&error).is_some_and(|source| source.is::<reqwest::Error>());
    if !is_reqwests {
        return reqwest_middleware::Error::middleware(error);
    }
    match error.into_inner().map(|inner| inner.downcast::<reqwest::Error>()) {
        Ok(Ok(error)) => (*error).into(),
        Ok(Err(other)) => reqwest_middleware::Error::middleware(judge_error(other)),
        Err(error) => reqwest_middleware::Error::middleware(error),
    }
}

// One impl for each preset, because `Next` is borrowed and no bound can name its lifetime.
macro_rules! middleware {
    ($outer:ty) => {
        /// Marks such as `Priority` are read from `RequestBuilder::with_extension`.
        #[async_trait::async_trait]
        impl Middleware for Leeway<$outer> {
            async fn handle(
                &self,
                request: reqwest::Request,
                extensions: &mut Extensions,
                next: Next<'_>,
            ) -> reqwest_middleware::Result<reqwest::Response> {
                let request =
                    to_http_request(request, extensions.clone()).map_err(to_middleware_error)?;
                let sent: BoxFuture<'_, _> = Box::pin(self.layer(Rest(next)).oneshot(request));
                sent.await.map(from_http_response).map_err(to_middleware_error)
            }
        }
    };
}

middleware!(LlmLayer);
middleware!(Identity);
