//! The channels that serve one model.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tower_leeway_llm::Price;

use crate::channel::Live;
use crate::{Channel, ModelSpec};

/// A model that was too slow is tried again after this long.
const LATENCY_MEMORY: Duration = Duration::from_secs(60);

/// A channel, as one model uses it.
pub(crate) struct Target {
    /// Its place among the router's channels.
    pub(crate) index: usize,
    pub(crate) channel: Arc<Channel>,
    pub(crate) live: Arc<Live>,
    pub(crate) price: Option<Price>,
    /// The weights of its level, up to and with its own.
    weight_so_far: u64,
    /// When it is next worth offering a call to, in nanoseconds of the router's age. Only a hint.
    pub(crate) busy_until: AtomicU64,
}

pub(crate) struct Route {
    /// Absent on the routes for models that the settings do not name.
    pub(crate) spec: Option<ModelSpec>,
    /// By priority.
    pub(crate) targets: Vec<Target>,
    /// The runs of equal priority.
    pub(crate) levels: Vec<Range<usize>>,
    /// Calls that found no room.
    pub(crate) waiting: AtomicUsize,
    turn: AtomicU64,
    latency: Mutex<Option<(Duration, Instant)>>,
}

impl Route {
    pub(crate) fn new<'a>(
        spec: Option<ModelSpec>,
        channels: impl Iterator<Item = (usize, &'a (Arc<Channel>, Arc<Live>))>,
    ) -> Self {
        let mut channels: Vec<_> = channels.collect();
        channels.sort_by_key(|(_, (channel, _))| channel.priority);
        let (mut targets, mut levels) = (Vec::new(), Vec::new());
        for level in channels.chunk_by(|(_, a), (_, b)| a.0.priority == b.0.priority) {
            levels.push(targets.len()..targets.len() + level.len());
            let mut weight_so_far = 0;
            for &(index, (channel, live)) in level {
                weight_so_far += u64::from(channel.weight);
                let price =
                    spec.as_ref().and_then(|it| channel.prices.get(&it.name).copied().or(it.price));
                let (channel, live, busy_until) = (channel.clone(), live.clone(), 0.into());
                targets.push(Target { index, channel, live, price, weight_so_far, busy_until });
            }
        }
        Self { spec, targets, levels, waiting: 0.into(), turn: 0.into(), latency: Mutex::default() }
    }

    /// A level's targets, from one that is drawn by weight.
    pub(crate) fn in_turn(&self, level: &Range<usize>) -> impl Iterator<Item = &Target> + use<'_> {
        // Steps of the golden ratio spread evenly over any weights, with no table and no lock.
        const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
        let targets = &self.targets[level.clone()];
        let total = targets.last().map_or(0, |last| last.weight_so_far);
        let point = (u128::from(self.turn.fetch_add(STEP, Relaxed)) * u128::from(total)) >> 64;
        let first = targets.partition_point(|target| u128::from(target.weight_so_far) <= point);
        targets[first..].iter().chain(&targets[..first])
    }

    pub(crate) fn observe_latency(&self, latency: Duration) {
        if self.spec.as_ref().is_some_and(|spec| spec.tier.is_some()) {
            let mean = self.latency().map_or(latency, |mean| (mean * 4 + latency) / 5);
            *self.latency.lock() = Some((mean, Instant::now()));
        }
    }

    /// A moving mean of the time to an answer's start, unless it is out of date.
    pub(crate) fn latency(&self) -> Option<Duration> {
        let (mean, at) = (*self.latency.lock())?;
        (at.elapsed() < LATENCY_MEMORY).then_some(mean)
    }
}
