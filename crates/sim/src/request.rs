//! Requests, as a test makes them and as the provider reads them.

use bytes::Bytes;
use http::{Method, Request, Uri};
use http_body_util::Full;
use serde_json::{Value, json};

/// The body of a chat call whose prompt the provider counts as about `prompt_tokens`.
pub fn chat_body(prompt_tokens: usize, max_tokens: u64) -> String {
    let messages = [json!({"role": "user", "content": "sim ".repeat(prompt_tokens)})];
    json!({"model": "simulated", "max_tokens": max_tokens, "messages": messages}).to_string()
}

/// A chat call with [`chat_body`], for a provider that is used as a service.
pub fn chat_request(prompt_tokens: usize, max_tokens: u64) -> Request<Full<Bytes>> {
    let mut request = Request::new(chat_body(prompt_tokens, max_tokens).into());
    *request.method_mut() = Method::POST;
    *request.uri_mut() = Uri::from_static("/v1/chat/completions");
    request
}

pub(crate) struct Call {
    pub(crate) path: String,
    pub(crate) model: String,
    pub(crate) characters: usize,
    pub(crate) cap: Option<u64>,
    pub(crate) streams: bool,
}

impl Call {
    /// An empty body is a call with no prompt.
    pub(crate) fn read(path: &str, body: &[u8]) -> Result<Self, serde_json::Error> {
        let json: Value = if body.is_empty() { Value::Null } else { serde_json::from_slice(body)? };
        let caps = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
        Ok(Self {
            path: path.to_owned(),
            model: json["model"].as_str().unwrap_or("simulated").to_owned(),
            characters: ["messages", "input", "prompt", "system"]
                .iter()
                .map(|field| characters(&json[field]))
                .sum(),
            cap: caps.iter().find_map(|field| json[field].as_u64()),
            streams: json["stream"] == true,
        })
    }
}

fn characters(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(characters).sum(),
        Value::Object(fields) => ["role", "content", "text"]
            .iter()
            .filter_map(|name| fields.get(*name))
            .map(characters)
            .sum(),
        _ => 0,
    }
}
