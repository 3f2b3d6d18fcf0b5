//! Reads along an answer, JSON or event stream, for its usage and for how it ended.

use std::io::{self, Write};

use memchr::memchr2;
use tower_leeway_core::{Key, Outcome, Usage};
use tower_leeway_signals::judge_error_payload;

use crate::json_scan::{Field, JsonScan, push_bounded};
use crate::usage::Reported;

/// Reading stops here, so that a small compressed body cannot keep us decoding for long.
const MOST_BYTES: u64 = 1 << 30;
const DATA: &[u8] = b"data:";
const DONE: &[u8] = b"[DONE]";

#[derive(Debug, Default)]
pub(crate) struct Scan {
    /// `None` for a body that is plain JSON.
    lines: Option<Lines>,
    json: JsonScan,
    facts: Facts,
    bytes: u64,
}

#[derive(Debug, Default)]
struct Lines {
    /// Enough of the line to tell `data: [DONE]`.
    start: Vec<u8>,
    after_carriage_return: bool,
}

impl Lines {
    fn is_done(&self, json: &JsonScan) -> bool {
        self.start.strip_prefix(DATA).is_some_and(|data| data.trim_ascii() == DONE)
            && !json.is_open()
    }
}

#[derive(Debug, Default)]
struct Facts {
    reported: Reported,
    error: Option<Outcome>,
    response_id: Option<Key>,
    has_ended: bool,
    /// Of the present event.
    is_error_event: bool,
    code: Vec<u8>,
}

impl Facts {
    fn note(&mut self, field: Field, json: &[u8]) {
        match field {
            Field::Usage => {
                if let Ok(later) = serde_json::from_slice(json) {
                    self.reported = self.reported.overwritten_by(later);
                }
            }
            Field::Error => self.error = self.error.or_else(|| Some(judge_error_payload(json))),
            Field::Id if json.starts_with(b"\"resp") => {
                self.response_id = serde_json::from_slice::<&str>(json).ok().map(Key::of)
            }
            Field::Id => {}
            Field::Code => json.clone_into(&mut self.code),
            Field::FinishReason => self.has_ended |= json != b"\"\"",
            Field::Type => match json.get(1..json.len().saturating_sub(1)).unwrap_or_default() {
                b"message_stop"
                | b"message-end"
                | b"response.completed"
                | b"response.incomplete" => self.has_ended = true,
                b"error" | b"response.failed" => self.is_error_event = true,
                _ => {}
            },
        }
    }

    fn end_event(&mut self) {
        if std::mem::take(&mut self.is_error_event) && self.error.is_none() {
            self.error = Some(judge_error_payload(&[b"{\"code\":", &self.code[..], b"}"].concat()));
        }
        self.code.clear();
    }
}

impl Scan {
    pub(crate) fn new(is_event_stream: bool) -> Self {
        Self { lines: is_event_stream.then(Lines::default), ..Self::default() }
    }

    fn feed(&mut self, mut bytes: &[u8]) {
        let Self { lines, json, facts, .. } = self;
        let Some(lines) = lines else {
            return json.feed(bytes, &mut |field, value| facts.note(field, value));
        };
        while let Some(&first) = bytes.first() {
            if std::mem::take(&mut lines.after_carriage_return) && first == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let end = memchr2(b'\n', b'\r', bytes);
            let (piece, rest) = bytes.split_at(end.unwrap_or(bytes.len()));
            let unread_prefix = DATA.len().saturating_sub(lines.start.len());
            push_bounded(&mut lines.start, piece, DATA.len() + DONE.len() + 2);
            if lines.start.starts_with(DATA) {
                json.feed(&piece[unread_prefix..], &mut |field, value| facts.note(field, value));
            }
            let Some((&ending, rest)) = rest.split_first() else { return };
            facts.has_ended |= lines.is_done(json);
            if lines.start.is_empty() {
                facts.end_event();
                json.reset();
            }
            lines.start.clear();
            (lines.after_carriage_return, bytes) = (ending == b'\r', rest);
        }
    }

    /// An error that came inside the answer.
    pub(crate) fn error(&mut self) -> Option<Outcome> {
        self.facts.end_event();
        self.facts.error
    }

    /// Whether what has been read so far is a whole answer.
    pub(crate) fn is_whole(&self) -> bool {
        match &self.lines {
            Some(lines) => self.facts.has_ended || lines.is_done(&self.json),
            None => !self.json.is_open(),
        }
    }

    /// Usage reported before a stream's end is only the usage so far, and does not count.
    pub(crate) fn usage(&self) -> Option<Usage> {
        self.facts.reported.usage().filter(|_| self.is_whole())
    }

    pub(crate) fn response_id(&self) -> Option<Key> {
        self.facts.response_id
    }
}

impl Write for Scan {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes += bytes.len() as u64;
        if self.bytes > MOST_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.feed(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tower_leeway_core::{Failure, Verdict};

    use super::*;

    type Seen = (Option<(u64, u64, u64)>, Option<Verdict>, bool);

    fn read(is_stream: bool, pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Seen {
        let mut scan = Scan::new(is_stream);
        pieces.into_iter().for_each(|piece| scan.feed(piece.as_ref()));
        let usage = scan.usage().map(|usage| (usage.input, usage.cached_input, usage.output));
        (usage, scan.error().map(|error| error.verdict), scan.is_whole())
    }

    /// Checks the body whole, a byte at a time, and cut in two at every byte.
    #[track_caller]
    fn check(body: &str, expected: Seen) {
        let is_stream = !body.trim_start().starts_with(['{', '[']);
        for ending in ["\n", "\r\n", "\r"] {
            let body = body.replace('\n', ending).into_bytes();
            assert_eq!(read(is_stream, body.chunks(1)), expected);
            for cut in 0..=body.len() {
                assert_eq!(
                    read(is_stream, <[&[u8]; 2]>::from(body.split_at(cut))),
                    expected,
                    "cut at {cut}"
                );
            }
        }
    }

    #[test]
    fn usage_is_found_in_each_json_format() {
        check(
            r#"{"choices":[{"message":{"content":"say \"usage\":{\"prompt_tokens\":9} \\","usage":{"prompt_tokens":9}}}],
                "usage" : {"prompt_tokens":20,"completion_tokens":5,"prompt_tokens_details":{"cached_tokens":8}}}"#,
            (Some((20, 8, 5)), None, true),
        );
        check(
            r#"{"data":[{"embedding":[0.1,-2e-3]}],"usage":{"prompt_tokens":7,"total_tokens":7}}"#,
            (Some((7, 0, 0)), None, true),
        );
        check(
            r#"{"error":null,"usage":{"input_tokens":200,"output_tokens":150}}"#,
            (Some((200, 0, 150)), None, true),
        );
        check(
            r#"[{"usageMetadata":{"promptTokenCount":4}},{"usageMetadata":{"promptTokenCount":4,"candidatesTokenCount":6,"thoughtsTokenCount":3}}]"#,
            (Some((4, 0, 9)), None, true),
        );
    }

    #[test]
    fn unknown_or_absurd_usage_is_no_usage() {
        for usage in [
            "null",
            "{}",
            r#"{"credits":3}"#,
            r#"{"prompt_tokens":-4}"#,
            r#"{"prompt_tokens":1e30}"#,
        ] {
            check(&format!(r#"{{"usage":{usage}}}"#), (None, None, true));
        }
    }

    #[test]
    fn usage_is_found_in_each_stream_format() {
        check(
            ": hello\n\ndata: {\"choices\":[{\"finish_reason\":null}],\"usage\":null}\n\n\
             data:{\"choices\":[],\ndata: \"usage\":{\"prompt_tokens\":3,\"completion_tokens\":4}}\n\ndata: [DONE]\n\n",
            (Some((3, 0, 4)), None, true),
        );
        check(
            "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":10,\
             \"cache_read_input_tokens\":90,\"output_tokens\":1}}}   \n\n\
             data: {\"type\":\"message_delta\",\"usage\":{\"output_tokens\":15}}\n\ndata: {\"type\":\"message_stop\"}\n\n",
            (Some((100, 90, 15)), None, true),
        );
        check(
            "data: {\"type\":\"response.completed\",\"response\":{\"usage\":{\"input_tokens\":5,\"output_tokens\":6},\
             \"tool_usage\":{\"image\":{\"usage\":{\"input_tokens\":999}}}}}\n\n",
            (Some((5, 0, 6)), None, true),
        );
        check(
            "data: {\"choices\":[{\"finish_reason\":\"stop\"}],\"x_groq\":{\"usage\":{\"prompt_tokens\":2,\"completion_tokens\":1}}}\n\n",
            (Some((2, 0, 1)), None, true),
        );
    }

    #[test]
    fn a_stream_without_an_end_is_not_whole_and_its_early_usage_does_not_count() {
        check(
            "data: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":10}}}\n\n",
            (None, None, false),
        );
        check(
            "data: {\"choices\":[{\"delta\":{\"content\":\"[DONE]\"},\"finish_reason\":null}]}\n\n",
            (None, None, false),
        );
    }

    #[test]
    fn an_end_marker_is_a_whole_line_with_or_without_its_break() {
        check("data: [DONE]", (None, None, true));
        check("data: [DONE]]\n\n", (None, None, false));
    }

    #[test]
    fn errors_inside_a_success_are_judged() {
        let overloaded = Some(Verdict::Failed(Failure::TurnedAway));
        check(
            "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n",
            (None, overloaded, false),
        );
        check(
            "data: {\"type\":\"error\",\"code\":\"rate_limit_exceeded\"}\n\n",
            (None, Some(Verdict::Throttled), false),
        );
        check(
            "data: {\"type\":\"response.failed\",\"response\":{\"error\":{\"code\":\"insufficient_quota\"}}}\n\n",
            (None, Some(Verdict::QuotaSpent), false),
        );
        check(
            "\n\n{\"error\":{\"code\":502,\"message\":\"gone\"}}",
            (None, Some(Verdict::Failed(Failure::Errored)), true),
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_read_the_same_however_they_are_cut(
            body in r#"(data:|"usage":|"error":|"type":|"prompt_tokens":7|\[DONE\]|[{}":,\\ \n\r]){0,60}"#,
            size in 1..9_usize,
            is_stream: bool,
        ) {
            prop_assert_eq!(read(is_stream, body.as_bytes().chunks(size)), read(is_stream, [&body]));
        }
    }
}
