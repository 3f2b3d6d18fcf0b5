//! What people do without us: guess a number of calls in flight, and retry.

use std::sync::Arc;

use http_body_util::BodyExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::Semaphore;
use tower::{ServiceExt, service_fn};
use tower_leeway_sim::{Report, Scenario};
use tower_leeway_tests::burst::{Burst, Chat, mixed_calls, send_all};
use tower_leeway_tests::{paused, secs};

const CALLS: usize = 10_000;

fn provider() -> Scenario {
    Scenario::openai(3_000, 1_000_000).latency(secs(2.0))
}

/// Retries as OpenAI's SDK does: twice, after `retry-after-ms`, or else after a backoff.
fn with_semaphore(permits: usize, seed: u64) -> (usize, Report) {
    paused(async {
        let (provider, semaphore) =
            (provider().seed(seed).start(), Arc::new(Semaphore::new(permits)));
        let rng = parking_lot::Mutex::new(SmallRng::seed_from_u64(seed));
        let client = service_fn(async |call: Chat| {
            let _permit = semaphore.acquire().await;
            for backoff in [0.5, 1.0] {
                let response = provider.clone().oneshot(call.clone()).await?;
                if response.status() != 429 {
                    return Ok(response.map(BodyExt::boxed));
                }
                let hint = response.headers().get("retry-after-ms");
                let hint = hint.and_then(|hint| hint.to_str().ok()?.parse::<f64>().ok());
                let backoff = backoff * rng.lock().random_range(0.75..1.0);
                tokio::time::sleep(secs(hint.map_or(backoff, |millis| millis / 1e3))).await;
            }
            provider.clone().oneshot(call).await.map(|response| response.map(BodyExt::boxed))
        });
        (send_all(&[client], mixed_calls(CALLS, seed)).await, provider.report())
    })
}

#[test]
fn no_guess_at_a_semaphore_is_both_as_fast_and_as_clean() {
    let ours = Burst::new("preset", provider(), CALLS).run_paused(0);
    let row = |name: &str, lost: usize, report: &Report| {
        let (refused, time) = (report.refused, report.elapsed.div_duration_f64(ours.ideal));
        println!("semaphore | {name} | {lost} lost | {refused} refused | {time:.3} |");
    };
    row("preset", 0, &ours);
    for permits in [20, 50, 70, 80, 85, 90, 100, 200] {
        let (lost, theirs) = with_semaphore(permits, 0);
        row(&permits.to_string(), lost, &theirs);
        assert!(theirs.refused > ours.refused || theirs.elapsed > ours.elapsed, "{permits}");
    }
}
