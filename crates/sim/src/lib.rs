//! A simulated LLM provider with real quotas, to test a client against.
//!
//! It is a tower service, so a test on tokio's paused clock runs minutes of traffic in a moment,
//! and it is a server for tests over sockets. It shares no code with the layers that it judges.
//!
//! ```
//! use tower::ServiceExt;
//! use tower_leeway_sim::{Scenario, chat_request};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let provider = Scenario::openai(1, 10_000).start();
//!
//! assert_eq!(provider.clone().oneshot(chat_request(100, 20)).await?.status(), 200);
//! assert_eq!(provider.clone().oneshot(chat_request(100, 20)).await?.status(), 429);
//! assert_eq!(provider.report().refused, 1);
//! # Ok(()) }
//! ```

mod account;
mod answer;
mod headers;
mod provider;
mod request;
mod scenario;
mod server;

pub use account::Report;
pub use provider::Provider;
pub use request::{chat_body, chat_request};
pub use scenario::{Counts, Limit, Scenario, Style};

/// A header on every response, so that no simulated answer can pass for a real one.
pub const SIMULATED_HEADER: &str = "x-leeway-simulated";
