use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};

use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_leeway::retry::{ConnectTimeoutLayer, Decision, Jitter, RetryBudget};
use tower_leeway::{
    Backoff, ConcurrencyLayer, Deadline, Error, Failure, Http, Line, Quota, RateLimitLayer, Reason,
    Repeat, ResponseExt, RetryLayer, Timeout, Verdict,
};
use tower_leeway_tests::upstream::{
    Mark, Reply, Upstream, get, io_error, post, reason, send, send_together, status,
};
use tower_leeway_tests::{assert_times, millis, secs};

fn each_second() -> RetryLayer {
    RetryLayer::new(Backoff::constant(secs(1.0))).seed(0)
}

async fn run(
    layer: RetryLayer,
    replies: impl Into<Vec<Reply>>,
    request: Request<String>,
) -> (Result<Response<bytes::Bytes>, Error>, Upstream) {
    let upstream = Upstream::replying(replies);
    (send(&layer.layer(upstream.clone()), request).await, upstream)
}

#[tokio::test(start_paused = true)]
async fn only_what_is_harmless_is_repeated() {
    let keyed = || {
        let mut request = post("a", "");
        request.headers_mut().insert("idempotency-key", "1".parse().unwrap());
        request
    };
    let [always, if_stateless, if_safe, never] =
        [[true; 3], [false, true, true], [false, false, true], [false; 3]];
    let table = [
        (io_error(ConnectionRefused), always),
        (status(408), always),
        (status(429), always),
        (status(503), always),
        (status(529), always),
        (status(500), if_stateless),
        (status(502), if_stateless),
        (status(504), if_safe),
        (io_error(ConnectionReset), if_safe),
        (status(200).after(secs(31.0)), if_safe),
        (status(200).body("part").breaking(), never),
        (status(503).header("x-should-retry", "false"), never),
        (status(400), never),
        (status(401), never),
        (status(413), never),
        (status(429).body(r#"{"error":{"code":"insufficient_quota"}}"#), never),
        (status(429).body(r#"{"error":{"message":"Request too large for m"}}"#), never),
    ];
    for (row, (reply, [plain, stateless, safe])) in table.into_iter().enumerate() {
        for (request, is_repeated) in [
            (post("a", ""), plain),
            (post("a", "").with(Repeat::Stateless), stateless),
            (post("a", "").with(Repeat::Safe), safe),
            (keyed(), safe),
            (get("a"), safe),
            (get("a").with(Repeat::Never), false),
        ] {
            let (_, upstream) = run(each_second(), [reply.clone(), status(200)], request).await;
            assert_eq!(upstream.calls(), 1 + usize::from(is_repeated), "row {row}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn giving_up_returns_the_last_real_response_whole_with_its_attempts() {
    let replies = ["one", "two", "three"].map(|body| status(503).body(body).body(" and more"));
    let response = run(each_second(), replies, get("a")).await.0.unwrap();
    assert_eq!((response.attempts(), &response.body()[..]), (3, &b"three and more"[..]));
    let error = run(each_second(), [io_error(ConnectionRefused)], get("a")).await.0.unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (3, false));
}

#[tokio::test(start_paused = true)]
async fn a_spent_account_returns_at_once_with_its_body() {
    let body = r#"{"error":{"code":"insufficient_quota"}}"#;
    let (result, upstream) =
        run(each_second().attempts(5), [status(429).body(body)], get("a")).await;
    let response = result.unwrap();
    assert_eq!((response.outcome().verdict, response.body()), (Verdict::QuotaSpent, &body.into()));
    assert_eq!((upstream.calls(), upstream.elapsed()), (1, 0.0));
}

#[tokio::test(start_paused = true)]
async fn retry_after_beats_backoff_unless_it_is_too_long() {
    let throttle = |seconds| [status(429).header("retry-after", seconds), status(200)];
    let (_, upstream) = run(each_second(), throttle(75), get("a")).await;
    assert!((75.0..76.1).contains(&upstream.times()[1]));

    for (layer, seconds) in [(each_second(), 86_400), (each_second().deadline(secs(10.0)), 11)] {
        let (result, upstream) = run(layer, throttle(seconds), get("a")).await;
        assert_eq!(result.unwrap().outcome().wait, Some(secs(seconds.into())));
        assert_eq!((upstream.calls(), upstream.elapsed()), (1, 0.0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_in_the_body_is_obeyed_and_the_body_is_still_there() {
    let body = r#"{"error":{"details":[{"@type":"x/google.rpc.RetryInfo","retryDelay":"7.5s"}]}}"#;
    let (result, upstream) = run(each_second(), [status(429).body(body)], post("a", "")).await;
    assert!((7.5..8.6).contains(&upstream.times()[1]));
    assert_eq!(result.unwrap().body(), body);
}

#[tokio::test(start_paused = true)]
async fn an_error_body_that_never_ends_does_not_hold_up_the_verdict() {
    let stalled = status(503).body("{").frame(secs(1e6), "}");
    let (_, upstream) = run(each_second(), [stalled, status(200)], get("a")).await;
    assert_times(&upstream.times(), &[0.0, 2.0]);
    assert_eq!(upstream.most_open(), 1);
}

#[tokio::test(start_paused = true)]
async fn backoff_grows_and_never_passes_its_cap() {
    let backoff = Backoff::exponential(millis(100), secs(2.0));
    let layer = |backoff| RetryLayer::new(backoff).budget(RetryBudget::unlimited()).seed(1);
    let (_, upstream) = run(layer(backoff).attempts(8), [status(503)], get("a")).await;
    assert_times(&upstream.times(), &[0.0, 0.1, 0.3, 0.7, 1.5, 3.1, 5.1, 7.1]);

    for jitter in [Jitter::Full, Jitter::Proportional(0.25), Jitter::Decorrelated] {
        let layer = layer(backoff.jitter(jitter)).attempts(200);
        let times = run(layer, [status(503)], get("a")).await.1.times();
        assert_eq!(times.len(), 200);
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 2.001), "{jitter:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_post_is_not_sent_again_and_the_error_says_why() {
    let layer = each_second().attempt_timeout(secs(2.0));
    let (result, upstream) = run(layer, [status(200).after(secs(60.0))], post("a", "")).await;
    let error = result.unwrap_err();
    assert_eq!(error.to_string(), "the call timed out, and it may have been processed");
    assert_eq!((upstream.calls(), upstream.open(), error.may_have_run()), (1, 0, true));
    assert_times(&[upstream.elapsed()], &[2.0]);
}

#[tokio::test(start_paused = true)]
async fn a_connect_timeout_means_not_sent() {
    let connector = ConnectTimeoutLayer::new(secs(3.0))
        .layer(service_fn(|()| std::future::pending::<std::io::Result<()>>()));
    let client = service_fn(move |_: Request<String>| {
        let connecting = connector.clone().oneshot(());
        async { connecting.await.map(|()| Response::new(String::new())) }
    });
    let started = Instant::now();
    let error = send(&each_second().layer(client), post("a", "")).await.unwrap_err();
    assert_eq!((error.timeout(), error.attempts()), (Some(Timeout::Connect), 3));
    assert_times(&[started.elapsed().as_secs_f64()], &[11.0]);
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_every_attempt_and_wait() {
    let layer = each_second().attempts(100).deadline(secs(10.0));
    let (result, upstream) = run(layer.clone(), [status(503).after(secs(3.0))], get("a")).await;
    assert_eq!(result.unwrap_err().timeout(), Some(Timeout::Deadline));
    assert_times(&upstream.times(), &[0.0, 4.0, 8.0]);
    assert_times(&[upstream.elapsed()], &[10.0]);

    let hurried = get("a").with(Deadline::after(secs(1.5)));
    let (result, upstream) = run(layer, [status(503)], hurried).await;
    assert_eq!((result.unwrap().attempts(), upstream.calls()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn an_attempts_timeout_starts_when_it_is_sent() {
    let upstream = Upstream::replying([status(200).after(secs(1.5))]);
    let service = ServiceBuilder::new()
        .layer(each_second().attempt_timeout(secs(2.0)))
        .layer(ConcurrencyLayer::new(1))
        .service(upstream.clone());
    let results = send_together(&service, (0..10).map(|_| post("a", ""))).await;
    assert!(results.iter().all(Result::is_ok) && upstream.calls() == 10);
}

#[tokio::test(start_paused = true)]
async fn each_attempt_pays_the_limits_and_backoff_holds_no_slot() {
    let upstream = Upstream::replying([status(503).body("busy"), status(200)]);
    let service = ServiceBuilder::new()
        .layer(each_second())
        .layer(ConcurrencyLayer::new(1))
        .layer(RateLimitLayer::new(Quota::per_minute(2)))
        .service(upstream.clone());
    send_together(&service, [get("a"), get("b")]).await;
    assert_eq!(upstream.names(), ["a", "b", "a"]);
    assert_times(&upstream.times(), &[0.0, 0.0, 30.0]);
}

#[tokio::test(start_paused = true)]
async fn our_own_refusal_is_retried_after_its_wait_but_never_when_shed() {
    let upstream = Upstream::ok();
    let limit = |line| RateLimitLayer::new(Quota::per_minute(1)).line(line).layer(upstream.clone());
    let results =
        send_together(&each_second().layer(limit(Line::none())), [get("a"), get("b")]).await;
    assert_eq!(results[1].as_ref().unwrap().attempts(), 1);
    assert!((60.0..61.1).contains(&upstream.times()[1]));

    let service = each_second().layer(limit(Line::new(1)));
    let results = send_together(&service, [get("a"), get("b"), get("c")]).await;
    assert_eq!(reason(&results[2]), Some(Reason::LineFull));
}

#[tokio::test(start_paused = true)]
async fn the_budget_caps_retries_across_services() {
    let (layer, upstream) = (each_second(), Upstream::replying([status(503)]));
    let services = [layer.layer(upstream.clone()), layer.layer(upstream.clone())];
    for service in &services {
        send_together(service, (0..1_000).map(|_| get("a"))).await;
    }
    assert!((2_290..=2_320).contains(&upstream.calls()), "{}", upstream.calls());
}

#[tokio::test(start_paused = true)]
async fn users_can_bring_their_own_policy_and_classifier() {
    let conflict = Http::new().classify(|answer| {
        let is_locked = answer.status == 409 && answer.body == b"locked";
        is_locked.then(|| Verdict::Failed(Failure::TurnedAway).into())
    });
    let replies = [status(409).body("locked"), status(409).body("exists")];
    let (_, upstream) = run(each_second().protocol(conflict), replies, post("a", "")).await;
    assert_eq!(upstream.calls(), 2);

    let policy = each_second().policy(|attempted| match attempted.outcome.verdict {
        Verdict::CallerFault => Decision::RetryAfter(secs(5.0 * f64::from(attempted.attempts))),
        _ => attempted.default_decision(),
    });
    assert_times(&run(policy, [status(404)], get("a")).await.1.times(), &[0.0, 5.0, 15.0]);
}

#[tokio::test(start_paused = true)]
async fn a_generated_idempotency_key_is_the_same_on_each_attempt_and_new_for_each_call() {
    let upstream = Upstream::replying([status(504), status(200)]);
    let service = each_second().idempotency_keys().layer(upstream.clone());
    for _ in 0..2 {
        send(&service, post("a", "")).await.unwrap();
    }
    let keys: Vec<_> =
        upstream.requests().iter().map(|it| it.headers["idempotency-key"].clone()).collect();
    assert!(keys[0] == keys[1] && keys[1] != keys[2]);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_races_a_slow_safe_call_and_the_loser_is_cancelled() {
    let replies =
        [status(200).after(secs(9.0)).body("slow"), status(200).after(secs(1.0)).body("hedge")];
    let hedged = || each_second().hedge_after(secs(2.0));
    let (result, upstream) = run(hedged(), replies.clone(), get("a")).await;
    let response = result.unwrap();
    assert_eq!((&response.body()[..], response.attempts(), upstream.open()), (&b"hedge"[..], 2, 0));
    assert_times(&[upstream.elapsed()], &[3.0]);

    let broke = hedged().budget(RetryBudget::new(0.0, 0));
    for (layer, request) in [(hedged(), post("a", "")), (broke, get("a"))] {
        assert_eq!(run(layer, replies.clone(), request).await.0.unwrap().body(), "slow");
    }
    let failed_hedge = [replies[0].clone(), status(500)];
    assert_eq!(run(hedged(), failed_hedge, get("a")).await.0.unwrap().body(), "slow");
}

#[tokio::test(start_paused = true)]
async fn a_stalled_body_times_out_but_a_slow_reader_does_not() {
    use http_body_util::BodyExt;
    let reply = status(200).frame(secs(4.0), "a").frame(secs(4.0), "b").frame(secs(6.0), "c");
    let upstream = Upstream::replying([reply]);
    let service = each_second().body_timeout(secs(5.0)).layer(upstream.clone());
    let mut body = service.oneshot(get("a")).await.unwrap().into_body();
    body.frame().await.unwrap().unwrap();
    sleep(secs(60.0)).await;
    body.frame().await.unwrap().unwrap();
    let error = body.frame().await.unwrap().unwrap_err();
    assert_eq!(Error::find(&*error).unwrap().timeout(), Some(Timeout::Body));
    assert_eq!((upstream.calls(), upstream.open()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn an_outage_can_be_waited_out_while_a_call_that_always_fails_still_ends() {
    let started = Instant::now();
    let upstream = Upstream::new(move |_, request| {
        let is_down = started.elapsed() < secs(600.0);
        status(if is_down || request.uri.path() == "/bad" { 500 } else { 200 })
    });
    let service = each_second().wait_out_outages().layer(upstream);
    let results = send_together(&service, ["a", "b", "c", "bad"].map(get)).await;
    let statuses: Vec<_> = results.into_iter().map(|it| it.unwrap().status()).collect();
    assert_eq!(statuses, [200, 200, 200, 500]);
}
