//! The gateway's own pages, under `/_leeway/`.

mod chart;
mod dashboard;
mod metrics;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use serde_json::json;
use tower_http::set_header::SetResponseHeaderLayer;
use tower_leeway::circuit_breaker::BreakerState;
use tower_leeway::router::ChannelState;

use crate::gateway::Shared;
use crate::problem::Problem;

const NOTHING_FROM_OUTSIDE: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";

pub(crate) fn owns(path: &str) -> bool {
    path.strip_prefix("/_leeway").is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    let set =
        |name, value| SetResponseHeaderLayer::overriding(name, HeaderValue::from_static(value));
    Router::new()
        .route("/_leeway", get(async || Redirect::permanent("/_leeway/")))
        .route("/_leeway/", get(dashboard::show))
        .route("/_leeway/dashboard", get(dashboard::show))
        .route("/_leeway/health", get(health))
        .route("/_leeway/metrics", get(metrics::show))
        .layer(from_fn_with_state(shared.clone(), only_admins))
        .fallback(async || {
            Problem::new(StatusCode::NOT_FOUND, "not_found", "there is no such page")
        })
        .layer((
            set(CONTENT_SECURITY_POLICY, NOTHING_FROM_OUTSIDE),
            set(X_CONTENT_TYPE_OPTIONS, "nosniff"),
            set(CACHE_CONTROL, "no-store"),
        ))
        .with_state(shared)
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

/// What an operator should know of.
async fn alerts(shared: &Shared) -> Vec<String> {
    let troubled =
        shared.router.channels().into_iter().filter(|channel| condition(channel) != "ok");
    let mut alerts: Vec<_> =
        troubled.map(|it| format!("channel {} is {}", it.name, condition(&it))).collect();
    let lost = shared.usage_log.as_ref().map(|log| log.lost()).filter(|lost| *lost > 0);
    alerts.extend(lost.map(|lost| format!("{lost} lines could not be written to the usage log")));
    alerts
}

/// It answers 200 whenever the gateway is up, since restarting it would cure no alert.
async fn health(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    let describe = |channel: &ChannelState| {
        let state = channel.gate.state();
        json!({"name": *channel.name, "state": condition(channel), "waiting": state.waiting, "in_flight": state.in_flight})
    };
    let channels: Vec<_> = shared.router.channels().iter().map(describe).collect();
    let alerts = alerts(&shared).await;
    let status = if alerts.is_empty() { "ok" } else { "degraded" };
    Json(
        json!({"status": status, "alerts": alerts, "waiting": shared.router.waiting(), "channels": channels}),
    )
}
