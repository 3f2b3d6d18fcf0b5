use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;

use crate::{BoxError, Call, Deadline, Error, KeyBy, Outcome, Permit, Reading, Repeat};

/// How a layer reads one kind of request.
#[diagnostic::on_unimplemented(
    message = "the protocol `{Self}` cannot read a request of type `{Req}`",
    label = "this service does not take the requests that the layer expects",
    note = "layers expect `http::Request` unless told otherwise",
    note = "for a `reqwest::Client`, use `tower_leeway::reqwest::Client`",
    note = "for any other request type, add `.protocol(Custom::new())` to the layer"
)]
pub trait ReadRequest<Req> {
    /// What the call takes with it from its admission to its response.
    type Note;

    /// Describes the call to a gate whose keys are made from `by`.
    fn describe(&self, request: &Req, by: KeyBy) -> (Call, Self::Note);

    /// Offered the permit of a call that succeeded. Takes it if something other than the response
    /// will end the call.
    fn divert(_note: &Self::Note, _permit: &mut Permit) {}

    /// The request's own deadline.
    fn deadline(&self, request: &Req) -> Option<Deadline>;

    /// What harm sending it twice could do.
    fn repeat(&self, request: &Req) -> Repeat;

    /// Gives the request an idempotency key, if it lacks one and can carry one.
    fn add_idempotency_key(&self, _request: &mut Req, _generate: fn() -> String) {}
}

/// How a layer judges one kind of response, and ties a [`Permit`] to its end.
#[diagnostic::on_unimplemented(
    message = "the protocol `{Self}` cannot judge a response of type `{Res}`",
    label = "this service does not give the responses that the layer expects",
    note = "layers expect `http::Response<B>`, where `B: http_body::Body`, unless told otherwise",
    note = "for an empty body, use `String` or `http_body_util::Empty` in place of `()`",
    note = "for any other response type, add `.protocol(Custom::new())` to the layer"
)]
pub trait ReadResponse<Res> {
    /// The response as the layer passes it on.
    type Response;
    /// Judges a response that must be read a little first.
    type Judging: Future<Output = (Self::Response, Outcome)> + Unpin;

    /// Whether a response is plainly a success, so that it needs no judging.
    fn is_success(&self, _response: &Res) -> bool {
        false
    }

    /// Passes on a response that needs no judging.
    fn wrap(&self, response: Res) -> Self::Response;

    /// Judges a response.
    fn judge(&self, response: Res) -> Judged<Self::Response, Self::Judging>;

    /// Judges an error of the inner service.
    fn judge_error(&self, error: BoxError) -> Error;

    /// The budgets that the response reports.
    fn reading<'a>(&self, _response: &'a Self::Response) -> Reading<'a> {
        Reading::default()
    }

    /// Takes the permit, to keep until the response ends. By default it has ended already.
    fn guard(&self, _response: &mut Self::Response, _permit: &mut Permit) {}

    /// Whether the response is wholly in memory, so that keeping it holds nothing else.
    fn is_complete(&self, _response: &Self::Response) -> bool {
        true
    }

    /// Makes the rest of the response fail if it is silent for this long.
    fn limit_silence(&self, _response: &mut Self::Response, _limit: Duration) {}

    /// Records on the response that it took more than one attempt.
    fn note_attempts(&self, _response: &mut Self::Response, _attempts: u32) {}
}

/// What [`ReadResponse::judge`] returns.
#[derive(Debug)]
pub enum Judged<R, F> {
    /// The outcome is plain.
    Now(R, Outcome),
    /// The outcome needs more of the response.
    Later(F),
}

pin_project! {
    /// An inner service's future, and then the judging of its result. For writing layers.
    #[derive(Debug)]
    pub struct Exchange<F, J> {
        #[pin]
        sent: F,
        judging: Option<J>,
    }
}

impl<F, J> Exchange<F, J> {
    /// Wraps the future of a call that has been made.
    #[inline]
    pub fn new(sent: F) -> Self {
        Self { sent, judging: None }
    }

    /// Whether the response's head has come.
    pub fn is_answered(&self) -> bool {
        self.judging.is_some()
    }

    /// Polls for the result. If it is a response, and no plain success, `outcome` is set.
    ///
    /// A response is large, and pairing it with its outcome would copy it again in each layer.
    #[inline]
    pub fn poll<P, Res, E>(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        protocol: &P,
        outcome: &mut Outcome,
    ) -> Poll<Result<P::Response, Error>>
    where
        F: Future<Output = Result<Res, E>>,
        E: Into<BoxError>,
        P: ReadResponse<Res, Judging = J>,
        J: Future<Output = (P::Response, Outcome)> + Unpin,
    {
        let this = self.project();
        let result = match this.judging {
            Some(_) => None,
            None => match this.sent.poll(cx) {
                Poll::Pending => return Poll::Pending,
                Poll::Ready(Ok(response)) if protocol.is_success(&response) => {
                    return Poll::Ready(Ok(protocol.wrap(response)));
                }
                Poll::Ready(result) => Some(result.map_err(Into::into)),
            },
        };
        poll_judged(result, this.judging, cx, protocol, outcome)
    }
}

#[inline(never)]
fn poll_judged<P: ReadResponse<Res>, Res>(
    result: Option<Result<Res, BoxError>>,
    judging: &mut Option<P::Judging>,
    cx: &mut Context<'_>,
    protocol: &P,
    outcome: &mut Outcome,
) -> Poll<Result<P::Response, Error>> {
    let result = result.transpose().map_err(|error| protocol.judge_error(error))?;
    let response;
    (response, *outcome) = match (result.map(|response| protocol.judge(response)), judging) {
        (Some(Judged::Now(response, outcome)), _) => (response, outcome),
        (Some(Judged::Later(later)), judging) => ready!(Pin::new(judging.insert(later)).poll(cx)),
        (None, Some(judging)) => ready!(Pin::new(judging).poll(cx)),
        (None, None) => return Poll::Pending,
    };
    Poll::Ready(Ok(response))
}
