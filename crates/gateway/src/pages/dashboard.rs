//! One page with no script, which reloads itself.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::response::Html;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde::Deserialize;
use tower_leeway::Percentiles;
use tower_leeway::router::ChannelState;

use super::{alerts, chart, condition, jobs, queue_stats};
use crate::gateway::Shared;
use crate::monitor::now;
use crate::series::SPANS;

#[derive(Deserialize)]
pub(super) struct View {
    span: Option<usize>,
    #[serde(default)]
    paused: bool,
}

pub(super) async fn show(
    State(shared): State<Arc<Shared>>,
    Query(view): Query<View>,
) -> Html<String> {
    let stats = queue_stats(&shared).await;
    let (alerts, channels) = (alerts(&shared, stats.as_ref()), shared.router.channels());
    let jobs = match (&shared.jobs, &stats) {
        (Some(it), Some(Ok(stats))) => jobs::card(&it.queue, stats).await,
        _ => Markup::default(),
    };
    // By default, the shortest span that holds all there is.
    let age = now().saturating_sub(shared.started);
    let holds_all = SPANS.iter().position(|(_, count, step)| count * step >= age);
    let span = view.span.or(holds_all).unwrap_or(usize::MAX).min(SPANS.len() - 1);
    let link = |span: usize, paused: bool| format!("?span={span}&paused={paused}");
    let waiting: usize = channels.iter().map(|it| it.gate.state().waiting).sum();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            @if !view.paused { meta http-equiv="refresh" content="3"; }
            title { "leeway" }
            link rel="icon" href="data:,";
            style { (PreEscaped(include_str!("dashboard.css"))) }
            header {
                h1 { "leeway" }
                nav {
                    @for (index, (name, ..)) in SPANS.iter().enumerate() {
                        a href=(link(index, view.paused)) aria-current=(index == span) { "Last " (name) }
                    }
                    a href=(link(span, !view.paused)) { @if view.paused { "Resume" } @else { "Pause" } }
                }
            }
            @for alert in &alerts { p.alert role="alert" { (alert) } }
            dl.totals {
                (figure("Waiting", waiting + shared.router.waiting()))
                (figure("In flight", shared.router.in_flight()))
                (figure("Spend", format_args!("{:.4}", shared.router.spent().to_f64())))
            }
            main { @for channel in &channels { (card(&shared, channel, span)) } (jobs) }
        }
    };
    Html(page.into_string())
}

pub(super) fn figure(name: &str, value: impl std::fmt::Display) -> Markup {
    html! { div { dt { (name) } dd { (value.to_string()) } } }
}

fn card(shared: &Shared, channel: &ChannelState, span: usize) -> Markup {
    let (monitor, state, totals) =
        (shared.monitors.of(&channel.name), channel.gate.state(), channel.totals);
    let (stats, points) =
        (monitor.stats.snapshot(), monitor.history.lock().series.points(span, now()));
    let spend = totals.cost.map_or("–".to_owned(), |cost| format!("{:.4}", cost.to_f64()));
    html! {
        section.channel {
            h2 { (&*channel.name) span class=(condition(channel)) { (condition(channel)) } }
            @if let Some(svg) = chart::draw(&points, span, now()).filter(|_| !points.is_empty()) {
                figure role="img" aria-label="Budget left and 429s over time" { (PreEscaped(svg)) }
                p.legend { span.requests { "Requests left" } span.tokens { "Tokens left" } span.throttled { "429s" } }
            } @else if totals.attempts == 0 {
                p.empty { "No calls yet. Point an SDK at this gateway, and its budgets will be drawn here." }
            } @else {
                p.empty { "No budgets were reported, and no 429s came, in this time." }
            }
            dl {
                (figure("In line", state.waiting))
                (figure("In flight", state.in_flight))
                (figure("Breaker", channel.breaker().as_str().replace('_', "-")))
                (figure("Calls", totals.attempts))
                (figure("429s", stats.throttled))
                (figure("Spend", spend))
            }
            table {
                tr { th { "Since start" } th { "p50" } th { "p95" } th { "p99" } }
                (row("Wait", stats.wait, stats.waited))
                (row("Latency", stats.latency, stats.succeeded))
            }
        }
    }
}

fn row(name: &str, Percentiles { p50, p95, p99, .. }: Percentiles, samples: u64) -> Markup {
    let brief = |time: Duration| match time.as_secs() {
        _ if samples == 0 => "–".to_owned(),
        0 => format!("{} ms", time.as_millis()),
        _ => format!("{:.1} s", time.as_secs_f64()),
    };
    html! { tr { th { (name) } @for time in [p50, p95, p99] { td { (brief(time)) } } } }
}
