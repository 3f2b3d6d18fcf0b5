use std::io::{self, Write};

use serde_json::Value;
use tower_leeway_core::Outcome;
use tower_leeway_signals::judge_error_payload;

/// A `response.created` event repeats the call's instructions and tools, so it can be long.
const MOST_BYTES: usize = 1 << 20;

/// Events that announce an answer and hold none of it.
const PRELIMINARIES: [&str; 8] = [
    "ping",
    "message_start",
    "content_block_start",
    "response.created",
    "response.queued",
    "response.in_progress",
    "response.output_item.added",
    "response.content_part.added",
];

/// Watches the start of an event stream, which is written to it, for content or an error.
///
/// Whatever it does not know to be a preliminary counts as content.
#[derive(Debug, Default)]
pub struct Opening {
    line: Vec<u8>,
    bytes: usize,
    has_content: bool,
    error: Option<Outcome>,
}

impl Opening {
    /// Whether content or an error has come, or a mebibyte of neither.
    pub fn is_over(&self) -> bool {
        self.has_content || self.error.is_some() || self.bytes > MOST_BYTES
    }

    /// The verdict on an error that came before any content.
    pub fn error(&self) -> Option<Outcome> {
        self.error
    }

    fn read_event(&mut self, data: &[u8]) {
        let event: Value = serde_json::from_slice(data).unwrap_or_default();
        let kind = event["type"].as_str().unwrap_or_default();
        if event["error"].is_object() || kind == "error" {
            self.error = Some(judge_error_payload(data));
        } else if kind == "response.failed" {
            self.error = Some(judge_error_payload(event["response"].to_string().as_bytes()));
        } else {
            let choices = event["choices"].as_array();
            let only_a_role = choices.is_some_and(|choices| choices.iter().all(is_only_a_role));
            self.has_content = !(only_a_role || PRELIMINARIES.contains(&kind));
        }
    }
}

fn is_only_a_role(choice: &Value) -> bool {
    let is_empty =
        |(name, value): (&String, &Value)| name == "role" || value.is_null() || value == "";
    choice["finish_reason"].is_null()
        && choice["delta"].as_object().is_some_and(|delta| delta.iter().all(is_empty))
}

impl Write for Opening {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_break = |byte: &u8| matches!(byte, b'\n' | b'\r');
        for piece in bytes.split_inclusive(is_break) {
            self.bytes += piece.len();
            if self.is_over() {
                // Stops a decoder, which would otherwise go on expanding.
                return Err(io::ErrorKind::WriteZero.into());
            }
            self.line.extend_from_slice(piece);
            if piece.last().is_some_and(is_break) {
                let line = std::mem::take(&mut self.line);
                line.strip_prefix(b"data:").into_iter().for_each(|data| self.read_event(data));
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
