use std::sync::Arc;

use http::Request;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use parking_lot::Mutex;
use tower::Layer;
use tower_leeway::{Breaker, Event, Leeway, LeewayBuilder, Line, LlmLayer, Metrics, Stats, Usage};
use tower_leeway_tests::upstream::{Upstream, send, send_together, status};
use tower_leeway_tests::{paused, secs};

/// Makes one of every event: a throttled call and one behind it succeed, a third is refused, and a
/// fourth opens the breaker.
fn eventful(builder: LeewayBuilder<LlmLayer>) {
    paused(async {
        let success = status(200)
            .header("x-ratelimit-remaining-tokens", 9_000)
            .body(r#"{"usage":{"prompt_tokens":3,"completion_tokens":4}}"#)
            .after(secs(2.0));
        let throttle = status(429).header("retry-after", 1).after(secs(0.1));
        let replies = [throttle, success.clone(), success, status(504)];
        let builder =
            builder.concurrency(1).line(Line::new(1)).breaker(Breaker::failures_in_a_row(1));
        let service = builder.build().unwrap().layer(Upstream::replying(replies));
        let call = || {
            let request =
                Request::post("/v1/embeddings?key=secret").header("authorization", "secret");
            request.body(r#"{"model":"m","input":"secret"}"#.to_owned()).unwrap()
        };
        send_together(&service, [call(), call(), call()]).await;
        send(&service, call()).await.unwrap();
    });
}

#[test]
fn listeners_hear_every_kind_of_event() {
    let kinds = Arc::new(Mutex::new(std::collections::BTreeSet::new()));
    let heard = kinds.clone();
    eventful(Leeway::llm().listener(move |event: &Event<'_>| {
        heard.lock().insert(format!("{event:?}").split(' ').next().unwrap().to_owned());
    }));
    let kinds = Vec::from_iter(kinds.lock().clone()).join(" ");
    assert_eq!(
        kinds,
        "Admitted BreakerChanged BudgetRead Finished Refused Retried Throttled Waited"
    );
}

#[test]
fn a_snapshot_gives_counts_the_success_rate_and_percentiles() {
    let stats = Stats::default();
    eventful(Leeway::llm().listener(stats.clone()));
    let it = stats.snapshot();
    assert_eq!([it.admitted, it.refused, it.retried, it.throttled, it.succeeded], [4, 1, 1, 1, 2]);
    assert_eq!((it.success_rate(), it.usage), (Some(0.5), Usage::new(6, 8)));
    assert!((it.latency.p50.as_secs_f64() - 2.0).abs() < 0.03, "{it:?}");
}

#[test]
fn the_metrics_crate_is_fed() {
    let recorder = DebuggingRecorder::new();
    metrics::with_local_recorder(&recorder, || eventful(Leeway::llm().listener(Metrics::new("s"))));
    let recorded = recorder.snapshotter().snapshot().into_vec();
    let value =
        |name: &str| &recorded.iter().find(|(key, ..)| key.key().name() == name).expect(name).3;
    assert_eq!(value("leeway_admitted_total"), &DebugValue::Counter(4));
    assert_eq!(value("leeway_refused_total"), &DebugValue::Counter(1));
    assert_eq!(value("leeway_budget_remaining"), &DebugValue::Gauge(9_000.0.into()));
}

#[test]
fn tracing_gets_each_reading_and_no_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_env_filter("leeway=trace");
    // While there is only one subscriber, tracing asks the thread that first reaches a log line
    // whether it is wanted, and another test's thread would say no.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let subscriber = subscriber.with_writer(file.reopen().unwrap()).finish();
    tracing::subscriber::with_default(subscriber, || eventful(Leeway::llm()));
    let log = std::fs::read_to_string(file.path()).unwrap();
    let readings = log.lines().filter(|line| line.contains("budget read") && line.contains("9000"));
    assert_eq!(readings.count(), 2, "{log}");
    assert!(log.contains("breaker changed") && !log.contains("secret"), "{log}");
}
