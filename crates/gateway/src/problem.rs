//! The gateway's own errors, in the shape that the caller's SDK expects.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Request, StatusCode};
use serde_json::json;
use tower_leeway::{Error, Reason, Verdict};

use crate::headers::SHOULD_RETRY;

/// For a spend cap that no new day lifts.
const NO_SOONER_THAN: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    OpenAi,
    Anthropic,
    Google,
}

impl Shape {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let (path, headers) = (request.uri().path(), request.headers());
        if path.ends_with("/v1/messages") || headers.contains_key("anthropic-version") {
            Self::Anthropic
        } else if path.ends_with("enerateContent") {
            Self::Google
        } else {
            Self::OpenAi
        }
    }
}

pub(crate) struct Problem {
    pub(crate) status: StatusCode,
    pub(crate) code: &'static str,
    pub(crate) message: String,
    wait: Option<Duration>,
    /// Nothing was sent, and it may pass later.
    may_retry: bool,
    asks_for_password: bool,
}

impl Problem {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
            wait: None,
            may_retry: false,
            asks_for_password: false,
        }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub(crate) fn overloaded(code: &'static str, message: impl Into<String>) -> Self {
        Self {
            wait: Some(Duration::ZERO),
            may_retry: true,
            ..Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
        }
    }

    pub(crate) fn asking_for_password(self) -> Self {
        Self { asks_for_password: true, ..self }
    }

    pub(crate) fn respond(self, shape: Shape) -> Response {
        let Self { status, code, message, .. } = self;
        let kind = match status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            504 => "timeout_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let body = match shape {
            Shape::OpenAi => {
                json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
            }
            Shape::Anthropic => {
                json!({"type": "error", "error": {"type": kind, "message": message}})
            }
            Shape::Google => {
                json!({"error": {"code": status.as_u16(), "message": message, "status": code}})
            }
        };
        let mut response = (status, axum::Json(body)).into_response();
        let headers = response.headers_mut();
        if let Some(wait) = self.wait {
            headers.insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).max(1).into());
        }
        if !self.may_retry {
            headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
        }
        if self.asks_for_password {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"leeway\""));
        }
        response
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        self.respond(Shape::OpenAi)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (message, verdict) = (error.to_string(), error.outcome().verdict);
        let Some(refusal) = error.refusal() else {
            // The deepest cause says what happened, and holds no URL.
            let causes =
                std::iter::successors(std::error::Error::source(&error), |&it| it.source());
            return match causes.last() {
                _ if is_timeout(&error) => {
                    Self::new(StatusCode::GATEWAY_TIMEOUT, "timeout", message)
                }
                Some(cause) if verdict == Verdict::CallerFault => Self::invalid(cause.to_string()),
                Some(cause) => Self::new(
                    StatusCode::BAD_GATEWAY,
                    verdict.as_str(),
                    format!("{message}: {cause}"),
                ),
                None => Self::new(StatusCode::BAD_GATEWAY, verdict.as_str(), message),
            };
        };
        let (code, wait) = (refusal.reason.as_str(), refusal.wait);
        let status = match refusal.reason {
            Reason::TooLarge { .. } => {
                return Self::new(StatusCode::PAYLOAD_TOO_LARGE, code, message);
            }
            Reason::UnknownModel => {
                return Self::new(StatusCode::NOT_FOUND, "model_not_found", message);
            }
            Reason::Unpriced => return Self::new(StatusCode::FORBIDDEN, code, message),
            Reason::SpendCap => {
                let problem =
                    Self::new(StatusCode::TOO_MANY_REQUESTS, "insufficient_quota", message);
                return Self { wait: wait.or(Some(NO_SOONER_THAN)), ..problem };
            }
            Reason::RateLimited | Reason::Paused => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self {
            wait: Some(wait.unwrap_or_default()),
            may_retry: error.attempts() == 0,
            ..Self::new(status, code, message)
        }
    }
}

/// A connector's timeout lies beneath the client's own error.
fn is_timeout(error: &Error) -> bool {
    let beneath = std::error::Error::source(error).and_then(Error::find);
    error.timeout().or(beneath.and_then(Error::timeout)).is_some()
}
