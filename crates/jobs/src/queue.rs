use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::time::sleep;
use tower_leeway_core::Deadline;
use xxhash_rust::xxh3::xxh3_128;

use crate::batcher::Batcher;
use crate::op::{Op, Reply, millis};
use crate::{
    Accepted, DeadLetters, Job, Lease, NewJob, QueueError, QueueSettings, QueueStats, Status,
};

const LONGEST_ID: usize = 1_024;
const MOST_TAKEN: u32 = 500;
/// Of each round of turns, these go to an old job of normal and of low priority.
const ROUND: u32 = 8;
const AGED_TURNS: [u32; 2] = [3, 7];
/// A wait for a result asks after an eighth of the time so far, within these bounds.
const ASKING: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));

/// A handle to a queue. Clones share its connection.
#[derive(Clone, Debug)]
pub struct Queue {
    pub(crate) batcher: Batcher,
    pub(crate) settings: Arc<QueueSettings>,
    turn: Arc<AtomicU32>,
}

pub(crate) fn unexpected() -> QueueError {
    QueueError::store("the store's answer is not in our format")
}

pub(crate) fn json(text: String) -> Result<Box<RawValue>, QueueError> {
    RawValue::from_string(text).map_err(|_| unexpected())
}

impl Queue {
    /// Opens `sqlite:PATH`, which is made if it is missing, or a `redis://` or `rediss://` URL.
    pub async fn open(url: &str) -> Result<Self, QueueError> {
        Self::open_with(url, QueueSettings::default()).await
    }

    /// Opens it with these settings.
    pub async fn open_with(url: &str, settings: QueueSettings) -> Result<Self, QueueError> {
        let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
        let batcher = match &*scheme.to_ascii_lowercase() {
            #[cfg(feature = "sqlite")]
            "sqlite" => Batcher::start(
                crate::sqlite::Sqlite::open(rest.trim_prefix("//"), &settings).await?,
            ),
            #[cfg(feature = "redis")]
            "redis" | "rediss" => Batcher::start(
                crate::redis::Redis::open(&format!("{scheme}:{rest}"), &settings).await?,
            ),
            _ => {
                return Err(QueueError::Invalid(
                    "expected sqlite:PATH or redis://HOST, with that feature on".into(),
                ));
            }
        };
        let queue = Self { batcher, settings: Arc::new(settings), turn: Arc::default() };
        queue.stats().await.map(|_| queue)
    }

    /// Its settings.
    pub fn settings(&self) -> &QueueSettings {
        &self.settings
    }

    pub(crate) fn check_size(&self, text: &str) -> Result<(), QueueError> {
        let limit = self.settings.max_size;
        if text.len() > limit { Err(QueueError::TooLarge(limit)) } else { Ok(()) }
    }

    /// Stores a job durably. The same id and payload again is the same job.
    pub async fn enqueue(&self, job: NewJob) -> Result<Accepted, QueueError> {
        let id = job.id.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
        if !(1..=LONGEST_ID).contains(&id.len()) {
            return Err(QueueError::Invalid(format!("an id must have 1 to {LONGEST_ID} bytes")));
        }
        self.check_size(&job.payload)?;
        let op = Op::Enqueue {
            id: id.clone(),
            hash: format!("{:x}", xxh3_128(job.payload.as_bytes())),
            payload: job.payload,
            priority: job.priority as u8 + 1,
            time_to_live: job.time_to_live.map_or(0, |limit| millis(limit).max(1)),
        };
        match self.batcher.ask(op).await? {
            Reply::Done => Ok(Accepted { id, is_new: true }),
            Reply::Exists => Ok(Accepted { id, is_new: false }),
            Reply::Conflict => Err(QueueError::Conflict),
            Reply::Full => Err(QueueError::Full),
            Reply::TooManyDead => Err(QueueError::TooManyDead),
            _ => Err(unexpected()),
        }
    }

    /// Where a job stands, or `None` if there is none, or its result is no longer kept.
    pub async fn status(&self, id: &str) -> Result<Option<Status>, QueueError> {
        Ok(Some(match self.batcher.ask(Op::Status { id: id.to_owned() }).await? {
            Reply::Queued => Status::Queued,
            Reply::Processing => Status::Processing,
            Reply::Completed(result) => Status::Completed(json(result)?),
            Reply::Failed(error) => Status::Failed(error),
            _ => return Ok(None),
        }))
    }

    /// Where a job stands once it has completed or failed, or after `longest`.
    pub async fn wait(&self, id: &str, longest: Duration) -> Result<Option<Status>, QueueError> {
        let deadline = Deadline::after(longest);
        let whole = deadline.remaining();
        loop {
            let (status, left) = (self.status(id).await?, deadline.remaining());
            if left.is_zero() || !matches!(status, Some(Status::Queued | Status::Processing)) {
                return Ok(status);
            }
            sleep((whole.saturating_sub(left) / 8).clamp(ASKING.0, ASKING.1).min(left)).await;
        }
    }

    /// Its counts.
    pub async fn stats(&self) -> Result<QueueStats, QueueError> {
        let Reply::Stats(stats) = self.batcher.ask(Op::Stats).await? else {
            return Err(unexpected());
        };
        Ok(QueueStats { alert: stats.dead > self.settings.dead_alert, ..stats })
    }

    /// Its dead letters, or those whose last error is of one kind.
    pub fn dead_letters(&self, kind: Option<&str>) -> DeadLetters {
        DeadLetters::new(self, kind)
    }

    /// Queues a dead letter again, with its attempts, errors and time to live cleared. Returns
    /// whether there was one.
    pub async fn resend(&self, id: &str) -> Result<bool, QueueError> {
        Ok(matches!(self.batcher.ask(Op::Resend { id: id.to_owned() }).await?, Reply::Done))
    }

    /// Deletes a dead letter. Returns whether there was one.
    pub async fn purge(&self, id: &str) -> Result<bool, QueueError> {
        Ok(matches!(self.batcher.ask(Op::Purge { id: id.to_owned() }).await?, Reply::Done))
    }

    /// Leases up to `count` jobs, at most 500, in one step. [`Workers`](crate::Workers) do this
    /// for you.
    pub async fn take(
        &self,
        count: u32,
        lease: Duration,
    ) -> Result<Vec<(Job<Box<RawValue>>, Lease)>, QueueError> {
        Ok(self.take_or_wait(count, lease).await?.0)
    }

    /// Also gives how long it is until anything comes due.
    pub(crate) async fn take_or_wait(
        &self,
        count: u32,
        lease: Duration,
    ) -> Result<(Vec<Taken>, Option<Duration>), QueueError> {
        let (count, turn) = (count.min(MOST_TAKEN), self.turn.load(Relaxed) % ROUND);
        let aged = AGED_TURNS
            .map(|theirs| (turn..turn + count).filter(|it| it % ROUND == theirs).count() as u32);
        let (mut jobs, next_due) =
            match self.batcher.ask(Op::Take { count, aged, lease: millis(lease) }).await? {
                Reply::Jobs { jobs, next_due } => (jobs, next_due),
                Reply::Full => return Err(QueueError::Full),
                _ => return Err(unexpected()),
            };
        self.turn.fetch_add(jobs.len() as u32, Relaxed);
        jobs.sort_by_key(|job| (job.priority, job.number));
        let leased = jobs.into_iter().map(|job| {
            let lease = Lease::new(self, &job);
            Ok((job.into_job()?, lease))
        });
        let next_due = next_due.map(|wait| Duration::from_millis(wait.max(0).unsigned_abs()));
        Ok((leased.collect::<Result<_, QueueError>>()?, next_due))
    }
}

pub(crate) type Taken = (Job<Box<RawValue>>, Lease);
