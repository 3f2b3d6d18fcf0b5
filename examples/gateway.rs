//! A gateway of your own: five calls a second for each client, in front of a router.

use std::net::SocketAddr;

use tower::ServiceBuilder;
use tower_leeway::axum::{IdentifyLayer, RespondLayer};
use tower_leeway::router::{Channel, Endpoint, Router};
use tower_leeway::{BoxError, KeyBy, Line, Quota, RateLimitLayer};
use tower_leeway_examples::start_provider;
use tower_leeway_sim::chat_body;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut channels = Router::builder();
    for name in ["east", "west"] {
        let endpoint = Endpoint::new(&start_provider().await?.0)?.callers_key();
        channels = channels.channel(Channel::new(name, endpoint), tower_leeway::hyper::client()?);
    }
    let gateway = ServiceBuilder::new()
        .layer(IdentifyLayer::by_peer())
        .layer(RespondLayer)
        .layer(RateLimitLayer::keyed(KeyBy::TENANT, Quota::per_second(5)).line(Line::none()))
        .layer(tower_http::limit::RequestBodyLimitLayer::new(1 << 20))
        .service(channels.build()?);
    let app = axum::Router::new().route_service("/v1/{*rest}", gateway);

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/v1/chat/completions", listener.local_addr()?);
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());

    let call = |_| reqwest::Client::new().post(&url).body(chat_body(20, 20)).send();
    for response in futures_util::future::try_join_all((0..6).map(call)).await? {
        println!("{}", response.status());
    }
    Ok(())
}
