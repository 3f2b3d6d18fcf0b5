use std::fmt;
use std::future::Pending;
use std::sync::Arc;

use crate::{
    BoxError, Call, Deadline, Error, Failure, Judged, KeyBy, Outcome, ReadRequest, ReadResponse,
    Repeat, Verdict,
};

type Rule<In, Out> = Arc<dyn Fn(&In) -> Out + Send + Sync>;

/// The protocol of a service that is not HTTP, told by closures.
///
/// Until told otherwise: each call costs one request, every `Ok` is a success, every `Err` is a
/// failure that may have run, and no call is safe to repeat.
pub struct Custom<Req, Res> {
    describe: Rule<Req, Call>,
    repeat: Rule<Req, Repeat>,
    judge: Rule<Res, Outcome>,
    judge_error: Rule<BoxError, Outcome>,
}

impl<Req, Res> Custom<Req, Res> {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            describe: Arc::new(|_| Call::default()),
            repeat: Arc::new(|_| Repeat::Unsafe),
            judge: Arc::new(|_| Outcome::SUCCESS),
            judge_error: Arc::new(|_| Verdict::Failed(Failure::MayHaveRun).into()),
        }
    }

    /// Gives each request its cost, key, priority and deadline.
    #[must_use]
    pub fn describe(self, rule: impl Fn(&Req) -> Call + Send + Sync + 'static) -> Self {
        Self { describe: Arc::new(rule), ..self }
    }

    /// Says which requests may be repeated.
    #[must_use]
    pub fn repeat(self, rule: impl Fn(&Req) -> Repeat + Send + Sync + 'static) -> Self {
        Self { repeat: Arc::new(rule), ..self }
    }

    /// Judges each `Ok`.
    #[must_use]
    pub fn judge(self, rule: impl Fn(&Res) -> Outcome + Send + Sync + 'static) -> Self {
        Self { judge: Arc::new(rule), ..self }
    }

    /// Judges each `Err`. Use `downcast_ref` to get at your own type.
    #[must_use]
    pub fn judge_error(self, rule: impl Fn(&BoxError) -> Outcome + Send + Sync + 'static) -> Self {
        Self { judge_error: Arc::new(rule), ..self }
    }
}

impl<Req, Res> ReadRequest<Req> for Custom<Req, Res> {
    type Note = ();

    fn describe(&self, request: &Req, by: KeyBy) -> (Call, ()) {
        let call = (self.describe)(request);
        let tenant = if by.contains(KeyBy::TENANT) { call.tenant } else { Default::default() };
        (call.key(call.key.and(tenant)), ())
    }

    fn deadline(&self, request: &Req) -> Option<Deadline> {
        (self.describe)(request).deadline
    }

    fn repeat(&self, request: &Req) -> Repeat {
        (self.repeat)(request)
    }
}

impl<Req, Res> ReadResponse<Res> for Custom<Req, Res> {
    type Response = Res;
    type Judging = Pending<(Res, Outcome)>;

    fn wrap(&self, response: Res) -> Res {
        response
    }

    fn judge(&self, response: Res) -> Judged<Res, Self::Judging> {
        let outcome = (self.judge)(&response);
        Judged::Now(response, outcome)
    }

    fn judge_error(&self, error: BoxError) -> Error {
        Error::judged(error, &*self.judge_error)
    }
}

impl<Req, Res> Default for Custom<Req, Res> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Req, Res> Clone for Custom<Req, Res> {
    fn clone(&self) -> Self {
        Self {
            describe: self.describe.clone(),
            repeat: self.repeat.clone(),
            judge: self.judge.clone(),
            judge_error: self.judge_error.clone(),
        }
    }
}

impl<Req, Res> fmt::Debug for Custom<Req, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Custom").finish_non_exhaustive()
    }
}
