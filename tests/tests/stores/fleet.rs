//! Shared limits. Each `Fleet` stands for one process.

use std::assert_matches;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower::Layer;
use tower_leeway::core::Gate;
use tower_leeway::llm::{Money, Price};
use tower_leeway::redis::Fleet;
use tower_leeway::retry::RetryBudget;
use tower_leeway::router::{Caps, Channel, Endpoint, ModelSpec, Router};
use tower_leeway::{Call, Cost, Key, KeyBy, Leeway, Line, Quota, Reason, Usage};
use tower_leeway_tests::redis::Redis;
use tower_leeway_tests::upstream::{Upstream, get, post, reason, send, send_together, status};
use tower_leeway_tests::{millis, secs};

pub async fn three(url: &str) -> Vec<Fleet> {
    let fleets = join_all((0..3).map(async |_| Fleet::connect(url).await.unwrap())).await;
    until(|| fleets.iter().all(|fleet| fleet.state().members == 3)).await;
    fleets
}

pub async fn until(condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            sleep(millis(5)).await;
        }
    };
    timeout(secs(10.0), waiting).await.unwrap();
}

/// When each call was admitted, with twenty always waiting at each gate.
pub async fn saturate(gates: &[Gate], length: Duration) -> Vec<Vec<f64>> {
    let started = Instant::now();
    let caller = async |gate: &Gate| {
        let mut times = Vec::new();
        while let Ok(permit) =
            tokio::time::timeout_at(started + length, gate.acquire(Cost::default())).await
        {
            times.push(permit.map(|_| started.elapsed().as_secs_f64()).unwrap());
        }
        times
    };
    join_all(gates.iter().map(async |gate| join_all((0..20).map(|_| caller(gate))).await.concat()))
        .await
}

pub fn most_in_a_second(times: &[Vec<f64>]) -> usize {
    let mut times = times.concat();
    times.sort_by(f64::total_cmp);
    let within =
        |(index, time): (usize, &f64)| times.partition_point(|it| *it < time + 1.0) - index;
    times.iter().enumerate().map(within).max().unwrap()
}

pub fn limited(fleets: &[Fleet], quota: Quota) -> Vec<Gate> {
    fleets.iter().map(|fleet| fleet.rate_limit("a", [quota]).gate().clone()).collect()
}

async fn admitted(gates: &[Gate], calls: usize, call: impl Into<Call> + Copy) -> usize {
    let tries = gates.iter().flat_map(|gate| (0..calls).map(|_| gate.acquire(call)));
    join_all(tries).await.iter().flatten().count()
}

fn refusing(fleets: &[Fleet], quota: Quota) -> Vec<Gate> {
    fleets.iter().map(|it| it.rate_limit("a", [quota]).line(Line::none()).gate().clone()).collect()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_bucket_is_spent_once_between_processes_of_a_cluster() {
    let nodes = Redis::cluster().await;
    let gates = refusing(&three(&nodes[2].url).await, Quota::per_hour(900).tokens());
    assert_eq!(admitted(&gates, 9, Cost::tokens(100)).await, 9);
    // At first the wait also covers the others' refused calls.
    let wait =
        async || gates[0].acquire(Cost::tokens(100)).await.unwrap_err().outcome().wait.unwrap();
    timeout(secs(5.0), async {
        while !(secs(390.0)..secs(401.0)).contains(&wait().await) {
            sleep(millis(300)).await;
        }
    })
    .await
    .unwrap();
    assert_matches!(
        reason(&gates[0].acquire(Cost::tokens(901)).await),
        Some(Reason::TooLarge { .. })
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_rate_is_used_whole_and_fairly_whatever_its_shape() {
    let run = async |quota: Quota, at_once: f64| {
        let redis = Redis::start_with("").await;
        let times = saturate(&limited(&three(&redis.url).await, quota), secs(4.9)).await;
        let (most, counts) = (
            quota.limit() as f64 * 5.0 + at_once,
            Vec::from_iter(times.iter().map(|it| it.len() as f64)),
        );
        assert!((0.93 * most..=most).contains(&counts.iter().sum()), "{quota:?}: {counts:?}");
        assert!(counts.iter().all(|count| *count > most / 6.0), "{quota:?}: {counts:?}");
        let busiest = most_in_a_second(&times);
        assert!(busiest as f64 <= quota.limit() as f64 + at_once, "{quota:?}: {busiest}");
    };
    run(Quota::per_second(50).sliding_window(), 0.0).await;
    run(Quota::per_second(50).burst(1), 1.0).await;
    run(Quota::per_second(2_000).burst(200), 200.0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn under_load_one_round_trip_serves_many_calls() {
    let redis = Redis::start_with("").await;
    let gate = &limited(&three(&redis.url).await, Quota::per_second(1_000_000))[0];
    let before = redis.script_calls().await;
    for _ in 0..20_000 {
        drop(gate.acquire(Cost::default()).await.unwrap());
    }
    assert!(redis.script_calls().await - before < 200);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_processs_refund_lets_anothers_waiter_go() {
    for quota in [Quota::per_hour(1_000).tokens(), Quota::per_hour(1_000).tokens().sliding_window()]
    {
        let redis = Redis::start_with("").await;
        let gates = limited(&three(&redis.url).await, quota);
        let first = gates[0].acquire(Cost::tokens(900)).await.unwrap();
        let mut waiting = gates[1].acquire(Cost::tokens(700));
        assert!(timeout(millis(300), &mut waiting).await.is_err());
        first.finish(None, Some(Usage::new(200, 100)));
        drop(timeout(secs(2.0), waiting).await.unwrap().unwrap());
        assert!(timeout(millis(300), gates[2].acquire(Cost::tokens(100))).await.is_err());
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_key_has_one_quota_over_all_processes() {
    let redis = Redis::start_with("").await;
    let keyed = |fleet: &Fleet| {
        fleet.keyed_rate_limit("a", KeyBy::TENANT, [Quota::per_hour(4)]).line(Line::none())
    };
    let gates =
        Vec::from_iter(three(&redis.url).await.iter().map(|fleet| keyed(fleet).gate().clone()));
    for name in ["ann", "bob"] {
        assert_eq!(admitted(&gates, 5, Call::default().key(Key::of(name))).await, 4);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn slots_are_shared_beside_a_quota_and_a_dead_processs_come_free() {
    let (redis, upstream) =
        (Redis::start_with("").await, Upstream::replying([status(200).after(millis(40))]));
    let fleets = three(&redis.url).await;
    let preset = |fleet| {
        Leeway::http()
            .learner(None)
            .concurrency(2)
            .quota(Quota::per_second(40).burst(1))
            .fleet(fleet, "a")
    };
    let services = Vec::from_iter(
        fleets.iter().map(|fleet| preset(fleet).build().unwrap().layer(upstream.clone())),
    );
    join_all(services.iter().map(|service| send_together(service, (0..20).map(|_| get("a")))))
        .await;
    assert!(
        (upstream.calls(), upstream.most_open()) == (60, 2) && upstream.elapsed() < 3.0,
        "{:?}",
        upstream.times()
    );

    let url = redis.url.clone();
    let dies = async move {
        let layer = Fleet::connect(&url).await.unwrap().concurrency("b", 1);
        layer.gate().acquire(Cost::default()).await.unwrap()
    };
    let _held =
        tokio::task::spawn_blocking(|| tokio::runtime::Runtime::new().unwrap().block_on(dies))
            .await;
    let died = Instant::now();
    drop(fleets[0].concurrency("b", 1).gate().acquire(Cost::default()).await.unwrap());
    assert!((secs(4.0)..secs(7.0)).contains(&died.elapsed()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_processs_retry_after_pauses_that_key_for_all() {
    let redis = Redis::start_with("").await;
    let upstream = Upstream::replying([status(429).header("retry-after", 2), status(200)]);
    let process = async || Fleet::connect(&redis.url).await.unwrap().header_budget("a");
    let (first, second) = (process().await, process().await);
    send(&first.layer(upstream.clone()), get("a")).await.unwrap();
    until(|| second.gate().obstacle(Call::default()).is_some()).await;
    let mut other_key = get("other");
    other_key.headers_mut().insert("authorization", "other".parse().unwrap());
    send_together(&second.layer(upstream.clone()), [get("a"), other_key]).await;
    let times = upstream.times();
    assert!(upstream.names() == ["a", "other", "a"] && times[2] - times[0] > 1.99, "{times:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_one_process_earns_or_spends_in_retries_is_pooled() {
    let redis = Redis::start_with("").await;
    let (fleets, budgets) = (three(&redis.url).await, [(); 3].map(|()| RetryBudget::new(0.1, 30)));
    fleets.iter().zip(&budgets).for_each(|(fleet, budget)| fleet.share_budget("a", budget));
    for (change, each) in [(0.0, 10.0), (60.0, 30.0), (-30.0, 20.0)] {
        budgets[0].adjust(change);
        until(|| budgets.iter().all(|budget| (budget.balance().unwrap() - each).abs() < 0.01))
            .await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_spend_cap_covers_all_processes_and_outlives_them_and_its_keys() {
    let mut redis = Redis::start_with("").await;
    let upstream = Upstream::replying([status(200)
        .body(r#"{"usage":{"input_tokens":1,"output_tokens":50}}"#)
        .after(millis(20))]);
    // Each call reserves 1, and costs half of that.
    let router = |fleet: &Fleet| {
        let model = ModelSpec::new("m").price(Price::new(Money::ZERO, "10000".parse().unwrap()));
        let builder = Router::builder()
            .channel(Channel::new("a", Endpoint::new("http://a.test").unwrap()), upstream.clone());
        let caps = Caps { total: "10".parse().ok(), daily: None };
        builder.model(model).caps(caps).store(std::sync::Arc::new(fleet.clone())).build().unwrap()
    };
    let chat = |_| post("v1/chat/completions", r#"{"model":"m","max_tokens":100}"#);
    let fleets = three(&redis.url).await;
    let routers = Vec::from_iter(fleets.iter().map(router));
    let results =
        join_all(routers.iter().map(|router| send_together(router, (0..20).map(chat)))).await;
    assert_eq!(
        results.iter().flatten().filter(|it| reason(it) == Some(Reason::SpendCap)).count(),
        41
    );

    let idle = router(&fleets[0]);
    sleep(secs(1.1)).await;
    redis.kill().await;
    until(|| fleets.iter().all(|fleet| fleet.state().is_away)).await;
    assert!(send(&idle, chat(0)).await.is_err());
    redis.start_again().await;
    until(|| fleets.iter().all(|fleet| fleet.state().members == 3 && !fleet.state().is_away)).await;
    join_all(fleets.iter().map(Fleet::leave)).await;
    let newcomer = Fleet::connect(&redis.url).await.unwrap();
    assert_eq!(reason(&send(&router(&newcomer), chat(0)).await), Some(Reason::SpendCap));
    assert_eq!((upstream.calls(), newcomer.state().members), (19, 1));
}
