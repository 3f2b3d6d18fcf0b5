use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use http::{HeaderMap, Request};
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tower_leeway_core::BoxError;

use crate::Replay;

/// Copies a request by recording its body as it streams out, up to a cap.
///
/// A body that passes the cap is sent whole, once. The inner service gets a [`RecordedBody`].
#[derive(Clone, Copy, Debug)]
pub struct ByRecording {
    cap: usize,
}

impl ByRecording {
    /// Records up to `cap` bytes of each body.
    pub fn new(cap: usize) -> Self {
        Self { cap }
    }
}

impl<B: Body> Replay<Request<B>> for ByRecording {
    type Request = Request<RecordedBody<B>>;

    fn prepare(&self, request: Request<B>) -> Self::Request {
        request.map(|body| {
            let tape = Tape {
                size: body.size_hint(),
                source: (!body.is_end_stream()).then(|| Box::pin(body)),
                data: Vec::new(),
                trailers: None,
                room: Some(self.cap),
                last_reader: 0,
                owner: 0,
                waiting: Vec::new(),
            };
            RecordedBody { tape: Arc::new(Mutex::new(tape)), id: 0, position: Position::default() }
        })
    }

    fn copy(&self, request: &Self::Request) -> Option<Self::Request> {
        let tape = request.body().tape.clone();
        let id = {
            let mut tape = tape.lock();
            tape.last_reader += 1;
            (tape.size.lower() <= self.cap as u64).then_some(tape.last_reader)?
        };
        let mut copy = Request::new(RecordedBody { tape, id, position: Position::default() });
        *copy.method_mut() = request.method().clone();
        *copy.uri_mut() = request.uri().clone();
        *copy.version_mut() = request.version();
        *copy.headers_mut() = request.headers().clone();
        *copy.extensions_mut() = request.extensions().clone();
        Some(copy)
    }

    fn claim(&self, copy: &Self::Request) -> bool {
        let mut tape = copy.body().tape.lock();
        if tape.room.is_some() {
            tape.owner = copy.body().id;
        }
        tape.room.is_some()
    }
}

/// One attempt's reading of a body that [`ByRecording`] records.
pub struct RecordedBody<B> {
    tape: Arc<Mutex<Tape<B>>>,
    id: u32,
    position: Position,
}

#[derive(Default)]
struct Position {
    frames: usize,
    bytes: u64,
    trailers: bool,
}

struct Tape<B> {
    source: Option<Pin<Box<B>>>,
    size: SizeHint,
    data: Vec<Bytes>,
    trailers: Option<HeaderMap>,
    /// What may still be recorded. `None` once the tape lacks part of the body.
    room: Option<usize>,
    last_reader: u32,
    /// The newest attempt. Only it may read on past the cap.
    owner: u32,
    /// The source wakes one reader only, so that one wakes the rest.
    waiting: Vec<Waker>,
}

impl<B: Body<Error: Into<BoxError>>> Tape<B> {
    fn poll_record(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let Some(source) = &mut self.source else { return Poll::Ready(Ok(())) };
        let Poll::Ready(frame) = source.as_mut().poll_frame(cx) else {
            if !self.waiting.iter().any(|waker| waker.will_wake(cx.waker())) {
                self.waiting.push(cx.waker().clone());
            }
            return Poll::Pending;
        };
        self.waiting.drain(..).for_each(Waker::wake);
        match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(mut data))) => {
                self.room = self.room.and_then(|room| room.checked_sub(data.remaining().max(1)));
                self.data.push(data.copy_to_bytes(data.remaining()));
            }
            Some(Ok(Err(other))) => self.trailers = other.into_trailers().ok(),
            Some(Err(error)) => {
                (self.room, self.owner) = (None, u32::MAX);
                return Poll::Ready(Err(error.into()));
            }
            None => self.source = None,
        }
        Poll::Ready(Ok(()))
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for RecordedBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { tape, id, position } = self.get_mut();
        let mut tape = tape.lock();
        loop {
            if tape.room.is_none() && tape.owner != *id {
                return Poll::Ready(Some(Err(
                    "the request's body can no longer be replayed".into()
                )));
            }
            if let Some(data) = tape.data.get(position.frames).cloned() {
                position.frames += 1;
                position.bytes += data.len() as u64;
                if tape.room.is_none() && position.frames == tape.data.len() {
                    tape.data.clear();
                    position.frames = 0;
                }
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            if let Some(trailers) = tape.trailers.as_ref().filter(|_| !position.trailers) {
                position.trailers = true;
                return Poll::Ready(Some(Ok(Frame::trailers(trailers.clone()))));
            }
            if tape.source.is_none() {
                return Poll::Ready(None);
            }
            std::task::ready!(tape.poll_record(cx))?;
        }
    }

    fn is_end_stream(&self) -> bool {
        let tape = self.tape.lock();
        tape.source.is_none()
            && (tape.room.is_some() || tape.owner == self.id)
            && self.position.frames == tape.data.len()
            && self.position.trailers == tape.trailers.is_some()
    }

    fn size_hint(&self) -> SizeHint {
        let size = self.tape.lock().size.exact();
        size.map_or_else(SizeHint::new, |size| {
            SizeHint::with_exact(size.saturating_sub(self.position.bytes))
        })
    }
}

impl<B> Drop for RecordedBody<B> {
    fn drop(&mut self) {
        let waiting = std::mem::take(&mut self.tape.lock().waiting);
        waiting.into_iter().for_each(Waker::wake);
    }
}

impl<B> fmt::Debug for RecordedBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordedBody").finish_non_exhaustive()
    }
}
