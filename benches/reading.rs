//! Reading budget headers, estimating requests and finding usage in answers.

use std::hint::black_box;

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, StreamBody};
use serde_json::{Value, json};
use tower_leeway::core::Gate;
use tower_leeway::header_budget::Learner;
use tower_leeway::signals::read_budgets;
use tower_leeway::{Cost, LlmLayer, Outcome};
use tower_leeway_benches::{ROUNDS, Tsc, median, runtime, time_each};

const PROSE: &str = "The quota refills a little at a time, so a \"burst\" is paid for later on. Callers who wait are served in order of priority, and then by turns.\n";
const FRAME: usize = 16 << 10;

fn time(runs: usize, mut work: impl AsyncFnMut()) -> f64 {
    median([(); ROUNDS].map(|()| runtime().block_on(time_each(runs as u32, &mut work))))
}

fn headers() {
    let headers = HeaderMap::from_iter(
        [
            ("limit-requests", "1000000000"),
            ("remaining-requests", "999999999"),
            ("reset-requests", "6ms"),
            ("limit-tokens", "900000000000"),
            ("remaining-tokens", "899999999000"),
            ("reset-tokens", "12ms"),
        ]
        .map(|(name, value)| {
            (format!("x-ratelimit-{name}").parse().unwrap(), value.parse().unwrap())
        }),
    );
    let read = time(100_000, async || drop(black_box(read_budgets(black_box(&headers)))));
    let [without, with] = [HeaderMap::new(), headers].map(|headers| {
        let gate = Gate::builder()
            .clock(Tsc::default())
            .global(Learner::default().without_slow_start())
            .build();
        time(100_000, async || {
            let mut permit = gate.acquire(Cost::tokens(10)).await.unwrap();
            permit.answered(&Outcome::SUCCESS, || read_budgets(black_box(&headers)));
        })
    });
    println!(
        "six budget headers: {read:.0} ns to read, {:.0} ns to read and apply\n",
        with - without
    );
}

fn prose(size: usize) -> String {
    PROSE.chars().cycle().take(size).collect()
}

fn usage() -> Value {
    json!({"prompt_tokens": 9, "completion_tokens": 9, "total_tokens": 18})
}

fn event_stream(size: usize) -> String {
    let event = |choices: Value, usage: Value| {
        let chunk = json!({"id": "chatcmpl-0123456789abcdefghijklmnopqrs", "object": "chat.completion.chunk",
            "created": 1_799_107_200, "model": "gpt-4o-mini", "choices": choices, "usage": usage});
        format!("data: {chunk}\n\n")
    };
    let word = event(
        json!([{"index": 0, "delta": {"content": " word"}, "finish_reason": null}]),
        Value::Null,
    );
    word.repeat(size / word.len()) + &event(json!([]), usage()) + "data: [DONE]\n\n"
}

/// Gigabytes a second: ours, and serde_json's building a tree of the same.
fn row(name: &str, bodies: [String; 3], mut read: impl AsyncFnMut(&Bytes)) {
    print!("{name:<26}");
    for body in bodies {
        let (runs, size, bytes) =
            ((20 << 20) / body.len(), body.len() as f64, Bytes::from(body.clone()));
        let ours = size / time(runs, async || read(&bytes).await);
        let parse = |line: &str| {
            drop(black_box(serde_json::from_str::<Value>(line.trim_start_matches("data: "))))
        };
        let tree = size / time(runs, async || body.split_terminator("\n\n").for_each(parse));
        print!("{ours:>9.2} ({tree:.2})");
    }
    println!();
}

fn main() {
    headers();
    let (layer, sizes) = (LlmLayer::default(), [1_000, 100_000, 10_000_000]);
    let chat = |size: usize, each: usize| {
        let messages = vec![json!({"role": "user", "content": prose(each)}); size / each];
        json!({"model": "m", "messages": messages}).to_string()
    };
    let estimate =
        async |body: &Bytes| assert!(layer.estimate("/v1/chat/completions", body).cost.is_some());
    let estimated = layer.estimate("/v1/chat/completions", chat(1, 1).as_bytes());
    let find_usage = async |kind: &'static str, body: &Bytes| {
        let frames = body
            .chunks(FRAME)
            .map(|it| Ok::<_, std::io::Error>(http_body::Frame::data(body.slice_ref(it))));
        let response = Response::builder()
            .header("content-type", kind)
            .body(StreamBody::new(futures_util::stream::iter(frames)));
        let mut body =
            layer.meter(&estimated, response.unwrap(), |settled| assert!(settled.usage.is_some()));
        while body.frame().await.is_some() {}
    };
    let text = |size| {
        json!({"choices": [{"message": {"content": prose(size)}}], "usage": usage()}).to_string()
    };
    let vectors = |size: usize| {
        json!({"data": [{"embedding": vec![-0.012_345_678; size / 13]}], "usage": usage()})
            .to_string()
    };

    println!("{:<26}{:>16}{:>16}{:>16}", "GB/s (a JSON tree's)", "1 KB", "100 KB", "10 MB");
    row("request, one message", sizes.map(|size| chat(size, size)), estimate);
    row("request, many messages", sizes.map(|size| chat(size, 250)), estimate);
    row("answer, text", sizes.map(text), async |body| find_usage("application/json", body).await);
    row("answer, embeddings", sizes.map(vectors), async |body| {
        find_usage("application/json", body).await
    });
    row("answer, event stream", sizes.map(event_stream), async |body| {
        find_usage("text/event-stream", body).await
    });
}
