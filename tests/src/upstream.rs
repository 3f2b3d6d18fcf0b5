//! A scripted upstream that records what reaches it, and when.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::request::Parts;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower::{Service, ServiceExt};
use tower_leeway::{BoxError, Error, Reason};

/// What the upstream does with one call.
#[derive(Clone, Default)]
pub struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    delay: Duration,
    frames: Vec<(Duration, Result<Bytes, &'static str>)>,
    error: Option<std::io::ErrorKind>,
}

pub fn status(status: u16) -> Reply {
    Reply { status, ..Reply::default() }
}

pub fn io_error(kind: std::io::ErrorKind) -> Reply {
    Reply { error: Some(kind), ..Reply::default() }
}

impl Reply {
    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn body(self, data: impl Into<Bytes>) -> Self {
        self.frame(Duration::ZERO, data)
    }

    pub fn frame(mut self, delay: Duration, data: impl Into<Bytes>) -> Self {
        self.frames.push((delay, Ok(data.into())));
        self
    }

    pub fn breaking(mut self) -> Self {
        self.frames.push((Duration::ZERO, Err("the connection broke")));
        self
    }
}

#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

type Script = dyn Fn(usize, &Parts) -> Reply + Send + Sync;

struct Shared {
    script: Box<Script>,
    started: Instant,
    seen: Mutex<Vec<(f64, Parts)>>,
    /// Calls open now, and the most ever.
    open: Mutex<(usize, usize)>,
}

struct OpenCall(Upstream);

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.0.0.open.lock().0 -= 1;
    }
}

impl Upstream {
    /// Answers by the number of calls that came before, and the request.
    pub fn new(script: impl Fn(usize, &Parts) -> Reply + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared {
            script: Box::new(script),
            started: Instant::now(),
            seen: Mutex::default(),
            open: Mutex::default(),
        }))
    }

    /// Gives these replies in turn, and the last one ever after.
    pub fn replying(replies: impl Into<Vec<Reply>>) -> Self {
        let replies = replies.into();
        Self::new(move |count, _| replies[count.min(replies.len() - 1)].clone())
    }

    pub fn ok() -> Self {
        Self::replying([status(200)])
    }

    /// The seconds from its making to each call.
    pub fn times(&self) -> Vec<f64> {
        self.0.seen.lock().iter().map(|(time, _)| *time).collect()
    }

    pub fn requests(&self) -> Vec<Parts> {
        self.0.seen.lock().iter().map(|(_, parts)| parts.clone()).collect()
    }

    /// The path of each call, without its slash.
    pub fn names(&self) -> Vec<String> {
        self.requests().iter().map(|parts| parts.uri.path()[1..].to_owned()).collect()
    }

    pub fn calls(&self) -> usize {
        self.0.seen.lock().len()
    }

    pub fn open(&self) -> usize {
        self.0.open.lock().0
    }

    pub fn most_open(&self) -> usize {
        self.0.open.lock().1
    }

    pub fn elapsed(&self) -> f64 {
        self.0.started.elapsed().as_secs_f64()
    }
}

async fn pause(delay: Duration) {
    if !delay.is_zero() {
        sleep(delay).await;
    }
}

impl<B> Service<Request<B>> for Upstream {
    type Response = Response<UnsyncBoxBody<Bytes, std::io::Error>>;
    type Error = std::io::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Self::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let parts = request.into_parts().0;
        {
            let (now, most) = &mut *self.0.open.lock();
            *now += 1;
            *most = (*most).max(*now);
        }
        let open = OpenCall(self.clone());
        let reply = (self.0.script)(self.calls(), &parts);
        self.0.seen.lock().push((self.elapsed(), parts));
        Box::pin(async move {
            pause(reply.delay).await;
            if let Some(kind) = reply.error {
                return Err(kind.into());
            }
            let frames =
                stream::unfold((reply.frames.into_iter(), open), |(mut frames, open)| async move {
                    let (delay, frame) = frames.next()?;
                    pause(delay).await;
                    Some((frame.map(Frame::data).map_err(std::io::Error::other), (frames, open)))
                });
            let response = reply
                .headers
                .into_iter()
                .fold(Response::builder(), |it, (name, value)| it.header(name, value));
            Ok(response
                .status(reply.status)
                .body(StreamBody::new(frames.fuse()).boxed_unsync())
                .unwrap())
        })
    }
}

pub fn get(name: &str) -> Request<String> {
    Request::get(format!("/{name}")).body(String::new()).unwrap()
}

pub fn post(name: &str, body: &str) -> Request<String> {
    Request::post(format!("/{name}")).body(body.to_owned()).unwrap()
}

/// Adds an extension to a request.
pub trait Mark {
    fn with(self, mark: impl Clone + Send + Sync + 'static) -> Self;
}

impl<B> Mark for Request<B> {
    fn with(mut self, mark: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions_mut().insert(mark);
        self
    }
}

/// Makes a call, and reads its body to the end.
pub async fn send<S, Req, B>(service: &S, request: Req) -> Result<Response<Bytes>, Error>
where
    S: Service<Req, Response = Response<B>, Error: Into<BoxError>> + Clone,
    B: http_body::Body<Error: Into<BoxError>>,
{
    let (parts, body) =
        service.clone().oneshot(request).await.map_err(Error::not_sent)?.into_parts();
    Ok(Response::from_parts(parts, body.collect().await.map_err(Error::not_sent)?.to_bytes()))
}

/// Makes calls at one instant, in this order.
pub async fn send_together<S, Req, B>(
    service: &S,
    requests: impl IntoIterator<Item = Req>,
) -> Vec<Result<Response<Bytes>, Error>>
where
    S: Service<Req, Response = Response<B>, Error: Into<BoxError>> + Clone,
    B: http_body::Body<Error: Into<BoxError>>,
{
    futures_util::future::join_all(requests.into_iter().map(|request| send(service, request))).await
}

pub fn reason<T>(result: &Result<T, Error>) -> Option<Reason> {
    Some(result.as_ref().err()?.refusal()?.reason)
}
