//! While Redis is away.

use tokio::time::{sleep, timeout};
use tower_leeway::redis::{Fleet, WhenAway};
use tower_leeway::{Cost, Quota, Reason};
use tower_leeway_tests::redis::Redis;
use tower_leeway_tests::secs;
use tower_leeway_tests::upstream::reason;

use crate::fleet::{limited, most_in_a_second, saturate, three, until};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_process_keeps_to_its_share_and_recovers_without_keys_or_scripts() {
    let mut redis = Redis::start_with("").await;
    let fleets = three(&redis.url).await;
    let gates = limited(&fleets, Quota::per_second(60).sliding_window());
    let outage = async {
        sleep(secs(1.5)).await;
        redis.kill().await;
        until(|| fleets.iter().all(|fleet| fleet.state().is_away)).await;
        sleep(secs(4.0)).await;
        redis.start_again().await;
    };
    let (times, ()) = tokio::join!(saturate(&gates, secs(8.0)), outage);
    assert!(most_in_a_second(&times) <= 60, "{times:?}");
    for times in &times {
        let while_away = times.iter().filter(|time| (3.0..5.0).contains(*time)).count();
        assert!((34..=40).contains(&while_away), "{while_away}");
    }
    assert!(fleets.iter().all(|fleet| !fleet.state().is_away));
    assert!(saturate(&gates[..1], secs(2.2)).await[0].len() >= 115);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_hangs_is_away_too_and_calls_are_refused_or_allowed_by_choice() {
    let redis = Redis::start_with("").await;
    let gate = async |choice| {
        let fleet = Fleet::builder().when_away(choice).connect(&redis.url).await.unwrap();
        limited(&[fleet], Quota::per_hour(1)).remove(0)
    };
    let choices = [
        (gate(WhenAway::Refuse).await, Some(Reason::StoreAway)),
        (gate(WhenAway::Allow).await, None),
    ];
    redis.cli("client pause 60000").await;
    for (gate, expected) in choices.iter().cycle().take(6) {
        assert_eq!(
            reason(&timeout(secs(2.0), gate.acquire(Cost::default())).await.unwrap()),
            *expected
        );
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_password_is_used_and_never_quoted() {
    let redis = Redis::start_with("--requirepass the-right-one").await;
    let url = |password| redis.url.replace("//", &format!("//:{password}@"));
    Fleet::connect(&url("the-right-one")).await.unwrap();
    for url in
        [url("the-wrong-one"), redis.url.clone(), url("the-wrong-one").replace("redis:", "http:")]
    {
        assert!(!Fleet::connect(&url).await.unwrap_err().to_string().contains("the-wrong-one"));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_an_idle_process_has_spent_stays_spent_through_an_outage_and_a_loss_of_keys() {
    let mut redis = Redis::start_with("").await;
    let fleets = three(&redis.url).await;
    let gates = limited(&fleets, Quota::per_minute(6).sliding_window());
    assert_eq!(saturate(&gates[..1], secs(1.0)).await[0].len(), 6);
    redis.kill().await;
    assert!(saturate(&gates[..1], secs(2.0)).await[0].is_empty());
    redis.start_again().await;
    while !redis.cli("keys *log*").await.contains("window") {}
    until(|| !fleets[1].state().is_away).await;
    assert!(saturate(&gates[1..2], secs(1.0)).await[0].is_empty());
}
