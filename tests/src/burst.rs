//! Throws many calls at a provider at once, and checks how they fared.

use std::net::SocketAddr;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tower::{Layer, Service, ServiceExt};
use tower_leeway::{BoxError, Leeway};
use tower_leeway_sim::{Report, Scenario, chat_request};

use crate::{loopback, paused};

pub type Chat = Request<Full<Bytes>>;

pub const SEEDS: u64 = 20;

/// Calls of mixed size, about 540 tokens on average: mostly short, with one in ten long.
pub fn mixed_calls(count: usize, seed: u64) -> Vec<Chat> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let call = |_| {
        let prompt = if rng.random_bool(0.1) {
            rng.random_range(500..3_000)
        } else {
            rng.random_range(20..400)
        };
        chat_request(prompt, [50, 100, 200, 400][rng.random_range(0..4)])
    };
    (0..count).map(call).collect()
}

pub fn aimed_at(address: SocketAddr, mut calls: Vec<Chat>) -> Vec<Chat> {
    for call in &mut calls {
        *call.uri_mut() = format!("http://{address}{}", call.uri()).parse().unwrap();
    }
    calls
}

pub fn preset(seed: u64) -> Leeway {
    Leeway::llm().retry(|retry| retry.seed(seed)).build().unwrap()
}

/// Sends all calls at once, shared out among the services, and counts those that fail.
pub async fn send_all<S, B>(services: &[S], calls: Vec<Chat>) -> usize
where
    S: Service<Chat, Response = Response<B>, Error: Into<BoxError>> + Clone,
    B: http_body::Body,
{
    let send = |(call, service): (Chat, &S)| {
        let sent = service.clone().oneshot(call);
        async {
            let Ok(response) = sent.await else { return false };
            response.status().is_success() & response.into_body().collect().await.is_ok()
        }
    };
    let results: FuturesUnordered<_> =
        calls.into_iter().zip(services.iter().cycle()).map(send).collect();
    results.filter(|succeeded| std::future::ready(!succeeded)).count().await
}

/// A burst against one provider, by so many uncoordinated copies of the preset.
#[derive(Clone)]
pub struct Burst {
    pub name: &'static str,
    pub scenario: Scenario,
    pub calls: usize,
    pub copies: u64,
}

impl Burst {
    pub fn new(name: &'static str, scenario: Scenario, calls: usize) -> Self {
        Self { name, scenario, calls, copies: 1 }
    }

    pub fn copies(self, copies: u64) -> Self {
        Self { copies, ..self }
    }

    /// The provider's report, once every call has succeeded.
    pub fn run_paused(&self, seed: u64) -> Report {
        paused(async {
            let provider = self.scenario.clone().seed(seed).start();
            let services: Vec<_> =
                (0..self.copies).map(|copy| preset(seed + copy).layer(provider.clone())).collect();
            let lost = send_all(&services, mixed_calls(self.calls, seed)).await;
            assert_eq!(lost, 0, "{}, seed {seed}: {:?}", self.name, provider.report());
            provider.report()
        })
    }

    pub async fn run_over_sockets(&self) -> Report {
        let (provider, (listener, address)) = (self.scenario.clone().start(), loopback().await);
        let server = tokio::spawn(provider.clone().serve(listener));
        let client = |copy| preset(copy).layer(tower_leeway::hyper::client().unwrap());
        let services: Vec<_> = (0..self.copies).map(client).collect();
        let lost = send_all(&services, aimed_at(address, mixed_calls(self.calls, 0))).await;
        server.abort();
        assert_eq!(lost, 0, "{}: {:?}", self.name, provider.report());
        provider.report()
    }

    /// Holds the worst of all seeds to the targets.
    pub fn check_paused(&self, most_refused: f64, most_time: f64) {
        let reports: Vec<_> = (0..SEEDS).map(|seed| self.run_paused(seed)).collect();
        self.check(&reports, most_refused, most_time);
    }

    pub fn check(&self, reports: &[Report], most_refused: f64, most_time: f64) {
        assert!(self.meets(reports, most_refused, most_time), "{} missed its target", self.name);
    }

    /// Prints the worst figures, and says whether they are within the targets.
    pub fn meets(&self, reports: &[Report], most_refused: f64, most_time: f64) -> bool {
        let worst = |figure: fn(&Report) -> f64| reports.iter().map(figure).fold(0.0, f64::max);
        let (refused, time) = (worst(Report::refused_share), worst(Report::time_ratio));
        let ideal = reports[0].ideal.as_secs_f64();
        println!(
            "pacing | {} | {} calls, {ideal:.0} s | {:.2}% | {time:.3} |",
            self.name,
            self.calls,
            refused * 100.0
        );
        refused <= most_refused && time <= most_time
    }
}
