use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::PollSemaphore;
use tower_service::Service;

use crate::gate::Entry;
use crate::{
    Acquire, AttemptScope, BoxError, Error, Exchange, Gate, Permit, ReadRequest, ReadResponse,
    Reading, Verdict,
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
        let (stage, permit) =
            match self.gate.enter(call, AttemptScope::current(), self.place.take(), false) {
                Entry::Admitted(permit) => {
                    (Stage::Sent { exchange: Exchange::new(self.inner.call(request)) }, permit)
                }
                Entry::Waiting(acquire) => {
                    // Whatever the readied service has reserved must not be held through the wait.
                    self.inner = self.inner.clone();
                    let queued =
                        Queued { acquire: Some(acquire), service: self.inner.clone(), request };
                    (Stage::Queued { queued: Some(Box::new(queued)) }, Permit::default())
                }
                Entry::Refused(error) => (Stage::Over { error: Some(error) }, Permit::default()),
            };
        ResponseFuture { stage, permit, note, protocol: self.protocol.clone() }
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
        Over { error: Option<Error> },
    }
}

/// Boxed, so that calls which never wait do not carry room for it.
struct Queued<S, Req> {
    acquire: Option<Acquire>,
    service: S,
    request: Req,
}

impl<S: Service<Req, Error: Into<BoxError>>, Req> Queued<S, Req> {
    fn poll_sendable(
        &mut self,
        cx: &mut Context<'_>,
        permit: &mut Permit,
    ) -> Poll<Result<(), Error>> {
        if let Some(acquire) = &mut self.acquire {
            *permit = ready!(Pin::new(acquire).poll(cx))?;
            self.acquire = None;
        }
        self.service.poll_ready(cx).map_err(|error| {
            std::mem::take(permit).refund();
            Error::not_sent(error)
        })
    }
}

impl<S, P, Req> Future for ResponseFuture<S, P, Req>
where
    S: Service<Req, Error: Into<BoxError>>,
    P: ReadRequest<Req> + ReadResponse<S::Response>,
{
    type Output = Result<P::Response, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let result = loop {
            match this.stage.as_mut().project() {
                StageProjection::Sent { exchange } => {
                    break ready!(exchange.poll(cx, this.protocol));
                }
                StageProjection::Over { error } => {
                    return error.take().map_or(Poll::Pending, |error| Poll::Ready(Err(error)));
                }
                StageProjection::Queued { queued } => {
                    let polled =
                        queued.as_mut().map(|queued| queued.poll_sendable(cx, this.permit));
                    let Some(Poll::Ready(sendable)) = polled else {
                        AttemptScope::report(|report| report.waiting = true);
                        return Poll::Pending;
                    };
                    let next = match (sendable, queued.take()) {
                        (Ok(()), Some(mut queued)) => Stage::Sent {
                            exchange: Exchange::new(queued.service.call(queued.request)),
                        },
                        (sendable, _) => Stage::Over { error: sendable.err() },
                    };
                    this.stage.set(next);
                }
            }
        };

        let mut permit = std::mem::take(this.permit);
        Poll::Ready(match result {
            Ok((mut response, outcome)) => {
                permit.answered(&outcome, || this.protocol.reading(&response));
                let succeeded = outcome.verdict == Verdict::Success;
                if let Some(permit) =
                    if succeeded { P::divert(this.note, permit) } else { Some(permit) }
                {
                    this.protocol.guard(&mut response, permit);
                }
                Ok(response)
            }
            Err(error) => {
                permit.answered(&error.outcome(), Reading::default);
                Err(error)
            }
        })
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
