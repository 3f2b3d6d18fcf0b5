//! The same targets on the real clock, through hyper and TCP, with other limits.

use futures_util::future::join_all;
use tower_leeway_sim::{Counts, Limit, Scenario, Style};
use tower_leeway_tests::burst::Burst;
use tower_leeway_tests::secs;

/// All at once, since each spends its half minute waiting.
#[tokio::test(flavor = "multi_thread")]
async fn every_provider_is_paced_over_real_sockets() {
    let requests = |count, seconds| Limit::new(Counts::Requests, count, secs(seconds));
    let openai = || Scenario::openai(6_000, 1_500_000).starting_with(0.05);
    let anthropic = Scenario::anthropic(4_000, 800_000, 400_000).starting_with(0.05);
    let windows = Scenario::new(Style::GitHub).limit(requests(400, 10.0).fixed_window());
    let hidden = Scenario::openai(6_000, 9_000_000).limit(requests(40, 1.0).hidden());
    let cases = [
        (Burst::new("Continuous refill", openai(), 1_700), 0.001, 1.03),
        (Burst::new("Estimates 30% off", openai().token_factor(0.7..1.3), 1_700), 0.001, 1.03),
        (
            Burst::new("Stamped at completion", openai().stamping_at_completion(), 1_700),
            0.001,
            1.03,
        ),
        (Burst::new("Anthropic", anthropic, 1_500), 0.001, 1.04),
        (Burst::new("Fixed windows, 403", windows.starting_with(0.05), 1_450), 0.001, 1.03),
        (Burst::new("An unseen client", openai().shared_with_others(0.4), 1_100), 0.01, 1.06),
        (Burst::new("Four copies", openai(), 1_700).copies(4), 0.01, 1.06),
        (
            Burst::new("No headers", Scenario::new(Style::Silent).limit(requests(40, 1.0)), 1_500),
            0.02,
            1.10,
        ),
        (Burst::new("A hidden limit", hidden, 1_500), 0.02, 1.10),
    ];
    let reports = join_all(cases.iter().map(|(burst, ..)| burst.run_over_sockets())).await;
    let is_met = |((burst, refused, time), report): (&(Burst, f64, f64), _)| {
        burst.meets(&[report], *refused, *time)
    };
    assert_eq!(cases.iter().zip(reports).map(is_met).collect::<Vec<_>>(), [true; 9]);
}
