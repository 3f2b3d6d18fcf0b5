use std::sync::Arc;
use std::time::Duration;

use hdrhistogram::Histogram;
use parking_lot::Mutex;
use tower_leeway_core::{Event, Listener, Usage, Verdict};

/// A listener that keeps counts and latencies. Clones share them.
///
/// Every gate reports each call that it admits, so in a stack of separate layers give it to one
/// limiting layer, and to the retry layer.
///
/// ```
/// use tower_leeway::{Leeway, Stats};
///
/// let stats = Stats::default();
/// let leeway = Leeway::llm().listener(stats.clone()).build()?;
/// assert_eq!(stats.snapshot().success_rate(), None);
/// # Ok::<(), tower_leeway::SettingsError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Stats(Arc<Mutex<Totals>>);

#[derive(Debug, Default)]
struct Totals {
    counts: Snapshot,
    latency: Durations,
    wait: Durations,
}

/// What a [`Stats`] has heard so far. Each attempt counts as a call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Calls let through.
    pub admitted: u64,
    /// Of those, the ones that waited in line.
    pub waited: u64,
    /// Calls that we turned away.
    pub refused: u64,
    /// Retries and hedges.
    pub retried: u64,
    /// Calls that the upstream throttled.
    pub throttled: u64,
    /// Calls that ended well.
    pub succeeded: u64,
    /// Calls that ended in any other way, throttles included.
    pub failed: u64,
    /// Calls dropped before an answer came.
    pub cancelled: u64,
    /// The tokens that answers reported.
    pub usage: Usage,
    /// From admission to the end of the response, for calls that succeeded.
    pub latency: Percentiles,
    /// The time in line, for calls that waited.
    pub wait: Percentiles,
}

/// Percentiles, each within 1%. They are zero until there is a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Percentiles {
    /// The median.
    pub p50: Duration,
    /// The 95th.
    pub p95: Duration,
    /// The 99th.
    pub p99: Duration,
    /// The greatest.
    pub max: Duration,
}

impl Snapshot {
    /// The share of ended calls that succeeded, leaving out cancelled ones.
    pub fn success_rate(&self) -> Option<f64> {
        let ended = self.succeeded + self.failed;
        (ended > 0).then(|| self.succeeded as f64 / ended as f64)
    }
}

impl Stats {
    /// The figures now.
    pub fn snapshot(&self) -> Snapshot {
        let totals = self.0.lock();
        Snapshot {
            latency: totals.latency.percentiles(),
            wait: totals.wait.percentiles(),
            ..totals.counts
        }
    }
}

impl Listener for Stats {
    fn on_event(&self, event: &Event<'_>) {
        let Totals { counts, latency: latencies, wait: waits } = &mut *self.0.lock();
        match *event {
            Event::Admitted { .. } => counts.admitted += 1,
            Event::Waited { wait, .. } => {
                counts.waited += 1;
                waits.record(wait);
            }
            Event::Refused { .. } => counts.refused += 1,
            Event::Retried { .. } => counts.retried += 1,
            Event::Throttled { .. } => counts.throttled += 1,
            Event::Finished { verdict, latency, usage, .. } => {
                counts.usage += usage.unwrap_or_default();
                match verdict {
                    Some(Verdict::Success) => {
                        counts.succeeded += 1;
                        latencies.record(latency);
                    }
                    Some(_) => counts.failed += 1,
                    None => counts.cancelled += 1,
                }
            }
            _ => {}
        }
    }
}

/// In microseconds, up to a week.
#[derive(Debug)]
struct Durations(Histogram<u64>);

impl Default for Durations {
    fn default() -> Self {
        Self(Histogram::new_with_max(7 * 86_400 * 1_000_000, 2).expect("these bounds are valid"))
    }
}

impl Durations {
    fn record(&mut self, duration: Duration) {
        self.0.saturating_record(duration.as_micros().try_into().unwrap_or(u64::MAX));
    }

    fn percentiles(&self) -> Percentiles {
        let [p50, p95, p99, max] = [0.5, 0.95, 0.99, 1.0]
            .map(|share| Duration::from_micros(self.0.value_at_quantile(share)));
        Percentiles { p50, p95, p99, max }
    }
}
