use std::fmt;
use std::num::NonZeroU64;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body::{Frame, SizeHint};
use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep_until};
use tower_leeway_core::{
    AttemptScope, BoxError, Deadline, Error, Failure, Permit, Timeout, Verdict,
};
use tower_leeway_signals::judge_grpc;

use crate::ahead::ReadAhead;

type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

pin_project! {
    /// A response body that carries its call's permit. The call ends, once, when the body
    /// ends, fails or is dropped.
    pub struct Body<B> {
        #[pin]
        source: Source<B>,
        permit: Permit,
        silence: Silence,
    }
}

pin_project! {
    #[project = SourceProjection]
    enum Source<B> {
        Direct { #[pin] body: B },
        Peeked { ahead: Box<ReadAhead<B>> },
        TimedOut,
    }
}

/// Small, since every response is copied with it.
#[derive(Default)]
struct Silence {
    /// In nanoseconds.
    limit: Option<NonZeroU64>,
    timer: Option<Pin<Box<Timer>>>,
}

pin_project! {
    struct Timer {
        #[pin]
        sleep: Sleep,
        // Time counts only while the reader waits for a frame, so a slow reader is not punished.
        is_counting: bool,
    }
}

impl Silence {
    fn poll_passed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(limit) = self.limit else { return Poll::Pending };
        let due = || Deadline::after(Duration::from_nanos(limit.get())).0;
        let new = || Box::pin(Timer { sleep: sleep_until(due()), is_counting: true });
        let mut timer = self.timer.get_or_insert_with(new).as_mut().project();
        if !std::mem::replace(timer.is_counting, true) {
            timer.sleep.as_mut().reset(due());
        }
        timer.sleep.poll(cx)
    }

    #[inline]
    fn broken(&mut self) {
        self.timer.iter_mut().for_each(|timer| *timer.as_mut().project().is_counting = false);
    }
}

impl<B> Body<B> {
    /// Wraps a body, with no permit.
    #[inline]
    pub fn new(body: B) -> Self {
        Self {
            source: Source::Direct { body },
            permit: Permit::default(),
            silence: Silence::default(),
        }
    }

    pub(crate) fn after(ahead: ReadAhead<B>) -> Self {
        Self {
            source: Source::Peeked { ahead: Box::new(ahead) },
            permit: Permit::default(),
            silence: Silence::default(),
        }
    }

    #[inline]
    pub(crate) fn guard(&mut self, permit: Permit) {
        self.permit = permit;
    }

    pub(crate) fn limit_silence(&mut self, limit: Duration) {
        self.silence.limit =
            NonZeroU64::new(limit.as_nanos().max(1).try_into().unwrap_or(u64::MAX));
    }
}

impl<B: http_body::Body<Error: Into<BoxError>>> Body<B> {
    /// Reads the start of a fresh body and keeps it for its reader, until `is_enough` says so of a
    /// frame's data, the body ends, or `longest` has passed.
    pub async fn read_ahead(
        self,
        longest: Duration,
        mut is_enough: impl FnMut(&Bytes) -> bool,
    ) -> Self {
        let Source::Direct { body } = self.source else { return self };
        let mut ahead = Box::new(ReadAhead::new(body));
        std::future::poll_fn(|cx| ahead.poll_until(cx, longest, &mut is_enough)).await;
        Self { source: Source::Peeked { ahead }, permit: self.permit, silence: self.silence }
    }
}

impl<B> From<Bytes> for Body<B> {
    fn from(bytes: Bytes) -> Self {
        Self::after(ReadAhead::whole(bytes))
    }
}

impl<B: Default> Default for Body<B> {
    fn default() -> Self {
        Self::new(B::default())
    }
}

#[inline]
pub(crate) fn poll_bytes<B>(body: Pin<&mut B>, cx: &mut Context<'_>) -> Poll<NextFrame>
where
    B: http_body::Body<Error: Into<BoxError>>,
{
    let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
    body.poll_frame(cx).map_ok(|frame| frame.map_data(to_bytes)).map_err(Into::into)
}

impl<B: http_body::Body<Error: Into<BoxError>>> Source<B> {
    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        match self.project() {
            SourceProjection::Direct { body } => poll_bytes(body, cx),
            SourceProjection::Peeked { ahead } => match (ahead.frames.pop_front(), &mut ahead.rest)
            {
                (None, Some(rest)) => poll_bytes(rest.as_mut(), cx),
                (frame, _) => Poll::Ready(frame),
            },
            SourceProjection::TimedOut => Poll::Ready(None),
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match self {
            Source::Direct { body } => body.is_end_stream(),
            Source::Peeked { ahead } => {
                ahead.frames.is_empty()
                    && ahead.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
            }
            Source::TimedOut => true,
        }
    }
}

impl<B: http_body::Body<Error: Into<BoxError>>> http_body::Body for Body<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let mut this = self.project();
        let frame = match this.source.as_mut().poll_frame(cx) {
            Poll::Pending => {
                ready!(this.silence.poll_passed(cx));
                AttemptScope::time_out(|| this.source.set(Source::TimedOut));
                Some(Err(Error::from(Timeout::Body).into()))
            }
            Poll::Ready(frame) => {
                this.silence.broken();
                frame
            }
        };
        let verdict = match &frame {
            Some(Ok(frame)) if frame.is_data() && !this.source.is_end_stream() => None,
            Some(Ok(frame)) => {
                Some(frame.trailers_ref().and_then(judge_grpc).map(|outcome| outcome.verdict))
            }
            Some(Err(_)) => Some(Some(Verdict::Failed(Failure::MayHaveRun))),
            None => Some(None),
        };
        if let Some(verdict) = verdict {
            std::mem::take(this.permit).finish(verdict, None);
        }
        Poll::Ready(frame)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.source.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let ahead = match &self.source {
            Source::Direct { body } => return body.size_hint(),
            Source::Peeked { ahead } if ahead.frames.iter().all(Result::is_ok) => ahead,
            Source::Peeked { .. } | Source::TimedOut => return SizeHint::new(),
        };
        let data = ahead.frames.iter().flatten().filter_map(Frame::data_ref);
        let read: u64 = data.map(|data| data.len() as u64).sum();
        let rest = ahead.rest.as_ref().map_or(SizeHint::with_exact(0), |rest| rest.size_hint());
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(read));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(read));
        }
        hint
    }
}

impl<B> fmt::Debug for Body<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
