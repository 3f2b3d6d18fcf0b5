//! Tower middleware that learns an API's rate limits, uses all of the quota and draws almost no
//! 429s.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_leeway::Leeway;
//! # use tower_leeway_sim::{Scenario, chat_request};
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let (http_client, request) = (Scenario::openai(60, 10_000).start(), chat_request(10, 10));
//!
//! let client = ServiceBuilder::new().layer(Leeway::llm().build()?).service(http_client);
//! let response = client.oneshot(request).await?;
//! # assert_eq!(response.status(), 200);
//! # Ok(()) }
//! ```
//!
//! [`Leeway`] is all five layers behind one lock. Each also works alone, in any order, among
//! tower's own. This is the usual order:
//!
//! | Layer | What it does |
//! | --- | --- |
//! | [`RetryLayer`] | Repeats what is safe to repeat; timeouts and deadlines |
//! | [`CircuitBreakerLayer`] | Stops calling an upstream that is failing |
//! | [`ConcurrencyLayer`] | Limits the calls in flight, streams included |
//! | [`RateLimitLayer`] | Keeps to quotas that you know |
//! | [`HeaderBudgetLayer`] | Learns the quotas that you do not |
//!
//! # Features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `hyper` (default) | Tells hyper-util's connect errors from others, so that they are retried |
//! | `hyper-rustls` | `hyper::client`, a pooled HTTPS client with a connect timeout |
//! | `reqwest` | `reqwest::Client` behind the layers |
//! | `reqwest-middleware` | [`Leeway`] as a `reqwest_middleware::Middleware` |
//! | `async-openai` | `async_openai::service` |
//! | `tonic` | `tonic::wrap`, for a gRPC channel |
//! | `axum` | Layers for a server that protects itself |
//! | `router` | Channels: failover, fallback and routing by cost |
//! | `redis` | Limits that a fleet shares, and with `jobs` a queue in Redis |
//! | `jobs` | A durable job queue, in SQLite |
//! | `metrics` | `Metrics`, a listener that feeds the `metrics` crate |

#[cfg(feature = "async-openai")]
pub mod async_openai;
#[cfg(feature = "axum")]
pub mod axum;
#[cfg(feature = "hyper-rustls")]
pub mod hyper;
#[cfg(feature = "metrics")]
mod metrics;
mod preset;
#[cfg(feature = "reqwest")]
pub mod reqwest;
mod stats;
#[cfg(feature = "tonic")]
pub mod tonic;

pub use tower_leeway_circuit_breaker::{self as circuit_breaker, Breaker, CircuitBreakerLayer};
pub use tower_leeway_concurrency::{self as concurrency, Adaptive, ConcurrencyLayer};
pub use tower_leeway_core::{
    self as core, BoxError, Call, Cost, Custom, Deadline, Error, Event, Failure, Key, KeyBy, Keys,
    Line, Outcome, Priority, Reason, Refusal, Repeat, Share, Timeout, Unit, Usage, Verdict,
    WhenFull,
};
pub use tower_leeway_header_budget::{self as header_budget, HeaderBudgetLayer};
pub use tower_leeway_http::{self as http, Http, Model, ResponseExt, Tenant};
#[cfg(feature = "jobs")]
pub use tower_leeway_jobs as jobs;
pub use tower_leeway_llm::{self as llm, LlmLayer};
pub use tower_leeway_rate_limit::{self as rate_limit, Quota, RateLimitLayer};
#[cfg(feature = "redis")]
pub use tower_leeway_redis as redis;
pub use tower_leeway_retry::{self as retry, Backoff, RetryLayer};
#[cfg(feature = "router")]
pub use tower_leeway_router as router;
pub use tower_leeway_signals as signals;

#[cfg(feature = "metrics")]
pub use self::metrics::Metrics;
pub use self::preset::{HttpService, Leeway, LeewayBuilder, LlmService, SettingsError};
pub use self::stats::{Percentiles, Snapshot, Stats};
