//! The whole stack under random traffic, faults and changes, with its promises checked throughout.
//!
//! `LEEWAY_SEEDS=0..100000` chooses the seeds.

mod witness;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use http_body_util::BodyExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt};
use tower_leeway::circuit_breaker::BreakerState;
use tower_leeway::header_budget::Learner;
use tower_leeway::{
    Cost, Deadline, Key, KeyBy, Leeway, Line, Priority, Quota, Repeat, Share, Tenant, WhenFull,
};
use tower_leeway_tests::upstream::{Mark, post};
use tower_leeway_tests::{millis, paused, secs};

use self::witness::{Limits, MOST_TOKENS, PERIOD, Terms, Weather, Witness};

const STEPS: usize = 200;

struct World {
    rng: SmallRng,
    leeway: Leeway,
    witness: Witness,
    calls: Vec<Option<JoinHandle<()>>>,
}

fn limits(rng: &mut SmallRng) -> Limits {
    let tokens = rng.random_range(MOST_TOKENS..20 * MOST_TOKENS);
    Limits { slots: rng.random_range(1..12), requests: rng.random_range(1..30), tokens }
}

fn quotas(limits: Limits) -> [Quota; 2] {
    let window = |limit| Quota::new(limit, PERIOD).sliding_window();
    [window(limits.requests), window(limits.tokens).tokens()]
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (limits, attempts, learns) =
            (limits(&mut rng), rng.random_range(1..5), rng.random::<bool>());
        let when_full =
            *[WhenFull::Refuse, WhenFull::Wait, WhenFull::EvictLowest].choose(&mut rng).unwrap();
        let hedge_after = millis(*[200, 60_000].choose(&mut rng).unwrap());
        let [requests, tokens] = quotas(limits);
        let leeway = Leeway::llm()
            .keys(KeyBy::NOTHING)
            .concurrency(limits.slots)
            .quota(requests)
            .quota(tokens)
            .line(Line::new(rng.random_range(0..40)).when_full(when_full))
            .learner(learns.then(Learner::default))
            .retry(|it| it.seed(seed).attempts(attempts).hedge_after(hedge_after))
            .retry(|it| it.attempt_timeout(secs(2.0)).body_timeout(secs(2.0)));
        let witness = Witness::new(seed, limits, attempts, learns);
        Self { rng, leeway: leeway.build().unwrap(), witness, calls: Vec::new() }
    }

    fn call(&mut self) {
        let rng = &mut self.rng;
        let terms = Terms {
            id: self.calls.len(),
            tokens: rng.random_range(2..=MOST_TOKENS),
            repeat: *[Repeat::Unsafe, Repeat::Stateless, Repeat::Safe].choose(rng).unwrap(),
            deadline: rng
                .random_bool(0.4)
                .then(|| Deadline::after(millis(rng.random_range(0..5_000)))),
        };
        let request = post("v1/chat/completions", r#"{"model":"m"}"#)
            .with(terms)
            .with(Cost::tokens(terms.tokens))
            .with(terms.repeat)
            .with(Tenant::new(rng.random_range(0..3)))
            .with(*[Priority::High, Priority::Normal, Priority::Low].choose(rng).unwrap());
        let request = terms.deadline.into_iter().fold(request, Mark::with);
        let (reading, mut service) = (
            millis(*[0, 0, 10, 3_000].choose(rng).unwrap()),
            self.leeway.layer(self.witness.clone()),
        );
        self.calls.push(Some(tokio::spawn(async move {
            // A producer that waits for a place has not made its call yet.
            let ready = ServiceExt::<http::Request<String>>::ready(&mut service).await.unwrap();
            let (made, answered) = (Instant::now(), tower::Service::call(ready, request).await);
            assert!(
                terms.deadline.is_none_or(|it| Instant::now() <= it.0.max(made) + millis(1)),
                "a deadline passed"
            );
            let Ok(mut response) = answered else { return };
            while let Some(Ok(_)) = response.body_mut().frame().await {
                sleep(reading).await;
            }
        })));
    }

    async fn step(&mut self) {
        match self.rng.random_range(0..100) {
            ..45 => self.call(),
            45..48 => (0..20).for_each(|_| self.call()),
            48..58 if !self.calls.is_empty() => {
                let id = self.calls.len() - 1 - self.rng.random_range(0..self.calls.len().min(15));
                if let Some(call) = self.calls[id].take() {
                    call.abort();
                    assert!(!call.await.is_err_and(|error| error.is_panic()));
                    self.witness.cancelled(id);
                }
            }
            58..62 => {
                let limits = limits(&mut self.rng);
                self.witness.set_limits(limits);
                self.leeway.concurrency().set_limit(Share::Global, limits.slots);
                quotas(limits)
                    .iter()
                    .for_each(|it| assert!(self.leeway.quotas().set_quota(Share::Global, *it)));
            }
            62..67 => {
                let kinds = [
                    Weather::Fair,
                    Weather::Fair,
                    Weather::Changeable,
                    Weather::Outage,
                    Weather::Throttling,
                ];
                self.witness.set_weather(*kinds.choose(&mut self.rng).unwrap());
            }
            _ => sleep(millis(*[1, 20, 150, 900].choose(&mut self.rng).unwrap())).await,
        }
    }

    /// Lets all that can happen at this instant happen, and then looks.
    async fn check(&self) {
        let look = || (self.leeway.gate().state(), self.witness.sent());
        let mut still = 0;
        while still < 3 {
            let before = look();
            yield_now().await;
            still = if look() == before { still + 1 } else { 0 };
        }
        let state = self.leeway.gate().state();
        assert_eq!(state.in_flight, self.witness.open(), "a slot has leaked");
        let is_closed = self.leeway.breakers().state(Key::NONE) == BreakerState::Closed;
        assert!(
            !(state.waiting > 0 && is_closed && self.witness.surely_has_room()),
            "a waiter could pass"
        );
    }

    async fn run(mut self) {
        for _ in 0..STEPS {
            self.step().await;
            self.check().await;
        }
        self.witness.set_weather(Weather::Fair);
        for call in self.calls.drain(..).flatten() {
            timeout(Duration::from_secs(7_200), call).await.expect("a call is stuck").unwrap();
        }
        sleep(PERIOD).await;
        self.check().await;
        assert_eq!((self.leeway.gate().state().waiting, self.witness.open()), (0, 0));
        let quotas = self.leeway.quotas().quotas(Key::NONE);
        assert!(quotas.iter().all(|it| it.remaining == it.quota.size()), "tokens have leaked");
    }
}

#[test]
fn every_promise_holds_after_every_step() {
    let chosen = std::env::var("LEEWAY_SEEDS").unwrap_or("0..500".to_owned());
    let (from, to) = chosen.split_once("..").expect("LEEWAY_SEEDS is FROM..TO");
    for seed in from.parse().unwrap()..to.parse::<u64>().unwrap() {
        let run = catch_unwind(AssertUnwindSafe(|| paused(async { World::new(seed).run().await })));
        assert!(run.is_ok(), "run it again with LEEWAY_SEEDS={seed}..{}", seed + 1);
    }
}
