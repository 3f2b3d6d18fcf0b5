//! How many more jobs a pool should take.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// As many jobs may wait to start as have started in the last span or two of this length.
const SPAN: Duration = Duration::from_millis(100);
const LEAST_WAITING: u32 = 2;

pub(super) struct Appetite {
    counts: Mutex<Counts>,
    changed: Notify,
}

struct Counts {
    waiting: u32,
    started: [u32; 2],
    span_began: Instant,
    held_until: Instant,
}

impl Counts {
    fn started(&mut self) -> &mut [u32; 2] {
        let elapsed = self.span_began.elapsed();
        if elapsed >= SPAN {
            self.started = [0, if elapsed < 2 * SPAN { self.started[0] } else { 0 }];
            self.span_began += elapsed;
        }
        &mut self.started
    }
}

impl Appetite {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        let counts = Counts { waiting: 0, started: [0; 2], span_began: now, held_until: now };
        Self { counts: Mutex::new(counts), changed: Notify::new() }
    }

    pub(super) fn room(&self) -> u32 {
        let mut counts = self.counts.lock();
        let most = counts.started().iter().sum::<u32>().max(LEAST_WAITING);
        if Instant::now() < counts.held_until { 0 } else { most.saturating_sub(counts.waiting) }
    }

    /// Ready when there may be more room.
    pub(super) async fn grown(&self) {
        let _ = timeout(SPAN, self.changed.notified()).await;
    }

    pub(super) fn taken(&self) {
        self.counts.lock().waiting += 1;
    }

    pub(super) fn no_longer_waiting(&self, has_started: bool) {
        let mut counts = self.counts.lock();
        counts.waiting -= 1;
        counts.started()[0] += u32::from(has_started);
        self.changed.notify_one();
    }

    /// The service turns jobs away unheard, so going through the backlog would only defer it all.
    pub(super) fn turned_away(&self) {
        let mut counts = self.counts.lock();
        (counts.started, counts.held_until) = ([0; 2], Instant::now() + SPAN);
    }
}
