//! A provider with no limit, which refuses some calls at random.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{Response, StatusCode};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower::util::MapResponse;
use tower_leeway_sim::{Scenario, Style};
use tower_leeway_tests::burst::{SEEDS, mixed_calls, preset, send_all};
use tower_leeway_tests::{paused, secs};

/// The seconds that each call took, shortest first. They arrive at random, `gap` apart on average.
fn times(chance: f64, calls: usize, gap: f64, seed: u64) -> Vec<f64> {
    paused(async {
        let provider = Scenario::new(Style::Silent).seed(seed).start();
        let rng = Mutex::new(SmallRng::seed_from_u64(seed));
        let fickle = MapResponse::new(provider, |mut response: Response<_>| {
            if rng.lock().random_bool(chance) {
                *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
            }
            response
        });
        let client = &[preset(seed).layer(fickle)];
        let (mut arrivals, mut at) = (SmallRng::seed_from_u64(!seed), 0.0);
        let timed = mixed_calls(calls, seed).into_iter().map(|call| {
            at -= gap * arrivals.random::<f64>().ln();
            async move {
                sleep(secs(at)).await;
                let start = Instant::now();
                assert_eq!(send_all(client, vec![call]).await, 0, "seed {seed}");
                start.elapsed().as_secs_f64()
            }
        });
        let mut times: Vec<f64> = FuturesUnordered::from_iter(timed).collect().await;
        times.sort_by(f64::total_cmp);
        times
    })
}

#[test]
fn a_burst_is_not_brought_to_a_halt() {
    for (seed, chance) in (0..SEEDS).zip([0.05, 0.02, 0.1].into_iter().cycle()) {
        let longest = times(chance, 2_000, 0.0, seed)[1_999];
        println!("pacing | a burst, with 429s by a chance of {chance} | {longest:.0} s");
        assert!(longest < 200.0, "seed {seed}: {longest} s");
    }
}

#[test]
fn a_steady_load_does_not_fall_ever_further_behind() {
    for (chance, gap) in [(0.01, 0.05), (0.02, 0.5)] {
        let runs: Vec<_> = (0..SEEDS).map(|seed| times(chance, 6_000, gap, seed)).collect();
        let worst = |rank: usize| runs.iter().map(|times| times[rank]).fold(0.0, f64::max);
        let (median, longest) = (worst(3_000), worst(5_999));
        println!(
            "pacing | {gap} s apart, by a chance of {chance} | {median:.0} s | {longest:.0} s"
        );
        assert!(median < 30.0, "by a chance of {chance}, the median call took {median} s");
    }
}
