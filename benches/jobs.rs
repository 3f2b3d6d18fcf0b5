//! Jobs a second from enqueueing to acknowledgement, beside BullMQ on the same Redis.
//! It needs `redis-server`, node, and `npm ci` in `benches/node`.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::process::Command;
use tower_leeway::jobs::{Job, NewJob, Queue, QueueSettings, Workers};
use tower_leeway_tests::redis::Redis;

const JOBS: u64 = 50_000;
const AT_ONCE: u32 = 100;
const BACKLOG: u64 = 1_000_000;

async fn enqueue(queue: &Queue, jobs: u64, at_once: u32) {
    let payload = json!({"prompt": "x".repeat(200)});
    let enqueue = async |_| drop(queue.enqueue(NewJob::new(&payload).unwrap()).await.unwrap());
    stream::iter(0..jobs).for_each_concurrent(at_once as usize, enqueue).await;
}

/// With a backlog, the workers draw on it whenever they are ahead, so the time runs until as many
/// jobs have been both enqueued and acknowledged.
async fn ours(url: &str, backlog: u64) -> f64 {
    let mut settings = QueueSettings::default();
    settings.name = backlog.to_string();
    let queue = Queue::open_with(url, settings).await.unwrap();
    enqueue(&queue, backlog, 2_000).await;

    let service = tower::service_fn(async |_: Job<Value>| Ok::<_, !>("done"));
    let started = Instant::now();
    let all_done = async {
        enqueue(&queue, JOBS, AT_ONCE).await;
        while queue.stats().await.unwrap().completed < JOBS {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    Workers::new(queue.clone(), service).concurrency(AT_ONCE).run(all_done).await;
    JOBS as f64 / started.elapsed().as_secs_f64()
}

async fn bullmq(redis: &Redis) -> f64 {
    let mut node = Command::new("node");
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/node/bullmq.mjs"));
    let output = node
        .args([redis.port.into(), JOBS, AT_ONCE.into()].map(|it| it.to_string()))
        .output()
        .await
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    printed.trim().parse().unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!(
        "{:<28}{:>8}{:>16}{:>8}{:>7}",
        "jobs a second", "ours", "with a backlog", "BullMQ", "times"
    );
    for (name, arguments) in [
        ("Redis, in memory", ""),
        ("Redis, syncing every write", "--appendonly yes --appendfsync always"),
    ] {
        let redis = Redis::start_with(arguments).await;
        let (theirs, empty, behind) =
            (bullmq(&redis).await, ours(&redis.url, 0).await, ours(&redis.url, BACKLOG).await);
        println!("{name:<28}{empty:>8.0}{behind:>16.0}{theirs:>8.0}{:>7.1}", empty / theirs);
    }
    let folder = tempfile::tempdir().unwrap();
    let url = |name| format!("sqlite:{}/{name}", folder.path().display());
    println!(
        "{:<28}{:>8.0}{:>16.0}",
        "SQLite",
        ours(&url("a"), 0).await,
        ours(&url("b"), BACKLOG).await
    );
}
