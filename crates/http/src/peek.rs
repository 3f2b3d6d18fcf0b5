use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::response::Parts;
use tokio::time::{Sleep, sleep};
use tower_leeway_core::{BoxError, Outcome};

use crate::body::{ReadAhead, poll_bytes};
use crate::response::record;
use crate::{Body, Http};

/// Providers' error bodies are a few hundred bytes, and come with the head.
const MOST_BYTES: usize = 64 * 1024;
const MOST_FRAMES: usize = 1024;
const LONGEST: Duration = Duration::from_secs(1);

/// Reads the start of an error's body in order to judge it. The caller still gets it whole.
pub struct Peek<B>(Option<Box<Peeking<B>>>);

struct Peeking<B> {
    parts: Parts,
    ahead: ReadAhead<B>,
    start: Vec<u8>,
    timer: Option<Pin<Box<Sleep>>>,
    protocol: Http,
}

impl<B> Peek<B> {
    #[cold]
    pub(crate) fn new(response: Response<B>, protocol: Http) -> Self {
        let (parts, body) = response.into_parts();
        let ahead = ReadAhead { frames: Default::default(), rest: Some(Box::pin(body)) };
        Self(Some(Box::new(Peeking { parts, ahead, start: Vec::new(), timer: None, protocol })))
    }
}

impl<B: http_body::Body<Error: Into<BoxError>>> Peeking<B> {
    fn poll_enough(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(rest) = &mut self.ahead.rest
            && self.start.len() < MOST_BYTES
            && self.ahead.frames.len() < MOST_FRAMES
        {
            let Poll::Ready(frame) = poll_bytes(rest.as_mut(), cx) else {
                return self
                    .timer
                    .get_or_insert_with(|| Box::pin(sleep(LONGEST)))
                    .as_mut()
                    .poll(cx);
            };
            if !matches!(frame, Some(Ok(_))) || rest.is_end_stream() {
                self.ahead.rest = None;
            }
            if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
                self.start
                    .extend_from_slice(&data[..data.len().min(MOST_BYTES - self.start.len())]);
            }
            self.ahead.frames.extend(frame);
        }
        Poll::Ready(())
    }
}

impl<B: http_body::Body<Error: Into<BoxError>>> Future for Peek<B> {
    type Output = (Response<Body<B>>, Outcome);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(peeking) = &mut self.0 {
            ready!(peeking.poll_enough(cx));
        }
        let Some(peeking) = self.0.take() else { return Poll::Pending };
        let Peeking { parts, ahead, start, protocol, .. } = *peeking;
        #[cfg(feature = "compression")]
        let start = crate::decode::decode_start(&parts.headers, &start, MOST_BYTES);
        let is_complete = ahead.rest.is_none();
        let mut response = Response::from_parts(parts, Body::after(ahead));
        record(&mut response, Bytes::from(start), is_complete);
        let outcome = protocol.review(&mut response);
        Poll::Ready((response, outcome))
    }
}

impl<B> fmt::Debug for Peek<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peek").finish_non_exhaustive()
    }
}
