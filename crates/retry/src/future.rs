//! Drives one call through its attempts.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};
use tower_leeway_core::{
    AttemptReport, AttemptScope, BoxError, Deadline, Error, Event, Outcome, ReadRequest,
    ReadResponse, Reason, Refusal, Repeat, Timeout, Verdict,
};
use tower_service::Service;

use crate::attempt::{Answered, Attempt, Ended, after};
use crate::policy::{Circumstances, Tab};
use crate::{Attempted, Replay, Retry};

/// How often a call that waits for the retry budget asks it again.
const BUDGET_POLL: Duration = Duration::from_secs(1);

pin_project! {
    /// The future of [`Retry`].
    pub struct ResponseFuture<S, P, R, Req>
    where
        R: Replay<Req>,
        S: Service<R::Request>,
        P: ReadResponse<S::Response>,
    {
        #[pin]
        attempt: Option<Attempt<S::Future, P::Judging>>,
        hedge: Option<Pin<Box<Attempt<S::Future, P::Judging>>>>,
        // Started only once something is pending, and set for whatever is due first.
        #[pin]
        timer: Option<Sleep>,
        call: Call<S, P, R, R::Request, P::Response>,
    }
}

struct Call<S, P, R, Req, Res> {
    retry: Retry<S, P, R>,
    spare: Option<Req>,
    scope: AttemptScope,
    attempts: u32,
    later: Option<Box<Later<Res>>>,
}

/// What only a call that fails or is hedged needs.
struct Later<Res> {
    tab: Tab,
    /// When the next attempt starts, and whether it has yet to be paid for.
    next: Option<(Instant, bool)>,
    /// The last real result, if it holds nothing but memory.
    last: Option<Answered<Res>>,
}

fn random_key() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn outcome_of<Res>(result: &Answered<Res>) -> Outcome {
    result.as_ref().map_or_else(Error::outcome, |(_, outcome)| *outcome)
}

impl<S, P, R, Req> ResponseFuture<S, P, R, Req>
where
    R: Replay<Req> + Clone,
    S: Service<R::Request, Error: Into<BoxError>> + Clone,
    P: ReadRequest<R::Request> + ReadResponse<S::Response> + Clone,
{
    #[inline]
    pub(crate) fn start(retry: &mut Retry<S, P, R>, request: Req) -> Self {
        let layer = &retry.layer;
        let mut request = layer.replay.prepare(request);
        if layer.settings.idempotency_keys {
            layer.protocol.add_idempotency_key(&mut request, random_key);
        }
        let deadline = layer.settings.deadline.map(Deadline::after);
        let scope = AttemptScope {
            deadline: Deadline::earlier(deadline, layer.protocol.deadline(&request)),
            is_retry: false,
        };
        let may_repeat = layer.settings.attempts > 1 || layer.settings.outage.is_some();
        Self {
            call: Call {
                spare: if may_repeat { layer.replay.copy(&request) } else { None },
                retry: retry.clone(),
                scope,
                attempts: 1,
                later: None,
            },
            attempt: Some(Attempt::send(&mut retry.inner, request, scope)),
            hedge: None,
            timer: None,
        }
    }
}

impl<S, P, R, Req> Future for ResponseFuture<S, P, R, Req>
where
    R: Replay<Req>,
    S: Service<R::Request, Error: Into<BoxError>>,
    P: ReadRequest<R::Request> + ReadResponse<S::Response>,
{
    type Output = Result<P::Response, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.as_mut().project();
        let (call, mut findings) = (this.call, (Outcome::SUCCESS, AttemptReport::default()));
        let Some(mut attempt) = this.attempt.as_pin_mut() else {
            return self.poll_further(cx, None);
        };
        let mut polled =
            attempt.as_mut().poll(cx, (&call.retry.layer.protocol, call.scope), &mut findings);
        match &mut polled {
            // The usual case, in which the response is not moved.
            Poll::Ready(Ok(response))
                if findings.0.verdict == Verdict::Success && call.later.is_none() =>
            {
                call.ended(Verdict::Success, attempt.sent_at);
                call.deliver(response);
                polled
            }
            _ => {
                let sent_at = attempt.sent_at;
                self.poll_further(cx, Some(Ended::of(polled, findings, sent_at)))
            }
        }
    }
}

impl<S, P, R, Req, Res> Call<S, P, R, Req, Res> {
    fn later(&mut self) -> &mut Later<Res> {
        self.later
            .get_or_insert_with(|| Box::new(Later { tab: Tab::default(), next: None, last: None }))
    }

    /// Keeps the books that all calls share.
    #[inline]
    fn ended(&mut self, verdict: Verdict, sent_at: Option<Instant>) {
        let settings = &*self.retry.layer.settings;
        if verdict != Verdict::Refused && !std::mem::replace(&mut self.scope.is_retry, true) {
            settings.budget.deposit();
        }
        if let Some(outage) = settings.outage.as_ref().filter(|_| verdict == Verdict::Success) {
            outage.succeeded(sent_at.unwrap_or_else(Instant::now));
        }
    }

    #[inline]
    fn deliver<Inner>(&self, response: &mut Res)
    where
        P: ReadResponse<Inner, Response = Res>,
    {
        let layer = &self.retry.layer;
        if self.attempts > 1 {
            layer.protocol.note_attempts(response, self.attempts);
        }
        if let Some(limit) = layer.settings.body_timeout {
            layer.protocol.limit_silence(response, limit);
        }
    }
}

impl<S, P, R, Req> ResponseFuture<S, P, R, Req>
where
    R: Replay<Req>,
    S: Service<R::Request, Error: Into<BoxError>>,
    P: ReadRequest<R::Request> + ReadResponse<S::Response>,
{
    /// Goes on from a poll of the attempt, if there has been one.
    #[inline(never)]
    fn poll_further(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut polled: Option<Poll<Ended<P::Response>>>,
    ) -> Poll<Result<P::Response, Error>> {
        loop {
            let mut this = self.as_mut().project();
            let terms = (&this.call.retry.layer.protocol, this.call.scope);
            let mut poll = |attempt: Option<Pin<&mut Attempt<_, _>>>| {
                let (Some(mut attempt), mut findings) =
                    (attempt, (Outcome::SUCCESS, AttemptReport::default()))
                else {
                    return Poll::Pending;
                };
                let polled = attempt.as_mut().poll(cx, terms, &mut findings);
                Ended::of(polled, findings, attempt.sent_at)
            };
            let ended = if let Poll::Ready(ended) =
                polled.take().unwrap_or_else(|| poll(this.attempt.as_mut().as_pin_mut()))
            {
                this.attempt.set(None);
                ended
            } else if let Poll::Ready(ended) = poll(this.hedge.as_mut().map(Pin::as_mut)) {
                *this.hedge = None;
                ended
            } else {
                match self.as_mut().poll_time(cx) {
                    Poll::Ready(Some(ended)) => ended,
                    Poll::Ready(None) => continue,
                    Poll::Pending => {
                        let is_waiting =
                            self.attempt.as_ref().is_some_and(|it| it.sent_at.is_none());
                        AttemptScope::report(|outer| outer.waiting |= is_waiting);
                        return Poll::Pending;
                    }
                }
            };

            let outcome = outcome_of(&ended.result);
            self.as_mut().project().call.ended(outcome.verdict, ended.sent_at);
            let result = if outcome.verdict == Verdict::Success {
                Some(ended.result)
            } else {
                self.as_mut().failed(ended, outcome)
            };
            if let Some(result) = result {
                let mut this = self.project();
                this.attempt.set(None);
                (*this.hedge, this.call.later) = (None, None);
                let (mut response, _) =
                    result.map_err(|error| error.with_attempts(this.call.attempts))?;
                this.call.deliver(&mut response);
                return Poll::Ready(Ok(response));
            }
        }
    }

    /// Plans the next attempt, or returns the call's result.
    #[cold]
    fn failed(
        self: Pin<&mut Self>,
        ended: Ended<P::Response>,
        mut outcome: Outcome,
    ) -> Option<Answered<P::Response>> {
        let this = self.project();
        let (call, Ended { result, sent_at, report }) = (this.call, ended);
        let AttemptReport { paced, was_measuring, has_alternative, .. } = report;
        let refused = outcome.verdict == Verdict::Refused;
        call.attempts = call.attempts.saturating_sub(refused.into());
        call.later().next = None;
        let (layer, Some(later)) = (&call.retry.layer, &mut call.later) else {
            return Some(result);
        };

        let other_in_flight = this.attempt.is_some() || this.hedge.is_some();
        if !(other_in_flight && (refused || outcome.is_transient())) {
            if let (Ok((response, _)), Verdict::Throttled) = (&result, outcome.verdict) {
                outcome.wait = outcome
                    .wait
                    .or_else(|| layer.protocol.reading(response).spent_for().filter(|_| !paced));
            }
            let sent_at = sent_at.unwrap_or_else(Instant::now);
            let circumstances =
                Circumstances { sent_at, deadline: call.scope.deadline, paced, was_measuring };
            let plan = call.spare.as_ref().and_then(|spare| {
                let attempted = Attempted {
                    outcome,
                    repeat: layer.protocol.repeat(spare),
                    attempts: call.attempts,
                    has_alternative,
                };
                later
                    .tab
                    .plan(&layer.settings, &attempted, &circumstances)
                    .filter(|_| layer.replay.claim(spare))
            });
            let Some(plan) = plan else {
                return Some(later.last.take().filter(|_| refused).unwrap_or(result));
            };
            later.next = Some((after(Instant::now(), plan.delay), plan.owes_budget));
            let event = Event::Retried {
                attempt: call.attempts + 1,
                delay: plan.delay,
                after: Some(outcome.verdict),
            };
            layer.settings.listeners.emit(&event);
        }
        if !refused {
            let holds_nothing =
                result.as_ref().map_or(true, |(response, _)| layer.protocol.is_complete(response));
            later.last = holds_nothing.then_some(result);
        }
        None
    }

    /// Acts on whatever is due. Gives an attempt that this ended, or `None` to poll again.
    fn poll_time(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Ended<P::Response>>> {
        let mut this = self.as_mut().project();
        let settings = &*this.call.retry.layer.settings;
        let (attempt, hedge) = (this.attempt.as_ref().as_pin_ref(), this.hedge.as_deref());
        let attempt = attempt.as_deref();
        let deadline = this.call.scope.deadline.map(|deadline| deadline.0);
        let timeouts = [attempt, hedge].map(|it| it?.unanswered_at(settings.attempt_timeout));
        let hedge_at =
            attempt.filter(|_| hedge.is_none()).and_then(|it| it.hedge_at(settings.hedge_after));
        let next = this.call.later.as_ref().and_then(|later| later.next).map(|(time, _)| time);
        let sent_at = [attempt, hedge].map(|it| it?.sent_at);

        let now = Instant::now();
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let ended = |error: Error, sent_at| {
            Poll::Ready(Some(Ended {
                result: Err(error),
                sent_at,
                report: AttemptReport::default(),
            }))
        };
        if is_due(timeouts[0]) {
            AttemptScope::time_out(|| this.attempt.set(None));
            return ended(Timeout::Attempt.into(), sent_at[0]);
        }
        if is_due(timeouts[1]) {
            AttemptScope::time_out(|| *this.hedge = None);
            return ended(Timeout::Attempt.into(), sent_at[1]);
        }
        if is_due(deadline) {
            // An attempt that is only planned was not counted, and its refusal will uncount it.
            this.call.attempts += u32::from(attempt.is_none() && hedge.is_none());
            this.attempt.set(None);
            (*this.hedge, this.call.spare) = (None, None);
            let unsent = sent_at == [None, None];
            return ended(
                if unsent {
                    Refusal::new(Reason::Deadline).into()
                } else {
                    Timeout::Deadline.into()
                },
                None,
            );
        }
        if is_due(hedge_at) {
            self.plan_hedge(now);
            return Poll::Ready(None);
        }
        if is_due(next)
            && let Poll::Ready(launched) = self.as_mut().poll_launch(cx)
        {
            return launched.map_or_else(|error| ended(error, None), |()| Poll::Ready(None));
        }

        let times = [deadline, timeouts[0], timeouts[1], hedge_at, next];
        let Some(first) = times.into_iter().flatten().filter(|time| now < *time).min() else {
            return Poll::Pending;
        };
        let mut timer = self.project().timer;
        if timer.as_ref().as_pin_ref().is_none_or(|timer| timer.deadline() != first) {
            timer.set(Some(sleep_until(first)));
        }
        timer.as_pin_mut().map_or(Poll::Pending, |timer| timer.poll(cx).map(|()| None))
    }

    #[cold]
    fn plan_hedge(self: Pin<&mut Self>, now: Instant) {
        let this = self.project();
        if let Some(attempt) = this.attempt.as_pin_mut() {
            attempt.mark_hedged();
        }
        let call = this.call;
        call.later();
        let (layer, Some(later), Some(spare)) = (&call.retry.layer, &mut call.later, &call.spare)
        else {
            return;
        };
        if layer.protocol.repeat(spare) == Repeat::Safe
            && later.tab.has_attempts_left(&layer.settings, call.attempts)
            && layer.settings.budget.withdraw()
            && layer.replay.claim(spare)
        {
            later.next = Some((now, false));
            layer.settings.listeners.emit(&Event::Retried {
                attempt: call.attempts + 1,
                delay: Duration::ZERO,
                after: None,
            });
        }
    }

    /// Sends the planned attempt, once it is paid for and the inner service is ready.
    #[cold]
    fn poll_launch(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut this = self.project();
        let Call { retry: Retry { inner, layer }, spare, scope, attempts, later } = this.call;
        let Some(later) = later else { return Poll::Pending };
        if let Some((time, owes_budget @ true)) = &mut later.next {
            *owes_budget = !layer.settings.budget.withdraw();
            if *owes_budget {
                *time = after(Instant::now(), BUDGET_POLL);
                return Poll::Ready(Ok(()));
            }
        }
        let ready = std::task::ready!(inner.poll_ready(cx));
        later.next = None;
        *attempts = attempts.saturating_add(1);
        // A service that has failed `poll_ready` must not be used again.
        let request = spare.take();
        ready.map_err(Error::not_sent)?;
        if let Some(request) = request {
            *spare = layer.replay.copy(&request);
            let attempt = Attempt::send(inner, request, *scope);
            if this.attempt.is_none() {
                this.attempt.set(Some(attempt));
            } else {
                *this.hedge = Some(Box::pin(attempt));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S, P, R, Req> fmt::Debug for ResponseFuture<S, P, R, Req>
where
    R: Replay<Req>,
    S: Service<R::Request>,
    P: ReadResponse<S::Response>,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture")
            .field("attempts", &self.call.attempts)
            .finish_non_exhaustive()
    }
}
