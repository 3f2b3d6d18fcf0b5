//! A gRPC channel behind the layers.
//!
//! ```no_run
//! use tonic_health::pb::health_client::HealthClient;
//! use tower_leeway::Leeway;
//!
//! let channel = tonic::transport::Endpoint::from_static("http://127.0.0.1:50051").connect_lazy();
//! let client = HealthClient::new(tower_leeway::tonic::wrap(channel, Leeway::http().build()?));
//! # Ok::<(), tower_leeway::BoxError>(())
//! ```
//!
//! `RESOURCE_EXHAUSTED` is a throttle and `UNAVAILABLE` a call turned away, so both are retried,
//! after any `grpc-retry-pushback-ms`. As in gRPC's own retries, a call whose response has begun
//! is not; a failure in its trailers still counts towards the breaker.

use std::error::Error;

use http::Request;
use tonic::body::Body;
use tower::Layer;
use tower::layer::util::Identity;
use tower::util::MapRequest;
use tower_leeway_core::{Failure, Outcome, Verdict};
use tower_leeway_http::{Dialect, Http};
use tower_leeway_retry::{ByRecording, RecordedBody};

use crate::{HttpService, Leeway};

/// The size of message that gRPC servers accept by default. A longer request is sent once.
const LARGEST_REPLAY: usize = 4 << 20;

/// A channel `S` behind [`wrap`].
pub type Channel<S> =
    HttpService<MapRequest<S, fn(Request<RecordedBody<Body>>) -> Request<Body>>, ByRecording>;

/// Puts a channel behind `leeway`, which reads it with [`protocol`].
pub fn wrap<S>(channel: S, leeway: Leeway<Identity>) -> Channel<S> {
    let rebox: fn(Request<RecordedBody<Body>>) -> Request<Body> = |request| request.map(Body::new);
    leeway
        .protocol(protocol())
        .replay(ByRecording::new(LARGEST_REPLAY))
        .layer(MapRequest::new(channel, rebox))
}

/// gRPC's statuses and tonic's errors, for separate layers.
pub fn protocol() -> Http {
    Http::grpc().dialect(TonicErrors)
}

struct TonicErrors;

impl Dialect for TonicErrors {
    fn judge_error(&self, error: &(dyn Error + 'static)) -> Option<Outcome> {
        std::iter::successors(Some(error), |&error| error.source()).find_map(|error| {
            let not_sent =
                error.is::<tonic::ConnectError>().then_some(Verdict::Failed(Failure::NotSent));
            not_sent
                .or(error.is::<tonic::TimeoutExpired>().then_some(Verdict::Abandoned))
                .map(Outcome::new)
        })
    }
}
