use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use futures_util::future::{FutureExt, Map};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde_json::json;
use tower::util::Oneshot;
use tower::{Layer, Service, ServiceExt};
use tower_leeway_core::{BoxError, Error, Reason, Refusal};

const PROBLEM_TYPES: &str = "https://iana.org/assignments/http-problem-types";
const POLICY: &str = "default";

/// Turns the errors of the layers beneath it into responses, as axum requires.
/// See [`error_response`].
#[derive(Clone, Copy, Debug, Default)]
pub struct RespondLayer;

impl<S> Layer<S> for RespondLayer {
    type Service = Respond<S>;

    fn layer(&self, inner: S) -> Respond<S> {
        Respond(inner)
    }
}

/// The service that [`RespondLayer`] makes.
#[derive(Clone, Debug)]
pub struct Respond<S>(S);

type Finish<B> = fn(Result<http::Response<B>, Error>) -> Result<Response, !>;

impl<S, Req, B> Service<Req> for Respond<S>
where
    S: Service<Req, Response = http::Response<B>, Error = Error> + Clone,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = !;
    type Future = Map<Oneshot<S, Req>, Finish<B>>;

    /// Always ready: an error here would have no request to answer.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let finish: Finish<B> = |result| {
            Ok(result
                .map_or_else(|error| error_response(&error), |response| response.map(Body::new)))
        };
        self.0.clone().oneshot(request).map(finish)
    }
}

/// The `application/problem+json` response for an error.
///
/// | Error | Status |
/// | --- | --- |
/// | Refused for a quota | 429, with `Retry-After`, `RateLimit` and `RateLimit-Policy` |
/// | A cost that can never fit | 413 |
/// | Any other refusal | 503, with `Retry-After` |
/// | A timeout | 504 |
/// | The inner service's error, whose text is not shown | 502 |
pub fn error_response(error: &Error) -> Response {
    let mut headers = Vec::new();
    let mut problem = json!({"detail": error.to_string()});
    let status = match error.refusal() {
        Some(Refusal { reason: Reason::TooLarge { .. }, .. }) => StatusCode::PAYLOAD_TOO_LARGE,
        Some(Refusal { wait, quota, .. }) => {
            let wait = whole_seconds(wait.unwrap_or_default());
            headers.push(("retry-after", wait.to_string()));
            if let Some((limit, period)) = quota {
                headers.push(("ratelimit", format!("\"{POLICY}\";r=0;t={wait}")));
                headers.push((
                    "ratelimit-policy",
                    format!("\"{POLICY}\";q={limit};w={}", whole_seconds(*period)),
                ));
                problem["type"] = format!("{PROBLEM_TYPES}#quota-exceeded").into();
                problem["violated-policies"] = json!([POLICY]);
                StatusCode::TOO_MANY_REQUESTS
            } else {
                problem["type"] = format!("{PROBLEM_TYPES}#temporary-reduced-capacity").into();
                StatusCode::SERVICE_UNAVAILABLE
            }
        }
        None if error.timeout().is_some() => StatusCode::GATEWAY_TIMEOUT,
        None => StatusCode::BAD_GATEWAY,
    };
    problem["status"] = status.as_u16().into();
    problem["title"] = status.canonical_reason().into();
    (
        status,
        [(CONTENT_TYPE, "application/problem+json")],
        AppendHeaders(headers),
        problem.to_string(),
    )
        .into_response()
}

/// Rounded up, and never zero, so that a client which obeys it is not refused again.
fn whole_seconds(duration: Duration) -> u64 {
    duration.as_secs().saturating_add(u64::from(duration.subsec_nanos() > 0)).max(1)
}
