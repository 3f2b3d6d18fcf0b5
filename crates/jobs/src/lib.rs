//! A durable queue of any serialisable payload, drained into any tower service.
//!
//! ```
//! use std::time::Duration;
//! use tower_leeway_jobs::{Job, NewJob, Queue, Status, Workers};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower_leeway_core::BoxError> {
//! # let folder = tempfile::tempdir()?;
//! # let url = format!("sqlite:{}", folder.path().join("jobs.db").display());
//! let queue = Queue::open(&url).await?; // Such as `sqlite:jobs.db` or `redis://127.0.0.1`.
//! let accepted = queue.enqueue(NewJob::new(&[20, 22])?).await?;
//!
//! let add = tower::service_fn(async |job: Job<[u32; 2]>| {
//!     Ok::<_, std::io::Error>(job.payload[0] + job.payload[1])
//! });
//! tokio::spawn(Workers::new(queue.clone(), add).run(std::future::pending()));
//!
//! let status = queue.wait(&accepted.id, Duration::from_secs(10)).await?;
//! assert!(matches!(status, Some(Status::Completed(sum)) if sum.get() == "42"));
//! # Ok(()) }
//! ```
//!
//! A job runs at least once and gets exactly one recorded result. It runs again after it may have
//! run only if its worker dies or is cut off. SQLite serves the processes of one machine, and Redis
//! those of many. An open queue has a background task, which stores all that has been asked
//! meanwhile in one transaction.

// With no store, there is nothing to open.
#![cfg_attr(not(any(feature = "sqlite", feature = "redis")), allow(unused))]

mod batcher;
mod dead;
mod error;
mod job;
mod lease;
mod op;
mod queue;
#[cfg(feature = "redis")]
mod redis;
mod settings;
#[cfg(feature = "sqlite")]
mod sqlite;
mod worker;

pub use dead::{DeadLetter, DeadLetters};
pub use error::QueueError;
pub use job::{Accepted, Job, JobError, NewJob, QueueStats, Status};
pub use lease::Lease;
pub use queue::Queue;
pub use settings::QueueSettings;
pub use worker::Workers;
