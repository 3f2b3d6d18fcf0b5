//! Picks a few values out of JSON that arrives in pieces, in bounded memory.
//!
//! No parser crate can be fed piece by piece without keeping the document. This one only follows
//! nesting and strings, and leaves the small values that it finds to `serde_json`.

use memchr::{memchr2, memchr3};

/// Usage and error objects are a few hundred bytes. One longer than this is cut.
const LONGEST_VALUE: usize = 16 * 1024;
const LONGEST_NAME: usize = 16;

/// A value that is looked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Field {
    Usage,
    Error,
    /// Only one that may start with `resp`.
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
    name: Name,
    capture: Option<Capture>,
    value: Vec<u8>,
}

#[derive(Debug, Default)]
struct Name {
    bytes: [u8; 2 * LONGEST_NAME],
    /// Past the longest, it is no name of ours.
    length: usize,
}

impl Name {
    /// Adds the first `length` of `bytes`.
    #[inline]
    fn push(&mut self, bytes: &[u8], length: usize) {
        if self.length + length <= LONGEST_NAME {
            match bytes.first_chunk::<LONGEST_NAME>() {
                // Copying a fixed size is much quicker, and the excess is never read.
                Some(chunk) => self.bytes[self.length..][..LONGEST_NAME].copy_from_slice(chunk),
                None => self.bytes[self.length..][..length].copy_from_slice(&bytes[..length]),
            }
        }
        self.length = (self.length + length).min(LONGEST_NAME + 1);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Between,
    AfterString,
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
        while !bytes.is_empty() {
            let capture = self.capture;
            let (read, rest) = bytes.split_at(self.step(bytes));
            bytes = rest;
            if let Some(Capture { field, depth }) = capture {
                push_bounded(&mut self.value, read, LONGEST_VALUE);
                if self.depth == depth && matches!(self.state, State::Between | State::AfterString)
                {
                    found(field, &self.value);
                    self.capture = None;
                }
            }
        }
    }

    /// Reads up to the end of a brace, or of a string and any colon after it, and says how many
    /// bytes that was. Each state leads to the next, so they are tried in that order.
    #[inline(always)]
    fn step(&mut self, bytes: &[u8]) -> usize {
        let mut at = 0;
        if self.state == State::Between {
            let is_mark = |byte: &u8| matches!(byte, b'"' | b'{' | b'}');
            let near = bytes.iter().take(8).position(is_mark);
            let Some(index) = near.or_else(|| memchr3(b'"', b'{', b'}', bytes)) else {
                return bytes.len();
            };
            at = index + 1;
            match bytes[index] {
                b'"' => (self.state, self.name.length) = (State::InString, 0),
                b'{' => self.depth = self.depth.saturating_add(1),
                _ => self.depth = self.depth.saturating_sub(1),
            }
        } else if self.state == State::AfterBackslash {
            (self.state, self.name.length, at) = (State::InString, LONGEST_NAME + 1, 1);
        }
        if self.state == State::InString {
            let (rest, end) = (&bytes[at..], end_of_text(&bytes[at..]));
            self.name.push(rest, end.unwrap_or(rest.len()));
            let Some(end) = end else { return bytes.len() };
            self.state = if rest[end] == b'"' { State::AfterString } else { State::AfterBackslash };
            at += end + 1;
            if self.capture.is_some() {
                return at;
            }
        }
        while matches!(self.state, State::AfterString | State::AfterColon)
            && let Some(&byte) = bytes.get(at)
        {
            match (self.state, byte) {
                (State::AfterString, b':') => (self.state, at) = (State::AfterColon, at + 1),
                (_, b' ' | b'\t' | b'\n' | b'\r') => at += 1,
                (State::AfterString, _) => self.state = State::Between,
                _ => {
                    self.state = State::Between;
                    self.begin_value(byte, bytes.get(at + 1).copied());
                }
            }
        }
        at
    }

    #[inline]
    fn begin_value(&mut self, first: u8, second: Option<u8>) {
        if self.capture.is_some() {
            return;
        }
        let name = &self.name.bytes[..self.name.length];
        if self.depth == 1 {
            self.in_envelope =
                first == b'{' && matches!(name, b"response" | b"message" | b"x_groq" | b"delta");
        }
        let of_answer = self.depth == 1 || (self.depth == 2 && self.in_envelope);
        let field = match (name, first) {
            (b"usage" | b"usageMetadata", b'{') if of_answer => Field::Usage,
            (b"error", b'{') if of_answer => Field::Error,
            (b"id", b'"') if of_answer && matches!(second, None | Some(b'r')) => Field::Id,
            (b"type", b'"') if self.depth == 1 => Field::Type,
            (b"code", b'"') if self.depth == 1 => Field::Code,
            (b"finish_reason" | b"finishReason" | b"blockReason", b'"') => Field::FinishReason,
            _ => return,
        };
        self.value.clear();
        self.capture = Some(Capture { field, depth: self.depth });
    }
}

/// Where the first quote or backslash is. Most strings end sooner than `memchr` gets started, so
/// their first bytes are looked at all at once.
#[inline]
fn end_of_text(bytes: &[u8]) -> Option<usize> {
    const ONES: u128 = u128::MAX / 255;
    let Some(start) = bytes.first_chunk().copied().map(u128::from_le_bytes) else {
        return bytes.iter().position(|byte| matches!(byte, b'"' | b'\\'));
    };
    let zeros = |word: u128| word.wrapping_sub(ONES) & !word & (ONES << 7);
    match zeros(start ^ (ONES * u128::from(b'"'))) | zeros(start ^ (ONES * u128::from(b'\\'))) {
        0 => memchr2(b'"', b'\\', bytes),
        found => Some(found.trailing_zeros() as usize / 8),
    }
}

#[inline]
pub(crate) fn push_bounded(buffer: &mut Vec<u8>, bytes: &[u8], most: usize) {
    buffer.extend_from_slice(&bytes[..bytes.len().min(most.saturating_sub(buffer.len()))]);
}
