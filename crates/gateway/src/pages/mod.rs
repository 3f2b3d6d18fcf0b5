//! The gateway's own pages, under `/_leeway/`.

mod chart;
mod dashboard;
mod jobs;
mod metrics;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use serde_json::json;
use tokio::time::timeout;
use tower_http::set_header::SetResponseHeaderLayer;
use tower_leeway::circuit_breaker::BreakerState;
use tower_leeway::jobs::{QueueError, QueueStats};
use tower_leeway::redis::{Fleet, FleetState};
use tower_leeway::router::ChannelState;

use crate::gateway::Shared;
use crate::jobs::routes;
use crate::problem::Problem;

const NOTHING_FROM_OUTSIDE: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";

pub(crate) fn owns(shared: &Shared, path: &str) -> bool {
    (shared.jobs.is_some() && routes::owns(path))
        || path
            .strip_prefix("/_leeway")
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    let set =
        |name, value| SetResponseHeaderLayer::overriding(name, HeaderValue::from_static(value));
    let of_jobs =
        shared.jobs.as_ref().map(|jobs| routes::router(shared.clone(), jobs.queue.clone()));
    Router::new()
        .route("/_leeway", get(async || Redirect::permanent("/_leeway/")))
        .route("/_leeway/", get(dashboard::show))
        .route("/_leeway/dashboard", get(dashboard::show))
        .route("/_leeway/health", get(health))
        .route("/_leeway/metrics", get(metrics::show))
        .layer(from_fn_with_state(shared.clone(), only_admins))
        .with_state(shared)
        .merge(of_jobs.unwrap_or_default())
        .fallback(async || {
            Problem::new(StatusCode::NOT_FOUND, "not_found", "there is no such page")
        })
        .layer((
            set(CONTENT_SECURITY_POLICY, NOTHING_FROM_OUTSIDE),
            set(X_CONTENT_TYPE_OPTIONS, "nosniff"),
            set(CACHE_CONTROL, "no-store"),
        ))
}

async fn only_admins(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    shared.check_admin(&request)?;
    Ok(next.run(request).await)
}

fn condition(channel: &ChannelState) -> &'static str {
    match channel.breaker() {
        _ if channel.is_out() => "out",
        BreakerState::Closed => "ok",
        BreakerState::HalfOpen => "probing",
        BreakerState::Open => "failing",
    }
}

/// `None` if there is no queue. A store that hangs must not hang the pages that say so.
async fn queue_stats(shared: &Shared) -> Option<Result<QueueStats, QueueError>> {
    let stats = timeout(Duration::from_secs(1), shared.jobs.as_ref()?.queue.stats()).await;
    Some(stats.unwrap_or_else(|_| Err(QueueError::Store("no answer within a second".into()))))
}

/// What an operator should know of.
fn alerts(shared: &Shared, jobs: Option<&Result<QueueStats, QueueError>>) -> Vec<String> {
    let troubled =
        shared.router.channels().into_iter().filter(|channel| condition(channel) != "ok");
    let mut alerts: Vec<_> =
        troubled.map(|it| format!("channel {} is {}", it.name, condition(&it))).collect();
    let lost = shared.usage_log.as_ref().map(|log| log.lost()).filter(|lost| *lost > 0);
    alerts.extend(lost.map(|lost| format!("{lost} lines could not be written to the usage log")));
    if shared.fleet.as_ref().is_some_and(|fleet| fleet.state().is_away) {
        alerts.push("Redis is away, so limits are not being shared".to_owned());
    }
    match jobs {
        Some(Ok(stats)) if stats.is_out_of_memory => {
            alerts.push("the job store is out of memory".to_owned())
        }
        Some(Ok(stats)) if stats.alert => {
            alerts.push(format!("there are {} dead letters", stats.dead))
        }
        Some(Err(error)) => alerts.push(format!("the job store is failing: {error}")),
        _ => {}
    }
    alerts
}

/// It answers 200 whenever the gateway is up, since restarting it would cure no alert.
async fn health(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    let describe = |channel: &ChannelState| {
        let state = channel.gate.state();
        json!({"name": *channel.name, "state": condition(channel), "waiting": state.waiting, "in_flight": state.in_flight})
    };
    let channels: Vec<_> = shared.router.channels().iter().map(describe).collect();
    let jobs = queue_stats(&shared).await;
    let alerts = alerts(&shared, jobs.as_ref());
    let status = if alerts.is_empty() { "ok" } else { "degraded" };
    let mut health = json!({"status": status, "alerts": alerts, "waiting": shared.router.waiting(), "channels": channels});
    if let Some(FleetState { is_away, members, .. }) = shared.fleet.as_ref().map(Fleet::state) {
        health["redis"] =
            json!({"state": if is_away { "away" } else { "ok" }, "processes": members});
    }
    if let Some(Ok(stats)) = jobs {
        health["jobs"] = json!(stats);
    }
    Json(health)
}
