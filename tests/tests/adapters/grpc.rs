use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use http::HeaderMap;
use http_body_util::{BodyExt, Empty};
use parking_lot::Mutex;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower_leeway::{Backoff, Leeway, Stats};
use tower_leeway_tests::{loopback, millis};

#[derive(Clone, Copy)]
enum Failure {
    InHeaders(&'static str, Option<&'static str>),
    InTrailers(&'static str),
}

/// A health server that fails in these ways first. Gives the time of each call.
async fn server(failures: &[Failure]) -> (Channel, Arc<Mutex<Vec<Instant>>>) {
    let (failures, times) = (failures.to_vec(), Arc::<Mutex<Vec<_>>>::default());
    let seen = times.clone();
    let fail = move |request: Request, next: Next| {
        let failure = failures.get(seen.lock().len()).copied();
        seen.lock().push(Instant::now());
        async move {
            let kind = [("content-type", "application/grpc")];
            let mut fields = HeaderMap::new();
            match failure {
                None => next.run(request).await,
                Some(Failure::InHeaders(status, pushback)) => {
                    fields.insert("grpc-status", status.parse().unwrap());
                    if let Some(pushback) = pushback {
                        fields.insert("grpc-retry-pushback-ms", pushback.parse().unwrap());
                    }
                    (kind, fields).into_response()
                }
                Some(Failure::InTrailers(status)) => {
                    fields.insert("grpc-status", status.parse().unwrap());
                    let body = Empty::new().with_trailers(async { Some(Ok::<_, !>(fields)) });
                    (kind, axum::body::Body::new(body)).into_response()
                }
            }
        }
    };
    let health = tonic_health::server::health_reporter().1;
    let app = Router::new().fallback_service(health).layer(from_fn(fail));
    let (listener, address) = loopback().await;
    tokio::spawn(axum::serve(listener, app).into_future());
    (Endpoint::try_from(format!("http://{address}")).unwrap().connect_lazy(), times)
}

async fn check(channel: Channel, stats: &Stats) -> Code {
    let builder = Leeway::http().retry(|retry| retry.backoff(Backoff::constant(millis(1))));
    let leeway = builder.listener(stats.clone()).build().unwrap();
    let mut client = HealthClient::new(tower_leeway::tonic::wrap(channel, leeway));
    let call = tokio::spawn(async move { client.check(HealthCheckRequest::default()).await });
    call.await.unwrap().map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test]
async fn unavailable_and_exhausted_are_retried_after_any_pushback() {
    let failures = [Failure::InHeaders("14", None), Failure::InHeaders("8", Some("600"))];
    let (channel, times) = server(&failures).await;
    assert_eq!(check(channel, &Stats::default()).await, Code::Ok);
    let times = times.lock();
    assert!(times.len() == 3 && times[2] - times[1] >= millis(600));
}

#[tokio::test]
async fn other_failures_are_returned_and_counted() {
    for (failure, code) in [
        (Failure::InHeaders("14", Some("-1")), Code::Unavailable),
        (Failure::InHeaders("3", None), Code::InvalidArgument),
        (Failure::InHeaders("13", None), Code::Internal),
        (Failure::InTrailers("14"), Code::Unavailable),
    ] {
        let ((channel, times), stats) = (server(&[failure]).await, Stats::default());
        assert_eq!(check(channel, &stats).await, code);
        assert_eq!((times.lock().len(), stats.snapshot().failed), (1, 1));
    }
}

#[tokio::test]
async fn a_refused_connection_is_retried() {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = Endpoint::try_from(format!("http://{}", socket.local_addr().unwrap()));
    let stats = Stats::default();
    assert_eq!(check(endpoint.unwrap().connect_lazy(), &stats).await, Code::Unavailable);
    assert_eq!(stats.snapshot().retried, 2);
}
