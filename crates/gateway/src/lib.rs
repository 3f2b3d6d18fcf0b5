//! The gateway behind `leeway serve`: a proxy over a router's channels, with tenants, metrics and
//! a dashboard. It is built on the public API of `tower-leeway`.
//!
//! ```no_run
//! use tower_leeway::router::{Channel, Endpoint, Router};
//! use tower_leeway_gateway::{Gateway, Options, Setup};
//!
//! # async fn serve() -> Result<(), tower_leeway::BoxError> {
//! let channel = Channel::new("main", Endpoint::new("https://api.openai.com")?.callers_key());
//! let setup = Setup::new(Router::builder().channel(channel, tower_leeway::hyper::client()?));
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:8080").await?;
//! let gateway = Gateway::new(setup, Options::new(listener.local_addr()?))?;
//! gateway.serve(listener, std::future::pending()).await;
//! # Ok(()) }
//! ```

mod access;
mod connection;
mod gateway;
mod headers;
mod intake;
mod jobs;
mod monitor;
mod pages;
mod problem;
mod proxy;
mod series;
mod server;
mod tab;
mod tenant;
mod usage_log;

pub use gateway::{Client, Gateway, Options, Setup, SetupError};
pub use jobs::Jobs;
