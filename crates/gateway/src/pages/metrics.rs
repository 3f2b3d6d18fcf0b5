use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, TEXT_FORMAT, TextEncoder};
use tower_leeway::Unit;
use tower_leeway::circuit_breaker::BreakerState;
use tower_leeway::header_budget::HeaderBudgetHandle;
use tower_leeway::jobs::QueueStats;
use tower_leeway::router::ChannelState;

use crate::gateway::Shared;

type Figure<'a> = &'a (dyn Fn(&ChannelState) -> f64 + Sync);

/// Figures that are read at the moment of a scrape.
struct Scrape(Vec<MetricFamily>);

impl Scrape {
    /// Adds a counter if the name ends in `_total`, and otherwise a gauge.
    fn add<'a, const N: usize>(
        &mut self,
        (name, help): (&str, &str),
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) -> prometheus::Result<()> {
        let options = Opts::new(format!("leeway_{name}"), help);
        if name.ends_with("_total") {
            let counters = CounterVec::new(options, &labels)?;
            rows.into_iter()
                .for_each(|(labels, value)| counters.with_label_values(&labels).inc_by(value));
            self.0.extend(counters.collect());
        } else {
            let gauges = GaugeVec::new(options, &labels)?;
            rows.into_iter()
                .for_each(|(labels, value)| gauges.with_label_values(&labels).set(value));
            self.0.extend(gauges.collect());
        }
        Ok(())
    }

    fn add_jobs(&mut self, stats: &QueueStats) -> prometheus::Result<()> {
        let counts = [
            ("queued", stats.queued()),
            ("processing", stats.processing),
            ("completed", stats.completed),
            ("failed", stats.dead),
        ];
        self.add(
            ("jobs", "Jobs in the queue"),
            ["status"],
            counts.map(|(status, count)| ([status], count as f64)),
        )?;
        self.add(
            ("dead_letter_alert", "1 if there are too many dead letters"),
            [],
            [([], stats.alert.into())],
        )
    }
}

/// The least that is thought to be left of any budget in this unit.
fn least_left(channel: &ChannelState, is_requests: bool) -> Option<f64> {
    let learned = HeaderBudgetHandle::from(channel.gate.clone()).learned();
    let budgets = learned.into_iter().flat_map(|(_, learned)| learned.budgets);
    budgets
        .filter(|it| (it.unit == Unit::Requests) == is_requests)
        .map(|it| it.level)
        .reduce(f64::min)
}

async fn scrape(shared: &Shared) -> prometheus::Result<String> {
    let (mut scrape, channels) = (Scrape(shared.monitors.collect()), shared.router.channels());
    let throttled =
        |it: &ChannelState| shared.monitors.of(&it.name).stats.snapshot().throttled as f64;
    let by_channel: [(_, Figure<'_>); 8] = [
        (("attempts_total", "Attempts that have ended"), &|it| it.totals.attempts as f64),
        (("succeeded_total", "Attempts that succeeded"), &|it| it.totals.succeeded as f64),
        (("throttled_total", "Attempts that the upstream throttled"), &throttled),
        (("spend_total", "What has been spent"), &|it| it.totals.cost.unwrap_or_default().to_f64()),
        (("in_flight", "Calls in flight"), &|it| it.gate.state().in_flight as f64),
        (("waiting", "Calls in the channel's own line"), &|it| it.gate.state().waiting as f64),
        (("breaker_open", "1 if a breaker is not closed"), &|it| {
            f64::from(it.breaker() != BreakerState::Closed)
        }),
        (("channel_out", "1 if the account is spent or the key refused"), &|it| {
            f64::from(it.is_out())
        }),
    ];
    for (metric, figure) in by_channel {
        scrape.add(metric, ["channel"], channels.iter().map(|it| ([&*it.name], figure(it))))?;
    }
    let tokens = channels.iter().flat_map(|it| {
        let usage = it.totals.usage;
        let kinds =
            [("input", usage.input), ("cached", usage.cached_input), ("output", usage.output)];
        kinds.map(|(kind, tokens)| ([&*it.name, kind], tokens as f64))
    });
    scrape.add(("tokens_total", "Tokens that answers reported"), ["channel", "kind"], tokens)?;
    let left = channels.iter().flat_map(|it| {
        ["requests", "tokens"]
            .map(|unit| Some(([&*it.name, unit], least_left(it, unit == "requests")?)))
    });
    scrape.add(
        ("budget_remaining", "The least left of any learned budget"),
        ["channel", "unit"],
        left.flatten(),
    )?;
    let policy = shared.policy.load_full();
    let spend = policy.tenants.iter().map(|it| ([&*it.settings.name], it.wallet.spent().to_f64()));
    scrape.add(("tenant_spend_total", "What each tenant has spent"), ["tenant"], spend)?;

    let lost = shared.usage_log.as_ref().map_or(0, |log| log.lost());
    for (metric, value) in [
        (
            ("waiting_for_any", "Calls waiting for one of several channels"),
            shared.router.waiting() as f64,
        ),
        (("held_bytes", "Bytes in the bodies of unanswered calls"), shared.intake.held() as f64),
        (("usage_log_lost_total", "Lines that could not be written"), lost as f64),
    ] {
        scrape.add(metric, [], [([], value)])?;
    }
    if let Some(fleet) = shared.fleet.as_ref().map(|fleet| fleet.state()) {
        scrape.add(
            ("redis_away", "1 if the shared limits cannot be reached"),
            [],
            [([], fleet.is_away.into())],
        )?;
        scrape.add(
            ("fleet_processes", "Processes that share the limits"),
            [],
            [([], fleet.members as f64)],
        )?;
    }
    if let Some(stats) = super::queue_stats(shared).await {
        scrape.add(
            ("job_store_failing", "1 if the job store gave no answer"),
            [],
            [([], stats.is_err().into())],
        )?;
        stats.iter().try_for_each(|stats| scrape.add_jobs(stats))?;
    }
    scrape.0.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&scrape.0)
}

pub(super) async fn show(State(shared): State<Arc<Shared>>) -> Response {
    match scrape(&shared).await {
        Ok(text) => ([(CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
