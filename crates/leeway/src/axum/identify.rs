use std::future::{Ready, ready};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::extract::ConnectInfo;
use axum::response::{IntoResponse, Response};
use futures_util::future::Either;
use http::{HeaderName, Request, StatusCode};
use ipnet::IpNet;
use tower::{Layer, Service};
use tower_leeway_http::Tenant;

const NO_ADDRESS: &str = "the peer's address is unknown: serve the app with `into_make_service_with_connect_info::<SocketAddr>()`";

/// Marks each request with its client, as the [`Tenant`] that limits are keyed by.
#[derive(Clone, Debug)]
pub struct IdentifyLayer {
    key_header: Option<HeaderName>,
    proxies: Arc<[IpNet]>,
}

impl IdentifyLayer {
    /// By address. IPv6 addresses count by their first 64 bits, as one client has all of those.
    pub fn by_peer() -> Self {
        Self { key_header: None, proxies: Arc::default() }
    }

    /// By the key in this header, or by address if it is absent.
    ///
    /// Check the key in a layer further out, or a client can make up a new one for each call.
    pub fn by_header(name: HeaderName) -> Self {
        Self { key_header: Some(name), ..Self::by_peer() }
    }

    /// Believes `X-Forwarded-For` as far as these proxies wrote it. By default it is ignored.
    #[must_use]
    pub fn trusting(self, proxies: impl IntoIterator<Item = IpNet>) -> Self {
        Self { proxies: proxies.into_iter().collect(), ..self }
    }

    fn tenant<B>(&self, request: &Request<B>) -> Option<Tenant> {
        if let Some(key) = self.key_header.as_ref().and_then(|name| request.headers().get(name)) {
            return Some(Tenant::new(key.as_bytes()));
        }
        let ConnectInfo(peer) = request.extensions().get::<ConnectInfo<SocketAddr>>()?;
        // Each proxy appends its own peer, so the list is believed from the right.
        let lines = request.headers().get_all("x-forwarded-for").into_iter().rev();
        let mut hops =
            lines.flat_map(|line| line.as_bytes().rsplit(|byte| *byte == b',')).map(parse_hop);
        let mut client = peer.ip().to_canonical();
        while self.proxies.iter().any(|proxy| proxy.contains(&client))
            && let Some(Some(hop)) = hops.next()
        {
            client = hop.to_canonical();
        }
        Some(match client {
            IpAddr::V4(address) => Tenant::new(address),
            IpAddr::V6(address) => Tenant::new(address.to_bits() >> 64),
        })
    }
}

fn parse_hop(hop: &[u8]) -> Option<IpAddr> {
    let hop = std::str::from_utf8(hop).ok()?.trim();
    hop.parse().ok().or_else(|| Some(hop.parse::<SocketAddr>().ok()?.ip()))
}

impl<S> Layer<S> for IdentifyLayer {
    type Service = Identify<S>;

    fn layer(&self, inner: S) -> Identify<S> {
        Identify { inner, layer: self.clone() }
    }
}

/// The service that [`IdentifyLayer`] makes. It answers 500 if it cannot know the client, because
/// one limit shared by everyone would look as if it worked.
#[derive(Clone, Debug)]
pub struct Identify<S> {
    inner: S,
    layer: IdentifyLayer,
}

impl<S: Service<Request<B>, Response = Response>, B> Service<Request<B>> for Identify<S> {
    type Response = Response;
    type Error = S::Error;
    type Future = Either<S::Future, Ready<Result<Response, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let Some(tenant) = self.layer.tenant(&request) else {
            return Either::Right(ready(Ok(
                (StatusCode::INTERNAL_SERVER_ERROR, NO_ADDRESS).into_response()
            )));
        };
        request.extensions_mut().insert(tenant);
        Either::Left(self.inner.call(request))
    }
}
