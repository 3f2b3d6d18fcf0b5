use serde_json::value::RawValue;

use crate::op::{Op, Reply, Stored};
use crate::queue::unexpected;
use crate::{Job, JobError, Queue, QueueError};

const PAGE: u32 = 200;

/// A job that has failed for good. It is kept until it is sent again or purged.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The job, with its payload.
    pub job: Job<Box<RawValue>>,
    /// Each of its errors, the last one last.
    pub errors: Vec<JobError>,
}

/// Reads dead letters a page at a time, by kind and then in order of arrival. It meets none twice,
/// unless one is sent again and fails in another way.
#[derive(Debug)]
pub struct DeadLetters {
    queue: Queue,
    kind: Option<String>,
    after: (String, i64),
}

fn kind_of(job: &Stored) -> &str {
    job.errors.last().map_or("", |error| &error.kind)
}

impl DeadLetters {
    pub(crate) fn new(queue: &Queue, kind: Option<&str>) -> Self {
        Self {
            queue: queue.clone(),
            kind: kind.map(str::to_owned),
            after: (kind.unwrap_or_default().to_owned(), 0),
        }
    }

    /// The next page, which is empty at the end.
    pub async fn next_page(&mut self) -> Result<Vec<DeadLetter>, QueueError> {
        let (after_kind, after_number) = self.after.clone();
        let asked =
            self.queue.batcher.ask(Op::DeadLetters { after_kind, after_number, count: PAGE });
        let Reply::Jobs { mut jobs, .. } = asked.await? else { return Err(unexpected()) };
        jobs.retain(|job| self.kind.as_ref().is_none_or(|kind| kind == kind_of(job)));
        if let Some(last) = jobs.last() {
            self.after = (kind_of(last).to_owned(), last.number);
        }
        let letter = |mut job: Stored| {
            Ok(DeadLetter { errors: std::mem::take(&mut job.errors), job: job.into_job()? })
        };
        jobs.into_iter().map(letter).collect()
    }
}
