use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use tokio::time::sleep;
use tower::{Layer, service_fn};
use tower_leeway::circuit_breaker::BreakerState;
use tower_leeway::router::{
    Bill, Channel, DEGRADED_HEADER, Endpoint, FallbackLayer, ModelSpec, Router,
};
use tower_leeway::{Breaker, Failure, Reason, Repeat, ResponseExt, Verdict};
use tower_leeway_tests::upstream::{Mark, Reply, Upstream, reason, send, send_together, status};
use tower_leeway_tests::{assert_times, millis, secs};

use super::{a_then_b, channel, chat, over, who};

const SPENT: &str = r#"{"error":{"code":"insufficient_quota"}}"#;
const OPENING: &str =
    "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
const CONTENT: &str =
    "data: {\"choices\":[{\"delta\":{\"content\":\"x\"},\"finish_reason\":\"stop\"}]}\n\n";

fn stream() -> Reply {
    status(200).header("content-type", "text/event-stream").body(OPENING)
}

#[tokio::test(start_paused = true)]
async fn failover_follows_the_verdict_and_takes_no_time() {
    for (reply, answered_by) in [
        (status(429).header("retry-after", 86_400), "b/m"),
        (status(429).body(SPENT), "b/m"),
        (status(401), "b/m"),
        (status(500), "b/m"),
        (status(503).header("x-should-retry", "false"), "b/m"),
        (status(400), "a/m"),
        (status(404), "a/m"),
        (status(504), "a/m"),
    ] {
        let a = Upstream::replying([reply]);
        let result = send(&a_then_b(&a, &Upstream::ok()).build().unwrap(), chat("m")).await;
        assert_eq!((&*who(&result), a.calls(), a.elapsed()), (answered_by, 1, 0.0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_account_is_out_but_for_a_rare_probe_that_brings_it_back() {
    let spent = status(429).body(SPENT);
    let a = Upstream::replying([spent.clone(), spent, status(200)]);
    let router = a_then_b(&a, &Upstream::ok()).build().unwrap();
    for _ in 0..122 {
        assert_eq!(send(&router, chat("m")).await.unwrap().status(), 200);
        assert_eq!(router.channels()[0].is_out(), a.calls() < 3);
        sleep(secs(1.0)).await;
    }
    assert_times(&a.times(), &[0.0, 60.0, 120.0, 121.0]);
}

#[tokio::test(start_paused = true)]
async fn when_all_are_out_the_first_caller_gets_the_real_answer_and_the_next_a_wait() {
    let spent = Upstream::replying([status(429).body(SPENT)]);
    let router = a_then_b(&spent, &spent).build().unwrap();
    assert_eq!(send(&router, chat("m")).await.unwrap().body(), SPENT);
    let refusal = *send(&router, chat("m")).await.unwrap_err().refusal().unwrap();
    assert_eq!(
        (refusal.reason, refusal.wait, spent.calls()),
        (Reason::ChannelsOut, Some(secs(60.0)), 2)
    );
}

#[tokio::test(start_paused = true)]
async fn one_attempt_count_covers_all_channels() {
    let upstream = Upstream::replying([status(500)]);
    let router = over(["a", "b", "c"].map(|name| (channel(name), &upstream)));
    let (router, bill) =
        (router.retry(|retry| retry.attempts(4)).build().unwrap(), Bill::default());
    let response = send(&router, chat("m").with(bill.clone())).await.unwrap();
    assert_eq!((response.attempts(), upstream.calls(), bill.attempts().len()), (4, 4, 4));
    assert!(router.channels().iter().all(|channel| channel.totals.attempts > 0));
}

#[tokio::test(start_paused = true)]
async fn a_throttle_pauses_a_channel_and_leaves_its_failure_count_alone() {
    let a = Upstream::replying([
        status(500),
        status(500),
        status(429).header("retry-after", 5),
        status(500),
    ]);
    let router = a_then_b(&a, &Upstream::ok()).breaker(Breaker::failures_in_a_row(3));
    let router = router.spill_after(secs(0.0)).build().unwrap();
    for wait in [0.0, 0.0, 0.0, 4.9, 0.2] {
        assert_eq!(router.channels()[0].breaker(), BreakerState::Closed);
        sleep(secs(wait)).await;
        assert_eq!(who(&send(&router, chat("m")).await), "b/m");
    }
    assert_times(&a.times(), &[0.0, 0.0, 0.0, 5.1]);
    assert_eq!(router.channels()[0].breaker(), BreakerState::Open);
}

#[tokio::test(start_paused = true)]
async fn a_silent_channel_is_cut_off_and_another_answers_a_safe_call() {
    let (a, b, bill) =
        (Upstream::replying([status(200).after(secs(1e6))]), Upstream::ok(), Bill::default());
    let router = a_then_b(&a, &b).retry(|retry| retry.attempt_timeout(secs(2.0))).build().unwrap();
    assert_eq!(who(&send(&router, chat("m").with(Repeat::Safe).with(bill.clone())).await), "b/m");
    assert_eq!(
        (a.open(), bill.attempts()[0].verdict),
        (0, Some(Verdict::Failed(Failure::MayHaveRun)))
    );
    assert!((2.0..2.6).contains(&b.times()[0]));
}

#[tokio::test(start_paused = true)]
async fn no_channel_sees_anothers_key_headers_or_model_and_no_caller_sees_a_key() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let client = service_fn(move |request: Request<Full<Bytes>>| {
        let (record, (parts, body)) = (record.clone(), request.into_parts());
        async move {
            let body = String::from_utf8(body.collect().await?.to_bytes().into()).unwrap();
            let text = |value: &http::HeaderValue| value.to_str().unwrap().to_owned();
            let mut headers: Vec<_> = parts.headers.values().map(text).collect();
            headers.sort();
            record.lock().push(format!("{} {} {body}", parts.uri, headers.join(",")));
            Ok::<_, !>(Response::builder().status(503).body(headers.concat()).unwrap())
        }
    });
    let endpoint = Endpoint::new("http://a.test/v1").unwrap().key("the-key-of-a").unwrap();
    let a = Channel::new("a", endpoint.header("x-extra", "of-a").unwrap()).rename("m", "m-a");
    let b = channel("b").priority(1).rename("m", "m\"b");
    let router = Router::builder().channel(a, client.clone()).channel(b, client);
    let request =
        Request::post("/v1/embeddings").header("x-api-key", "callers").header("x-trace", "t");
    let request = request.body(r#"{ "x": {"model":1.0}, "model" : "m" }"#.to_owned()).unwrap();
    let response = send(&router.retry(|retry| retry.attempts(2)).build().unwrap(), request).await;
    assert_eq!(
        *seen.lock(),
        [
            r#"http://a.test/v1/embeddings Bearer the-key-of-a,of-a,t { "x": {"model":1.0}, "model" : "m-a" }"#,
            r#"http://b.test/v1/embeddings Bearer the-key-of-b,t { "x": {"model":1.0}, "model" : "m\"b" }"#,
        ]
    );
    assert_eq!(response.unwrap().body(), "Bearer [key]t");
}

#[tokio::test(start_paused = true)]
async fn an_error_before_a_streams_first_content_fails_over_and_one_after_it_does_not() {
    let error = format!("data: {SPENT}\n\n");
    let b = Upstream::replying([stream().body(CONTENT)]);
    let early = Upstream::replying([stream().frame(millis(50), error.clone())]);
    let router = a_then_b(&early, &b).build().unwrap();
    assert_eq!(send(&router, chat("m")).await.unwrap().body(), &[OPENING, CONTENT].concat());
    assert!(router.channels()[0].is_out());

    let late = Upstream::replying([stream().body(CONTENT.to_owned() + &error)]);
    let result = send(&a_then_b(&late, &b).build().unwrap(), chat("m")).await;
    assert_eq!(
        (result.unwrap().body(), b.calls()),
        (&[OPENING, CONTENT, &error].concat().into(), 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_cheaper_model_stands_in_only_where_the_settings_say_and_is_marked() {
    for (allowed, big) in [
        (true, status(200).after(secs(1.0))),
        (true, status(401)),
        (false, status(200).after(secs(1.0))),
    ] {
        let (a, b) = (Upstream::replying([big]), Upstream::ok());
        let router = over([
            (channel("a").models(["big"]).concurrency(1), &a),
            (channel("b").models(["small"]), &b),
        ]);
        let model =
            if allowed { ModelSpec::new("big").cheaper("small") } else { ModelSpec::new("big") };
        let router = router.model(model).max_waiting(0).build().unwrap();
        let second = send_together(&router, [chat("big"), chat("big")]).await.remove(1);
        if allowed {
            assert_eq!(who(&second), "b/small!");
            assert_eq!(second.unwrap().headers()[DEGRADED_HEADER], "cheaper-model");
        } else {
            assert_eq!((reason(&second), b.calls()), (Some(Reason::Busy), 0));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallback_answers_marked_unless_the_caller_is_at_fault() {
    let canned = service_fn(async |_| Ok::<_, !>(Response::new("canned".to_owned())));
    for (code, calls, is_degraded) in
        [(200, 1, false), (400, 1, false), (503, 1, true), (401, 2, true)]
    {
        let upstream = Upstream::replying([status(code)]);
        let service =
            FallbackLayer::new(canned).layer(a_then_b(&upstream, &upstream).build().unwrap());
        let response =
            send_together(&service, (0..calls).map(|_| chat("m"))).await.pop().unwrap().unwrap();
        let is_marked = response.headers().get(DEGRADED_HEADER).is_some_and(|it| it == "fallback");
        assert_eq!((response.body() == "canned", is_marked), (is_degraded, is_degraded), "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_models_only_channel_is_never_taken_out_and_no_key_of_its_is_quoted_back() {
    let refusal = status(401).header("x-got", "Bearer in-a-header").body("the-key-of-a in-the-url");
    let upstream = Upstream::replying([refusal]);
    let endpoint = Endpoint::new("http://a.test?key=in-the-url").unwrap().key("the-key-of-a");
    let endpoint = endpoint.unwrap().header("x-auth", "Bearer in-a-header").unwrap();
    let channels = [Channel::new("a", endpoint).models(["m"]), channel("b").models(["other"])];
    let router = over(channels.map(|channel| (channel, &upstream))).build().unwrap();
    for _ in 0..2 {
        let response = send(&router, chat("m")).await.unwrap();
        assert_eq!(response.body(), "[key] [key]");
        assert_eq!(response.headers()["x-got"], "Bearer [key]");
    }
}
