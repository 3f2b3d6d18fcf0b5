//! Passes a call on.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use http_body::{Frame, SizeHint};
use http_body_util::Either;
use hyper::body::Incoming;
use pin_project_lite::pin_project;
use serde::Deserialize;
use serde_json::json;
use tower::{Layer, Service, service_fn};
use tower_leeway::router::{self, FallbackLayer, Router};
use tower_leeway::{BoxError, Error};

use crate::gateway::{Client, Shared};
use crate::headers;
use crate::problem::{Problem, Shape};
use crate::tab::Tab;

pin_project! {
    /// The fields drop in this order, so the last attempt is on the bill when the tab closes.
    struct Billed<B> {
        #[pin]
        body: B,
        tab: Tab,
    }
}

impl<B: http_body::Body> http_body::Body for Billed<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        self.project().body.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn billed<B>(mut response: Response<B>, mut tab: Tab) -> Response
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    tab.answered(response.status(), Some(response.headers()));
    headers::outbound(&mut response);
    response.map(|body| Body::new(Billed { body, tab }))
}

/// An upstream would resolve these, and so leave the channel's base path or the model that we priced.
pub(crate) fn has_dot_segment(path: &str) -> bool {
    if !path.contains(['.', '%']) {
        return false;
    }
    let escapes = [("%2e", "."), ("%2f", "/"), ("%5c", "/")];
    let plain =
        escapes.iter().fold(path.to_ascii_lowercase(), |it, (from, to)| it.replace(from, to));
    plain.split(['/', '\\', ';']).any(|part| matches!(part, "." | ".."))
}

pub(crate) fn is_streamed(request: &Request<Bytes>) -> bool {
    #[derive(Deserialize)]
    struct Asked {
        stream: bool,
    }
    request.uri().path().contains(":stream")
        || serde_json::from_slice(request.body()).is_ok_and(|it: Asked| it.stream)
}

/// An answer with text, all at once, is the only kind that a fallback can pass for.
fn suits_fallback(request: &Request<Bytes>) -> bool {
    let action = request.uri().path().rsplit(['/', ':']).next().unwrap_or_default();
    !action.to_ascii_lowercase().contains("embed") && !is_streamed(request)
}

pub(crate) async fn forward<B>(shared: Arc<Shared>, request: Request<B>) -> Response
where
    B: http_body::Body<Data = Bytes>,
{
    let shape = Shape::of(&request);
    pass_on(&shared, request).await.unwrap_or_else(|problem| problem.respond(shape))
}

async fn pass_on<B>(shared: &Arc<Shared>, mut request: Request<B>) -> Result<Response, Problem>
where
    B: http_body::Body<Data = Bytes>,
{
    let tenant = shared.caller(&request)?;
    if request.method() == Method::CONNECT || has_dot_segment(request.uri().path()) {
        return Err(Problem::invalid("CONNECT, and paths with . or .., are not passed on"));
    }
    if request.method() == Method::GET
        && request.uri().path() == "/v1/models"
        && let Some(list) = list_models(shared)
    {
        return Ok(list);
    }
    headers::inbound(&mut request)?;
    let (parts, body) = request.into_parts();
    let (body, _held) = shared.intake.read(body).await?;
    let mut request = Request::from_parts(parts, body);

    let mut tab = Tab::new(shared.clone(), tenant);
    let cost = tab.mark(&mut request);
    let problem = match tab.charge(cost.unwrap_or_default()).await {
        Err(refused) => refused,
        Ok(()) => {
            let canned = shared.policy.load().fallback.clone();
            let sent = match canned.filter(|_| cost.is_some() && suits_fallback(&request)) {
                None => shared.router.send(request).await.map(|it| it.map(Either::Left)),
                Some(canned) => with_fallback(shared.router.clone(), canned, request).await,
            };
            match sent {
                Ok(response) => return Ok(billed(response, tab)),
                Err(error) => error,
            }
        }
    };
    let problem = Problem::from(problem);
    tab.answered(problem.status, None);
    Err(problem)
}

type Answer = Response<Either<router::Body<Incoming>, Body>>;

fn with_fallback(
    router: Router<Client>,
    canned: Bytes,
    request: Request<Bytes>,
) -> Pin<Box<dyn Future<Output = Result<Answer, Error>> + Send>> {
    let answer = service_fn(move |_| {
        let response = ([(CONTENT_TYPE, "application/json")], canned.clone()).into_response();
        std::future::ready(Ok::<_, !>(response))
    });
    // A function is always ready.
    FallbackLayer::new(answer).layer(service_fn(move |call| router.send(call))).call(request)
}

/// With the fields of both OpenAI's list and Anthropic's. Where the settings name no model, the
/// upstream is asked.
fn list_models(shared: &Shared) -> Option<Response> {
    let names = Some(shared.router.models()).filter(|names| !names.is_empty())?;
    let describe = |name: &Arc<str>| {
        json!({"id": **name, "object": "model", "created": 0, "owned_by": "leeway",
            "type": "model", "display_name": **name, "created_at": "1970-01-01T00:00:00Z"})
    };
    let data: Vec<_> = names.iter().map(describe).collect();
    Some(axum::Json(json!({"object": "list", "data": data, "has_more": false})).into_response())
}
