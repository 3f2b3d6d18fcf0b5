use http::HeaderMap;
use tower_leeway_core::{Failure, Outcome, Verdict};

use crate::values;

/// Judges the `grpc-status` in headers or trailers, with any `grpc-retry-pushback-ms`.
pub fn judge_grpc(fields: &HeaderMap) -> Option<Outcome> {
    let mut outcome = Outcome::new(match values::texts(fields, "grpc-status").next()? {
        "0" => return Some(Outcome::SUCCESS),
        "2" | "13" | "15" => Verdict::Failed(Failure::Errored), // UNKNOWN, INTERNAL, DATA_LOSS
        "4" => Verdict::Failed(Failure::MayHaveRun),            // DEADLINE_EXCEEDED
        "8" => Verdict::Throttled,                              // RESOURCE_EXHAUSTED
        "14" => Verdict::Failed(Failure::TurnedAway),           // UNAVAILABLE
        "16" => Verdict::KeyRefused,                            // UNAUTHENTICATED
        _ => Verdict::CallerFault,
    });
    if let Some(pushback) = values::texts(fields, "grpc-retry-pushback-ms").next() {
        outcome.wait = values::number(pushback).and_then(|millis| values::seconds(millis / 1e3));
        // gRPC's retry design reads a negative or unreadable pushback as "do not retry".
        outcome.should_retry = outcome.wait.is_none().then_some(false);
    }
    Some(outcome)
}
