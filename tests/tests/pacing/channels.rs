use tokio::time::sleep;
use tower_leeway_sim::Scenario;
use tower_leeway_tests::burst::{SEEDS, mixed_calls, send_all};
use tower_leeway_tests::channels::{figures, providers, router};
use tower_leeway_tests::{paused, secs};

const URL: &str = "http://simulated.test";

#[test]
fn unequal_channels_add_up() {
    for sizes in [&[1, 4][..], &[1, 1, 2, 3, 5]] {
        let run = |seed| {
            paused(async {
                let providers = providers(sizes, seed);
                let router = router(providers.iter().map(|it| (URL.to_owned(), it.clone())), seed);
                assert_eq!(send_all(&[router], mixed_calls(5_000, seed)).await, 0);
                figures(&providers, sizes)
            })
        };
        let (refused, time) =
            (0..SEEDS).map(run).fold((0.0, 0.0), |a, b| (b.0.max(a.0), b.1.max(a.1)));
        println!("pacing | {} channels | {:.2}% | {time:.3} |", sizes.len(), refused * 100.0);
        assert!(refused <= 0.001 && time <= 1.05);
    }
}

#[test]
fn a_channel_that_breaks_loses_no_call_gets_only_probes_and_is_used_once_it_heals() {
    for seed in 0..SEEDS {
        paused(async {
            let healthy =
                Scenario::openai(3_000, 1_000_000).starting_with(0.1).latency(secs(2.0)).seed(seed);
            let breaking = healthy.clone().outage(secs(20.0)..secs(50.0), 500).start();
            let router =
                [router([breaking.clone(), healthy.start()].map(|it| (URL.to_owned(), it)), seed)];
            let watch = async {
                sleep(secs(21.0)).await;
                breaking.report()
            };
            let (lost, early) = tokio::join!(send_all(&router, mixed_calls(6_000, seed)), watch);
            let end = breaking.report();
            // Three probes after each of 1, 2, 4 and 8 s.
            assert!(
                lost == 0 && end.failed - early.failed <= 12,
                "seed {seed}: {lost}, {early:?}, {end:?}"
            );
            assert!(end.admitted > early.admitted + 1_000, "seed {seed}: {end:?}");
        });
    }
}
