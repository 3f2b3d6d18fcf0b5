//! What is counted as calls pass. Labels are only the names in the settings.

use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;
use http::StatusCode;
use parking_lot::{Mutex, RwLock};
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Histogram, HistogramOpts, HistogramVec, IntCounterVec, Opts};
use tower_leeway::core::Listener;
use tower_leeway::router::Attempt;
use tower_leeway::{Event, Key, Stats, Unit};

use crate::series::Series;

const SECONDS: [f64; 13] =
    [0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub(crate) struct Monitor {
    pub(crate) stats: Stats,
    pub(crate) history: Mutex<History>,
    latency: Histogram,
    wait: Histogram,
}

#[derive(Default)]
pub(crate) struct History {
    pub(crate) series: Series,
    /// Stands in for the limit of a provider that states none.
    most_seen: [f64; 2],
}

impl Monitor {
    fn hear(&self, event: &Event<'_>) {
        match event {
            Event::BudgetRead { budget, .. } => {
                let Some((unit, remaining)) = budget.unit.zip(budget.remaining) else { return };
                let (kind, history) =
                    (usize::from(unit != Unit::Requests), &mut *self.history.lock());
                history.most_seen[kind] = history.most_seen[kind].max(remaining);
                let share = (remaining / budget.limit.unwrap_or(history.most_seen[kind]).max(1.0))
                    .min(1.0) as f32;
                history.series.record(now(), |it| {
                    it.left[kind] = Some(it.left[kind].unwrap_or(1.0).min(share))
                });
            }
            Event::Throttled { .. } => {
                self.history
                    .lock()
                    .series
                    .record(now(), |it| it.throttled = it.throttled.saturating_add(1));
                self.stats.on_event(event);
            }
            Event::Finished { .. } => self.stats.on_event(event),
            _ => {}
        }
    }
}

pub(crate) struct Monitors {
    by_channel: RwLock<HashMap<Arc<str>, Arc<Monitor>>>,
    calls: IntCounterVec,
    latency: HistogramVec,
    wait: HistogramVec,
}

impl Monitors {
    pub(crate) fn new() -> Self {
        const VALID: &str = "the names and buckets are constants";
        let seconds = |name, help| {
            HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.into()), &["channel"])
                .expect(VALID)
        };
        let calls =
            Opts::new("leeway_calls_total", "Calls by tenant, and by the status that they got");
        Self {
            by_channel: RwLock::default(),
            calls: IntCounterVec::new(calls, &["tenant", "status"]).expect(VALID),
            latency: seconds("leeway_latency_seconds", "From sending an attempt to its end"),
            wait: seconds("leeway_wait_seconds", "How long attempts waited for a channel"),
        }
    }

    pub(crate) fn of(&self, channel: &str) -> Arc<Monitor> {
        let new = || Monitor {
            stats: Stats::default(),
            history: Mutex::default(),
            latency: self.latency.with_label_values(&[channel]),
            wait: self.wait.with_label_values(&[channel]),
        };
        self.by_channel.write().entry(channel.into()).or_insert_with(|| Arc::new(new())).clone()
    }

    pub(crate) fn listener(&self, channel: &str) -> impl Listener + use<> {
        let monitor = self.of(channel);
        move |event: &Event<'_>| monitor.hear(event)
    }

    pub(crate) fn attempted(&self, attempt: &Attempt) {
        if let Some(monitor) = self.by_channel.read().get(&attempt.routed.channel) {
            monitor.latency.observe(attempt.latency.as_secs_f64());
            monitor.wait.observe(attempt.wait.as_secs_f64());
            monitor.stats.on_event(&Event::Waited { key: Key::NONE, wait: attempt.wait });
        }
    }

    pub(crate) fn called(&self, tenant: Option<&str>, status: Option<StatusCode>) {
        let class = status.map_or("none", |status| match status.as_u16() {
            429 => "429",
            503 => "503",
            ..300 => "2xx",
            300..400 => "3xx",
            400..500 => "4xx",
            _ => "5xx",
        });
        self.calls.with_label_values(&[tenant.unwrap_or_default(), class]).inc();
    }

    pub(crate) fn collect(&self) -> Vec<MetricFamily> {
        [self.calls.collect(), self.latency.collect(), self.wait.collect()].concat()
    }
}
