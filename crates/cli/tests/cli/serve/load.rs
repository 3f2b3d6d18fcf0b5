//! Far more calls than the provider takes.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tower_leeway_sim::{Scenario, chat_body};

use super::{Gateway, simulate, status};

#[tokio::test]
async fn at_ten_times_its_capacity_it_uses_the_quota_and_serves_high_priority_first() {
    let (url, provider) = simulate(Scenario::openai(3_000, 10_000_000).starting_with(0.02)).await;
    let gateway = Gateway::start(&["--upstream", &url, "--max-waiting", "200"]).await;
    let mut ticks = tokio::time::interval(Duration::from_millis(2));
    let (mut calls, mut memory) = (JoinSet::new(), Vec::new());
    for number in 1..=30_000 {
        ticks.tick().await;
        let priority = if number % 25 == 0 { "high" } else { "normal" };
        let call = gateway.post("/v1/chat/completions").header("x-leeway-priority", priority);
        let (call, started) = (call.body(chat_body(200, 100)), Instant::now());
        calls.spawn(async move { (priority, status(call).await, started.elapsed()) });
        memory.extend((number % 10_000 == 0).then(|| gateway.resident_megabytes()));
    }
    let (calls, report) = (calls.join_all().await, provider.report());

    let median = |wanted| {
        let times = calls.iter().filter(|it| (it.0, it.1) == wanted).map(|it| it.2);
        let mut times = Vec::from_iter(times);
        times.sort();
        times[times.len() / 2]
    };
    let [high, normal, refused] = [("high", 200), ("normal", 200), ("normal", 503)].map(median);
    let used = report.ideal.as_secs_f64() / report.elapsed.as_secs_f64();
    println!("gateway | used {used:.3}, {} 429s, memory {memory:.1?} MB", report.refused);
    println!("gateway | medians: high {high:.0?}, normal {normal:.0?}, refused {refused:.1?}");
    assert!(used > 0.95 && report.refused <= 3, "{report:?}");
    assert!(calls.iter().all(|it| it.1 == 200 || (it.0, it.1) == ("normal", 503)));
    assert!(high * 5 < normal && refused * 5 < high);
    assert!(memory[2] < memory[0] * 1.2);
}
