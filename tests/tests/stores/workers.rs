//! Workers, on both stores.

use std::future::pending;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceExt};
use tower_leeway::jobs::{Job, NewJob, Queue, Workers};
use tower_leeway::{
    Backoff, BoxError, Priority, Quota, RateLimitLayer, ResponseExt, RetryLayer, Verdict,
};
use tower_leeway_tests::upstream::{self, Upstream, post};
use tower_leeway_tests::{millis, secs};

use crate::{MINUTE, enqueue, job, open, outcome, status};

crate::on_both_stores! {
    an_idle_pool_wakes_at_once_and_keeps_to_its_concurrency,
    a_failing_job_has_three_attempts_in_all_across_a_restart,
    jobs_follow_the_retry_table,
    a_dead_workers_job_is_taken_over_and_a_live_ones_is_not,
    a_pool_takes_no_more_than_its_gate_will_soon_admit,
    stopping_finishes_what_runs_and_hands_back_the_rest,
    a_job_that_expires_in_a_gates_line_is_not_sent,
}

/// Posts to the path that is the job's payload. An error answer is an error.
pub fn workers<S, B>(
    queue: &Queue,
    client: S,
) -> Workers<
    impl Service<Job<String>, Response = u16, Error = BoxError, Future: Send> + Clone + Send + use<S, B>,
>
where
    S: Service<
            http::Request<String>,
            Response = http::Response<B>,
            Error: Into<BoxError>,
            Future: Send,
        > + Clone
        + Send
        + 'static,
    B: Send,
{
    let service = client
        .map_request(|job: Job<String>| post(&job.payload, ""))
        .map_err(Into::into)
        .map_result(|result: Result<_, BoxError>| {
            let response: http::Response<B> = result?;
            let (outcome, attempts) = (response.outcome(), response.attempts());
            if outcome.verdict == Verdict::Success {
                return Ok(response.status().as_u16());
            }
            Err(tower_leeway::Error::judged("it failed", |_| outcome)
                .with_attempts(attempts)
                .into())
        });
    Workers::new(queue.clone(), service).backoff(Backoff::constant(millis(300)))
}

fn judged(upstream: &Upstream) -> tower_leeway::retry::Retry<Upstream> {
    RetryLayer::default().attempts(1).layer(upstream.clone())
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(millis(1)).await;
    }
}

async fn an_idle_pool_wakes_at_once_and_keeps_to_its_concurrency(url: &str) {
    let (queue, upstream) =
        (open(url, |_| {}).await, Upstream::replying([upstream::status(200).after(millis(50))]));
    tokio::spawn(workers(&open(url, |_| {}).await, upstream.clone()).concurrency(5).run(pending()));
    sleep(millis(600)).await;
    let sent = upstream.elapsed();
    join_all((0..30).map(|id| queue.enqueue(job(id)))).await;
    assert_eq!(outcome(&queue, "29").await, "completed 200");
    assert!(upstream.times()[0] - sent < 0.25, "{:?}", upstream.times());
    assert_eq!((upstream.calls(), upstream.most_open()), (30, 5));
}

async fn a_failing_job_has_three_attempts_in_all_across_a_restart(url: &str) {
    let (queue, upstream) = (open(url, |_| {}).await, Upstream::replying([upstream::status(500)]));
    enqueue(&queue, [job("a")]).await;
    workers(&queue, judged(&upstream)).run(until(|| upstream.calls() == 2)).await;
    let restarted = workers(&open(url, |_| {}).await, judged(&upstream));
    restarted.run(sleep(if url.starts_with("sqlite") { 5 * MINUTE } else { secs(1.5) })).await;

    let (times, letters) = (upstream.times(), queue.dead_letters(None).next_page().await.unwrap());
    assert!(
        times.len() == 3 && times.windows(2).all(|pair| pair[1] - pair[0] > 0.298),
        "{times:?}"
    );
    assert_eq!(
        (letters.len(), letters[0].job.payload.get(), letters[0].errors.len()),
        (1, "\"a\"", 3)
    );
}

async fn jobs_follow_the_retry_table(url: &str) {
    let queue = open(url, |_| {}).await;
    let throttles = std::sync::atomic::AtomicU32::new(0);
    let upstream =
        Upstream::new(move |_, request| match request.uri.path()[1..].parse().unwrap() {
            429 if throttles.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 8 => {
                upstream::status(200)
            }
            status => upstream::status(status).header("retry-after-ms", 10),
        });
    enqueue(
        &queue,
        [400, 429, 503, 504].map(job).into_iter().chain([NewJob::new(&0).unwrap().id("odd")]),
    )
    .await;
    let retrying = RetryLayer::default().layer(upstream.clone());
    tokio::spawn(workers(&queue, retrying).run(pending()));
    for (id, expected, calls) in [
        ("400", "failed caller_fault", 1),
        ("429", "completed 200", 9),
        ("503", "failed turned_away", 3),
        ("504", "failed may_have_run", 1),
        ("odd", "failed bad_payload", 0),
    ] {
        assert_eq!(outcome(&queue, id).await, expected);
        assert_eq!(upstream.names().iter().filter(|name| *name == id).count(), calls, "{id}");
    }
}

async fn a_dead_workers_job_is_taken_over_and_a_live_ones_is_not(url: &str) {
    let (queue, upstream) =
        (open(url, |_| {}).await, Upstream::replying([upstream::status(200).after(secs(3.0))]));
    #[expect(clippy::async_yields_async, reason = "the pool runs on")]
    let start = async |id, jobs| {
        enqueue(&queue, [job(id)]).await;
        let calls = upstream.calls();
        let pool =
            workers(&open(url, |_| {}).await, upstream.clone()).concurrency(jobs).lease(secs(2.0));
        let pool = tokio::spawn(pool.run(pending()));
        until(|| upstream.calls() > calls).await;
        pool
    };
    let (dying, _living) = (start("a", 1).await, start("b", 9).await);
    dying.abort();
    assert_eq!([outcome(&queue, "a").await, outcome(&queue, "b").await], ["completed 200"; 2]);
    assert_eq!(upstream.names(), ["a", "b", "a"]);
    assert!(upstream.times()[2] < 5.0);
}

async fn a_pool_takes_no_more_than_its_gate_will_soon_admit(url: &str) {
    let (queue, upstream) = (open(url, |_| {}).await, Upstream::ok());
    join_all((0..100).map(|id| queue.enqueue(job(id).priority(Priority::Low)))).await;
    let limited = (RetryLayer::default(), RateLimitLayer::new(Quota::per_second(5).burst(1)))
        .layer(upstream.clone());
    let stop = async {
        until(|| upstream.calls() == 3).await;
        enqueue(&queue, [job("urgent").priority(Priority::High)]).await;
        outcome(&queue, "urgent").await;
    };
    workers(&queue, limited).run(stop).await;
    assert!(
        upstream.names().iter().position(|name| name == "urgent") <= Some(6),
        "{:?}",
        upstream.names()
    );
    let stats = queue.stats().await.unwrap();
    assert_eq!((stats.processing, stats.completed), (0, upstream.calls() as u64));
}

async fn stopping_finishes_what_runs_and_hands_back_the_rest(url: &str) {
    let queue = open(url, |_| {}).await;
    let upstream = Upstream::new(|_, request| match request.uri.path() {
        "/backing-off" => upstream::status(500),
        "/short" => upstream::status(200).after(secs(2.0)),
        _ => upstream::status(200).after(Duration::MAX / 4),
    });
    enqueue(
        &queue,
        ["backing-off", "short", "endless"].map(job).into_iter().chain((0..20).map(job)),
    )
    .await;
    let pool = workers(&queue, judged(&upstream)).backoff(Backoff::constant(MINUTE));
    let started = Instant::now();
    pool.concurrency(2).grace(secs(5.0)).run(until(|| upstream.calls() == 3)).await;
    assert!(started.elapsed() < secs(5.0));
    assert_eq!((&*status(&queue, "short").await, upstream.calls()), ("completed 200", 3));
    assert_eq!(queue.stats().await.unwrap().queued(), 22);
}

async fn a_job_that_expires_in_a_gates_line_is_not_sent(url: &str) {
    let (queue, upstream) = (open(url, |_| {}).await, Upstream::ok());
    enqueue(&queue, [job("a"), job("b").time_to_live(millis(500))]).await;
    let limited = RateLimitLayer::new(Quota::new(1, secs(20.0))).layer(upstream.clone());
    tokio::spawn(workers(&queue, limited).run(pending()));
    assert_eq!((&*outcome(&queue, "b").await, upstream.calls()), ("failed expired", 1));
}
