//! A hyper-util client to put behind the layers. Any other hyper-util client works as well.
//!
//! ```no_run
//! use tower::Layer;
//! use tower_leeway::{Leeway, LlmService, hyper};
//!
//! let client: LlmService<hyper::Client<String>> = Leeway::llm().build()?.layer(hyper::client()?);
//! # Ok::<(), tower_leeway::BoxError>(())
//! ```

use std::io;
use std::time::Duration;

use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower::Layer;
use tower_leeway_retry::{ConnectTimeout, ConnectTimeoutLayer};

/// Servers close idle connections after as little as 5 s. A call sent as that happens may have
/// run, so it cannot be repeated; letting go first avoids the race.
const IDLE: Duration = Duration::from_secs(4);
/// Keeps a NAT from forgetting a connection on which a model is still thinking.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// The client that [`client`] makes, for requests with the body `B`.
pub type Client<B> =
    hyper_util::client::legacy::Client<ConnectTimeout<HttpsConnector<HttpConnector>>, B>;

/// A pooled client for HTTP and HTTPS that trusts the platform's certificates and gives
/// connecting ten seconds.
///
/// It speaks HTTP/1.1. One HTTP/2 connection would cap the calls in flight at the server's limit
/// on streams, often 100, and hold the rest back out of the layers' sight.
pub fn client<B: http_body::Body<Data: Send> + Send>() -> io::Result<Client<B>> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEP_ALIVE));
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
    let crypto = rustls::crypto::ring::default_provider();
    let tls = HttpsConnectorBuilder::new().with_provider_and_platform_verifier(crypto)?;
    let connector = ConnectTimeoutLayer::default()
        .layer(tls.https_or_http().enable_http1().wrap_connector(tcp));
    let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    Ok(builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE).build(connector))
}
