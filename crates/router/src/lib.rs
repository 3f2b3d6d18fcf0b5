//! One tower service over several accounts or providers, so that their quotas add up and one
//! provider's outage is not yours.
//!
//! ```
//! use tower::ServiceExt;
//! use tower_leeway_router::{Channel, Endpoint, Routed, Router};
//! # use tower_leeway_sim::{Scenario, chat_request};
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower_leeway_core::BoxError> {
//! # let (client, request) = (Scenario::openai(60, 10_000).start(), chat_request(10, 10));
//!
//! let main = Channel::new("main", Endpoint::new("https://a.example")?.key("key-a")?);
//! let spare = Channel::new("spare", Endpoint::new("https://b.example")?.key("key-b")?).priority(1);
//! let router = Router::builder().channel(main, client.clone()).channel(spare, client).build()?;
//!
//! let response = router.oneshot(request).await?;
//! assert_eq!(&*response.extensions().get::<Routed>().unwrap().channel, "main");
//! # Ok(()) }
//! ```
//!
//! # Beside tower's `Balance` and `Steer`
//!
//! They choose before the call, by readiness or by the request. Here each channel has its own
//! learned budgets, slots and breaker, a waiting call takes whichever frees first, and a failed
//! one moves on.
//!
//! # Where it goes
//!
//! In place of the preset, with a plain client for each channel. It does its own estimates and
//! retries, so put no `RetryLayer` above it. [`FallbackLayer`] goes above it.

mod account;
mod admit;
mod attempt;
mod bill;
mod builder;
mod channel;
mod endpoint;
mod fallback;
mod model;
mod plan;
mod route;
mod router;
mod settings;
mod store;
mod wallet;

pub use bill::{Attempt, Bill, Routed, Totals};
pub use builder::{BuildError, RouterBuilder};
pub use channel::{Channel, ChannelState};
pub use endpoint::{Auth, Endpoint, EndpointError};
pub use fallback::{DEGRADED_HEADER, Degradable, Fallback, FallbackLayer};
pub use model::{ModelSpec, Prompt, Tier};
pub use plan::Quote;
pub use router::{Body, Router};
pub use settings::{Settings, SettingsError, TenantSettings};
pub use store::{Funding, Local, Store, Treasury};
pub use wallet::{Caps, Wallet};
