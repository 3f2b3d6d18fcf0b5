//! The preset beside each guess at a number of calls in flight.

use tower_leeway_sim::{Report, Scenario};
use tower_leeway_tests::burst::{Burst, mixed_calls};
use tower_leeway_tests::semaphore::send_with_semaphore;
use tower_leeway_tests::{paused, secs};

const CALLS: usize = 10_000;

fn provider() -> Scenario {
    Scenario::openai(3_000, 1_000_000).latency(secs(2.0))
}

fn with_semaphore(permits: usize) -> (usize, Report) {
    paused(async {
        let provider = provider().start();
        (
            send_with_semaphore(provider.clone(), permits, mixed_calls(CALLS, 0)).await,
            provider.report(),
        )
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
        let (lost, theirs) = with_semaphore(permits);
        row(&permits.to_string(), lost, &theirs);
        assert!(theirs.refused > ours.refused || theirs.elapsed > ours.elapsed, "{permits}");
    }
}
