//! A server that gives each client five calls a second, and a client that asks for six.

use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use tower_leeway::axum::{IdentifyLayer, RespondLayer};
use tower_leeway::{BoxError, KeyBy, Line, Quota, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limit = RateLimitLayer::keyed(KeyBy::TENANT, Quota::per_second(5)).line(Line::none());
    let app = Router::new()
        .route("/", get(async || "hello"))
        .layer((IdentifyLayer::by_peer(), RespondLayer, limit))
        .into_make_service_with_connect_info::<SocketAddr>();

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    for _ in 0..6 {
        let response = reqwest::get(&url).await?;
        println!("{} {}", response.status(), response.text().await?);
    }
    Ok(())
}
