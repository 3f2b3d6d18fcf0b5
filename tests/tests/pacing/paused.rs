use tower::{Layer, ServiceBuilder};
use tower_leeway::{CircuitBreakerLayer, ConcurrencyLayer, HeaderBudgetLayer, RetryLayer};
use tower_leeway_sim::{Counts, Limit, Scenario, Style};
use tower_leeway_tests::burst::{Burst, SEEDS, mixed_calls, preset, send_all};
use tower_leeway_tests::{paused, secs};

fn openai() -> Scenario {
    Scenario::openai(3_000, 1_000_000).latency(secs(2.0))
}

fn requests(count: u64, seconds: f64) -> Limit {
    Limit::new(Counts::Requests, count, secs(seconds))
}

#[test]
fn ten_thousand_calls_use_the_whole_quota() {
    Burst::new("Continuous refill", openai(), 10_000).check_paused(0.001, 1.03);
}

#[test]
fn a_bucket_that_starts_nearly_spent() {
    let scenario = Scenario::openai(6_000, 1_500_000).starting_with(0.05);
    Burst::new("Starting nearly spent", scenario, 2_000).check_paused(0.001, 1.03);
}

#[test]
fn requests_as_the_tighter_limit() {
    let scenario = Scenario::openai(500, 2_000_000).latency(secs(2.0));
    Burst::new("Requests are the tighter limit", scenario, 2_000).check_paused(0.001, 1.03);
}

#[test]
fn estimates_that_are_off() {
    for (name, factor) in [
        ("Estimates 30% low", 1.3..1.3),
        ("Estimates 30% high", 0.7..0.7),
        ("Estimates 30% off either way", 0.7..1.3),
    ] {
        Burst::new(name, openai().token_factor(factor), 8_000).check_paused(0.001, 1.03);
    }
}

#[test]
fn an_output_cap_that_is_not_counted() {
    Burst::new("Output cap not counted", openai().ignoring_output_cap(), 10_000)
        .check_paused(0.001, 1.03);
}

#[test]
fn readings_stamped_at_completion() {
    Burst::new("Readings stamped at completion", openai().stamping_at_completion(), 8_000)
        .check_paused(0.001, 1.03);
}

#[test]
fn anthropic_with_input_as_the_tighter_limit() {
    let scenario = Scenario::anthropic(4_000, 400_000, 200_000).latency(secs(2.0));
    Burst::new("Anthropic, input tighter", scenario, 5_000).check_paused(0.001, 1.04);
}

#[test]
fn anthropic_with_output_as_the_tighter_limit() {
    let scenario = Scenario::anthropic(4_000, 2_000_000, 80_000).latency(secs(2.0));
    Burst::new("Anthropic, output tighter", scenario, 3_000).check_paused(0.001, 1.04);
}

#[test]
fn fixed_windows_that_refuse_with_403() {
    let scenario = Scenario::new(Style::GitHub).limit(requests(1_000, 60.0).fixed_window());
    Burst::new("Fixed windows, 403", scenario.starting_with(0.1), 4_200).check_paused(0.001, 1.03);
}

#[test]
fn fixed_windows_in_openais_headers() {
    let scenario = Scenario::new(Style::OpenAi)
        .limit(Limit::new(Counts::Tokens, 300_000, secs(60.0)).fixed_window());
    Burst::new("Fixed windows of tokens", scenario.starting_with(0.1), 2_400)
        .check_paused(0.001, 1.03);
}

#[test]
fn a_window_is_not_overspent_when_calls_overtake_each_other() {
    let scenario = Scenario::new(Style::GitHub).limit(requests(400, 60.0).fixed_window());
    Burst::new(
        "Fixed windows, much reordering",
        scenario.reordering(secs(0.4)).starting_with(0.1),
        1_700,
    )
    .check_paused(0.001, 1.03);
}

#[test]
fn a_spell_of_errors_does_not_leave_it_crawling() {
    for status in [429, 503] {
        let scenario = Scenario::new(Style::Silent).limit(requests(50, 1.0));
        let burst =
            Burst::new("A spell of errors", scenario.outage(secs(10.0)..secs(40.0), status), 3_000);
        let report = burst.run_paused(0);
        assert!(report.elapsed < report.ideal + secs(45.0), "{status}: {report:?}");
    }
}

#[test]
fn an_unseen_client() {
    Burst::new("An unseen client takes 40%", openai().shared_with_others(0.4), 5_000)
        .check_paused(0.01, 1.06);
}

#[test]
fn four_uncoordinated_copies() {
    Burst::new("Four copies", openai(), 8_000).copies(4).check_paused(0.01, 1.06);
}

#[test]
fn no_headers() {
    let silent = || Scenario::new(Style::Silent);
    let cases = [
        (
            "No headers, a minute's burst",
            silent().limit(requests(1_200, 60.0)).latency(secs(2.0)),
            5_000,
        ),
        ("No headers, a second's burst", silent().limit(requests(30, 1.0)), 3_000),
        ("No headers, one-second windows", silent().limit(requests(30, 1.0).fixed_window()), 3_000),
        (
            "No headers, tokens",
            silent().limit(Limit::new(Counts::Tokens, 600_000, secs(60.0))),
            4_000,
        ),
    ];
    for (name, scenario, calls) in cases {
        Burst::new(name, scenario, calls).check_paused(0.02, 1.10);
    }
}

#[test]
fn no_headers_and_one_minute_windows() {
    let scenario = Scenario::new(Style::Silent).limit(requests(1_000, 60.0).fixed_window());
    let burst = Burst::new("No headers, one-minute windows", scenario, 8_000);
    // A first window that ends during the slow start cannot all be spent, so a ninth is needed.
    let reports = (0..SEEDS).map(|seed| burst.run_paused(seed));
    let (cut_short, whole): (Vec<_>, Vec<_>) = reports.partition(|it| it.ideal < secs(365.0));
    burst.check(&whole, 0.02, 1.10);
    burst.check(&cut_short, 0.02, 1.10 + 60.0 / 360.0);
}

#[test]
fn a_hidden_limit_under_a_healthy_budget() {
    let scenario =
        Scenario::openai(3_000, 5_000_000).latency(secs(2.0)).limit(requests(25, 1.0).hidden());
    Burst::new("A hidden limit per second", scenario, 3_000).check_paused(0.02, 1.10);
}

#[test]
fn a_limit_that_halves_or_doubles_is_followed() {
    let silent = Scenario::new(Style::Silent).limit(requests(30, 1.0));
    for (name, scenario, most_refused, most_time) in
        [("With headers", openai(), 0.002, 1.04), ("No headers", silent, 0.02, 1.10)]
    {
        for factor in [0.5, 2.0] {
            let burst =
                Burst::new(name, scenario.clone().changing_limits(secs(60.0), factor), 8_000);
            let with_true_ideal = |seed| {
                let mut report = burst.run_paused(seed);
                report.ideal = secs(60.0) + (report.ideal - secs(60.0)).div_f64(factor);
                report
            };
            burst.check(&(0..5).map(with_true_ideal).collect::<Vec<_>>(), most_refused, most_time);
        }
    }
}

#[test]
fn a_days_budget_with_room_is_not_crawled_through() {
    let scenario = Scenario::new(Style::OpenAi).limit(requests(14_400, 86_400.0));
    let report = Burst::new("A day's budget", scenario, 5_000).run_paused(0);
    assert!(report.refused == 0 && report.elapsed < secs(10.0), "{report:?}");
}

#[test]
fn pacing_carries_on_when_headers_stop() {
    Burst::new("Headers stop coming", openai().headers_stopping(secs(40.0)), 6_000)
        .check_paused(0.01, 1.06);
}

#[test]
fn separate_layers_with_no_costs_given_use_the_average() {
    for seed in 0..5 {
        let report = paused(async {
            let provider = openai().seed(seed).start();
            let stack = ServiceBuilder::new()
                .layer(RetryLayer::default().seed(seed))
                .layer(CircuitBreakerLayer::default())
                .layer(ConcurrencyLayer::new(1_000))
                .layer(HeaderBudgetLayer::default())
                .service(provider.clone());
            assert_eq!(send_all(&[stack], mixed_calls(8_000, seed)).await, 0);
            provider.report()
        });
        assert!(
            report.refused_share() <= 0.002 && report.time_ratio() <= 1.04,
            "seed {seed}: {report:?}"
        );
    }
}

#[test]
fn a_thirty_second_outage_loses_nothing_and_adds_few_calls() {
    let mut most_added: f64 = 0.0;
    for (seed, status) in (0..SEEDS).zip([500, 503].into_iter().cycle()) {
        let (lost, report) = paused(async {
            let provider = openai().outage(secs(60.0)..secs(90.0), status).seed(seed).start();
            (
                send_all(&[preset(seed).layer(provider.clone())], mixed_calls(6_000, seed)).await,
                provider.report(),
            )
        });
        // Against the thousand or so calls that 30 s would have carried, not the whole run.
        assert!(
            lost == 0 && report.failed + report.refused <= 180,
            "seed {seed}: lost {lost}, {report:?}"
        );
        most_added =
            most_added.max((report.received - report.admitted) as f64 / report.admitted as f64);
    }
    println!("pacing | A 30 s outage adds {:.1}% to the calls sent", most_added * 100.0);
}
