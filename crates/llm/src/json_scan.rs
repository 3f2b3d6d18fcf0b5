//! Picks a few values out of JSON that arrives in pieces, in bounded memory.
//!
//! No parser crate can be fed piece by piece without keeping the document. This one only follows
//! nesting and strings, and leaves the small values that it finds to `serde_json`.

use memchr::memchr2;

/// Usage and error objects are a few hundred bytes. One longer than this is cut.
const LONGEST_VALUE: usize = 16 * 1024;
const LONGEST_NAME: usize = "usageMetadata".len();

/// A value that is looked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Field {
    Usage,
    Error,
    Id,
    Type,
    /// The code of an error that is not nested, as in the Responses API's events.
    Code,
    FinishReason,
}

#[derive(Debug, Default)]
pub(crate) struct JsonScan {
    state: State,
    /// Open objects. Arrays do not count, so a list of documents reads as each of them.
    depth: u32,
    /// The open object at depth two is one that wraps a whole answer.
    in_envelope: bool,
    /// The start of the last string, in case it turns out to be a name.
    name: Vec<u8>,
    capture: Option<Capture>,
    value: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Between,
    AfterColon,
    InString,
    AfterBackslash,
}

#[derive(Clone, Copy, Debug)]
struct Capture {
    field: Field,
    /// It ends when we are back at this depth, outside any string.
    depth: u32,
}

impl JsonScan {
    /// Starts on a new document.
    pub(crate) fn reset(&mut self) {
        (self.state, self.depth, self.capture) = (State::Between, 0, None);
    }

    /// Whether a document has been begun and not ended.
    pub(crate) fn is_open(&self) -> bool {
        self.depth > 0
    }

    pub(crate) fn feed(&mut self, mut bytes: &[u8], found: &mut impl FnMut(Field, &[u8])) {
        while let Some(&first) = bytes.first() {
            let length = self.step(first, bytes);
            let (read, rest) = bytes.split_at(length);
            bytes = rest;
            if let Some(Capture { field, depth }) = self.capture {
                push_bounded(&mut self.value, read, LONGEST_VALUE);
                if self.depth == depth && self.state == State::Between && !read.is_empty() {
                    found(field, &self.value);
                    self.capture = None;
                }
            }
        }
    }

    /// Reads up to the next change of state, and says how many bytes that was.
    #[inline]
    fn step(&mut self, first: u8, bytes: &[u8]) -> usize {
        match self.state {
            State::Between => {
                let Some(index) =
                    bytes.iter().position(|byte| matches!(byte, b'"' | b':' | b'{' | b'}'))
                else {
                    return bytes.len();
                };
                match bytes[index] {
                    b'"' => {
                        self.name.clear();
                        self.state = State::InString;
                    }
                    b':' => self.state = State::AfterColon,
                    b'{' => self.depth = self.depth.saturating_add(1),
                    _ => self.depth = self.depth.saturating_sub(1),
                }
                index + 1
            }
            State::AfterColon if first.is_ascii_whitespace() => 1,
            State::AfterColon => {
                self.begin_value(first);
                self.state = State::Between;
                0
            }
            State::InString => {
                let end = memchr2(b'"', b'\\', bytes);
                push_bounded(
                    &mut self.name,
                    &bytes[..end.unwrap_or(bytes.len())],
                    LONGEST_NAME + 1,
                );
                let Some(end) = end else { return bytes.len() };
                self.state =
                    if bytes[end] == b'"' { State::Between } else { State::AfterBackslash };
                end + 1
            }
            State::AfterBackslash => {
                push_bounded(&mut self.name, b"\\", LONGEST_NAME + 1);
                self.state = State::InString;
                1
            }
        }
    }

    fn begin_value(&mut self, first: u8) {
        if self.capture.is_some() {
            return;
        }
        if self.depth == 1 {
            self.in_envelope = first == b'{'
                && matches!(&*self.name, b"response" | b"message" | b"x_groq" | b"delta");
        }
        let of_answer = self.depth == 1 || (self.depth == 2 && self.in_envelope);
        let field = match (&*self.name, first) {
            (b"usage" | b"usageMetadata", b'{') if of_answer => Field::Usage,
            (b"error", b'{') if of_answer => Field::Error,
            (b"id", b'"') if of_answer => Field::Id,
            (b"type", b'"') if self.depth == 1 => Field::Type,
            (b"code", b'"') if self.depth == 1 => Field::Code,
            (b"finish_reason" | b"finishReason" | b"blockReason", b'"') => Field::FinishReason,
            _ => return,
        };
        self.value.clear();
        self.capture = Some(Capture { field, depth: self.depth });
    }
}

#[inline]
pub(crate) fn push_bounded(buffer: &mut Vec<u8>, bytes: &[u8], most: usize) {
    buffer.extend_from_slice(&bytes[..bytes.len().min(most.saturating_sub(buffer.len()))]);
}
