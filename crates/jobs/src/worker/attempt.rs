//! Sees one leased job through.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};
use tower_leeway_core::{
    AttemptScope, BoxError, Deadline, Error, Failure, Reason, Refusal, Repeat, Verdict,
};
use tower_leeway_retry::{Attempted, Decision};
use tower_service::Service;

use super::{BETWEEN_TRIES, Policy, Pool};
use crate::op::{Settlement, millis};
use crate::queue::Taken;
use crate::{Job, JobError, Lease, QueueError};

/// A job that has waited this long in a gate's line no longer keeps others from being taken,
/// since they may be for another key.
const LONGEST_IN_THE_WAY: Duration = Duration::from_secs(5);
const HAND_BACK: Settlement = Settlement::Defer { delay: 0 };

/// Counts a job as waiting until it starts, or this is dropped.
pub(super) struct Unstarted {
    pool: Arc<Pool>,
    is_counted: AtomicBool,
}

impl Unstarted {
    pub(super) fn new(pool: &Arc<Pool>) -> Self {
        pool.appetite.taken();
        Self { pool: pool.clone(), is_counted: true.into() }
    }

    fn end(&self, has_started: bool) {
        if self.is_counted.swap(false, Relaxed) {
            self.pool.appetite.no_longer_waiting(has_started);
        }
    }
}

impl Drop for Unstarted {
    fn drop(&mut self) {
        self.end(false);
    }
}

pub(super) async fn make<S, P>(unstarted: Unstarted, service: S, (job, lease): Taken)
where
    S: Service<Job<P>, Response: Serialize, Error: Into<BoxError>>,
    P: DeserializeOwned,
{
    let (pool, Job { id, payload, priority, attempts }) = (&*unstarted.pool, job);
    let parsed =
        serde_json::from_str(payload.get()).map(|payload| Job { id, payload, priority, attempts });
    drop(payload);
    let how = match parsed {
        Err(error) => Settlement::Bury { attempts, error: JobError::new("bad_payload", error) },
        Ok(job) => tokio::select! {
            biased;
            how = call(&unstarted, service, job, &lease) => how,
            () = pool.cut_off.cancelled() => HAND_BACK,
            () = keep(&lease, pool.policy.lease) => return,
        },
    };
    // The result has been paid for, so it is offered until the store is back.
    loop {
        match lease.settle(how.clone()).await {
            Err(QueueError::Store(_)) => sleep(BETWEEN_TRIES).await,
            _ => return,
        }
    }
}

/// Renews a lease, and is ready only if it is lost.
async fn keep(lease: &Lease, length: Duration) {
    let mut rest = length / 3;
    loop {
        sleep(rest).await;
        rest = match lease.renew(length).await {
            Ok(()) => length / 3,
            Err(QueueError::Store(_)) => BETWEEN_TRIES,
            Err(error) => return tracing::warn!(target: "leeway", %error, "a job is given up"),
        };
    }
}

async fn call<S, P>(unstarted: &Unstarted, mut service: S, job: Job<P>, lease: &Lease) -> Settlement
where
    S: Service<Job<P>, Response: Serialize, Error: Into<BoxError>>,
{
    let pool = &*unstarted.pool;
    let mut called = pin!(async {
        let readying = poll_fn(|cx| {
            let polled = service.poll_ready(cx).map_err(Error::not_sent);
            AttemptScope::report(|report| report.waiting |= polled.is_pending());
            polled
        });
        readying.await?;
        let errored = |_: &BoxError| Verdict::Failed(Failure::Errored).into();
        service.call(job).await.map_err(|error| Error::judged(error, errored))
    });
    let mut in_the_way = pin!(sleep(LONGEST_IN_THE_WAY));
    let time_to_live = lease.expires.map_or(Duration::MAX, Deadline::remaining);
    let mut unwanted = pin!(timeout(time_to_live, pool.stopping.cancelled()));
    let (mut is_waiting, mut has_waited) = (true, false);
    let result = poll_fn(|cx| {
        if is_waiting
            && (pool.stopping.is_cancelled()
                || lease.expires.is_some_and(|it| it.remaining().is_zero()))
        {
            return Poll::Ready(None);
        }
        let entered = AttemptScope::default().enter();
        let (polled, report) = (called.as_mut().poll(cx), entered.report());
        is_waiting = polled.is_pending() && report.waiting;
        has_waited |= is_waiting;
        if is_waiting && unwanted.as_mut().poll(cx).is_ready() {
            return Poll::Ready(None);
        }
        if !is_waiting || in_the_way.as_mut().poll(cx).is_ready() {
            unstarted.end(!is_waiting);
        }
        polled.map(Some)
    });
    match result.await {
        None => HAND_BACK,
        Some(Ok(response)) => {
            lease.completion(&response).unwrap_or_else(|error| Settlement::Bury {
                attempts: lease.attempts.saturating_add(1),
                error: JobError::new("bad_result", error),
            })
        }
        Some(Err(error)) => {
            let how = after(&error, lease.attempts, &pool.policy);
            if matches!(how, Settlement::Defer { .. }) && !has_waited {
                pool.appetite.turned_away();
            }
            how
        }
    }
}

fn is_final(refusal: &Refusal) -> bool {
    match refusal.reason {
        Reason::TooLarge { .. } | Reason::UnknownModel | Reason::Unpriced => true,
        Reason::SpendCap => refusal.wait.is_none(),
        _ => false,
    }
}

/// What becomes of a job that had used `attempts` before this error.
fn after(error: &Error, attempts: u32, policy: &Policy) -> Settlement {
    let (outcome, ours) = (error.outcome(), error.refusal());
    let delay =
        |retries| millis(outcome.wait.unwrap_or_default().max(policy.backoff.after(retries)));
    if matches!(outcome.verdict, Verdict::Throttled | Verdict::Refused)
        && !ours.is_some_and(is_final)
    {
        return Settlement::Defer {
            delay: outcome.wait.filter(|it| !it.is_zero()).map_or_else(|| delay(0), millis),
        };
    }
    let kind = ours.map_or(outcome.verdict.as_str(), |refusal| refusal.reason.as_str());
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |&it| it.source());
    let attempts = attempts.saturating_add(error.attempts().max(1));
    let error = JobError::new(kind, Vec::from_iter(causes.map(ToString::to_string)).join(": "));
    let decision = Attempted::new(outcome, policy.repeat, attempts).default_decision();
    if decision == Decision::Stop || attempts >= policy.attempts || policy.repeat == Repeat::Never {
        Settlement::Bury { attempts, error }
    } else {
        Settlement::Retry { delay: delay(attempts - 1), attempts, error }
    }
}
