use std::error::Error as StdError;
use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use tower_leeway_core::{
    BoxError, Error, Failure, Judged, Outcome, Permit, ReadResponse, Reading, Verdict,
};
use tower_leeway_signals::{Answer, Signals, read_budgets};

use crate::marks::{Attempts, Judgement};
use crate::{Body, Http, Peek};

#[diagnostic::do_not_recommend]
impl<B> ReadResponse<Response<B>> for Http
where
    B: http_body::Body<Error: Into<BoxError>>,
{
    type Response = Response<Body<B>>;
    type Judging = Peek<B>;

    #[inline]
    fn is_success(&self, response: &Response<B>) -> bool {
        response.status().as_u16() < 400 && self.0.is_none() && judgement(response).is_none()
    }

    #[inline]
    fn wrap(&self, response: Response<B>) -> Self::Response {
        response.map(Body::new)
    }

    fn judge(&self, response: Response<B>) -> Judged<Self::Response, Peek<B>> {
        if response.status().as_u16() >= 400 && judgement(&response).is_none() {
            return Judged::Later(Peek::new(response, self.clone()));
        }
        let mut response = response.map(Body::new);
        let outcome = self.review(&mut response);
        Judged::Now(response, outcome)
    }

    fn judge_error(&self, error: BoxError) -> Error {
        let error = Error::judged(error, |error| {
            let mut causes =
                std::iter::successors(Some(&**error as &dyn StdError), |&error| error.source());
            Verdict::Failed(if causes.any(is_connect_error) {
                Failure::NotSent
            } else {
                Failure::MayHaveRun
            })
            .into()
        });
        let inner = error.source();
        match inner
            .and_then(|inner| self.dialects().iter().find_map(|dialect| dialect.judge_error(inner)))
        {
            Some(outcome) => error.with_outcome(outcome),
            None => error,
        }
    }

    fn reading<'a>(&self, response: &'a Self::Response) -> Reading<'a> {
        if self.0.is_none() && judgement(response).is_none() {
            return read_budgets(response.headers());
        }
        let mut reading = match judgement(response) {
            Some(judgement) => judgement.reading.clone().into_owned(),
            None => read_budgets(response.headers()),
        };
        for dialect in self.dialects() {
            dialect.read_budgets(response.headers(), &mut reading);
        }
        reading
    }

    #[inline]
    fn guard(&self, response: &mut Self::Response, permit: &mut Permit) {
        if !self.is_complete(response) {
            response.body_mut().guard(std::mem::take(permit));
        }
    }

    #[inline]
    fn is_complete(&self, response: &Self::Response) -> bool {
        http_body::Body::is_end_stream(response.body())
            || judgement(response).is_some_and(|judgement| judgement.is_complete)
    }

    #[inline]
    fn limit_silence(&self, response: &mut Self::Response, limit: Duration) {
        response.body_mut().limit_silence(limit);
    }

    fn note_attempts(&self, response: &mut Self::Response, attempts: u32) {
        response.extensions_mut().insert(Attempts(attempts));
    }
}

#[inline]
fn judgement<B>(response: &Response<B>) -> Option<&Judgement> {
    Some(response.extensions()).filter(|marks| !marks.is_empty())?.get()
}

impl Http {
    /// The verdict on a response that needs no more reading, after this layer's dialects have
    /// had their say. Anything but a plain success is recorded for the layers further out.
    pub(crate) fn review<B>(&self, response: &mut Response<B>) -> Outcome {
        let earlier = judgement(response);
        let body = earlier.map_or(&[][..], |judgement| &judgement.body_start);
        let answer = Answer::new(response.status(), response.headers(), body);
        let standing = earlier.map_or(Outcome::SUCCESS, |judgement| judgement.outcome);
        let outcome =
            self.dialects().iter().find_map(|dialect| dialect.judge(answer)).unwrap_or(standing);
        if outcome != standing {
            set_outcome(response, outcome);
        }
        outcome
    }
}

/// Replaces the verdict on a response, for the layers further out.
pub fn set_outcome<B>(response: &mut Response<B>, outcome: Outcome) {
    if judgement(response).is_none() {
        record(response, Bytes::new(), false);
    }
    if let Some(judgement) = response.extensions_mut().get_mut::<Judgement>() {
        judgement.outcome = outcome;
    }
}

/// The decoded start of an error's body, as it was read to judge it.
pub fn error_start<B>(response: &Response<B>) -> Option<Bytes> {
    judgement(response).map(|judgement| judgement.body_start.clone())
}

/// Judges a response by the built-in rules, and leaves the result on it.
pub(crate) fn record<B>(response: &mut Response<B>, body_start: Bytes, is_complete: bool) {
    let Signals { reading, outcome, .. } =
        Signals::read(Answer::new(response.status(), response.headers(), &body_start));
    let reading = reading.into_owned();
    response.extensions_mut().insert(Judgement { outcome, reading, body_start, is_complete });
}

fn is_connect_error(error: &(dyn StdError + 'static)) -> bool {
    #[cfg(feature = "hyper")]
    if error
        .downcast_ref::<hyper_util::client::legacy::Error>()
        .is_some_and(|error| error.is_connect())
    {
        return true;
    }
    // "Unreachable" and "timed out" can also end a connection that was in use.
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::ConnectionRefused | ErrorKind::AddrNotAvailable))
}
