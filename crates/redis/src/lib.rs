//! Limits that several processes share through Redis or Valkey.
//!
//! ```no_run
//! use tower_leeway_rate_limit::Quota;
//! use tower_leeway_redis::Fleet;
//!
//! # async fn build() -> Result<(), tower_leeway_redis::RedisError> {
//! let fleet = Fleet::connect("redis://127.0.0.1").await?;
//! let limit = fleet.rate_limit("search-api", [Quota::per_second(50).sliding_window()]);
//! let slots = fleet.concurrency("search-api", 20);
//! # Ok(()) }
//! ```
//!
//! Processes share what they give the same name. Calls wait in their own process's line. One
//! background task leases allowance for them, several calls' worth at a time under load, and gives
//! back what goes unused. Breakers and learned budgets stay with each process.

mod books;
mod connection;
mod fleet;
mod lease;
mod limits;
mod pause;
#[cfg(feature = "router")]
mod router;
mod sync;
mod wire;

pub use connection::RedisError;
#[doc(hidden)]
pub use connection::{Connection, Script};
pub use fleet::{Fleet, FleetBuilder, FleetState, WhenAway};
pub use limits::SharedLimits;
pub use pause::SharedPause;
