//! What the learner does, exactly, in one short run against each of many providers.
//!
//! Its rules are tuned together, so a change to one can move a case that has no target of its own.
//! After a deliberate change, run with `UPDATE_EXPECT=1` and read the difference.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Arc;

use http::{HeaderMap, Response, StatusCode};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, Service, ServiceBuilder};
use tower_leeway::Leeway;
use tower_leeway_sim::{Counts, Limit, Scenario, Style};
use tower_leeway_tests::burst::{Chat, mixed_calls, send_all};
use tower_leeway_tests::upstream::{Upstream, status};
use tower_leeway_tests::{millis, paused, secs};

/// Changes a response's status or headers, given a chance from 0 to 1.
type Habit = fn(&mut StatusCode, &mut HeaderMap, f64);

const PLAIN: Habit = |_, _, _| {};
const NO_LIMIT: Habit = |_, headers, _| remove(headers, "ratelimit-limit");
const NO_RESET: Habit = |_, headers, _| remove(headers, "reset");
const ONLY_REMAINING: Habit = |_, headers, _| {
    remove(headers, "reset");
    remove(headers, "ratelimit-limit");
};
const SELDOM_READ: Habit = |_, headers, chance| {
    if chance > 0.02 {
        remove(headers, "ratelimit");
    }
};
const ASKS_FOR_A_SECOND: Habit = |status, headers, _| {
    if *status == 429 {
        headers.insert("retry-after", 1.into());
    }
};
const REFUSES_WITH_503: Habit = |status, _, _| {
    if *status == 429 {
        *status = StatusCode::SERVICE_UNAVAILABLE;
    }
};
const REFUSES_BY_CHANCE: Habit = |status, _, chance| {
    if chance < 0.1 {
        *status = StatusCode::TOO_MANY_REQUESTS;
    }
};

fn remove(headers: &mut HeaderMap, part: &str) {
    let names = Vec::from_iter(headers.keys().filter(|it| it.as_str().contains(part)).cloned());
    names.into_iter().for_each(|name| drop(headers.remove(name)));
}

/// Sends two bursts with a rest between them, and describes how it went and what was learned.
async fn trace<S, B>(upstream: S, habit: Habit, calls: usize) -> String
where
    S: Service<Chat, Response = Response<B>, Error: Into<BoxError>> + Clone,
    B: http_body::Body<Error: Into<BoxError>>,
{
    let leeway = Leeway::llm().retry(|retry| retry.seed(0).attempts(20)).build().unwrap();
    let (started, sent) = (Instant::now(), Mutex::new(Vec::new()));
    let rng = Mutex::new(SmallRng::seed_from_u64(0));
    let watched = ServiceBuilder::new()
        .map_request(|call| {
            sent.lock().push(started.elapsed().as_secs_f64());
            call
        })
        .map_response(|response: Response<B>| {
            let (mut head, body) = response.into_parts();
            habit(&mut head.status, &mut head.headers, rng.lock().random());
            Response::from_parts(head, body)
        })
        .service(upstream);
    let service = [leeway.layer(watched)];
    let mut lost = send_all(&service, mixed_calls(calls, 0)).await;
    sleep(secs(25.0)).await;
    lost += send_all(&service, mixed_calls(calls / 4, 1)).await;

    let sent = sent.lock();
    let (again, mean) =
        (sent.len() - calls - calls / 4, sent.iter().sum::<f64>() / sent.len() as f64);
    let last = sent[sent.len() - 1];
    let mut line = format!("{lost} lost, {again} sent again, mean {mean:.4} s, last {last:.3} s");
    let learned = leeway.budgets().learned().remove(0).1;
    learned.hidden_rate.iter().for_each(|rate| write!(line, "; hidden {rate:.3}/s").unwrap());
    for it in learned.budgets {
        let (name, level, limit, others) = (it.name, it.level, it.limit, it.used_by_others);
        write!(line, "; {name} {level:.2} of {limit} in {:.3?}, others {others:.3}", it.period)
            .unwrap();
    }
    line
}

fn compare(group: &str, rows: impl IntoIterator<Item = (&'static str, String)>) {
    let text = String::from_iter(rows.into_iter().map(|(name, row)| format!("{name}: {row}\n")));
    expect_test::expect_file![format!("baseline/{group}.txt")].assert_eq(&text);
}

fn simulated<const N: usize>(group: &str, cases: [(&'static str, Scenario, Habit, usize); N]) {
    let run = |(name, scenario, habit, calls): (_, Scenario, _, _)| {
        (name, paused(async { trace(scenario.start(), habit, calls).await }))
    };
    compare(group, cases.map(run));
}

fn requests(style: Style, count: u64, seconds: f64) -> Scenario {
    Scenario::new(style).limit(Limit::new(Counts::Requests, count, secs(seconds)))
}

fn windows(style: Style, counts: Counts, size: u64, seconds: f64) -> Scenario {
    Scenario::new(style).limit(Limit::new(counts, size, secs(seconds)).fixed_window())
}

fn openai() -> Scenario {
    Scenario::openai(3_000, 600_000).latency(secs(1.0)).starting_with(0.1)
}

#[test]
fn buckets() {
    simulated(
        "buckets",
        [
            ("tokens", openai(), PLAIN, 500),
            ("requests", requests(Style::OpenAi, 120, 10.0), PLAIN, 400),
            ("a day's", requests(Style::OpenAi, 14_400, 86_400.0), PLAIN, 600),
            ("an odd period", requests(Style::OpenAi, 200, 23.0), PLAIN, 400),
            ("coarse resets", requests(Style::GitHub, 200, 23.0), PLAIN, 400),
            ("low estimates", openai().token_factor(1.0..2.0).ignoring_output_cap(), PLAIN, 500),
            ("stamped late", openai().stamping_at_completion(), PLAIN, 400),
            ("rounded input", Scenario::anthropic(4_000, 100_000, 90_000), PLAIN, 600),
            ("rounded output", Scenario::anthropic(4_000, 900_000, 20_000), PLAIN, 400),
            ("tiny", Scenario::openai(30, 4_000), PLAIN, 60),
        ],
    );
}

#[test]
fn troubled_buckets() {
    simulated(
        "troubled-buckets",
        [
            ("shared", openai().shared_with_others(0.6), PLAIN, 400),
            ("crowded out", openai().shared_with_others(0.97), PLAIN, 100),
            ("cut", openai().changing_limits(secs(8.0), 0.05), PLAIN, 300),
            ("raised", openai().changing_limits(secs(8.0), 3.0), PLAIN, 600),
            ("headers stop", openai().headers_stopping(secs(6.0)), PLAIN, 500),
            ("seldom read", openai(), SELDOM_READ, 500),
            ("no limit", openai(), NO_LIMIT, 300),
            ("no reset", requests(Style::OpenAi, 100, 10.0), NO_RESET, 400),
            ("no reset, tokens", openai().shared_with_others(0.3), NO_RESET, 400),
            ("only remaining", requests(Style::OpenAi, 100, 20.0), ONLY_REMAINING, 300),
            ("an outage", openai().outage(secs(5.0)..secs(15.0), 503), PLAIN, 400),
            ("a spell of 429s", openai().outage(secs(5.0)..secs(9.0), 429), PLAIN, 400),
        ],
    );
}

#[test]
fn fixed_windows() {
    let github = || windows(Style::GitHub, Counts::Requests, 120, 15.0);
    let tokens = || windows(Style::OpenAi, Counts::Tokens, 60_000, 20.0);
    simulated(
        "windows",
        [
            ("epoch resets", github(), PLAIN, 500),
            ("reordered", github().reordering(secs(0.6)), PLAIN, 500),
            ("shared", github().shared_with_others(0.5), PLAIN, 400),
            ("slow answers", github().latency(secs(8.0)), PLAIN, 400),
            ("no limit", github(), NO_LIMIT, 400),
            ("headers stop", github().headers_stopping(secs(20.0)), PLAIN, 400),
            ("cut", github().changing_limits(secs(20.0), 0.3), PLAIN, 400),
            ("tokens", tokens(), PLAIN, 400),
            ("tokens, shared", tokens().shared_with_others(0.4), PLAIN, 300),
            (
                "tokens, stamped late",
                tokens().stamping_at_completion().latency(secs(2.0)),
                PLAIN,
                400,
            ),
            ("one second", windows(Style::OpenAi, Counts::Requests, 20, 1.0), PLAIN, 300),
            ("large", windows(Style::GitHub, Counts::Requests, 900, 8.0), PLAIN, 2_000),
        ],
    );
}

#[test]
fn hidden_limits() {
    let bucket = || requests(Style::Silent, 30, 1.0);
    let tokens = Limit::new(Counts::Tokens, 20_000, secs(2.0));
    let silent_windows = |size, seconds| windows(Style::Silent, Counts::Requests, size, seconds);
    let per_second = Limit::new(Counts::Requests, 10, secs(1.0)).hidden();
    simulated(
        "hidden",
        [
            ("a bucket", bucket(), PLAIN, 900),
            ("a deep bucket", requests(Style::Silent, 300, 30.0), PLAIN, 700),
            ("no burst", requests(Style::Silent, 1, 0.05), PLAIN, 600),
            ("slow", requests(Style::Silent, 1, 2.0), PLAIN, 100),
            ("tokens", Scenario::new(Style::Silent).limit(tokens), PLAIN, 1_200),
            ("one-second windows", silent_windows(30, 1.0), PLAIN, 900),
            ("ten-second windows", silent_windows(100, 10.0), PLAIN, 700),
            ("one-minute windows", silent_windows(150, 60.0), PLAIN, 600),
            ("under a budget", Scenario::openai(3_000, 5_000_000).limit(per_second), PLAIN, 400),
        ],
    );
}

#[test]
fn troubled_hidden_limits() {
    let bucket = || requests(Style::Silent, 30, 1.0);
    simulated(
        "troubled-hidden",
        [
            ("with a wait", bucket(), ASKS_FOR_A_SECOND, 900),
            ("with 503", bucket(), REFUSES_WITH_503, 600),
            ("an outage", bucket().outage(secs(8.0)..secs(20.0), 503), PLAIN, 600),
            ("a spell of 429s", bucket().outage(secs(8.0)..secs(20.0), 429), PLAIN, 600),
            ("cut", bucket().changing_limits(secs(15.0), 0.2), PLAIN, 700),
            ("lifted", bucket().changing_limits(secs(8.0), 100.0), PLAIN, 3_000),
            ("chance alone", Scenario::new(Style::Silent), REFUSES_BY_CHANCE, 900),
            ("chance and a limit", bucket(), REFUSES_BY_CHANCE, 900),
            ("none", Scenario::new(Style::Silent).latency(millis(2)), PLAIN, 3_000),
        ],
    );
}

type Rounding = fn(f64) -> f64;

/// Allows 40 calls in any 10 s, or in each 10 s, and reports that in the IETF's fields.
fn ietf(is_sliding: bool, round: Rounding, policy: &'static str) -> Upstream {
    let (started, taken) = (Instant::now(), Arc::new(Mutex::new(VecDeque::new())));
    Upstream::new(move |_, _| {
        let (now, mut taken) = (started.elapsed().as_secs_f64() + 3.3, taken.lock());
        taken.retain(|frees_at| now < *frees_at);
        let has_room = taken.len() < 40;
        let frees_at = if is_sliding { now } else { now - now % 10.0 } + 10.0;
        taken.extend(has_room.then_some(frees_at));
        status(if has_room { 200 } else { 429 })
            .header(
                "ratelimit",
                format!("\"a\";r={};t={}", 40 - taken.len(), round(taken[0] - now)),
            )
            .header("ratelimit-policy", policy)
            .after(millis(100))
            .body("{}")
    })
}

#[test]
fn resets_in_whole_seconds() {
    let (stated, unstated) = ("\"a\";q=40;w=10", "\"a\";q=40");
    let cases: [(_, _, Rounding, _); _] = [
        ("rounded up", false, f64::ceil, stated),
        ("rounded down", false, f64::floor, stated),
        ("no period", false, f64::ceil, unstated),
        ("no policy", false, f64::round, ""),
        ("sliding", true, f64::ceil, stated),
        ("sliding, no period", true, f64::floor, unstated),
    ];
    compare(
        "ietf",
        cases.map(|(name, is_sliding, round, policy)| {
            (name, paused(async { trace(ietf(is_sliding, round, policy), PLAIN, 200).await }))
        }),
    );
}
