use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::PollSemaphore;
use tower_service::Service;

use crate::{
    Acquire, AttemptScope, BoxError, Call, Error, Exchange, Gate, Outcome, Permit, ReadRequest,
    ReadResponse, Reading, Verdict,
};

/// A service behind a [`Gate`]. Every limiting layer makes one.
///
/// Admission happens in `call`, where the request's cost is known. `poll_ready` reserves no
/// capacity, so idle clones hold none.
#[derive(Debug)]
pub struct Gated<S, P> {
    inner: S,
    gate: Gate,
    protocol: P,
    /// Present where producers wait for a place in the line.
    places: Option<PollSemaphore>,
    place: Option<OwnedSemaphorePermit>,
}

impl<S, P> Gated<S, P> {
    pub(crate) fn new(inner: S, gate: Gate, protocol: P) -> Self {
        Self { inner, places: gate.places().map(PollSemaphore::new), gate, protocol, place: None }
    }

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

impl<S: Clone, P: Clone> Clone for Gated<S, P> {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            gate: self.gate.clone(),
            protocol: self.protocol.clone(),
            places: self.places.clone(),
            place: None,
        }
    }
}

impl<S, P, Req> Service<Req> for Gated<S, P>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    P: ReadRequest<Req> + ReadResponse<S::Response> + Clone,
{
    type Response = P::Response;
    type Error = Error;
    type Future = ResponseFuture<S, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if let Some(places) = &mut self.places
            && self.place.is_none()
        {
            self.place = ready!(places.poll_acquire(cx));
        }
        self.inner.poll_ready(cx).map_err(Error::not_sent)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let (call, note) = self.protocol.describe(&request, self.gate.key_by());
        let (call, protocol) = (AttemptScope::current().apply(call), self.protocol.clone());
        let place = self.place.take();
        match self.gate.enter_at_once(&call, false) {
            Some(permit) => {
                let stage = Stage::Sent { exchange: Exchange::new(self.inner.call(request)) };
                ResponseFuture { stage, permit, note, protocol }
            }
            None => {
                let stage = Stage::Queued { queued: Some(self.queue(request, call, place)) };
                ResponseFuture { stage, permit: Permit::default(), note, protocol }
            }
        }
    }
}

impl<S: Clone, P> Gated<S, P> {
    #[cold]
    fn queue<Req>(
        &mut self,
        request: Req,
        call: Call,
        place: Option<OwnedSemaphorePermit>,
    ) -> Box<Queued<S, Req>> {
        let acquire = Some(self.gate.enter(&call, place));
        // Whatever the readied service has reserved must not be held through the wait.
        self.inner = self.inner.clone();
        Box::new(Queued {
            acquire,
            unsent: Unsent::default(),
            service: self.inner.clone(),
            request,
        })
    }
}

pin_project! {
    /// The future of a [`Gated`] service.
    pub struct ResponseFuture<S, P, Req>
    where
        S: Service<Req>,
        P: ReadRequest<Req>,
        P: ReadResponse<S::Response>,
    {
        #[pin]
        stage: Stage<S, Req, Exchange<S::Future, P::Judging>>,
        permit: Permit,
        note: P::Note,
        protocol: P,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<S, Req, E> {
        Queued { queued: Option<Box<Queued<S, Req>>> },
        Sent { #[pin] exchange: E },
    }
}

/// Boxed, so that calls which never wait do not carry room for it.
struct Queued<S, Req> {
    acquire: Option<Acquire>,
    unsent: Unsent,
    service: S,
    request: Req,
}

/// The permit of a call that waits for the inner service. Dropping it gives the cost back.
#[derive(Default)]
struct Unsent(Permit);

impl Drop for Unsent {
    fn drop(&mut self) {
        std::mem::take(&mut self.0).refund();
    }
}

impl<S: Service<Req, Error: Into<BoxError>>, Req> Queued<S, Req> {
    fn poll_sendable(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if let Some(acquire) = &mut self.acquire {
            self.unsent.0 = ready!(Pin::new(acquire).poll(cx))?;
            self.acquire = None;
        }
        self.service.poll_ready(cx).map_err(Error::not_sent)
    }
}

impl<S, P, Req> Future for ResponseFuture<S, P, Req>
where
    S: Service<Req, Error: Into<BoxError>>,
    P: ReadRequest<Req> + ReadResponse<S::Response>,
{
    type Output = Result<P::Response, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if matches!(self.stage, Stage::Queued { .. }) {
            ready!(self.as_mut().poll_sent(cx))?;
        }
        let this = self.project();
        let StageProjection::Sent { exchange } = this.stage.project() else { return Poll::Pending };
        let (protocol, permit, mut outcome) = (&*this.protocol, this.permit, Outcome::SUCCESS);
        let mut polled = exchange.poll(cx, protocol, &mut outcome);
        match &mut polled {
            Poll::Ready(result) if permit.is_held() => {
                match result {
                    Ok(response) => {
                        permit.answered(&outcome, || protocol.reading(response));
                        if outcome.verdict == Verdict::Success {
                            P::divert(this.note, permit);
                        }
                        protocol.guard(response, permit);
                    }
                    // A layer further in refused it.
                    Err(error) if error.attempts() == 0 => std::mem::take(permit).refund(),
                    Err(error) => permit.answered(&error.outcome(), Reading::default),
                }
                permit.end_as_answered();
            }
            _ => {}
        }
        polled
    }
}

impl<S, P, Req> ResponseFuture<S, P, Req>
where
    S: Service<Req, Error: Into<BoxError>>,
    P: ReadRequest<Req> + ReadResponse<S::Response>,
{
    /// Waits in line, and makes the call.
    #[inline(never)]
    fn poll_sent(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut this = self.project();
        let StageProjection::Queued { queued } = this.stage.as_mut().project() else {
            return Poll::Ready(Ok(()));
        };
        let Some(Poll::Ready(sendable)) = queued.as_mut().map(|it| it.poll_sendable(cx)) else {
            AttemptScope::report(|report| report.waiting = true);
            return Poll::Pending;
        };
        if let Some(mut queued) = queued.take().filter(|_| sendable.is_ok()) {
            *this.permit = std::mem::take(&mut queued.unsent.0);
            this.stage
                .set(Stage::Sent { exchange: Exchange::new(queued.service.call(queued.request)) });
        }
        Poll::Ready(sendable)
    }
}

impl<S, P, Req> fmt::Debug for ResponseFuture<S, P, Req>
where
    S: Service<Req>,
    P: ReadRequest<Req> + ReadResponse<S::Response>,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
