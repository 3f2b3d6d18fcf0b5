//! Job queues and shared limits, in real stores.
//!
//! Redis keeps its own time, so tests on it run on the real clock. The same tests on SQLite run on
//! a paused one.

mod fleet;
mod fleet_outage;
mod queue;
mod redis_jobs;
mod sqlite_jobs;
mod workers;

use std::time::Duration;

use tower_leeway::jobs::{NewJob, Queue, QueueSettings, Status};

/// Runs each of these functions of a store's URL on both stores.
macro_rules! on_both_stores {
    ($($test:ident,)*) => {
        mod sqlite {$(
            #[tokio::test(start_paused = true)]
            async fn $test() {
                let folder = tempfile::tempdir().unwrap();
                super::$test(&format!("sqlite:{}", folder.path().join("jobs").display())).await;
            }
        )*}
        mod redis {$(
            #[tokio::test]
            #[ignore = "needs redis-server"]
            async fn $test() {
                super::$test(&tower_leeway_tests::redis::Redis::start().await.url).await;
            }
        )*}
    };
}
use on_both_stores;

const MINUTE: Duration = Duration::from_secs(60);

async fn open(url: &str, change: impl FnOnce(&mut QueueSettings)) -> Queue {
    let mut settings = QueueSettings::default();
    change(&mut settings);
    Queue::open_with(url, settings).await.unwrap()
}

/// A job whose payload is its id.
fn job(id: impl ToString) -> NewJob {
    NewJob::new(&id.to_string()).unwrap().id(id.to_string())
}

async fn enqueue(queue: &Queue, jobs: impl IntoIterator<Item = NewJob>) {
    for job in jobs {
        assert!(queue.enqueue(job).await.unwrap().is_new);
    }
}

/// Its status, with its result or the kind of its error.
fn describe(status: Option<Status>) -> String {
    match status {
        Some(Status::Completed(result)) => format!("completed {result}"),
        Some(Status::Failed(error)) => format!("failed {}", error.kind),
        status => status.as_ref().map_or("missing", Status::as_str).to_owned(),
    }
}

async fn status(queue: &Queue, id: &str) -> String {
    describe(queue.status(id).await.unwrap())
}

async fn outcome(queue: &Queue, id: &str) -> String {
    describe(queue.wait(id, MINUTE).await.unwrap())
}
