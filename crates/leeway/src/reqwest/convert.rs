//! Between reqwest's types and `http`'s, losing nothing on the way.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Extensions, HeaderValue};
use http_body::Frame;
use parking_lot::Mutex;
use reqwest::{ResponseBuilderExt, Url};
use tower_leeway_core::{BoxError, Error, Failure, Outcome, Repeat, Verdict};

/// A reqwest body that the layers can copy.
///
/// They see the bytes of one that is in memory. A stream looks empty to them, and only the first
/// attempt gets it.
#[derive(Clone, Debug)]
pub struct RequestBody(Content);

#[derive(Clone, Debug)]
enum Content {
    None,
    InMemory(Bytes),
    Stream(Arc<Mutex<Option<reqwest::Body>>>),
}

impl http_body::Body for RequestBody {
    type Data = Bytes;
    type Error = !;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Poll::Ready(match &mut self.0 {
            Content::InMemory(bytes) if !bytes.is_empty() => {
                Some(Ok(Frame::data(std::mem::take(bytes))))
            }
            _ => None,
        })
    }
}

/// The bytes of a body that is in memory, without copying them.
fn take_bytes(mut body: reqwest::Body) -> Bytes {
    let mut cx = Context::from_waker(std::task::Waker::noop());
    match http_body::Body::poll_frame(Pin::new(&mut body), &mut cx) {
        Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
        _ => Bytes::new(),
    }
}

fn unusable(error: reqwest::Error) -> Error {
    Error::judged(error.without_url(), |_| Verdict::CallerFault.into())
}

pub(super) fn to_http_request(
    mut request: reqwest::Request,
    marks: Extensions,
) -> Result<http::Request<RequestBody>, Error> {
    let content = match request.body_mut().take() {
        None => Content::None,
        Some(body) if body.as_bytes().is_some() => Content::InMemory(take_bytes(body)),
        Some(body) => Content::Stream(Arc::new(Mutex::new(Some(body)))),
    };
    let mut request = http::Request::<reqwest::Body>::try_from(request).map_err(unusable)?;
    request.extensions_mut().extend(marks);
    if matches!(content, Content::Stream(_)) {
        request.extensions_mut().insert(Repeat::Never);
    }
    Ok(request.map(|_| RequestBody(content)))
}

pub(super) fn from_http_request(
    request: http::Request<RequestBody>,
) -> Result<reqwest::Request, Error> {
    let (parts, RequestBody(content)) = request.into_parts();
    let mut request = reqwest::Request::try_from(http::Request::from_parts(parts, Bytes::new()))
        .map_err(unusable)?;
    *request.body_mut() = match content {
        Content::None => None,
        Content::InMemory(bytes) => Some(bytes.into()),
        Content::Stream(stream) => Some(stream.lock().take().ok_or_else(|| {
            Error::judged("a streamed body cannot be sent twice", |_| Verdict::CallerFault.into())
        })?),
    };
    Ok(request)
}

/// Where a request went, if it could take effect there.
pub(super) fn first_hop(request: &reqwest::Request) -> Option<Url> {
    (!request.method().is_idempotent()).then(|| without_fragment(request.url()))
}

fn without_fragment(url: &Url) -> Url {
    let mut url = url.clone();
    url.set_fragment(None);
    url
}

pub(super) fn to_http_response(
    mut response: reqwest::Response,
    first_hop: Option<Url>,
) -> http::Response<reqwest::Body> {
    // reqwest has followed a redirect, so the call may have run whatever the last answer says.
    if !response.status().is_success()
        && first_hop.is_some_and(|url| url != without_fragment(response.url()))
    {
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    }
    // The URL survives the way back only in an extension that reqwest's builder alone can make.
    let with_url = http::Response::builder().url(response.url().clone());
    let mut response = http::Response::from(response);
    response.extensions_mut().extend(with_url.extensions_ref().cloned().unwrap_or_default());
    response
}

pub(super) fn from_http_response<B>(response: http::Response<B>) -> reqwest::Response
where
    B: http_body::Body<Data: Into<Bytes>, Error: Into<BoxError>> + Send + Sync + 'static,
{
    response.map(reqwest::Body::wrap).into()
}

pub(super) fn judge_error(error: BoxError) -> Error {
    // A URL's query can hold a key, which must stay out of errors.
    let error = error
        .downcast::<reqwest::Error>()
        .map_or_else(|other| other, |error| error.without_url().into());
    Error::judged(error, |error| {
        Outcome::new(match error.downcast_ref::<reqwest::Error>() {
            Some(error) if error.is_connect() => Verdict::Failed(Failure::NotSent),
            Some(error) if error.is_builder() || error.is_redirect() => Verdict::CallerFault,
            _ => Verdict::Failed(Failure::MayHaveRun),
        })
    })
}
