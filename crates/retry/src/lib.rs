//! Repeats a failed call when that is safe, and puts time limits on it.
//!
//! Use it on any call that crosses a network. The defaults never send again what could take
//! effect, or be billed, twice.
//!
//! ```
//! use std::time::Duration;
//! use tower_leeway_retry::{Backoff, RetryLayer};
//! # let client = tower::service_fn(|_: http::Request<String>| async {
//! #     Ok::<_, std::io::Error>(http::Response::new(String::new()))
//! # });
//!
//! let backoff = Backoff::full_jitter(Duration::from_millis(200), Duration::from_secs(10));
//! let retry = RetryLayer::new(backoff).attempts(5).deadline(Duration::from_secs(60));
//! let service = tower::ServiceBuilder::new().layer(retry).service(client);
//! ```
//!
//! # What is repeated
//!
//! | What happened | Repeated |
//! | --- | --- |
//! | Not sent, or turned away unprocessed (429, 503, 529, 408) | Always |
//! | Refused by another layer for a rate, a pause or a breaker | After the wait that it gives |
//! | Another 5xx, but for 504 | If `Repeat::Stateless` or `Repeat::Safe` |
//! | Sent, then a timeout, a 504 or a broken connection | If `Repeat::Safe` |
//! | Shed by a full line; `x-should-retry: false`; other 4xx; quota spent; too large | Never |
//! | The response's head was given to the caller | Never |
//!
//! Idempotent methods and calls with an `Idempotency-Key` are safe. Mark others with a `Repeat`
//! request extension. When it gives up, the caller gets the last real response.
//!
//! # Beside tower's `Retry`
//!
//! tower's is a loop for which you write the policy. This one comes with a policy, `Retry-After`,
//! a budget, timeouts, hedging and the replay of streamed bodies.
//!
//! # Where it goes
//!
//! Outermost, so that each attempt pays the limits again and backoff holds no slot. An attempt's
//! timeout does not run while it waits in the line of a layer beneath, unless a `Buffer` or a
//! spawned task lies between them.

mod attempt;
mod backoff;
mod budget;
mod connect;
mod future;
mod layer;
mod outage;
mod policy;
mod recording;
mod replay;

pub use backoff::{Backoff, Jitter};
pub use budget::RetryBudget;
pub use connect::{ConnectFuture, ConnectTimeout, ConnectTimeoutLayer};
pub use future::ResponseFuture;
pub use layer::{Retry, RetryLayer};
pub use policy::{Attempted, Decision};
pub use recording::{ByRecording, RecordedBody};
pub use replay::{ByClone, ByFactory, Replay};
