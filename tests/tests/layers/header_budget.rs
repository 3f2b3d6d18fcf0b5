//! Single readings and pauses. Whole bursts are in the `pacing` tests.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use proptest::prelude::*;
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder};
use tower_leeway::core::{Reading, Reset};
use tower_leeway::header_budget::Learner;
use tower_leeway::http::Dialect;
use tower_leeway::{
    Backoff, Cost, HeaderBudgetLayer, Http, Key, Leeway, Model, Quota, Reason, RetryLayer,
};
use tower_leeway_tests::upstream::{
    Mark, Reply, Upstream, get, reason, send, send_together, status,
};
use tower_leeway_tests::{millis, paused, secs, seeded};

fn eager() -> HeaderBudgetLayer {
    HeaderBudgetLayer::new(Learner::default().without_slow_start())
}

/// How long the call after this reply is held.
async fn hold_after(layer: HeaderBudgetLayer, reply: Reply) -> f64 {
    let upstream = Upstream::replying([reply, status(200)]);
    let service = layer.layer(upstream.clone());
    for _ in 0..2 {
        send(&service, get("a")).await.unwrap();
    }
    upstream.times()[1]
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_with_no_limit_holds_the_next_call_until_its_reset() {
    let date = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    for (reset, expected) in
        [("250ms", 0.25), ("2m5.5s", 125.5), ("12", 12.0), ("1700000040", 40.0), ("soon", 1.0)]
    {
        let reply = status(200)
            .header("date", httpdate::fmt_http_date(date))
            .header("x-ratelimit-remaining-requests", 0)
            .header("x-ratelimit-reset-requests", reset);
        let held = hold_after(HeaderBudgetLayer::default(), reply).await;
        assert!((expected..expected + 0.02).contains(&held), "{reset}: {held}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_older_reading_that_comes_later_is_ignored() {
    let reading = |remaining, delay| {
        let reply = status(200).header("ratelimit-remaining", remaining);
        reply.header("ratelimit-reset", 10).after(millis(delay))
    };
    let upstream = Upstream::replying([reading(6, 200), reading(0, 100), status(200)]);
    let service = eager().layer(upstream.clone());
    send_together(&service, [get("1"), get("2")]).await;
    send(&service, get("3")).await.unwrap();
    assert!((10.0..10.3).contains(&upstream.times()[2]), "{:?}", upstream.times());
}

#[tokio::test(start_paused = true)]
async fn minus_ones_say_nothing() {
    let unknown = |code| {
        let fields = [("x-ratelimit-limit-tokens", -1), ("x-ratelimit-remaining-tokens", -1)];
        let reply =
            fields.into_iter().fold(status(code), |it, (name, value)| it.header(name, value));
        reply.header("x-ratelimit-reset-tokens", 0)
    };
    let leeway = Leeway::http()
        .quota(Quota::per_minute(1_000).tokens())
        .retry(|retry| retry.backoff(Backoff::constant(millis(250))))
        .build()
        .unwrap();
    let upstream = Upstream::replying([unknown(200), unknown(429), unknown(200)]);
    let service = leeway.layer(upstream.clone());
    send(&service, get("a").with(Cost::tokens(100))).await.unwrap();
    assert_eq!(leeway.quotas().quotas(Key::NONE)[0].remaining, 900);
    assert_eq!(leeway.budgets().learned()[0].1.budgets, []);
    send(&service, get("a")).await.unwrap();
    assert!((0.25..2.0).contains(&(upstream.times()[2] - upstream.times()[1])));
}

#[tokio::test(start_paused = true)]
async fn retry_after_pauses_the_whole_key_and_is_only_ever_extended() {
    let throttle = |seconds, delay| status(429).header("retry-after", seconds).after(millis(delay));
    let upstream = Upstream::replying([throttle(30, 10), throttle(2, 20), status(200)]);
    let service = eager().layer(upstream.clone());
    let call = |model: &str| get(model).with(Model::new(model));
    send_together(&service, [call("a"), call("a")]).await;
    send_together(&service, [call("a"), call("b")]).await;
    assert_eq!(upstream.names()[2..], ["b", "a"]);
    let times = upstream.times();
    assert!(times[2] < 0.1 && (30.0..31.0).contains(&times[3]), "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn retry_after_on_a_success_is_no_pause() {
    assert!(hold_after(eager(), status(200).header("retry-after", 30)).await < 0.01);
}

#[tokio::test(start_paused = true)]
async fn an_absurd_pause_does_not_stall_a_key_for_ever() {
    let upstream = Upstream::replying([status(429).header("retry-after", 30_000_000), status(200)]);
    let service = HeaderBudgetLayer::default().layer(upstream);
    send(&service, get("a")).await.unwrap();
    assert_eq!(reason(&send(&service, get("a")).await), Some(Reason::Paused));
    sleep(secs(60.0)).await;
    assert!(send_together(&service, (0..5).map(|_| get("a"))).await[0].is_ok());
    assert!(send_together(&service, (0..5).map(|_| get("a"))).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn any_named_budget_admits_a_call_only_when_its_tokens_fit() {
    let reply = status(200)
        .header("x-ratelimit-limit-project-tokens", 6_000)
        .header("x-ratelimit-remaining-project-tokens", 1_000)
        .header("x-ratelimit-reset-project-tokens", "50s");
    for (tokens, expected) in [(500, 0.0..0.01), (3_000, 20.0..50.1)] {
        let upstream = Upstream::replying([reply.clone()]);
        let service = eager().layer(upstream.clone());
        for tokens in [100, tokens] {
            send(&service, get("a").with(Cost::tokens(tokens))).await.unwrap();
        }
        assert!(expected.contains(&upstream.times()[1]), "{:?}", upstream.times());
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_with_an_absurd_cap_does_not_stall_those_after_it() {
    let reading = status(200)
        .header("x-ratelimit-limit-tokens", 6_000)
        .header("x-ratelimit-remaining-tokens", 5_900)
        .header("x-ratelimit-reset-tokens", "1s");
    for (bare, longest) in [(400, 2.0), (200, 20.0)] {
        let upstream = Upstream::replying([reading.clone(), status(bare), reading.clone()]);
        let service = eager().layer(upstream.clone());
        for cap in [0, 999_999_999, 0] {
            send(&service, get("a").with(Cost::tokens(100).with_output(cap))).await.unwrap();
        }
        assert!(upstream.elapsed() < longest, "{:?}", upstream.times());
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_first_call_does_not_hold_the_rest_back_for_long() {
    let upstream = Upstream::replying([status(200).after(secs(300.0))]);
    let service = HeaderBudgetLayer::default().layer(upstream.clone());
    send_together(&service, (0..100).map(|_| get("a"))).await;
    let times = upstream.times();
    assert!(times[1] <= 1.01 && times[99] < 10.0, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn users_can_add_a_dialect() {
    struct Credits;
    impl Dialect for Credits {
        fn read_budgets<'a>(&self, headers: &'a HeaderMap, reading: &mut Reading<'a>) {
            if let Some(budget) = headers.get("x-no-credits").and_then(|_| reading.entry("credits"))
            {
                (budget.remaining, budget.reset) = (Some(0.0), Some(Reset::After(secs(7.0))));
            }
        }
    }
    let layer = eager().protocol(Http::new().dialect(Credits));
    assert!((7.0..7.1).contains(&hold_after(layer, status(200).header("x-no-credits", 1)).await));
}

fn figure() -> impl Strategy<Value = String> {
    let odd =
        ["0", "1", "-1", "NaN", "inf", "1e308", "1e-300", "18446744073709551615", "0s", "9999h"];
    prop_oneof![
        prop::sample::select(odd.to_vec()).prop_map(str::to_owned),
        "[0-9]{1,13}(\\.[0-9]{1,3})?(ms|s|m)?",
    ]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn no_run_of_readings_panics_or_stalls_a_key_for_ever(
        readings in prop::collection::vec((prop::bool::weighted(0.3), [figure(), figure(), figure(), figure()]), 1..8),
    ) {
        let names = ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens", "retry-after"];
        let replies = readings.iter().map(|(is_throttle, values)| {
            let reply = status(if *is_throttle { 429 } else { 200 }).after(millis(30));
            names.into_iter().zip(values).fold(reply, |reply, (name, value)| reply.header(name, value))
        });
        let replies: Vec<_> = replies.chain([status(200)]).collect();
        let succeeded = paused(async {
            let service = ServiceBuilder::new()
                .layer(RetryLayer::default().attempts(1))
                .layer(HeaderBudgetLayer::default())
                .service(Upstream::replying(replies));
            let mut succeeded = 0;
            for _ in 0..40 {
                let call = send(&service, get("a").with(Cost::tokens(100)));
                let result = tokio::time::timeout(secs(2.0 * 3_700.0), call).await.expect("it stalled");
                succeeded += usize::from(result.is_ok_and(|response| response.status() == 200));
                sleep(secs(61.0)).await;
            }
            succeeded
        });
        prop_assert!(succeeded >= 20, "{succeeded}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_past_the_longest_wait_refuses_and_a_good_probe_ends_it() {
    let learner = Learner::default().without_slow_start().longest_wait(secs(100.0));
    let pause = |seconds| status(429).header("retry-after", seconds);
    let held = hold_after(HeaderBudgetLayer::new(learner.clone()), pause(100)).await;
    assert!((100.0..100.01).contains(&held));

    let upstream = Upstream::replying([pause(900), status(200).after(secs(1.0))]);
    let service = HeaderBudgetLayer::new(learner).layer(upstream.clone());
    send(&service, get("a")).await.unwrap();
    sleep(secs(59.0)).await;
    let error = send(&service, get("a")).await.unwrap_err();
    let refusal = error.refusal().unwrap();
    assert_eq!((refusal.reason, refusal.wait), (Reason::Paused, Some(secs(841.0))));
    sleep(secs(1.0)).await;
    send(&service, get("probe")).await.unwrap();
    send_together(&service, (0..50).map(|_| get("a"))).await;
    assert_eq!(upstream.times()[2..], [61.0; 50], "it started slowly again");
}

#[tokio::test(start_paused = true)]
async fn only_googles_key_in_a_query_tells_accounts_apart() {
    for (paths, keys) in [
        (["get?key=a", "get?key=b"], 1),
        (["x?key=AIzaA", "x?key=AIzaB"], 2),
        (["v1/models/m?key=a", "v1/models/m?key=b"], 2),
    ] {
        let layer = eager();
        send_together(&layer.layer(Upstream::ok()), paths.map(get)).await;
        assert_eq!(layer.gate().state().keys, keys);
    }
}
