use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tower_leeway_core::Priority;

use crate::QueueError;

/// A job to enqueue.
#[derive(Clone)]
pub struct NewJob {
    pub(crate) id: Option<String>,
    pub(crate) payload: String,
    pub(crate) priority: Priority,
    pub(crate) time_to_live: Option<Duration>,
}

impl NewJob {
    /// A job of normal priority, with a random id. Its payload is stored as JSON.
    pub fn new(payload: &impl Serialize) -> Result<Self, QueueError> {
        let payload = serde_json::to_string(payload)
            .map_err(|error| QueueError::Invalid(error.to_string()))?;
        Ok(Self { id: None, payload, priority: Priority::Normal, time_to_live: None })
    }

    /// Gives it an id of 1 to 1,024 bytes, which makes enqueueing it safe to repeat.
    #[must_use]
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Sets its priority.
    #[must_use]
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Starts no attempt after this long; it becomes a dead letter instead.
    #[must_use]
    pub fn time_to_live(self, limit: Duration) -> Self {
        Self { time_to_live: Some(limit), ..self }
    }
}

impl fmt::Debug for NewJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewJob").field("id", &self.id).finish_non_exhaustive()
    }
}

/// A job that is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Accepted {
    /// Its id.
    pub id: String,
    /// False if it had been enqueued before.
    pub is_new: bool,
}

/// A job, as a worker's service gets it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job<P> {
    /// Its id.
    pub id: String,
    /// Its payload.
    pub payload: P,
    /// Its priority.
    pub priority: Priority,
    /// The attempts that it has used so far.
    pub attempts: u32,
}

/// Why an attempt failed.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct JobError {
    /// A short name to group by, such as `errored`, `expired` or `lease_lost`.
    pub kind: String,
    /// What happened.
    pub message: String,
}

impl JobError {
    /// Keeps the first 64 characters of the kind, and 4,096 of the message.
    pub fn new(kind: &str, message: impl fmt::Display) -> Self {
        let kind = kind.chars().filter(|char| !char.is_control()).take(64).collect();
        Self { kind, message: message.to_string().chars().take(4_096).collect() }
    }
}

/// Where a job stands.
#[derive(Clone, Debug)]
pub enum Status {
    /// It waits for its turn, or for its next attempt.
    Queued,
    /// A worker has it.
    Processing,
    /// It has this result.
    Completed(Box<RawValue>),
    /// It is a dead letter, and this was its last error.
    Failed(JobError),
}

impl Status {
    /// `queued`, `processing`, `completed` or `failed`.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Processing => "processing",
            Self::Completed(_) => "completed",
            Self::Failed(_) => "failed",
        }
    }
}

/// A queue's counts at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct QueueStats {
    /// Jobs that could start now, at high, normal and low priority.
    pub ready: [u64; 3],
    /// Jobs that wait for their next attempt.
    pub delayed: u64,
    /// Jobs that workers have.
    pub processing: u64,
    /// Results that are kept.
    pub completed: u64,
    /// Dead letters.
    pub dead: u64,
    /// Dead letters, by the kind of their last error.
    pub dead_by_kind: BTreeMap<String, u64>,
    /// There are more dead letters than [`dead_alert`](crate::QueueSettings::dead_alert).
    pub alert: bool,
    /// Redis is at its `maxmemory`, so no job is accepted or started.
    pub is_out_of_memory: bool,
}

impl QueueStats {
    /// Jobs that are ready or delayed.
    pub fn queued(&self) -> u64 {
        self.ready.iter().sum::<u64>() + self.delayed
    }
}
