//! `POST /enqueue` and `GET /status/{id}`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use tower_leeway::Error;
use tower_leeway::jobs::{NewJob, Queue, QueueError, Status};

use super::order::Order;
use crate::gateway::Shared;
use crate::headers::duration;
use crate::problem::Problem;
use crate::tenant::Tenant;

const LONGEST_WAIT: Duration = Duration::from_secs(300);

type Context = State<(Arc<Shared>, Queue)>;

pub(crate) fn owns(path: &str) -> bool {
    path == "/enqueue" || path.starts_with("/status/")
}

pub(crate) fn router(shared: Arc<Shared>, queue: Queue) -> Router {
    Router::new()
        .route("/enqueue", post(enqueue))
        .route("/status/{*id}", get(status))
        .with_state((shared, queue))
}

/// A job's id in the queue, which no other tenant's can equal.
fn scoped(tenant: Option<&Tenant>, id: &str) -> String {
    let parts = tenant.map(|tenant| &*tenant.settings.name).into_iter().chain([id]);
    Vec::from_iter(parts.map(|part| part.replace('%', "%25").replace('/', "%2F"))).join("/")
}

impl From<QueueError> for Problem {
    fn from(error: QueueError) -> Self {
        let message = error.to_string();
        match error {
            QueueError::Conflict => Self::new(StatusCode::CONFLICT, "conflict", message),
            QueueError::TooLarge(_) => {
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
            }
            QueueError::Invalid(_) => Self::invalid(message),
            QueueError::Full | QueueError::TooManyDead => Self::overloaded("queue_full", message),
            // Its message names our files and hosts.
            _ => Self::overloaded(
                "store_away",
                "the job store is failing, so the job may or may not be stored",
            ),
        }
    }
}

async fn enqueue(State((shared, queue)): Context, request: Request) -> Result<Response, Problem> {
    let tenant = shared.caller(&request)?;
    let (body, _held) = shared.intake.read(request.into_body()).await?;
    let Order { id, priority, time_to_live, mut call } = Order::read(&body)?;
    let request = call.request().map_err(|error| Problem::invalid(error.to_string()))?;
    let quotes = shared.router.quote(&request).map_err(Error::from)?;
    let id = id.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
    let (cost, scoped) =
        (quotes.first().map_or_default(|it| it.cost), scoped(tenant.as_deref(), &id));
    let permit = match &tenant {
        None => None,
        Some(tenant) => match tenant.charge(cost).await {
            Ok(permit) => Some(permit),
            // Repeating a job that is stored costs nothing.
            Err(_) if queue.status(&scoped).await?.is_some() => None,
            Err(refused) => return Err(refused.into()),
        },
    };

    call.tenant = tenant.as_ref().map(|tenant| tenant.settings.name.to_string());
    let priority = tenant.as_ref().map_or(priority, |tenant| tenant.allowed(priority));
    let job = NewJob::new(&call)?.id(scoped).priority(priority);
    drop((body, request, call));
    let accepted = queue.enqueue(time_to_live.into_iter().fold(job, NewJob::time_to_live)).await;
    if let Some(permit) = permit.filter(|_| !accepted.as_ref().is_ok_and(|it| it.is_new)) {
        permit.refund();
    }
    accepted?;
    Ok((StatusCode::ACCEPTED, Json(json!({"request_id": id}))).into_response())
}

#[derive(Deserialize)]
struct Waiting {
    wait: Option<String>,
}

#[derive(Serialize)]
struct Standing<'a> {
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    response: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<serde_json::Value>,
}

async fn status(
    State((shared, queue)): Context,
    Path(id): Path<String>,
    Query(asked): Query<Waiting>,
    request: Request,
) -> Result<Response, Problem> {
    let id = scoped(shared.caller(&request)?.as_deref(), &id);
    let wait = asked.wait.map_or(Some(Duration::ZERO), |wait| duration(&wait));
    let wait = wait.ok_or_else(|| Problem::invalid("`wait` must be a duration such as 10s"))?;
    let status =
        match shared.stopping.run_until_cancelled(queue.wait(&id, wait.min(LONGEST_WAIT))).await {
            Some(status) => status,
            None => queue.status(&id).await,
        };
    let missing = || {
        Problem::new(
            StatusCode::NOT_FOUND,
            "not_found",
            "there is no such job, or its result is no longer kept",
        )
    };
    let status = status?.ok_or_else(missing)?;
    let (response, error) = match &status {
        Status::Completed(response) => (Some(&**response), None),
        Status::Failed(error) => {
            (None, Some(json!({"code": error.kind, "message": error.message})))
        }
        Status::Queued | Status::Processing => (None, None),
    };
    Ok(Json(Standing { status: status.as_str(), response, error }).into_response())
}
