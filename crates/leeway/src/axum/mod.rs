//! Layers for an axum server that protects itself.
//!
//! ```
//! use axum::{Router, routing::get};
//! use tower_leeway::axum::{IdentifyLayer, RespondLayer};
//! use tower_leeway::{KeyBy, Line, Quota, RateLimitLayer};
//!
//! let limit = RateLimitLayer::keyed(KeyBy::TENANT, Quota::per_second(5)).line(Line::none());
//! let app: Router = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer((IdentifyLayer::by_peer(), RespondLayer, limit));
//! ```
//!
//! Serve it with `app.into_make_service_with_connect_info::<SocketAddr>()`, which is how axum
//! passes on the peer's address.

mod identify;
mod respond;

pub use identify::{Identify, IdentifyLayer};
pub use ipnet::IpNet;
pub use respond::{Respond, RespondLayer, error_response};
