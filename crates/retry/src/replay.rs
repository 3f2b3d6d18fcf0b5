use std::fmt;

/// How a request is copied, so that it can be sent again.
#[diagnostic::on_unimplemented(
    message = "`RetryLayer` cannot copy a request of type `{Req}`",
    label = "a retry needs a copy of the request",
    note = "use a body that is `Clone`, such as `String` or `http_body_util::Full<Bytes>`",
    note = "or record a streamed body as it is sent, with `.replay(ByRecording::new(cap))`",
    note = "or make the copy yourself, with `.replay(ByFactory::new(|request| ...))`"
)]
pub trait Replay<Req> {
    /// The request as the inner service gets it.
    type Request;

    /// Turns the caller's request into the first attempt.
    fn prepare(&self, request: Req) -> Self::Request;

    /// A copy for a later attempt, or `None` to send this one only once.
    fn copy(&self, request: &Self::Request) -> Option<Self::Request>;

    /// Called when a copy is to be used. Returns false if it is no longer whole.
    fn claim(&self, _copy: &Self::Request) -> bool {
        true
    }
}

/// Copies a request with `Clone`. This is the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct ByClone;

#[diagnostic::do_not_recommend]
impl<Req: Clone> Replay<Req> for ByClone {
    type Request = Req;

    #[inline]
    fn prepare(&self, request: Req) -> Req {
        request
    }

    #[inline]
    fn copy(&self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}

/// Copies a request with a function, which returns `None` for one that cannot be copied.
#[derive(Clone, Copy)]
pub struct ByFactory<F>(F);

impl<F> ByFactory<F> {
    /// Copies with `factory`.
    pub fn new<Req>(factory: F) -> Self
    where
        F: Fn(&Req) -> Option<Req>,
    {
        Self(factory)
    }
}

impl<Req, F: Fn(&Req) -> Option<Req>> Replay<Req> for ByFactory<F> {
    type Request = Req;

    fn prepare(&self, request: Req) -> Req {
        request
    }

    fn copy(&self, request: &Req) -> Option<Req> {
        (self.0)(request)
    }
}

impl<F> fmt::Debug for ByFactory<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ByFactory").finish_non_exhaustive()
    }
}
