use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use http::{Method, Request, Response};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_leeway_core::Repeat;
use tower_leeway_http::{Model, Settlement};
use tower_service::Service;

use crate::body::{Meter, reader};
use crate::history::History;
use crate::{Body, Estimate, Receipt, Settled, Tokenizer};

/// Marks each call with its `Model`, `Cost` and `Repeat`, unless it has them already, and settles
/// the cost when the answer ends.
///
/// The request's body must be in memory, in a type that is `Clone`, such as `String` or
/// `Full<Bytes>`.
#[derive(Clone, Default)]
pub struct LlmLayer {
    tokenizer: Option<Arc<dyn Tokenizer>>,
    history: Arc<History>,
    fails_cut_answers: bool,
}

impl LlmLayer {
    /// Counts text with an exact tokenizer.
    #[must_use]
    pub fn tokenizer(self, tokenizer: impl Tokenizer) -> Self {
        Self { tokenizer: Some(Arc::new(tokenizer)), ..self }
    }

    /// Ends a body that was cut short with a [`CutShort`](crate::CutShort) error. Without this
    /// the body is left as it came, and only the breaker and the [`Receipt`](crate::Receipt) hear.
    #[must_use]
    pub fn fail_cut_answers(self) -> Self {
        Self { fails_cut_answers: true, ..self }
    }

    /// Estimates a call without making it.
    pub fn estimate(&self, path: &str, body: &[u8]) -> Estimate {
        crate::estimate::estimate(path, body, self.tokenizer.as_deref(), &self.history)
    }

    /// Reads along the successful answer to an estimated call, and calls `on_end` once, when its
    /// body ends or is dropped. This is for services that settle calls themselves, such as a router.
    pub fn meter<B: http_body::Body>(
        &self,
        estimate: &Estimate,
        response: Response<B>,
        on_end: impl FnOnce(Settled) + Send + Sync + 'static,
    ) -> Response<Body<B>> {
        let meter = Meter {
            on_end: Some(Box::new(on_end)),
            history: self.history.clone(),
            conversation: estimate.conversation,
            fails_cut_answers: self.fails_cut_answers,
            reader: estimate.cost.and_then(|_| reader(response.headers())),
        };
        response.map(|body| Body::metered(body, meter))
    }

    fn mark<B: http_body::Body + Clone>(&self, request: &mut Request<B>) -> Option<Marked> {
        let body =
            (request.method() == Method::POST).then(|| bytes_at_hand(request.body().clone()))?;
        let mut estimate = self.estimate(request.uri().path(), &body);
        let marks = request.extensions_mut();
        if let Some(model) = estimate.model.take() {
            marks.get_or_insert_with(|| Model::new(model));
        }
        marks.get_or_insert(estimate.cost?);
        if estimate.is_stateless {
            marks.get_or_insert(Repeat::Stateless);
        }
        let settlement = Settlement::default();
        marks.insert(settlement.clone());
        Some(Marked { layer: self.clone(), estimate, ending: Ending(settlement) })
    }
}

struct Marked {
    layer: LlmLayer,
    estimate: Estimate,
    ending: Ending,
}

/// Ends the call when dropped, since a copy of the request may outlive it.
struct Ending(Settlement);

impl Ending {
    fn finish(self, Settled { verdict, usage }: Settled) {
        self.0.finish(Some(verdict), usage);
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.finish(None, None);
    }
}

/// The first frame, which for a body in memory is all of it.
fn bytes_at_hand(body: impl http_body::Body) -> Bytes {
    match pin!(body).poll_frame(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(frame))) => frame
            .into_data()
            .map(|mut data| data.copy_to_bytes(data.remaining()))
            .unwrap_or_default(),
        _ => Bytes::new(),
    }
}

impl fmt::Debug for LlmLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LlmLayer")
            .field("fails_cut_answers", &self.fails_cut_answers)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for LlmLayer {
    type Service = Llm<S>;

    fn layer(&self, inner: S) -> Llm<S> {
        Llm { inner, layer: self.clone() }
    }
}

/// The service that [`LlmLayer`] makes.
#[derive(Clone, Debug)]
pub struct Llm<S> {
    inner: S,
    layer: LlmLayer,
}

impl<S> Llm<S> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Unwraps the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for Llm<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
    ReqBody: http_body::Body + Clone,
    ResBody: http_body::Body,
{
    type Response = Response<Body<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        let marked = self.layer.mark(&mut request);
        ResponseFuture { inner: self.inner.call(request), marked }
    }
}

pin_project! {
    /// The future of [`Llm`].
    pub struct ResponseFuture<F> {
        #[pin]
        inner: F,
        marked: Option<Marked>,
    }
}

impl<F, B: http_body::Body, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<Body<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (result, marked) = (ready!(this.inner.poll(cx)), this.marked.take());
        let mut response = result?;
        let Some(Marked { layer, estimate, ending }) =
            marked.filter(|_| response.status().is_success())
        else {
            return Poll::Ready(Ok(response.map(Body::unread)));
        };
        let receipt = Receipt::default();
        response.extensions_mut().insert(receipt.clone());
        Poll::Ready(Ok(layer.meter(&estimate, response, move |settled| {
            receipt.set(settled);
            ending.finish(settled);
        })))
    }
}

impl<F> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
