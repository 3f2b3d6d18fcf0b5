//! An adaptive concurrency limit against upstreams with a hidden capacity.

use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;
use tower::{Layer, service_fn};
use tower_leeway::{Adaptive, ConcurrencyLayer, Key};
use tower_leeway_tests::upstream::{get, send};
use tower_leeway_tests::{millis, paused, secs};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Excess {
    Refused,
    SlowsEveryone,
}

struct Server {
    capacity: f64,
    open: f64,
    rng: SmallRng,
}

/// The mean limit in the second half of each phase. A phase has a capacity, and lasts as long as
/// 400 calls in a row.
fn limits(excess: Excess, spread: f64, capacities: &[f64], seed: u64) -> Vec<f64> {
    let mean_latency = if spread > 1.0 { 0.1 * (spread - 1.0) / spread.ln() } else { 0.1 };
    paused(async {
        let rng = SmallRng::seed_from_u64(seed);
        let server = Arc::new(Mutex::new(Server { capacity: capacities[0], open: 0.0, rng }));
        let shared = server.clone();
        let upstream = service_fn(move |_: Request<String>| {
            let server = shared.clone();
            async move {
                let latency = |Server { capacity, open, rng }: &mut Server| {
                    let work = 0.1 * spread.powf(rng.random()) * rng.random_range(0.9..1.1);
                    (excess == Excess::SlowsEveryone || *open < *capacity).then(|| {
                        *open += 1.0;
                        secs(work * (*open / *capacity).max(1.0))
                    })
                };
                let latency: Option<Duration> = latency(&mut server.lock());
                sleep(latency.unwrap_or(millis(20))).await;
                server.lock().open -= f64::from(latency.is_some());
                let status = if latency.is_some() { 200 } else { 503 };
                Ok::<_, !>(Response::builder().status(status).body(String::new()).unwrap())
            }
        });
        let layer = ConcurrencyLayer::adaptive(Adaptive::default());
        for _ in 0..400 {
            let service = layer.layer(upstream.clone());
            tokio::spawn(async move { while send(&service, get("a")).await.is_ok() {} });
        }
        let mut means = Vec::new();
        for &capacity in capacities {
            server.lock().capacity = capacity;
            sleep(secs(200.0 * mean_latency)).await;
            let mut sum = 0;
            for _ in 0..100 {
                sleep(secs(2.0 * mean_latency)).await;
                sum += layer.handle().slots(Key::NONE)[0].limit;
            }
            means.push(sum as f64 / 100.0);
        }
        means
    })
}

#[test]
fn it_finds_a_hidden_capacity_and_follows_it_down_and_up() {
    let capacities = [60.0, 30.0, 60.0];
    for (excess, spread, range) in [
        (Excess::Refused, 1.0, 0.85..1.1),
        (Excess::Refused, 100.0, 0.85..1.1),
        (Excess::SlowsEveryone, 1.0, 0.9..1.4),
        (Excess::SlowsEveryone, 100.0, 0.8..1.8),
    ] {
        for seed in 0..5 {
            let found = limits(excess, spread, &capacities, seed);
            println!("adaptive | {excess:?} | spread {spread} | {found:.0?}");
            let is_near = |(found, capacity): (&f64, f64)| range.contains(&(found / capacity));
            assert!(found.iter().zip(capacities).all(is_near), "{excess:?} {spread}: {found:?}");
        }
    }
}

#[test]
fn latency_that_varies_a_hundredfold_does_not_collapse_it() {
    for seed in 0..5 {
        let found = limits(Excess::SlowsEveryone, 100.0, &[1e6], seed)[0];
        assert!(found >= 380.0, "seed {seed}: {found}");
    }
}
