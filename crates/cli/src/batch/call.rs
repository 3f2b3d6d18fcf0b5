//! Makes one line's call, and says what to do about its result.

use std::error::Error as StdError;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full, Limited};
use serde_json::Value;
use tower::{Service, ServiceExt};
use tower_leeway::llm::Receipt;
use tower_leeway::{BoxError, Error, Outcome, Reason, ResponseExt, Verdict};
use tower_leeway_sim::SIMULATED_HEADER;

use super::endpoint::Endpoint;
use super::input::Line;
use super::output::{Problem, Record, Response, embeddable, line_id};
use super::runner::LONGEST_WAIT;
use crate::text::{brief, quoted};

pub const LARGEST_ANSWER: usize = 256 << 20;

pub enum Finished {
    /// The line has its answer, or has failed for good.
    Recorded(Record),
    /// The provider will take no more calls for now, and this is why.
    Stop(String),
    /// The run is stopping, and the line is left for the next.
    Unsent,
}

/// An error with its causes.
pub fn explain(error: &(dyn StdError + 'static)) -> String {
    let mut parts: Vec<_> = std::iter::successors(Some(error), |&error| error.source())
        .map(ToString::to_string)
        .collect();
    parts.dedup();
    parts.join(": ")
}

pub async fn make<S, B>(
    service: S,
    endpoint: &Endpoint,
    line: Line,
    is_stopping: impl Fn() -> bool,
) -> Finished
where
    S: Service<Request<Full<Bytes>>, Response = http::Response<B>, Error = Error>,
    B: http_body::Body<Error = BoxError>,
{
    let request = endpoint.request(&line);
    let mut record = Record {
        id: line_id(line.fingerprint),
        custom_id: line.id,
        simulated: None,
        response: None,
        error: None,
    };
    let sent = match request {
        Ok(request) => service.oneshot(request).await,
        Err(error) => Err(Error::judged(error, |_| Verdict::CallerFault.into())),
    };
    let (outcome, message) = match sent {
        Err(error) if error.refusal().is_some_and(|refusal| refusal.reason == Reason::Closed) => {
            return Finished::Unsent;
        }
        Err(error) => (error.outcome(), explain(&error)),
        Ok(response) => match read(response, endpoint, &mut record).await {
            Some(failure) => failure,
            None => return Finished::Recorded(record),
        },
    };

    let message = quoted(&endpoint.without_key(&message));
    match (
        outcome.verdict,
        outcome.wait.filter(|wait| *wait > LONGEST_WAIT && outcome.is_transient()),
    ) {
        (Verdict::QuotaSpent, _) => {
            Finished::Stop(format!("the account's quota or credit is spent ({message})"))
        }
        (Verdict::KeyRefused, _) => {
            Finished::Stop(format!("the provider refused the API key ({message})"))
        }
        (_, Some(wait)) => Finished::Stop(format!(
            "the provider takes no more calls for {} ({message})",
            brief(wait)
        )),
        (verdict, _) if verdict.is_unprocessed() && is_stopping() => Finished::Unsent,
        (verdict, _) => Finished::Recorded(Record {
            error: Some(Problem { code: verdict.as_str(), message }),
            ..record
        }),
    }
}

/// Puts the response in the record. Returns how it failed, if it did.
async fn read<B>(
    response: http::Response<B>,
    endpoint: &Endpoint,
    record: &mut Record,
) -> Option<(Outcome, String)>
where
    B: http_body::Body<Error = BoxError>,
{
    let (parts, body) = response.into_parts();
    record.simulated = parts.headers.contains_key(SIMULATED_HEADER).then(|| endpoint.name.clone());
    let broken = |error: &(dyn StdError + 'static)| {
        let outcome = Verdict::Failed(tower_leeway::Failure::MayHaveRun).into();
        Some((
            outcome,
            format!("the answer could not be read, and may have been billed: {}", explain(error)),
        ))
    };
    let body = match Limited::new(body, LARGEST_ANSWER).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) => return broken(&*error),
    };

    let settled =
        parts.extensions.get::<Receipt>().and_then(Receipt::get).map(|settled| settled.verdict);
    let outcome = match settled {
        Some(verdict) => verdict.into(),
        None if parts.status.is_redirection() => Verdict::CallerFault.into(),
        None => parts.extensions.outcome(),
    };
    let failed = outcome.verdict != Verdict::Success;
    let text = String::from_utf8_lossy(&body);
    let text = if failed { endpoint.without_key(&text).into() } else { text };
    let request_id = ["x-request-id", "request-id"]
        .iter()
        .find_map(|name| parts.headers.get(*name)?.to_str().ok());
    record.response = match embeddable(&text) {
        Ok(body) => Some(Response {
            status_code: parts.status.as_u16(),
            request_id: request_id.map(str::to_owned),
            body,
        }),
        Err(error) => return broken(&error),
    };
    failed.then(|| {
        let json: Value = serde_json::from_str(&text).unwrap_or_default();
        let said = ["/error/message", "/0/error/message", "/message", "/error"]
            .iter()
            .find_map(|path| json.pointer(path)?.as_str());
        let usual = if parts.status.is_success() {
            Some("the answer holds an error or is cut short")
        } else {
            parts.status.canonical_reason()
        };
        let code = json
            .pointer("/error/code")
            .and_then(Value::as_str)
            .map(|code| format!(" {code}"))
            .unwrap_or_default();
        (
            outcome,
            format!(
                "status {}{code}: {}",
                parts.status.as_u16(),
                said.or(usual).unwrap_or("no message")
            ),
        )
    })
}
