//! Makes stored calls.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Limited};
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use tower::service_fn;
use tower_leeway::jobs::{Job, Workers};
use tower_leeway::llm::Receipt;
use tower_leeway::retry::{Attempted, Decision};
use tower_leeway::{BoxError, Error, Failure, Outcome, ResponseExt, RetryLayer, Verdict};

use super::StoredCall;
use crate::Gateway;
use crate::gateway::Shared;
use crate::tab::Tab;

impl Gateway {
    /// Runs its jobs until `stop` is ready, and serves nothing. [`serve`](Self::serve) does both.
    pub async fn work(self, stop: impl Future<Output = ()>) {
        self.0.clone().work(stop).await;
        self.0.finish().await;
    }
}

impl Shared {
    pub(crate) async fn work(self: Arc<Self>, stop: impl Future<Output = ()>) {
        let Some(jobs) = self.jobs.clone().filter(|jobs| jobs.workers > 0) else {
            return stop.await;
        };
        let (attempts, grace) = (self.router.attempts(), self.grace);
        let service = service_fn(move |job| run(self.clone(), job, attempts));
        let workers = Workers::new(jobs.queue, service).concurrency(jobs.workers).lease(jobs.lease);
        workers.attempts(attempts).grace(grace).run(stop).await;
    }
}

fn failure(cause: impl Into<BoxError>, outcome: impl Into<Outcome>) -> Error {
    let outcome = outcome.into();
    Error::judged(cause, |_| outcome).with_outcome(outcome)
}

/// The queue does the waiting between attempts, where it survives a restart.
fn only_to_fail_over(attempted: &Attempted) -> Decision {
    if attempted.has_alternative { attempted.default_decision() } else { Decision::Stop }
}

async fn run(
    shared: Arc<Shared>,
    job: Job<StoredCall>,
    attempts: u32,
) -> Result<Box<RawValue>, Error> {
    let policy = shared.policy.load_full();
    let tenant = match job.payload.tenant.as_deref() {
        Some(name) => Some(policy.tenants.named(name).ok_or_else(|| {
            failure("its tenant is not in this worker's settings", Verdict::CallerFault)
        })?),
        None => None,
    };
    let mut request =
        job.payload.request().map_err(|error| failure(error, Verdict::CallerFault))?;
    request.extensions_mut().insert(job.priority);
    drop(job.payload);
    let mut tab = Tab::new(shared.clone(), tenant.cloned());
    let estimate = tab.mark(&mut request).unwrap_or_default();

    let left = attempts.saturating_sub(job.attempts);
    let retry = |retry: RetryLayer| retry.policy(only_to_fail_over).attempts(left).deadline(None);
    let largest = shared.jobs.as_ref().map_or(0, |jobs| jobs.queue.settings().max_size);
    let result = match shared.router.send_with(request, retry).await {
        Ok(response) => {
            tab.answered(response.status(), Some(response.headers()));
            let (parts, body) = response.into_parts();
            match Limited::new(body, largest).collect().await {
                Ok(body) => conclude(&parts, &body.to_bytes()),
                Err(error) => Err(failure(error, Verdict::Failed(Failure::MayHaveRun))),
            }
        }
        Err(error) => Err(error),
    };
    if let Some(tenant) = tenant {
        tenant.charge_excess(estimate, tab.bill.totals().usage).await;
    }
    let counted =
        tab.bill.attempts().iter().filter(|it| it.verdict != Some(Verdict::Throttled)).count();
    result.map_err(|error| error.with_attempts(counted as u32))
}

fn conclude(head: &http::response::Parts, body: &[u8]) -> Result<Box<RawValue>, Error> {
    let settled = head.extensions.get::<Receipt>().and_then(Receipt::get);
    let outcome = match settled {
        _ if head.status.is_redirection() => Verdict::CallerFault.into(),
        Some(settled) => settled.verdict.into(),
        None => head.extensions.outcome(),
    };
    if outcome.verdict != Verdict::Success {
        let text = String::from_utf8_lossy(body);
        return Err(failure(format!("status {}: {text}", head.status.as_u16()), outcome));
    }
    let kept = match str::from_utf8(body) {
        Ok(text) => serde_json::from_str(text).or_else(|_| to_raw_value(text)),
        Err(_) => to_raw_value(&json!({"base64": BASE64_STANDARD.encode(body)})),
    };
    kept.map_err(|error| failure(error, Verdict::Failed(Failure::MayHaveRun)))
}
