use std::time::Duration;

use serde::Serialize;
use tower_leeway_core::Deadline;

use crate::op::{Op, Reply, Settlement, Stored, millis};
use crate::{JobError, Queue, QueueError};

/// The right to settle a job. If it runs out, the job goes to another worker, and every method
/// then gives [`QueueError::LeaseLost`].
#[derive(Debug)]
pub struct Lease {
    queue: Queue,
    id: String,
    token: i64,
    pub(crate) attempts: u32,
    /// The end of the job's time to live.
    pub(crate) expires: Option<Deadline>,
}

impl Lease {
    pub(crate) fn new(queue: &Queue, job: &Stored) -> Self {
        let expires = job
            .expires_in
            .map(|left| Deadline::after(Duration::from_millis(left.max(0).unsigned_abs())));
        Self {
            expires,
            queue: queue.clone(),
            id: job.id.clone(),
            token: job.token,
            attempts: job.attempts,
        }
    }

    pub(crate) async fn settle(&self, how: Settlement) -> Result<(), QueueError> {
        match self
            .queue
            .batcher
            .ask(Op::Settle { id: self.id.clone(), token: self.token, how })
            .await?
        {
            Reply::Done => Ok(()),
            _ => Err(QueueError::LeaseLost),
        }
    }

    pub(crate) fn completion(&self, result: &impl Serialize) -> Result<Settlement, QueueError> {
        let result = serde_json::to_string(result)
            .map_err(|error| QueueError::Invalid(error.to_string()))?;
        self.queue.check_size(&result).map(|()| Settlement::Complete { result })
    }

    /// Makes it last this long from now.
    pub async fn renew(&self, lease: Duration) -> Result<(), QueueError> {
        self.settle(Settlement::Renew { lease: millis(lease) }).await
    }

    /// Acknowledges the job, and records its result.
    pub async fn complete(&self, result: &impl Serialize) -> Result<(), QueueError> {
        self.settle(self.completion(result)?).await
    }

    /// Hands the job back for after `delay`, at no cost in attempts.
    pub async fn defer(&self, delay: Duration) -> Result<(), QueueError> {
        self.settle(Settlement::Defer { delay: millis(delay) }).await
    }

    /// Counts a failed attempt, and queues the job for after `delay`.
    pub async fn retry(&self, error: JobError, delay: Duration) -> Result<(), QueueError> {
        self.settle(Settlement::Retry {
            delay: millis(delay),
            attempts: self.attempts.saturating_add(1),
            error,
        })
        .await
    }

    /// Counts a failed attempt, and makes the job a dead letter.
    pub async fn fail(&self, error: JobError) -> Result<(), QueueError> {
        self.settle(Settlement::Bury { attempts: self.attempts.saturating_add(1), error }).await
    }
}
