//! Drains a queue into a service.

mod appetite;
mod attempt;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tower_leeway_core::{BoxError, Repeat};
use tower_leeway_retry::{Backoff, Jitter};
use tower_service::Service;

use self::appetite::Appetite;
use crate::{Job, Queue};

/// An idle pool is woken by news. It also asks this often, in case that was lost.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// Results that come due one after another must not keep an idle pool asking.
const SHORTEST_REST: Duration = Duration::from_millis(10);
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// A pool that takes jobs, calls a service with each, and records what it returns.
///
/// An error of the layers is treated by the retry layer's table, and its attempts count as the
/// job's. A throttle or a refusal defers the job at no cost. Any other error is tried again.
///
/// It takes only as many jobs as the service's gates will soon admit, so the rest stay in the
/// queue, in order of priority and free for other workers.
#[derive(Debug)]
#[must_use = "call `run` to start them"]
pub struct Workers<S> {
    queue: Queue,
    service: S,
    policy: Policy,
}

#[derive(Clone, Copy, Debug)]
struct Policy {
    concurrency: u32,
    lease: Duration,
    attempts: u32,
    backoff: Backoff,
    repeat: Repeat,
    grace: Duration,
}

/// What a pool's jobs share.
struct Pool {
    policy: Policy,
    appetite: Appetite,
    /// Jobs that have not started are handed back.
    stopping: CancellationToken,
    /// So are those that have.
    cut_off: CancellationToken,
}

impl<S> Workers<S> {
    /// A pool with the default settings.
    pub fn new(queue: Queue, service: S) -> Self {
        let backoff = Backoff::exponential(Duration::from_secs(1), Duration::from_secs(300));
        let policy = Policy {
            concurrency: 100,
            lease: Duration::from_secs(30),
            attempts: 3,
            backoff: backoff.jitter(Jitter::Proportional(0.25)),
            repeat: Repeat::Stateless,
            grace: Duration::from_secs(30),
        };
        Self { queue, service, policy }
    }

    /// Has at most this many jobs at once, in place of 100.
    pub fn concurrency(mut self, jobs: u32) -> Self {
        self.policy.concurrency = jobs;
        self
    }

    /// How long a dead worker keeps its jobs: 30 s by default, and at least 100 ms. A live one
    /// renews its leases.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.policy.lease = lease.max(Duration::from_millis(100));
        self
    }

    /// Makes a job a dead letter after this many attempts, in place of 3.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.policy.attempts = attempts;
        self
    }

    /// Sets the delay between attempts, which by default doubles from 1 s to 5 minutes.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.policy.backoff = backoff;
        self
    }

    /// Says what harm running a job twice could do. The default is [`Repeat::Stateless`].
    pub fn repeat(mut self, repeat: Repeat) -> Self {
        self.policy.repeat = repeat;
        self
    }

    /// How long it may take to stop, in place of 30 s.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.policy.grace = grace;
        self
    }

    /// Works until `stop` is ready. Jobs that have not started are then handed back at once, and
    /// any still running near the end of the grace period are cut off and handed back.
    pub async fn run<P>(self, stop: impl Future<Output = ()>)
    where
        S: Service<Job<P>, Response: Serialize + Send, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        P: DeserializeOwned + Send + 'static,
    {
        let Self { queue, service, policy } = self;
        let (stopping, cut_off) = Default::default();
        let pool = Arc::new(Pool { policy, appetite: Appetite::new(), stopping, cut_off });
        let stopping = async {
            stop.await;
            pool.stopping.cancel();
            let to_hand_back = (policy.grace / 10).min(Duration::from_secs(1));
            sleep(policy.grace - to_hand_back).await;
            pool.cut_off.cancel();
            sleep(to_hand_back).await;
        };
        tokio::select! {
            biased;
            () = stopping => {}
            () = work(&queue, service, &pool) => {}
        }
    }
}

async fn work<S, P>(queue: &Queue, service: S, pool: &Arc<Pool>)
where
    S: Service<Job<P>, Response: Serialize + Send, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    P: DeserializeOwned + Send + 'static,
{
    let (mut jobs, mut news, mut is_failing) = (JoinSet::new(), queue.batcher.news.clone(), false);
    while !pool.stopping.is_cancelled() {
        while jobs.try_join_next().is_some() {}
        let room =
            pool.appetite.room().min(pool.policy.concurrency.saturating_sub(jobs.len() as u32));
        if room == 0 {
            tokio::select! {
                Some(_) = jobs.join_next() => {}
                () = pool.appetite.grown() => {}
                () = pool.stopping.cancelled() => {}
            }
            continue;
        }

        news.mark_unchanged();
        // Not given up on stopping, or jobs could be leased and never handed back.
        let taken = queue.take_or_wait(room, pool.policy.lease).await;
        let was_failing = std::mem::replace(&mut is_failing, taken.is_err());
        match taken {
            Ok((taken, next_due)) if taken.is_empty() => {
                let rest = next_due.unwrap_or(HEARTBEAT).clamp(SHORTEST_REST, HEARTBEAT);
                pool.stopping.run_until_cancelled(timeout(rest, news.changed())).await;
            }
            Ok((taken, _)) => {
                for job in taken {
                    jobs.spawn(attempt::make(attempt::Unstarted::new(pool), service.clone(), job));
                }
            }
            Err(error) => {
                if !was_failing {
                    tracing::warn!(target: "leeway", %error, "cannot take jobs");
                }
                sleep(BETWEEN_TRIES).await;
            }
        }
    }
    while jobs.join_next().await.is_some() {}
}
