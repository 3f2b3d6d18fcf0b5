//! One sending of a call.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_leeway_core::{
    AttemptReport, AttemptScope, BoxError, Deadline, Error, Exchange, Outcome, ReadResponse,
};
use tower_service::Service;

pub(crate) type Answered<Res> = Result<(Res, Outcome), Error>;

pin_project! {
    pub(crate) struct Attempt<F, J> {
        #[pin]
        exchange: Exchange<F, J>,
        // `None` while it waits in a line, or until it is first found pending.
        pub(crate) sent_at: Option<Instant>,
        hedged: bool,
    }
}

/// An attempt's result, and how it came about.
pub(crate) struct Ended<Res> {
    pub(crate) result: Answered<Res>,
    pub(crate) sent_at: Option<Instant>,
    pub(crate) report: AttemptReport,
}

pub(crate) fn after(start: Instant, duration: Duration) -> Instant {
    start.checked_add(duration).unwrap_or_else(|| Deadline::after(Duration::MAX).0)
}

impl<F, J> Attempt<F, J> {
    #[inline]
    pub(crate) fn send<Req>(
        service: &mut impl Service<Req, Future = F>,
        request: Req,
        scope: AttemptScope,
    ) -> Self {
        let _entered = scope.enter();
        Self { exchange: Exchange::new(service.call(request)), sent_at: None, hedged: false }
    }

    /// Sets `outcome` as [`Exchange::poll`] does, and `report` to what the gates said.
    #[inline]
    pub(crate) fn poll<P, Res, E>(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        (protocol, scope): (&P, AttemptScope),
        (outcome, report): &mut (Outcome, AttemptReport),
    ) -> Poll<Result<P::Response, Error>>
    where
        F: Future<Output = Result<Res, E>>,
        E: Into<BoxError>,
        P: ReadResponse<Res, Judging = J>,
        J: Future<Output = (P::Response, Outcome)> + Unpin,
    {
        let (this, entered) = (self.project(), scope.enter());
        let polled = this.exchange.poll(cx, protocol, outcome);
        *report = entered.report();
        if polled.is_pending() {
            *this.sent_at =
                if report.waiting { None } else { this.sent_at.or_else(|| Some(Instant::now())) };
        }
        polled
    }

    /// When to send a hedge beside it, unless that has been considered.
    pub(crate) fn hedge_at(&self, delay: Option<Duration>) -> Option<Instant> {
        self.unanswered_at(delay).filter(|_| !self.hedged)
    }

    pub(crate) fn mark_hedged(self: Pin<&mut Self>) {
        *self.project().hedged = true;
    }

    /// When it will have been in flight for `duration` with no answer.
    pub(crate) fn unanswered_at(&self, duration: Option<Duration>) -> Option<Instant> {
        Some(after(self.sent_at.filter(|_| !self.exchange.is_answered())?, duration?))
    }
}

impl<Res> Ended<Res> {
    pub(crate) fn of(
        polled: Poll<Result<Res, Error>>,
        (outcome, report): (Outcome, AttemptReport),
        sent_at: Option<Instant>,
    ) -> Poll<Self> {
        polled.map(|result| Self {
            result: result.map(|response| (response, outcome)),
            sent_at,
            report,
        })
    }
}
