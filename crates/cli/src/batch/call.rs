//! Makes one line's call, and says what to do about its result.

use std::cell::Cell;
use std::error::Error as StdError;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;
use tower::ServiceExt;
use tower_leeway::llm::Receipt;
use tower_leeway::router::Routed;
use tower_leeway::{Error, Outcome, Reason, ResponseExt, Verdict};
use tower_leeway_sim::SIMULATED_HEADER;

use super::input::Line;
use super::output::{Problem, Record, Response, Routing, embeddable, line_id};
use super::upstream::{Answer, LONGEST_WAIT, Upstream};
use crate::text::{brief, explain, quoted};

/// The waits, in seconds, after a 200 that only says the call was not processed. The retry layer
/// has passed such an answer on by the time that its body shows this.
const DISGUISED_WAITS: [u64; 6] = [1, 2, 4, 8, 16, 32];
pub const LARGEST_ANSWER: usize = 256 << 20;

#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one")]
pub enum Finished {
    /// The line has its answer, or has failed for good.
    Recorded(Record),
    /// The provider will take no more calls for now, and this is why.
    Stop(String),
    /// The run is stopping, and the line is left for the next.
    Unsent,
}

pub async fn make(upstream: &Upstream, line: Line, is_stopping: &Cell<bool>) -> Finished {
    for wait in DISGUISED_WAITS {
        match make_once(upstream, &line, is_stopping).await {
            Finished::Recorded(record) if is_disguised_refusal(&record) => {
                Box::pin(tokio::time::sleep(Duration::from_secs(wait))).await;
            }
            finished => return finished,
        }
    }
    make_once(upstream, &line, is_stopping).await
}

fn is_disguised_refusal(record: &Record) -> bool {
    record.error.as_ref().is_some_and(|problem| problem.verdict.is_unprocessed())
        && record.response.as_ref().is_some_and(|response| response.status_code == 200)
}

async fn make_once(upstream: &Upstream, line: &Line, is_stopping: &Cell<bool>) -> Finished {
    let sent = match line.request() {
        Ok(request) => upstream.sender.clone().oneshot(request).await,
        Err(error) => Err(Error::judged(error, |_| Verdict::CallerFault.into())),
    };
    // Boxed, so that the thousands of calls that wait do not each carry room for it.
    Box::pin(conclude(upstream, line, sent, is_stopping)).await
}

async fn conclude(
    upstream: &Upstream,
    line: &Line,
    sent: Result<Answer, Error>,
    is_stopping: &Cell<bool>,
) -> Finished {
    let mut record = Record {
        id: line_id(line.fingerprint),
        custom_id: line.id.clone(),
        simulated: None,
        routing: None,
        response: None,
        error: None,
        was_passed_over: line.was_passed_over,
    };
    let (outcome, message) = match sent {
        Err(error) => match error.refusal().map(|refusal| refusal.reason) {
            Some(Reason::Closed) => return Finished::Unsent,
            Some(Reason::SpendCap | Reason::ChannelsOut | Reason::StoreAway) => {
                return Finished::Stop(error.to_string());
            }
            _ => (error.outcome(), explain(&error)),
        },
        Ok(response) => match read(response, upstream, &mut record).await {
            Some(failure) => failure,
            None => return Finished::Recorded(record),
        },
    };

    let message = quoted(&upstream.without_keys(&message));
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
        (verdict, _) if verdict.is_unprocessed() && is_stopping.get() => Finished::Unsent,
        (verdict, _) => Finished::Recorded(Record {
            error: Some(Problem { code: verdict.as_str(), message, verdict }),
            ..record
        }),
    }
}

/// Puts the response in the record. Returns how it failed, if it did.
async fn read(
    response: Answer,
    upstream: &Upstream,
    record: &mut Record,
) -> Option<(Outcome, String)> {
    let (parts, body) = response.into_parts();
    let routed = parts.extensions.get::<Routed>();
    let is_simulated = parts.headers.contains_key(SIMULATED_HEADER);
    record.simulated = upstream.names(routed).next().filter(|_| is_simulated).map(str::to_owned);
    record.routing = routed.map(|routed| Routing {
        channel: routed.channel.to_string(),
        model: routed.model.as_deref().map(str::to_owned),
        degraded: routed.is_degraded,
    });
    let broken = |error: &(dyn StdError + 'static)| {
        let outcome = Verdict::Failed(tower_leeway::Failure::MayHaveRun).into();
        Some((
            outcome,
            format!("the answer could not be read, and may have been billed: {}", explain(error)),
        ))
    };
    let body = match Limited::new(body, LARGEST_ANSWER).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => {
            return broken(&std::io::Error::other("it is larger than the limit of 256 MiB"));
        }
        Err(error) => return broken(&*error),
    };

    let settled =
        parts.extensions.get::<Receipt>().and_then(Receipt::get).map(|settled| settled.verdict);
    // A proxy's sign-in page, or a site's front page at a wrong address.
    let is_page = parts
        .headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"))
        && body.trim_ascii_start().starts_with(b"<");
    let outcome = match settled {
        _ if parts.status.is_redirection() || (is_page && parts.status.is_success()) => {
            Verdict::CallerFault.into()
        }
        Some(verdict) => verdict.into(),
        None => parts.extensions.outcome(),
    };
    let failed = outcome.verdict != Verdict::Success;
    let text = String::from_utf8_lossy(&body);
    let text = if failed { upstream.without_keys(&text).into() } else { text };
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
            Some("the answer is a web page, holds an error or is cut short")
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
