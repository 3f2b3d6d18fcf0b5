use std::time::Duration;

use http::StatusCode;
use tower_leeway_core::{Budget, Failure, Outcome, Reading, Verdict};

use crate::payload::Payload;
use crate::{Answer, budgets, judge_grpc, values};

/// Past this, whether to wait is a matter of policy.
const LONG_WAIT: Duration = Duration::from_secs(3_600);

/// All that one response says about limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Signals<'a> {
    /// Its budgets, from the headers and the body.
    pub reading: Reading<'a>,
    /// Its verdict, and any wait that it names outright. A budget's reset is no such wait.
    pub outcome: Outcome,
    /// Whether the same call may succeed after a wait, leaving its method aside.
    /// `None` where the wait is hours.
    pub retryable: Option<bool>,
}

impl<'a> Signals<'a> {
    /// Reads a response by the built-in rules.
    pub fn read(answer: Answer<'a>) -> Self {
        let payload = Payload::parse(answer.body);
        let mut reading = budgets::read_budgets(answer.headers);
        if let Some(embedded) = payload.embedded_headers() {
            budgets::read_embedded(&embedded, answer.headers, &mut reading);
        }
        payload.read_throttle_status(&mut reading);

        let grpc = judge_grpc(answer.headers).filter(|_| answer.status == StatusCode::OK);
        let outcome = grpc.unwrap_or_else(|| judge(answer, &payload, &reading));
        let waits_hours =
            outcome.wait.or_else(|| reading.spent_for()).is_some_and(|wait| wait > LONG_WAIT);
        let undecided = payload.is_daily_quota() || (outcome.is_transient() && waits_hours);
        let retryable = (!undecided).then(|| outcome.is_transient());
        Self { reading, outcome, retryable }
    }
}

fn judge(answer: Answer<'_>, payload: &Payload, reading: &Reading<'_>) -> Outcome {
    let Answer { status, headers, .. } = answer;
    if status.as_u16() < 400 && !payload.is_error_in_disguise() {
        return Outcome::SUCCESS;
    }
    let wait = values::retry_after(headers).or_else(|| payload.wait());
    let should_retry = ["x-should-retry", "stripe-should-retry"]
        .into_iter()
        .flat_map(|name| values::texts(headers, name))
        .find_map(|text| text.to_ascii_lowercase().parse().ok());
    let amazon_throttle =
        values::texts(headers, "x-amzn-errortype").any(|kind| kind.starts_with("Throttling"));

    let verdict = match status.as_u16() {
        ..400 => payload.verdict_without_status(),
        _ if let Some(verdict) = payload.decisive_verdict(status) => verdict,
        400 if amazon_throttle => Verdict::Throttled,
        403 if wait.is_some() || reading.budgets().iter().any(Budget::is_spent) => {
            Verdict::Throttled
        }
        // Anthropic's way to say that a prompt is larger than the limit.
        429 if should_retry == Some(false) && wait.is_none() => Verdict::TooLarge,
        _ => judge_status(status),
    };
    let mut outcome = Outcome::new(verdict).with_wait(wait);
    outcome.should_retry = should_retry;
    outcome
}

pub(crate) fn judge_status(status: StatusCode) -> Verdict {
    match status.as_u16() {
        ..400 => Verdict::Success,
        401 => Verdict::KeyRefused,
        402 => Verdict::QuotaSpent,
        413 => Verdict::TooLarge,
        429 => Verdict::Throttled,
        // 498 is Groq's "no flex capacity", 529 Anthropic's "overloaded", and 521 to 523 are
        // Cloudflare's failures to connect.
        408 | 425 | 498 | 503 | 521..=523 | 529 => Verdict::Failed(Failure::TurnedAway),
        504 | 524 => Verdict::Failed(Failure::MayHaveRun),
        400..=499 | 501 | 505 => Verdict::CallerFault,
        _ => Verdict::Failed(Failure::Errored),
    }
}
