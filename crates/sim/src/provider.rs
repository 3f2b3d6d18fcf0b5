use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, Full, Limited};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use tokio::time::{Instant, sleep};
use tower_service::Service;

use crate::account::{Account, Charge};
use crate::request::Call;
use crate::{Report, SIMULATED_HEADER, Scenario, answer, headers};

const LARGEST_BODY: usize = 64 << 20;
/// The provider's clock starts within a minute of this epoch time, in January 2027.
const EPOCH: f64 = 1_799_107_200.0;
const ERROR_LATENCY: Duration = Duration::from_millis(30);
const OUTPUT_WITHOUT_CAP: u64 = 200;

/// A running [`Scenario`]. Clones share one account.
#[derive(Clone, Debug)]
pub struct Provider(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    scenario: Scenario,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    rng: SmallRng,
    account: Account,
    clock_at_start: f64,
    started: Option<Instant>,
}

impl State {
    /// Brings the account up to date, and gives the time since the first call.
    fn advance(&mut self) -> Duration {
        let elapsed = self.started.get_or_insert_with(Instant::now).elapsed();
        self.account.advance(self.clock_at_start + elapsed.as_secs_f64());
        elapsed
    }
}

async fn pause(duration: Duration) {
    // Even a sleep of no length waits for the timer's next tick.
    if !duration.is_zero() {
        sleep(duration).await;
    }
}

impl Provider {
    pub(crate) fn new(scenario: Scenario) -> Self {
        let mut rng = SmallRng::seed_from_u64(scenario.seed);
        let clock_at_start = EPOCH + 60.0 * rng.random::<f64>();
        let state = State {
            rng,
            account: Account::new(&scenario, clock_at_start),
            clock_at_start,
            started: None,
        };
        Self(Arc::new(Shared { scenario, state: Mutex::new(state) }))
    }

    /// What it has seen so far.
    pub fn report(&self) -> Report {
        self.0.state.lock().account.report()
    }

    fn budgets(&self, state: &mut State) -> HeaderMap {
        let (scenario, elapsed) = (&self.0.scenario, state.advance());
        if scenario.headers_stop.is_some_and(|stop| stop <= elapsed) {
            HeaderMap::new()
        } else {
            headers::budgets(scenario.style, &state.account)
        }
    }

    /// Counts a call, and gives its response, how long that takes, and what it was charged.
    fn arrive(&self, call: &Call) -> (Response<Full<Bytes>>, Duration, Option<Charge>) {
        let (scenario, state) = (&self.0.scenario, &mut *self.0.state.lock());
        let (elapsed, error_latency) = (state.advance(), ERROR_LATENCY.min(scenario.latency));
        state.account.report.received += 1;
        if let Some((_, status)) = scenario.outages.iter().find(|(span, _)| span.contains(&elapsed))
        {
            state.account.report.failed += 1;
            return (
                answer::error(
                    scenario.style,
                    *status,
                    ("server_error", "outage"),
                    "A simulated outage.",
                ),
                error_latency,
                None,
            );
        }

        let factors = &scenario.token_factor;
        let factor = factors.start + (factors.end - factors.start) * state.rng.random::<f64>();
        let charge = Charge {
            input: (call.characters as f64 / 4.0 * factor).ceil().max(1.0),
            counted_cap: call.cap.filter(|_| scenario.counts_cap).unwrap_or(0) as f64,
            output: (call.cap.unwrap_or(OUTPUT_WITHOUT_CAP) as f64
                * state.rng.random_range(0.2..1.0))
            .ceil(),
        };
        let (mut response, latency, charge) = match state.account.admit(&charge) {
            Ok(()) => {
                let latency = scenario
                    .latency
                    .mul_f64((0.5 * state.rng.sample::<f64, _>(StandardNormal)).exp());
                (
                    answer::success(call, &charge, state.account.report.admitted),
                    latency,
                    Some(charge),
                )
            }
            Err(shortfall) => (answer::refusal(scenario.style, &shortfall), error_latency, None),
        };
        if !scenario.stamps_at_completion {
            response.headers_mut().extend(self.budgets(state));
        }
        (response, latency, charge)
    }

    async fn answer(&self, call: Call) -> Response<Full<Bytes>> {
        let scenario = &self.0.scenario;
        let delay = scenario.reordering.mul_f64(self.0.state.lock().rng.random());
        pause(delay).await;
        let (mut response, latency, charge) = self.arrive(&call);
        drop(call);
        pause(latency).await;

        let state = &mut *self.0.state.lock();
        state.advance();
        charge.iter().for_each(|charge| state.account.complete(charge));
        if scenario.stamps_at_completion {
            response.headers_mut().extend(self.budgets(state));
        }
        headers::set(response.headers_mut(), "date", headers::date(state.account.now));
        response
    }
}

impl<B> Service<Request<B>> for Provider
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    type Response = Response<Full<Bytes>>;
    type Error = !;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, !>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (provider, (parts, body)) = (self.clone(), request.into_parts());
        let body = Limited::new(body, LARGEST_BODY).collect();
        Box::pin(async move {
            let call = body.await.map_err(|error| error.to_string()).and_then(|body| {
                Call::read(parts.uri.path(), &body.to_bytes())
                    .map_err(|error| format!("The body is not JSON: {error}."))
            });
            let mut response = match call {
                Ok(call) => provider.answer(call).await,
                Err(why) => answer::error(
                    provider.0.scenario.style,
                    400,
                    ("invalid_request_error", "invalid_body"),
                    &why,
                ),
            };
            headers::set(response.headers_mut(), SIMULATED_HEADER, true);
            Ok(response)
        })
    }
}
