use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::response::Parts;
use tower_leeway_core::{BoxError, Outcome};

use crate::ahead::ReadAhead;
use crate::response::record;
use crate::{Body, Http};

/// Providers' error bodies are a few hundred bytes, and come with the head.
const MOST_BYTES: usize = 64 * 1024;
const LONGEST: Duration = Duration::from_secs(1);

/// Reads the start of an error's body in order to judge it. The caller still gets it whole.
pub struct Peek<B>(Option<Box<Peeking<B>>>);

struct Peeking<B> {
    parts: Parts,
    ahead: ReadAhead<B>,
    start: Vec<u8>,
    protocol: Http,
}

impl<B> Peek<B> {
    #[cold]
    pub(crate) fn new(response: Response<B>, protocol: Http) -> Self {
        let (parts, body) = response.into_parts();
        let ahead = ReadAhead::new(body);
        Self(Some(Box::new(Peeking { parts, ahead, start: Vec::new(), protocol })))
    }
}

impl<B: http_body::Body<Error: Into<BoxError>>> Future for Peek<B> {
    type Output = (Response<Body<B>>, Outcome);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(Peeking { ahead, start, .. }) = self.0.as_deref_mut() {
            ready!(ahead.poll_until(cx, LONGEST, |data| {
                start.extend_from_slice(&data[..data.len().min(MOST_BYTES - start.len())]);
                start.len() == MOST_BYTES
            }));
        }
        let Some(peeking) = self.0.take() else { return Poll::Pending };
        let Peeking { parts, ahead, start, protocol } = *peeking;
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
