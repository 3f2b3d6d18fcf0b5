//! Reads the body of `POST /enqueue`.

use std::time::Duration;

use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tower_leeway::Priority;

use super::StoredCall;
use crate::headers::duration;
use crate::problem::Problem;
use crate::proxy::{has_dot_segment, is_streamed};

const LONGEST_ID: usize = 256;

/// Either form. Nothing is typed more narrowly, so that an error names its field and quotes no prompt.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    #[serde(alias = "custom_id")]
    request_id: Option<Value>,
    user_id: Option<Value>,
    created_at: Option<Value>,
    priority: Option<Value>,
    ttl: Option<Value>,
    prompt: Option<Value>,
    model: Option<Value>,
    method: Option<Value>,
    url: Option<Value>,
    body: Option<Box<RawValue>>,
}

pub(super) struct Order {
    pub(super) id: Option<String>,
    pub(super) priority: Priority,
    pub(super) time_to_live: Option<Duration>,
    pub(super) call: StoredCall,
}

/// A field that may be written as text or as a number.
fn read<T>(
    name: &str,
    value: Option<Value>,
    expected: &str,
    parse: impl FnOnce(String) -> Option<T>,
) -> Result<Option<T>, Problem> {
    let text = match value {
        None => return Ok(None),
        Some(Value::String(text)) => Some(text),
        Some(Value::Number(number)) => Some(number.to_string()),
        Some(_) => None,
    };
    text.and_then(parse)
        .map(Some)
        .ok_or_else(|| Problem::invalid(format!("`{name}` must be {expected}")))
}

impl Order {
    pub(super) fn read(body: &[u8]) -> Result<Self, Problem> {
        let body = body.trim_prefix("\u{feff}".as_bytes());
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(Problem::invalid("the body must be a JSON object"));
        }
        let fields: Fields =
            serde_json::from_slice(body).map_err(|error| Problem::invalid(error.to_string()))?;
        let text = |name, value| {
            read(name, value, "text that is not empty", |it| Some(it).filter(|it| !it.is_empty()))
        };
        let is_key = |pair: &str| {
            matches!(
                pair.split('=').next(),
                Some("key" | "api_key" | "api-key" | "apikey" | "access_token")
            )
        };
        let is_path = |url: &String| {
            url.starts_with('/') && !has_dot_segment(url) && !url.split(['?', '&']).any(is_key)
        };
        let url =
            read("url", fields.url, "a path with no key, such as /v1/chat/completions", |it| {
                Some(it).filter(is_path)
            })?;
        let (url, body) = match (
            text("prompt", fields.prompt)?,
            text("model", fields.model)?,
            url,
            fields.body,
        ) {
            (Some(prompt), Some(model), None, None) => {
                let chat =
                    json!({"model": model, "messages": [{"role": "user", "content": prompt}]});
                ("/v1/chat/completions".to_owned(), to_raw_value(&chat).ok())
            }
            (None, None, Some(url), body) => (url, body),
            _ => {
                return Err(Problem::invalid(
                    "a job needs either `prompt` and `model`, or `url` and `body`",
                ));
            }
        };
        let method =
            text("method", fields.method)?.map_or("POST".to_owned(), |it| it.to_ascii_uppercase());
        let call = StoredCall {
            tenant: None,
            user_id: fields.user_id,
            created_at: fields.created_at,
            method,
            url,
            body,
        };
        match call.request() {
            Ok(request) if is_streamed(&request) => {
                return Err(Problem::invalid("a job cannot be streamed"));
            }
            Ok(request) if request.method() != http::Method::CONNECT => {}
            _ => return Err(Problem::invalid("`method` and `url` do not make a request")),
        }
        let is_id =
            |id: &String| (1..=LONGEST_ID).contains(&id.len()) && !id.contains(char::is_control);
        Ok(Self {
            id: read("request_id", fields.request_id, "1 to 256 bytes, on one line", |it| {
                Some(it).filter(is_id)
            })?,
            priority: read("priority", fields.priority, "1, 2 or 3", |it| it.parse().ok())?
                .unwrap_or_default(),
            time_to_live: read("ttl", fields.ttl, "seconds, or a duration such as 10m", |it| {
                duration(&it)
            })?,
            call,
        })
    }
}
