//! The bodies that the provider sends.

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::Full;
use serde_json::{Value, json};

use crate::Style;
use crate::account::{Charge, Shortfall};
use crate::headers::{name, set};
use crate::request::Call;

const TEXT: &str = "[simulated answer]";

fn respond(status: u16, kind: &str, body: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(body.into());
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    set(response.headers_mut(), "content-type", kind);
    response
}

pub(crate) fn error(
    style: Style,
    status: u16,
    (kind, code): (&str, &str),
    message: &str,
) -> Response<Full<Bytes>> {
    let body = match style {
        Style::OpenAi => {
            json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
        }
        Style::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        Style::GitHub | Style::Silent => json!({"message": message}),
    };
    respond(status, "application/json", body.to_string())
}

pub(crate) fn refusal(style: Style, shortfall: &Shortfall) -> Response<Full<Bytes>> {
    let Shortfall { limit, requested, wait } = shortfall;
    let (unit, is_too_large) = (name(limit.counts), *requested > limit.size);
    let opening = if is_too_large { "Request too large" } else { "Rate limit reached" };
    let message =
        format!("{opening} for simulated {unit}: Limit {}, Requested {requested}.", limit.size);
    let kind = if style == Style::Anthropic { "rate_limit_error" } else { unit };
    let mut response = error(
        style,
        if style == Style::GitHub { 403 } else { 429 },
        (kind, "rate_limit_exceeded"),
        &message,
    );
    if !limit.is_hidden && !is_too_large && matches!(style, Style::OpenAi | Style::Anthropic) {
        set(response.headers_mut(), "retry-after", wait.ceil());
        if style == Style::OpenAi {
            set(response.headers_mut(), "retry-after-ms", (wait * 1e3).ceil());
        }
    }
    response
}

pub(crate) fn success(call: &Call, charge: &Charge, serial: u64) -> Response<Full<Bytes>> {
    let (input, output, model) = (charge.input as u64, charge.output as u64, &call.model);
    let usage = json!({"input_tokens": input, "output_tokens": output});
    let total = input.saturating_add(output);
    let (whole, events) = if call.path.ends_with("/messages") {
        let content = [json!({"type": "text", "text": TEXT})];
        let message = json!({"id": format!("msg_simulated_{serial}"), "type": "message", "role": "assistant",
            "model": model, "content": content, "stop_reason": "end_turn", "usage": usage});
        let mut opening = message.clone();
        (opening["content"], opening["stop_reason"]) = (json!([]), Value::Null);
        opening["usage"]["output_tokens"] = json!(1);
        let events = vec![
            json!({"type": "message_start", "message": opening}),
            json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
            json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": TEXT}}),
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": output}}),
            json!({"type": "message_stop"}),
        ];
        (message, events)
    } else if call.path.ends_with("/responses") {
        let output = [
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]}),
        ];
        let response = json!({"id": format!("resp_simulated_{serial}"), "object": "response", "model": model,
            "status": "completed", "output": output, "usage": usage});
        let events = vec![json!({"type": "response.completed", "response": response})];
        (response, events)
    } else if call.path.ends_with("/embeddings") {
        let data = [json!({"object": "embedding", "index": 0, "embedding": [0.0]})];
        (
            json!({"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": input, "total_tokens": input}}),
            vec![],
        )
    } else {
        let chat = |object: &str, field: &str| {
            json!({"id": format!("chatcmpl-simulated-{serial}"), "object": object, "created": 0, "model": model,
                "choices": [{"index": 0, field: {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": input, "completion_tokens": output, "total_tokens": total}})
        };
        (
            chat("chat.completion", "message"),
            if call.streams {
                vec![chat("chat.completion.chunk", "delta"), Value::Null]
            } else {
                vec![]
            },
        )
    };
    if !call.streams || events.is_empty() {
        return respond(200, "application/json", whole.to_string());
    }
    let event = |event: &Value| match event["type"].as_str() {
        Some(kind) => format!("event: {kind}\ndata: {event}\n\n"),
        None if event.is_null() => "data: [DONE]\n\n".to_owned(),
        None => format!("data: {event}\n\n"),
    };
    respond(200, "text/event-stream", events.iter().map(event).collect())
}
