//! What only a server can get wrong.

use std::assert_matches;
use std::future::pending;

use tokio::time::{Instant, sleep};
use tower_leeway::jobs::{Queue, QueueError};
use tower_leeway_tests::redis::Redis;
use tower_leeway_tests::secs;
use tower_leeway_tests::upstream::{self, Upstream};

use crate::workers::workers;
use crate::{enqueue, job, open, outcome, status};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn workers_outlast_an_outage_that_is_longer_than_their_leases() {
    let mut redis = Redis::start().await;
    let queue = open(&redis.url, |_| {}).await;
    let upstream = Upstream::replying([upstream::status(200).after(secs(2.0))]);
    for _ in 0..2 {
        tokio::spawn(
            workers(&open(&redis.url, |_| {}).await, upstream.clone())
                .lease(secs(1.0))
                .run(pending()),
        );
    }
    enqueue(&queue, [job("running")]).await;
    while upstream.calls() == 0 {
        status(&queue, "running").await;
    }
    redis.kill().await;
    assert_matches!(queue.stats().await, Err(QueueError::Store(_)));
    sleep(secs(5.0)).await;
    redis.start_again().await;

    let back = Instant::now();
    enqueue(&queue, [1, 2, 3].map(job)).await;
    for id in ["running", "1", "2", "3"] {
        assert_eq!(outcome(&queue, id).await, "completed 200");
    }
    assert!(back.elapsed() < secs(10.0) && upstream.calls() == 4);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn leases_and_delays_run_on_the_servers_clock() {
    let redis = Redis::start().await;
    let queue = open(&redis.url, |_| {}).await;
    enqueue(&queue, ["leased", "delayed"].map(job)).await;
    queue.take(2, secs(30.0)).await.unwrap()[1].1.defer(secs(10.0)).await.unwrap();
    tokio::time::pause();
    tokio::time::advance(secs(90.0)).await;
    tokio::time::resume();
    assert!(open(&redis.url, |_| {}).await.take(2, secs(30.0)).await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_serves_queues_from_any_node() {
    let nodes = Redis::cluster().await;
    for name in ["a", "b", "c", "d"] {
        let named = |node: &Redis| {
            let url = node.url.clone();
            async move { open(&url, |it| it.name = name.into()).await }
        };
        tokio::spawn(workers(&named(&nodes[0]).await, Upstream::ok()).run(pending()));
        let queue = named(&nodes[1]).await;
        enqueue(&queue, [job("a")]).await;
        assert_eq!(outcome(&queue, "a").await, "completed 200");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_later_format_is_not_touched() {
    let redis = Redis::start().await;
    redis.cli("eval redis.call('SET',KEYS[1],cmsgpack.pack({format=2})) 1 leeway:{default}:jobs:counts").await;
    assert!(Queue::open(&redis.url).await.unwrap_err().to_string().contains("in format 2"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_is_out_of_memory_starts_nothing_and_records_what_is_running() {
    let redis = Redis::start().await;
    let queue = open(&redis.url, |_| {}).await;
    enqueue(&queue, ["running", "waiting"].map(job)).await;
    let (_, lease) = queue.take(1, secs(30.0)).await.unwrap().remove(0);
    redis.cli("config set maxmemory 1").await;
    assert_eq!(queue.enqueue(job("new")).await, Err(QueueError::Full));
    assert_eq!(queue.take(1, secs(30.0)).await.unwrap_err(), QueueError::Full);
    lease.complete(&1).await.unwrap();
    assert_eq!(status(&queue, "running").await, "completed 1");
    assert!(queue.stats().await.unwrap().is_out_of_memory);
}
