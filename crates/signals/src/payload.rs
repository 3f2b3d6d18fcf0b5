//! What a JSON body says. Providers nest their errors differently, but name the parts alike.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::Value;
use tower_leeway_core::{Failure, Outcome, Reading, Refill, Verdict};

use crate::budgets::DEFAULT_NAME;
use crate::judge::judge_status;
use crate::values;

const CODE_PATHS: [&str; 6] = [
    "/code",
    "/type",
    "/status",
    "/details/error_code",
    "/metadata/limit_source",
    "/extensions/code",
];

/// Codes that decide the verdict whatever the status.
const DECISIVE_CODES: [(&str, Verdict); 8] = [
    ("insufficient_quota", Verdict::QuotaSpent),
    ("credit_balance_exhausted", Verdict::QuotaSpent),
    ("spend_limit", Verdict::QuotaSpent),
    ("usage_limit_exceeded", Verdict::QuotaSpent),
    ("billing_", Verdict::QuotaSpent),
    ("invalid_api_key", Verdict::KeyRefused),
    ("api_key_invalid", Verdict::KeyRefused),
    ("in_flight_budget", Verdict::Throttled),
];

/// The few things that only a message tells, with the statuses at which it does.
const DECISIVE_MESSAGES: [(&str, &[u16], Verdict); 5] = [
    ("request too large", &[200, 429], Verdict::TooLarge),
    ("secondary rate limit", &[403], Verdict::Throttled),
    ("credit balance is too low", &[400], Verdict::QuotaSpent),
    ("api usage limits", &[400], Verdict::QuotaSpent),
    (", limit: 0,", &[429], Verdict::QuotaSpent),
];

/// Codes that stand in for a status, for an error inside a 200.
const STATUS_CODES: [(&str, Verdict); 12] = [
    ("rate_limit", Verdict::Throttled),
    ("slow_down", Verdict::Throttled),
    ("throttl", Verdict::Throttled),
    ("too_many_requests", Verdict::Throttled),
    ("resource_exhausted", Verdict::Throttled),
    ("overloaded", Verdict::Failed(Failure::TurnedAway)),
    ("unavailable", Verdict::Failed(Failure::TurnedAway)),
    ("timeout", Verdict::Failed(Failure::MayHaveRun)),
    ("authentication", Verdict::KeyRefused),
    ("invalid", Verdict::CallerFault),
    ("context_length", Verdict::CallerFault),
    ("content_filter", Verdict::CallerFault),
];

/// Judges an error object that came inside a successful response or an event stream.
pub fn judge_error_payload(json: &[u8]) -> Outcome {
    let payload = Payload::parse(json);
    Outcome::new(payload.verdict_without_status()).with_wait(payload.wait())
}

pub(crate) struct Payload(Value);

impl Payload {
    /// A body that is not JSON, or is cut short, says nothing.
    pub(crate) fn parse(body: &[u8]) -> Self {
        Self(match serde_json::from_slice(body).unwrap_or_default() {
            Value::Array(wrapped) => wrapped.into_iter().next().unwrap_or_default(),
            value => value,
        })
    }

    fn error(&self) -> &Value {
        let nested = ["/error", "/errors/0"].into_iter().filter_map(|path| self.0.pointer(path));
        nested.into_iter().find(|error| error.is_object()).unwrap_or(&self.0)
    }

    /// Whether a body that came with a good status is an error all the same.
    pub(crate) fn is_error_in_disguise(&self) -> bool {
        self.0["error"].is_object() || (self.0["errors"].is_array() && self.is_graphql_throttle())
    }

    fn is_graphql_throttle(&self) -> bool {
        self.has_code("throttled") || self.error()["message"] == "Throttled"
    }

    /// Google's `details`, a list of typed objects.
    fn details(&self) -> impl Iterator<Item = &Value> {
        self.error()["details"].as_array().into_iter().flatten()
    }

    fn violations(&self) -> impl Iterator<Item = &Value> {
        self.details().filter_map(|detail| detail["violations"].as_array()).flatten()
    }

    fn has_code(&self, part: &str) -> bool {
        let codes = CODE_PATHS.iter().filter_map(|path| self.error().pointer(path));
        let mut codes =
            codes.chain(self.details().map(|detail| &detail["reason"])).filter_map(Value::as_str);
        codes.any(|code| code.to_ascii_lowercase().contains(part))
    }

    fn find_code(&self, table: &[(&str, Verdict)]) -> Option<Verdict> {
        table.iter().find(|(part, _)| self.has_code(part)).map(|&(_, verdict)| verdict)
    }

    pub(crate) fn decisive_verdict(&self, status: StatusCode) -> Option<Verdict> {
        if self.is_daily_quota()
            || self.violations().any(|violation| violation["quotaValue"] == "0")
        {
            return Some(Verdict::QuotaSpent);
        }
        let message = self.error()["message"].as_str().unwrap_or_default().to_ascii_lowercase();
        let told = DECISIVE_MESSAGES.iter().find(|(words, statuses, _)| {
            statuses.contains(&status.as_u16()) && message.contains(words)
        });
        self.find_code(&DECISIVE_CODES).or(told.map(|&(_, _, verdict)| verdict))
    }

    pub(crate) fn verdict_without_status(&self) -> Verdict {
        let code = self.error()["code"].as_u64().and_then(|code| u16::try_from(code).ok());
        let status =
            code.filter(|code| *code >= 400).and_then(|code| StatusCode::from_u16(code).ok());
        self.decisive_verdict(StatusCode::OK)
            .or(status.map(judge_status))
            .or(self.is_graphql_throttle().then_some(Verdict::Throttled))
            .or_else(|| self.find_code(&STATUS_CODES))
            .unwrap_or(Verdict::Failed(Failure::Errored))
    }

    /// Google gives a daily quota a delay of seconds, though it is spent for hours.
    pub(crate) fn is_daily_quota(&self) -> bool {
        self.violations().any(|violation| {
            violation["quotaValue"] != "0"
                && violation["quotaId"].as_str().is_some_and(|id| id.contains("PerDay"))
        })
    }

    pub(crate) fn wait(&self) -> Option<Duration> {
        let google =
            self.details().find_map(|detail| values::duration(detail["retryDelay"].as_str()?));
        google.or_else(|| {
            [&self.0, self.error()]
                .iter()
                .find_map(|at| values::seconds(at["retry_after"].as_f64()?))
        })
    }

    /// OpenRouter puts its rate-limit headers in the body.
    pub(crate) fn embedded_headers(&self) -> Option<HeaderMap> {
        let fields = self.error().pointer("/metadata/headers")?.as_object()?.iter().take(64);
        let parsed = fields.filter_map(|(name, value)| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(text).ok()?))
        });
        Some(parsed.collect())
    }

    /// Shopify's GraphQL API reports its bucket in the body.
    pub(crate) fn read_throttle_status(&self, reading: &mut Reading<'_>) {
        let Some(status) = self.0.pointer("/extensions/cost/throttleStatus") else { return };
        let figure = |name: &str| values::count(status[name].as_f64()?);
        if let Some(budget) = figure("currentlyAvailable").and_then(|_| reading.entry(DEFAULT_NAME))
        {
            (budget.limit, budget.remaining) =
                (figure("maximumAvailable"), figure("currentlyAvailable"));
            budget.window = budget
                .limit
                .zip(figure("restoreRate"))
                .and_then(|(limit, rate)| values::seconds(limit / rate));
            budget.refill = Refill::Continuous;
        }
    }
}
