//! Tells a connection that is waiting for us from one that we are waiting for.
//!
//! One rule then closes all of the latter kind, in HTTP/1.1 and HTTP/2 alike: those that are idle,
//! those that send their headers slowly, and those that do not read their answers.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};

use axum::body::Body;
use bytes::Bytes;
use http_body::{Frame, SizeHint};

#[derive(Default)]
pub(crate) struct Activity {
    /// Calls whose next step is ours or the upstream's.
    owed: AtomicUsize,
    has_moved: AtomicBool,
}

impl Activity {
    /// Whether the caller has kept us waiting ever since this was last asked.
    pub(crate) fn is_stalled(&self) -> bool {
        !self.has_moved.swap(false, Relaxed) && self.owed.load(Relaxed) == 0
    }
}

/// One call's part in its connection's activity.
pub(crate) struct Turn {
    activity: Arc<Activity>,
    is_ours: bool,
}

impl Turn {
    pub(crate) fn new(activity: Arc<Activity>) -> Self {
        let mut turn = Self { activity, is_ours: false };
        turn.pass(true);
        turn
    }

    fn pass(&mut self, is_ours: bool) {
        self.activity.has_moved.store(true, Relaxed);
        match (std::mem::replace(&mut self.is_ours, is_ours), is_ours) {
            (false, true) => self.activity.owed.fetch_add(1, Relaxed),
            (true, false) => self.activity.owed.fetch_sub(1, Relaxed),
            _ => 0,
        };
    }

    pub(crate) fn watch(mut self, body: Body) -> Watched {
        self.pass(false);
        Watched { body, turn: self }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.pass(false);
    }
}

pub(crate) struct Watched {
    body: Body,
    turn: Turn,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        self.turn.pass(polled.is_pending());
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
