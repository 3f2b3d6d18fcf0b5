//! Sends one attempt, and accounts for it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderValue, Request, Response};
use http_body_util::Full;
use tokio::time::Instant;
use tower::{Service, ServiceExt};
use tower_leeway_core::{
    AttemptScope, BoxError, Error, Event, Failure, Judged, Outcome, Permit, ReadResponse, Reading,
    Usage, Verdict,
};
use tower_leeway_http::{Body, Decoder, Http, error_start, set_outcome};
use tower_leeway_llm::{
    self as llm, Money, Opening, Price, Receipt, is_event_stream, rename_model,
};

use crate::admit::Admitted;
use crate::channel::Live;
use crate::plan::{Choice, Plan, Tried};
use crate::route::Target;
use crate::wallet::Reservation;
use crate::{Attempt, Bill, DEGRADED_HEADER, Endpoint};

/// A stream with no content yet is held back at most this long, in case it fails.
const LONGEST_HOLD: Duration = Duration::from_secs(30);

/// An attempt that has been admitted. Dropping it ends it, and puts it on record.
struct Open {
    record: Attempt,
    sent: Instant,
    price: Option<Price>,
    estimate: Option<Money>,
    permit: Permit,
    reservation: Reservation,
    live: Arc<Live>,
    bill: Option<Bill>,
}

impl Open {
    fn end(mut self, verdict: Verdict, usage: Option<Usage>) {
        (self.record.verdict, self.record.usage) = (Some(verdict), usage);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let record = &mut self.record;
        let timed_out =
            AttemptScope::is_timing_out().then_some(Verdict::Failed(Failure::MayHaveRun));
        (record.verdict, record.latency) = (record.verdict.or(timed_out), self.sent.elapsed());
        let used = self.price.zip(record.usage).map(|(price, usage)| price.of(usage));
        record.cost = used.or(record.cost).or(self.estimate);
        std::mem::take(&mut self.reservation).settle(record.cost.unwrap_or_default());
        self.live.totals.lock().add(record);
        self.bill.iter().for_each(|bill| bill.add(record.clone()));
        std::mem::take(&mut self.permit).finish(record.verdict, record.usage);
    }
}

impl<S> Plan<S> {
    /// Ends an attempt that gave the caller nothing, and tells the retry layer where it stands.
    fn fail(&self, mut open: Open, target: &Target, outcome: Outcome) {
        if outcome.verdict != Verdict::Failed(Failure::MayHaveRun) {
            open.record.cost = open.estimate.map(|_| Money::ZERO);
        }
        // What the provider did not process takes no tokens from a quota of ours.
        let usage = outcome.verdict.is_unprocessed().then(Usage::default);
        std::mem::take(&mut open.permit).finish(Some(outcome.verdict), usage);
        open.end(outcome.verdict, None);
        if !outcome.is_transient() {
            self.tried.lock().push(Tried { channel: target.index, is_final: true });
        }
        let has_alternative = self.has_alternative(!outcome.is_transient());
        AttemptScope::report(|report| report.has_alternative = has_alternative);
    }

    /// Turns a copy of the caller's request into one for this channel.
    fn aim(
        &self,
        mut request: Request<Bytes>,
        choice: &Choice,
        target: &Target,
    ) -> Result<Request<Full<Bytes>>, BoxError> {
        let theirs =
            choice.model.as_ref().map(|ours| target.channel.renames.get(ours).unwrap_or(ours));
        if let Some(name) = theirs.filter(|name| Some(&***name) != self.estimate.model.as_deref()) {
            rename_model(&mut request, name)?;
        }
        target.channel.endpoint.aim(&mut request)?;
        Ok(request.map(Full::new))
    }
}

pub(crate) async fn make<S, B>(
    plan: Arc<Plan<S>>,
    request: Request<Bytes>,
) -> Result<Response<llm::Body<Body<B>>>, Error>
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Into<BoxError>> + Clone,
    B: http_body::Body<Error: Into<BoxError>>,
{
    let (table, since, protocol) = (&*plan.table, Instant::now(), Http::new());
    let Admitted { choice, target, permit, reservation } =
        plan.admit(since).await.map_err(|it| table.refuse(it))?;
    let request = match plan.aim(request, choice, target) {
        Ok(request) => request,
        Err(error) => {
            permit.refund();
            return Err(Error::judged(error, |_| Verdict::CallerFault.into()));
        }
    };
    let (routed, sent) = (Plan::<S>::routed(choice, target), Instant::now());
    let (wait, latency) = (sent - since, Duration::ZERO);
    if wait >= Duration::from_millis(1) {
        table.rules.listeners.forward(&Event::Waited { key: choice.key, wait });
    }
    let mut open = Open {
        record: Attempt {
            routed: routed.clone(),
            verdict: None,
            usage: None,
            cost: None,
            wait,
            latency,
        },
        sent,
        price: target.price,
        estimate: plan.price(choice, target, 0),
        permit,
        reservation,
        live: target.live.clone(),
        bill: plan.bill.clone(),
    };

    plan.tried.lock().push(Tried { channel: target.index, is_final: false });
    let result = table.services[target.index].clone().oneshot(request).await;
    let judged = result.map(|response| protocol.judge(response));
    let judged =
        judged.map_err(|error| ReadResponse::<Response<B>>::judge_error(&protocol, error.into()));
    let (mut response, mut outcome) = match judged {
        Ok(Judged::Now(response, outcome)) => (response, outcome),
        Ok(Judged::Later(peek)) => peek.await,
        Err(error) => {
            open.permit.answered(&error.outcome(), Reading::default);
            plan.fail(open, target, error.outcome());
            return Err(error);
        }
    };
    open.permit.answered(&outcome, || ReadResponse::<Response<B>>::reading(&protocol, &response));
    let route = plan.route(choice);
    let could_move = route.targets.len() + plan.choices.len() > 2;
    if could_move && outcome.verdict == Verdict::Success && is_event_stream(response.headers()) {
        (response, outcome) = Box::pin(hold_until_content(response)).await;
    }
    if routed.is_degraded {
        response.headers_mut().insert(DEGRADED_HEADER, HeaderValue::from_static("cheaper-model"));
    }
    response.extensions_mut().insert(routed);
    if outcome.verdict != Verdict::Success || !response.status().is_success() {
        hide_key(&mut response, &target.channel.endpoint);
    }
    if outcome.verdict != Verdict::Success {
        plan.fail(open, target, outcome);
        return Ok(response.map(llm::Body::unread));
    }

    route.observe_latency(sent.elapsed());
    let receipt = Receipt::default();
    response.extensions_mut().insert(receipt.clone());
    Ok(table.rules.llm.meter(&plan.estimate, response, move |settled| {
        receipt.set(settled);
        open.end(settled.verdict, settled.usage);
    }))
}

async fn hold_until_content<B>(response: Response<Body<B>>) -> (Response<Body<B>>, Outcome)
where
    B: http_body::Body<Error: Into<BoxError>>,
{
    let Some(mut opening) = Decoder::new(response.headers(), Opening::default()) else {
        return (response, Outcome::SUCCESS);
    };
    let (parts, body) = response.into_parts();
    let is_over = |data: &Bytes| opening.feed(data).is_err() || opening.sink().is_over();
    let mut response = Response::from_parts(parts, body.read_ahead(LONGEST_HOLD, is_over).await);
    let error = opening.sink().error();
    error.into_iter().for_each(|outcome| set_outcome(&mut response, outcome));
    (response, error.unwrap_or(Outcome::SUCCESS))
}

/// Some providers quote a key back in their errors, and the caller must not learn ours.
fn hide_key<B>(response: &mut Response<Body<B>>, endpoint: &Endpoint) {
    for value in response.headers_mut().values_mut() {
        let hidden = value.to_str().ok().and_then(|text| endpoint.without_key(text).parse().ok());
        *value = hidden.unwrap_or_else(|| value.clone());
    }
    let start = error_start(response).unwrap_or_default();
    let text = String::from_utf8_lossy(&start);
    let hidden = endpoint.without_key(&text);
    if hidden != text {
        *response.body_mut() = Bytes::from(hidden).into();
        response.headers_mut().remove(CONTENT_LENGTH);
        response.headers_mut().remove(CONTENT_ENCODING);
    }
}
