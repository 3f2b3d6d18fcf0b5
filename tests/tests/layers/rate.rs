use proptest::prelude::*;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_leeway::{Cost, Key, Line, Quota, RateLimitLayer, Reason, Share, Unit, Usage};
use tower_leeway_tests::upstream::{Mark, Upstream, get, reason, send, send_together};
use tower_leeway_tests::{assert_times, millis, paused, secs, seeded};

fn remaining(layer: &RateLimitLayer) -> Vec<u64> {
    layer.handle().quotas(Key::NONE).iter().map(|state| state.remaining).collect()
}

#[tokio::test(start_paused = true)]
async fn a_bucket_admits_its_burst_and_then_its_refill() {
    let upstream = Upstream::ok();
    let service = RateLimitLayer::new(Quota::per_minute(1_000).tokens()).layer(upstream.clone());
    send_together(&service, (0..8).map(|_| get("a").with(Cost::tokens(400)))).await;
    assert_times(&upstream.times(), &[0.0, 0.0, 12.0, 36.0, 60.0, 84.0, 108.0, 132.0]);
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_one_paces_evenly_without_drifting() {
    let upstream = Upstream::ok();
    let service = RateLimitLayer::new(Quota::per_second(300).burst(1)).layer(upstream.clone());
    send_together(&service, (0..3_000).map(|_| get("a"))).await;
    let even: Vec<_> = (0..3_000).map(|call| f64::from(call) / 300.0).collect();
    assert_times(&upstream.times(), &even);
}

#[tokio::test(start_paused = true)]
async fn a_second_a_minute_an_hour_and_a_day_all_hold_together() {
    let upstream = Upstream::ok();
    let layer = RateLimitLayer::new(Quota::per_second(1).sliding_window())
        .and(Quota::per_minute(2).sliding_window())
        .and(Quota::per_hour(3).sliding_window())
        .and(Quota::per_day(4).sliding_window());
    send_together(&layer.layer(upstream.clone()), (0..5).map(|_| get("a"))).await;
    assert_times(&upstream.times(), &[0.0, 1.0, 60.0, 3_600.0, 86_400.0]);
}

#[tokio::test(start_paused = true)]
async fn a_cost_that_can_never_fit_fails_at_once_with_both_numbers() {
    let upstream = Upstream::ok();
    let service = RateLimitLayer::new(Quota::per_minute(500).tokens()).layer(upstream.clone());
    let results = send_together(&service, [501, 500].map(|n| get("a").with(Cost::tokens(n)))).await;
    let too_large = Reason::TooLarge { cost: 501, limit: 500, unit: Unit::Tokens };
    assert_eq!(results.iter().map(reason).collect::<Vec<_>>(), [Some(too_large), None]);
    let message = results[0].as_ref().unwrap_err().to_string();
    assert_eq!(message, "a cost of 501 tokens can never fit a limit of 500");
    assert_times(&upstream.times(), &[0.0]);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_by_one_quota_spends_nothing_of_another() {
    let (requests, tokens) = (Quota::per_minute(10), Quota::per_minute(100).tokens());
    for (quotas, left) in [([requests, tokens], [9, 0]), ([tokens, requests], [0, 9])] {
        let layer = RateLimitLayer::new(quotas[0]).and(quotas[1]).line(Line::none());
        let service = layer.layer(Upstream::ok());
        send(&service, get("a").with(Cost::tokens(100))).await.unwrap();
        for _ in 0..20 {
            let error = send(&service, get("a").with(Cost::tokens(50))).await.unwrap_err();
            let refusal = error.refusal().unwrap();
            assert_eq!((refusal.reason, refusal.wait), (Reason::RateLimited, Some(secs(30.0))));
        }
        assert_eq!(remaining(&layer), left);
    }
}

#[tokio::test(start_paused = true)]
async fn cheap_calls_do_not_starve_a_costly_one() {
    let layer = RateLimitLayer::new(Quota::per_second(10).burst(100));
    let upstream = Upstream::ok();
    let service = layer.layer(upstream.clone());
    drop(layer.gate().try_acquire(Cost::requests(100)).unwrap());
    let small = (0..200).map(|index| {
        let service = &service;
        async move {
            sleep(millis(50 * index + 1)).await;
            send(service, get("small")).await.unwrap();
        }
    });
    let large = send(&service, get("large").with(Cost::requests(80)));
    tokio::join!(large, futures_util::future::join_all(small)).0.unwrap();
    assert_eq!(upstream.names()[0], "large");
    assert_times(&upstream.times()[..1], &[8.0]);
}

#[tokio::test(start_paused = true)]
async fn permits_work_without_tower_and_can_be_refunded_or_settled() {
    for quota in [Quota::per_hour(1_000), Quota::per_hour(1_000).sliding_window()] {
        let layer = RateLimitLayer::new(quota.tokens());
        let gate = layer.gate();
        let permit = gate.try_acquire(Cost::tokens(1_000)).unwrap();
        assert_eq!(reason(&gate.try_acquire(Cost::tokens(1))), Some(Reason::RateLimited));
        let (started, waiting) = (Instant::now(), gate.acquire(Cost::tokens(600)));
        permit.refund();
        waiting.await.unwrap().finish(None, Some(Usage::new(200, 150)));
        assert_eq!((remaining(&layer), started.elapsed()), (vec![650], secs(0.0)));
        gate.try_acquire(Cost::tokens(10)).unwrap().finish(None, Some(Usage::new(100, 50)));
        assert_eq!(remaining(&layer), [500]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_changed_quota_applies_to_those_already_waiting() {
    let (layer, upstream) = (RateLimitLayer::new(Quota::per_hour(1)), Upstream::ok());
    let service = layer.layer(upstream.clone());
    let raise = async {
        sleep(secs(5.0)).await;
        assert!(layer.handle().set_quota(Share::Global, Quota::per_second(1)));
        assert!(!layer.handle().set_quota(Share::Global, Quota::per_second(1).tokens()));
    };
    tokio::join!(send_together(&service, (0..3).map(|_| get("a"))), raise);
    assert_times(&upstream.times(), &[0.0, 6.0, 7.0]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_a_lowered_quota_can_never_fit_is_told_so() {
    let layer = RateLimitLayer::new(Quota::per_hour(100));
    drop(layer.gate().try_acquire(Cost::requests(100)));
    let waiting = layer.gate().acquire(Cost::requests(50));
    layer.handle().set_quota(Share::Global, Quota::per_hour(10));
    let too_large = Reason::TooLarge { cost: 50, limit: 10, unit: Unit::Requests };
    assert_eq!(reason(&waiting.await), Some(too_large));
}

/// Sends calls of these costs after these gaps, and gives each one's time and cost.
fn admissions(quota: Quota, calls: &[(u64, u64)]) -> Vec<(f64, u64)> {
    paused(async {
        let upstream = Upstream::ok();
        let service = RateLimitLayer::new(quota).layer(upstream.clone());
        let mut tasks = Vec::new();
        for &(gap, cost) in calls {
            sleep(millis(gap)).await;
            let (service, call) = (service.clone(), get("a").with(Cost::requests(cost)));
            tasks.push(tokio::spawn(async move { send(&service, call).await.unwrap() }));
        }
        futures_util::future::try_join_all(tasks).await.unwrap();
        upstream.times().into_iter().zip(calls.iter().map(|call| call.1)).collect()
    })
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_sliding_window_never_holds_more_than_its_limit(
        calls in prop::collection::vec((0..400_u64, 1..=10_u64), 1..80),
    ) {
        let sent = admissions(Quota::per_second(10).sliding_window(), &calls);
        for (first, &(start, _)) in sent.iter().enumerate() {
            let within = sent[first..].iter().take_while(|(time, _)| time - start < 1.0 - 1e-9);
            prop_assert!(within.map(|(_, cost)| cost).sum::<u64>() <= 10);
        }
    }

    #[test]
    fn a_bucket_never_gives_more_than_its_burst_and_refill(
        calls in prop::collection::vec((0..400_u64, 1..=7_u64), 1..80),
    ) {
        let sent = admissions(Quota::per_second(10).burst(7), &calls);
        for (first, &(start, _)) in sent.iter().enumerate() {
            let mut taken = 0;
            for &(time, cost) in &sent[first..] {
                taken += cost;
                // A waiter is charged as of up to 5 ms ago, to make up for late timers.
                prop_assert!(taken as f64 <= 7.0 + 10.0 * (time - start + 0.005) + 1e-6);
            }
        }
    }

    #[test]
    fn no_quota_or_cost_panics(limit: u64, period: std::time::Duration, burst: u64, cost: u64) {
        for quota in [Quota::new(limit, period).burst(burst), Quota::new(limit, period).sliding_window()] {
            let layer = RateLimitLayer::new(quota.tokens());
            let fits = u64::from(u32::try_from(cost).unwrap_or(u32::MAX)) <= quota.size();
            let permit = layer.gate().try_acquire(Cost::tokens(cost));
            prop_assert_eq!(permit.is_ok(), fits);
            permit.into_iter().for_each(|permit| permit.finish(None, Some(Usage::new(u64::MAX, cost))));
            layer.handle().set_quota(Share::Global, Quota::new(burst, period).tokens());
            prop_assert!(remaining(&layer)[0] <= burst);
        }
    }
}
