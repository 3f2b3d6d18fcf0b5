//! What a store does. `redis/jobs.lua` reads and writes these as JSON. Times are in milliseconds.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tower_leeway_core::Priority;

use crate::queue::json;
use crate::{Job, JobError, QueueError, QueueSettings, QueueStats};

/// The version of what both stores write.
const FORMAT: u32 = 1;

/// Applies operations in order, all or none, and durably.
pub(crate) trait Store: Send + 'static {
    /// First it acts on whatever has come due, up to [`Rules::most_swept`].
    fn apply(
        &mut self,
        ops: Vec<Op>,
    ) -> impl Future<Output = Result<Vec<Reply>, QueueError>> + Send;

    /// Calls `heard` when another process may have made a job ready.
    fn listen(
        &self,
        heard: impl Fn() + Send + 'static,
    ) -> impl Future<Output = ()> + Send + 'static;
}

pub(crate) fn millis(duration: Duration) -> i64 {
    // Lua prints 14 digits, which leaves room for a hundred years from now.
    duration.as_micros().div_ceil(1_000).min(100 * 365 * 86_400_000) as i64
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Rules {
    pub(crate) format: u32,
    pub(crate) max_jobs: u64,
    pub(crate) max_bytes: u64,
    pub(crate) max_dead: u64,
    pub(crate) keep_results: i64,
    pub(crate) ageing: i64,
    /// A job that kills each worker that takes it must not do so for ever.
    pub(crate) most_lost_leases: u32,
    pub(crate) most_swept: u32,
    /// A list of jobs ends once their payloads have passed this.
    pub(crate) most_listed_bytes: usize,
    pub(crate) expired: JobError,
    pub(crate) lease_lost: JobError,
}

impl From<&QueueSettings> for Rules {
    fn from(settings: &QueueSettings) -> Self {
        Self {
            format: FORMAT,
            max_jobs: settings.max_jobs,
            max_bytes: settings.max_bytes,
            max_dead: settings.max_dead,
            keep_results: millis(settings.keep_results),
            ageing: millis(settings.ageing),
            most_lost_leases: 10,
            most_swept: 500,
            most_listed_bytes: 8 << 20,
            expired: JobError::new("expired", "its time to live passed"),
            lease_lost: JobError::new(
                "lease_lost",
                "its worker stopped answering, and it may have run",
            ),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(crate) enum Op {
    /// A `time_to_live` of zero is none.
    Enqueue {
        id: String,
        payload: String,
        hash: String,
        priority: u8,
        time_to_live: i64,
    },
    /// Takes `aged` old jobs of normal and of low priority, and the rest strictly by priority.
    Take {
        count: u32,
        aged: [u32; 2],
        lease: i64,
    },
    /// Done only for the holder of the latest token.
    Settle {
        id: String,
        token: i64,
        #[serde(flatten)]
        how: Settlement,
    },
    Status {
        id: String,
    },
    Stats,
    /// In order of kind and arrival, from just after this one.
    DeadLetters {
        after_kind: String,
        after_number: i64,
        count: u32,
    },
    Resend {
        id: String,
    },
    Purge {
        id: String,
    },
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "how", rename_all = "snake_case")]
pub(crate) enum Settlement {
    Renew { lease: i64 },
    Complete { result: String },
    Defer { delay: i64 },
    Retry { delay: i64, attempts: u32, error: JobError },
    Bury { attempts: u32, error: JobError },
}

impl Op {
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Enqueue { payload: text, .. }
            | Self::Settle { how: Settlement::Complete { result: text }, .. } => text.len(),
            _ => 0,
        }
    }

    /// Whether it can make a job ready, or due sooner than workers expect.
    pub(crate) fn is_news(&self) -> bool {
        matches!(
            self,
            Self::Enqueue { .. }
                | Self::Resend { .. }
                | Self::Settle { how: Settlement::Defer { .. } | Settlement::Retry { .. }, .. }
        )
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Done,
    /// There is no such job, lease or dead letter.
    Missing,
    Exists,
    Conflict,
    Full,
    TooManyDead,
    Queued,
    Processing,
    Completed(String),
    Failed(JobError),
    Stats(QueueStats),
    Jobs {
        #[serde(default)]
        jobs: Vec<Stored>,
        /// How long until anything next comes due.
        next_due: Option<i64>,
    },
}

#[derive(Debug, Deserialize)]
pub(crate) struct Stored {
    pub(crate) id: String,
    pub(crate) number: i64,
    pub(crate) token: i64,
    pub(crate) priority: u8,
    pub(crate) attempts: u32,
    pub(crate) payload: String,
    pub(crate) expires_in: Option<i64>,
    #[serde(default)]
    pub(crate) errors: Vec<JobError>,
}

impl Stored {
    pub(crate) fn into_job(self) -> Result<Job<Box<RawValue>>, QueueError> {
        let priority = match self.priority {
            1 => Priority::High,
            2 => Priority::Normal,
            _ => Priority::Low,
        };
        Ok(Job { id: self.id, payload: json(self.payload)?, priority, attempts: self.attempts })
    }
}
