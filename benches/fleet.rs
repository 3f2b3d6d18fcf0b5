//! Admission to a shared quota, beside one script call for each. It needs `redis-server`.

use std::time::Instant;

use futures_util::future::join_all;
use tower_leeway::redis::Fleet;
use tower_leeway::{Cost, Quota};
use tower_leeway_benches::median;
use tower_leeway_tests::redis::Redis;

const CALLS: usize = 20_000;
/// The least that a token bucket on the server's clock can do.
const BUCKET: &str = "
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local full_at = math.max(now, tonumber(redis.call('GET', KEYS[1])) or 0) + 0.25
if full_at - now > 1e6 then return 0 end
redis.call('SET', KEYS[1], full_at)
return 1";

async fn rate(callers: usize, admit: impl AsyncFn()) -> f64 {
    let mut rates = Vec::new();
    for _ in 0..5 {
        let started = Instant::now();
        let caller = async |_| {
            for _ in 0..CALLS / callers {
                admit().await;
            }
        };
        join_all((0..callers).map(caller)).await;
        rates.push(CALLS as f64 / started.elapsed().as_secs_f64());
    }
    median(rates)
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let redis = Redis::start_with("").await;
    let layer =
        Fleet::connect(&redis.url).await.unwrap().rate_limit("a", [Quota::per_second(4_000_000)]);
    let connection =
        redis::Client::open(&*redis.url).unwrap().get_multiplexed_async_connection().await.unwrap();
    let script = redis::Script::new(BUCKET);

    println!("{:>8}{:>16}{:>16}{:>8}", "callers", "ours, a second", "a script each", "times");
    for callers in [1, 100] {
        let ours =
            rate(callers, async || drop(layer.gate().acquire(Cost::default()).await.unwrap()))
                .await;
        let theirs = rate(callers, async || {
            assert!(script.key("b").invoke_async::<bool>(&mut connection.clone()).await.unwrap())
        })
        .await;
        println!("{callers:>8}{ours:>16.0}{theirs:>16.0}{:>8.1}", ours / theirs);
    }
}
