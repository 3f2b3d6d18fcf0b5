//! The calls, and the services that answer them.

use std::future::{Ready, ready};
use std::hint::black_box;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Request, Response, Uri};
use http_body_util::{Empty, Full};
use tower::Service;

pub type Chat = Request<Full<Bytes>>;
pub type Answer = Response<Empty<Bytes>>;

pub fn bare() -> Request<()> {
    Request::new(())
}

pub fn real() -> Request<Full<Bytes>> {
    const HEADERS: [(HeaderName, HeaderValue); 6] = [
        header("authorization", "Bearer sk-0123456789abcdefghijklmnopqrstuvwxyz0123456789"),
        header("content-type", "application/json"),
        header("accept", "application/json"),
        header("user-agent", "benchmark/1.0"),
        header("accept-encoding", "gzip"),
        header("x-request-id", "0123456789abcdef"),
    ];
    let mut request = Request::new(Full::new(Bytes::from_static(&[b'x'; 1_000])));
    *request.method_mut() = Method::POST;
    *request.uri_mut() = Uri::from_static("https://api.example.com/v1/chat/completions");
    request.headers_mut().extend(HEADERS);
    request
}

const fn header(name: &'static str, value: &'static str) -> (HeaderName, HeaderValue) {
    (HeaderName::from_static(name), HeaderValue::from_static(value))
}

#[derive(Clone)]
pub struct Instant;

impl<B> Service<Request<B>> for Instant {
    type Response = Answer;
    type Error = !;
    type Future = Ready<Result<Answer, !>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        black_box(&request);
        ready(Ok(Response::new(Empty::new())))
    }
}

#[derive(Clone)]
pub struct PendingOnce;

pub struct Answering {
    was_polled: bool,
}

impl<B> Service<Request<B>> for PendingOnce {
    type Response = Answer;
    type Error = !;
    type Future = Answering;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Answering {
        black_box(&request);
        Answering { was_polled: false }
    }
}

impl Future for Answering {
    type Output = Result<Answer, !>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if std::mem::replace(&mut self.was_polled, true) {
            return Poll::Ready(Ok(Response::new(Empty::new())));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

/// A chat call of 1 KB, with the headers of [`real`].
pub fn chat() -> Chat {
    static BODY: LazyLock<String> = LazyLock::new(|| tower_leeway_sim::chat_body(240, 60));
    real().map(|_| Full::new(Bytes::from_static(BODY.as_bytes())))
}

/// Gives an answer six budget headers, and a body with its usage.
pub fn with_budgets(answer: Answer) -> Response<Full<Bytes>> {
    const BODY: &[u8] = br#"{"choices":[{"finish_reason":"stop"}],"usage":{"prompt_tokens":240,"completion_tokens":60}}"#;
    let mut answer = answer.map(|_| Full::new(Bytes::from_static(BODY)));
    answer.headers_mut().extend([
        header("x-ratelimit-limit-requests", "1000000000"),
        header("x-ratelimit-remaining-requests", "999999999"),
        header("x-ratelimit-reset-requests", "1ms"),
        header("x-ratelimit-limit-tokens", "900000000000000"),
        header("x-ratelimit-remaining-tokens", "899999999990000"),
        header("x-ratelimit-reset-tokens", "1ms"),
    ]);
    answer
}
