use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::Frame;
use tokio::time::{Sleep, sleep};
use tower_leeway_core::BoxError;

use crate::body::poll_bytes;

/// Bounds a body that gives empty frames.
const MOST_FRAMES: usize = 1024;

/// Frames that were read in order to judge a response, and whatever follows them.
pub(crate) struct ReadAhead<B> {
    pub(crate) frames: VecDeque<Result<Frame<Bytes>, BoxError>>,
    pub(crate) rest: Option<Pin<Box<B>>>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<B> ReadAhead<B> {
    pub(crate) fn new(body: B) -> Self {
        Self { frames: VecDeque::new(), rest: Some(Box::pin(body)), timer: None }
    }

    pub(crate) fn whole(bytes: Bytes) -> Self {
        Self { frames: [Ok(Frame::data(bytes))].into(), rest: None, timer: None }
    }
}

impl<B: http_body::Body<Error: Into<BoxError>>> ReadAhead<B> {
    pub(crate) fn poll_until(
        &mut self,
        cx: &mut Context<'_>,
        longest: Duration,
        mut is_enough: impl FnMut(&Bytes) -> bool,
    ) -> Poll<()> {
        while let Some(rest) = &mut self.rest
            && self.frames.len() < MOST_FRAMES
        {
            let Poll::Ready(frame) = poll_bytes(rest.as_mut(), cx) else {
                std::task::ready!(
                    self.timer.get_or_insert_with(|| Box::pin(sleep(longest))).as_mut().poll(cx)
                );
                break;
            };
            if !matches!(frame, Some(Ok(_))) || rest.is_end_stream() {
                self.rest = None;
            }
            let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
            let stops = data.is_some_and(&mut is_enough);
            self.frames.extend(frame);
            if stops {
                break;
            }
        }
        self.timer = None;
        Poll::Ready(())
    }
}
