//! Calls, jobs, faults and callers that hang up, for a while. `LEEWAY_SOAK=20m` sets how long.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Gateway, body};
use crate::rig::failure;

const CALLERS: u64 = 40;
const SAMPLES: u32 = 20;

async fn misbehave(chance: u64) -> Response {
    sleep(Duration::from_millis(chance)).await;
    let events = |end: io::Result<&'static str>| {
        let text = stream::repeat_with(|| Ok("data: {\"choices\":[{}]}\n\n")).take(5);
        let frames = text.chain(stream::iter([end])).then(async |frame| {
            sleep(Duration::from_millis(10)).await;
            frame
        });
        ([("content-type", "text/event-stream")], Body::from_stream(frames)).into_response()
    };
    let budget = [
        ("x-ratelimit-limit-tokens", "90000000"),
        ("x-ratelimit-remaining-tokens", "89990000"),
        ("x-ratelimit-reset-tokens", "7ms"),
    ];
    match chance {
        0 => ([("retry-after-ms", "20")], failure(429, json!({}))).into_response(),
        1..5 => failure([400, 500, 503, 504][chance as usize - 1], json!({})),
        5..7 => events(Err(io::ErrorKind::BrokenPipe.into())),
        7..9 => events(Ok("\n")),
        // Past the deadline of a call. A job has none, and would wait ten minutes for an answer.
        9 => sleep(Duration::from_secs(4)).map(|()| failure(504, json!({}))).await,
        10..50 => events(Ok("data: [DONE]\n\n")),
        _ => (budget, axum::Json(json!({"usage": {"prompt_tokens": 9}}))).into_response(),
    }
}

/// Does one thing that callers do, and says whether it got a whole, good answer.
async fn act(gateway: &Gateway, rng: &mut SmallRng) -> Option<()> {
    let prompt = "word ".repeat(rng.random_range(1..2_000));
    let call = match rng.random_range(0..100) {
        0 => gateway.get(["/_leeway/", "/_leeway/metrics"][rng.random_range(0..2)]),
        1..10 => {
            let request = "POST /v1/x HTTP/1.1\r\ncontent-length: 99\r\n\r\n{\"model\"";
            let torn = &request.as_bytes()[..rng.random_range(0..request.len())];
            TcpStream::connect(gateway.address).await.unwrap().write_all(torn).await.unwrap();
            return None;
        }
        10..25 => {
            let job = json!({"prompt": prompt, "model": "m"});
            let id = body(gateway.post("/enqueue").json(&job)).await["request_id"].take();
            gateway.get(&format!("/status/{}?wait=5s", id.as_str().unwrap()))
        }
        _ => gateway.chat(&prompt).bearer_auth(rng.random_range(0..8)),
    };
    let patience = if rng.random_bool(0.2) { rng.random_range(0..150) } else { 3_000 };
    let read = async { call.send().await.ok()?.error_for_status().ok()?.bytes().await.ok() };
    timeout(Duration::from_millis(patience), read).await.ok()?.map(drop)
}

#[tokio::test]
async fn memory_and_descriptors_stay_flat_under_faults_and_hang_ups() {
    let length = std::env::var("LEEWAY_SOAK").unwrap_or("20s".to_owned());
    let length: Duration = length.parse::<jiff::SignedDuration>().unwrap().try_into().unwrap();
    let (listener, address) = tower_leeway_tests::loopback().await;
    let rng = Arc::new(Mutex::new(SmallRng::seed_from_u64(0)));
    let upstream = move |_: String| misbehave(rng.lock().random_range(0..100));
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(upstream)).into_future());
    let arguments = format!(
        "--upstream http://{address} --deadline 2s --usage-log /dev/null --jobs sqlite:jobs --keep-results 10s"
    );
    let gateway = Arc::new(Gateway::start(&Vec::from_iter(arguments.split(' '))).await);

    let (mut callers, counts) = (JoinSet::new(), Arc::new(Mutex::new([0_u64; 2])));
    for seed in 0..CALLERS {
        let (gateway, counts) = (gateway.clone(), counts.clone());
        callers.spawn(async move {
            let mut rng = SmallRng::seed_from_u64(seed);
            loop {
                let is_good = act(&gateway, &mut rng).await.is_some();
                counts.lock()[usize::from(is_good)] += 1;
            }
        });
    }
    let (mut memory, mut descriptors) = (Vec::new(), Vec::new());
    for _ in 0..SAMPLES {
        sleep(length / SAMPLES).await;
        memory.push(gateway.resident_megabytes());
        let folder = format!("/proc/{}/fd", gateway.process.id().unwrap());
        descriptors.push(std::fs::read_dir(folder).unwrap().count());
    }
    assert!(callers.try_join_next().is_none(), "a caller failed");
    callers.shutdown().await;

    let [other, good] = *counts.lock();
    println!("soak | {good} good, {other} other\nsoak | MB {memory:.0?}\nsoak | {descriptors:?}");
    assert!(good > other);
    let most = |samples: &[f64]| samples.iter().copied().fold(0.0, f64::max);
    assert!(most(&memory[10..]) < most(&memory[..10]) * 1.1 + 4.0);
    assert!(descriptors.iter().all(|open| *open < 6 * CALLERS as usize));
    timeout(Duration::from_secs(60), gateway.has(0, 0)).await.expect("a slot has leaked");
}
