use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use http_body::{Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_leeway_core::{AttemptScope, BoxError, Failure, Key, Unit, Usage, Verdict};
use tower_leeway_http::Decoder;

use crate::history::History;
use crate::scan::Scan;

/// An extension on the successful response to an inference call. It is filled in when the body ends.
#[derive(Clone, Debug, Default)]
pub struct Receipt(Arc<OnceLock<Settled>>);

impl Receipt {
    /// How the call ended, once it has.
    pub fn get(&self) -> Option<Settled> {
        self.0.get().copied()
    }

    /// Fills it in, unless that has been done.
    pub fn set(&self, settled: Settled) {
        self.0.get_or_init(|| settled);
    }
}

/// How an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settled {
    /// A success, unless the answer held an error, broke off or was cut short.
    pub verdict: Verdict,
    /// The tokens used. Without it, the estimate stays charged.
    pub usage: Option<Usage>,
}

/// The error of a body that ended cleanly in the middle of an answer.
/// See [`LlmLayer::fail_cut_answers`](crate::LlmLayer::fail_cut_answers).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CutShort;

impl fmt::Display for CutShort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the answer was cut short")
    }
}

impl std::error::Error for CutShort {}

/// Reads along a successful answer, and settles it once: at its end, or when dropped.
pub(crate) struct Meter {
    pub(crate) on_end: Option<Box<dyn FnOnce(Settled) + Send + Sync>>,
    pub(crate) history: Arc<History>,
    pub(crate) conversation: Option<Key>,
    pub(crate) fails_cut_answers: bool,
    /// Absent where the body is in a form that we cannot read.
    pub(crate) reader: Option<Decoder<Scan>>,
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Clean,
    Broken,
    Dropped,
}

pub(crate) fn reader(headers: &HeaderMap) -> Option<Decoder<Scan>> {
    let is_stream = is_event_stream(headers);
    let is_json = !headers.contains_key(CONTENT_TYPE) || type_names(headers, b"json");
    (is_stream || is_json).then(|| Decoder::new(headers, Scan::new(is_stream)))?
}

/// Whether a response is a stream of server-sent events.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    type_names(headers, b"text/event-stream")
}

fn type_names(headers: &HeaderMap, word: &[u8]) -> bool {
    let kind = headers.get(CONTENT_TYPE).map_or(&[][..], |kind| kind.as_bytes());
    kind.windows(word.len()).rev().any(|part| part.eq_ignore_ascii_case(word))
}

impl Meter {
    /// Returns whether the answer was cut short.
    fn settle(&mut self, end: End) -> bool {
        let Some(on_end) = self.on_end.take() else { return false };
        let scan = self.reader.as_mut().map(Decoder::sink);
        let (is_whole, usage, id) = scan
            .as_ref()
            .map_or((true, None, None), |scan| (scan.is_whole(), scan.usage(), scan.response_id()));
        let error = scan.and_then(Scan::error);
        let is_cut = end == End::Clean && !is_whole && error.is_none();
        let broke = (is_cut || end == End::Broken).then_some(Verdict::Failed(Failure::MayHaveRun));
        let verdict = error.map(|error| error.verdict).or(broke);

        if let Some(tokens) = usage.and_then(|usage| usage.amount(Unit::Tokens)) {
            id.into_iter()
                .chain(self.conversation)
                .for_each(|id| self.history.remember(id, tokens));
        }
        on_end(Settled { verdict: verdict.unwrap_or(Verdict::Success), usage });
        is_cut
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.settle(if AttemptScope::is_timing_out() { End::Broken } else { End::Dropped });
    }
}

pin_project! {
    /// A response body that is read along for its usage. Frames pass at once and unchanged.
    pub struct Body<B> {
        #[pin]
        inner: B,
        meter: Option<Box<Meter>>,
    }
}

impl<B: http_body::Body> Body<B> {
    /// Wraps a body that is not to be read.
    pub fn unread(inner: B) -> Self {
        Self { inner, meter: None }
    }

    pub(crate) fn metered(inner: B, meter: Meter) -> Self {
        let mut body = Self { inner, meter: Some(Box::new(meter)) };
        if body.inner.is_end_stream()
            && let Some(mut meter) = body.meter.take_if(|meter| !meter.fails_cut_answers)
        {
            meter.settle(End::Clean);
        }
        body
    }
}

impl<B: http_body::Body<Error: Into<BoxError>>> http_body::Body for Body<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut this = self.project();
        let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
        let frame = ready!(
            this.inner
                .as_mut()
                .poll_frame(cx)
                .map_ok(|frame| frame.map_data(to_bytes))
                .map_err(Into::into)
        );
        let Some(meter) = this.meter else { return Poll::Ready(frame) };
        let end = match &frame {
            Some(Ok(frame)) => {
                if let Some((reader, data)) = meter.reader.as_mut().zip(frame.data_ref())
                    && reader.feed(data).is_err()
                {
                    meter.reader = None;
                }
                // An error for a cut answer must come after this frame, so it waits for a poll.
                let may_fail = meter.fails_cut_answers
                    && meter.reader.as_mut().is_some_and(|reader| !reader.sink().is_whole());
                (this.inner.is_end_stream() && !may_fail).then_some(End::Clean)
            }
            Some(Err(_)) => Some(End::Broken),
            None => Some(End::Clean),
        };
        if let Some(end) = end {
            let fails = meter.settle(end) && meter.fails_cut_answers;
            *this.meter = None;
            if fails {
                return Poll::Ready(Some(Err(CutShort.into())));
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.meter.is_none() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl<B> fmt::Debug for Body<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
