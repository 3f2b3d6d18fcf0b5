//! Estimates settled against what an answer reports.

use std::io::Write;
use std::sync::Arc;

use http::Request;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tower::{Layer, ServiceExt};
use tower_leeway::llm::{CutShort, Receipt};
use tower_leeway::{
    Cost, Event, Failure, Key, Leeway, LlmLayer, LlmService, Quota, Unit, Usage, Verdict,
};
use tower_leeway_tests::upstream::{Mark, Reply, Upstream, post, send, status};
use tower_leeway_tests::{assert_times, secs};

const USAGE: &str = r#"{"usage":{"input_tokens":200,"output_tokens":150}}"#;
const TEXT_EVENT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"x\"}}]}\n\n";

struct Rig {
    leeway: Leeway,
    upstream: Upstream,
    service: LlmService<Upstream>,
    verdicts: Arc<Mutex<Vec<Option<Verdict>>>>,
}

impl Rig {
    fn new(layer: LlmLayer, reply: Reply) -> Self {
        let verdicts = Arc::<Mutex<Vec<_>>>::default();
        let heard = verdicts.clone();
        let builder = Leeway::llm().llm_layer(layer).quota(Quota::per_minute(1_000).tokens());
        let builder = builder.learner(None).listener(move |event: &Event<'_>| {
            if let Event::Finished { verdict, .. } = event {
                heard.lock().push(*verdict);
            }
        });
        let (leeway, upstream) = (builder.build().unwrap(), Upstream::replying([reply]));
        Self { service: leeway.layer(upstream.clone()), leeway, upstream, verdicts }
    }

    fn left(&self) -> u64 {
        self.leeway.quotas().quotas(Key::NONE)[0].remaining
    }
}

fn costing(tokens: u64) -> Request<String> {
    post("v1/chat/completions", r#"{"model":"m"}"#).with(Cost::tokens(tokens))
}

fn events(count: usize) -> Reply {
    let reply = status(200).header("content-type", "text/event-stream");
    (0..count).fold(reply, |reply, _| reply.body(TEXT_EVENT))
}

#[tokio::test(start_paused = true)]
async fn the_unused_comes_back_the_excess_is_charged_and_no_usage_keeps_the_estimate() {
    for (body, estimate, left) in
        [(USAGE, 600, 650), (USAGE, 100, 650), ("{}", 600, 400), (r#"{"usage":{"x":1}}"#, 600, 400)]
    {
        let rig = Rig::new(LlmLayer::default(), status(200).body(body));
        send(&rig.service, costing(estimate)).await.unwrap();
        assert_eq!(rig.left(), left, "{body}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_compressed_answer_is_read_and_passed_on_unchanged() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(USAGE.as_bytes()).unwrap();
    let packed = encoder.finish().unwrap();
    let reply = status(200).header("content-encoding", "gzip");
    let rig =
        Rig::new(LlmLayer::default(), packed.iter().fold(reply, |it, &byte| it.body(vec![byte])));
    let response = send(&rig.service, costing(600)).await.unwrap();
    let settled = response.extensions().get::<Receipt>().unwrap().get().unwrap();
    assert_eq!((settled.usage, &response.body()[..]), (Some(Usage::new(200, 150)), &packed[..]));
}

#[tokio::test(start_paused = true)]
async fn frames_pass_as_they_come_even_in_the_middle_of_an_event() {
    let reply = events(0).frame(secs(1.0), "data: {\"us").frame(secs(1.0), "age\":null}\n\n");
    let rig = Rig::new(LlmLayer::default(), reply);
    let mut body = rig.service.clone().oneshot(costing(1)).await.unwrap().into_body();
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "data: {\"us");
    assert_times(&[rig.upstream.elapsed()], &[1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_stream_keeps_its_estimate_charged_once() {
    let rig = Rig::new(LlmLayer::default(), events(10));
    let mut body = rig.service.clone().oneshot(costing(800)).await.unwrap().into_body();
    for _ in 0..5 {
        body.frame().await.unwrap().unwrap();
    }
    drop(body);
    assert_eq!((rig.left(), rig.leeway.gate().state().in_flight), (200, 0));
    send(&rig.service, costing(800)).await.unwrap();
    assert_times(&rig.upstream.times(), &[0.0, 36.0]);
}

#[tokio::test(start_paused = true)]
async fn an_error_inside_a_stream_reaches_the_caller_and_is_not_replayed() {
    let error =
        "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n";
    let rig = Rig::new(LlmLayer::default(), events(3).body(error));
    let response = send(&rig.service, costing(1)).await.unwrap();
    assert_eq!(response.body(), &(TEXT_EVENT.repeat(3) + error));
    assert_eq!(*rig.verdicts.lock(), [Some(Verdict::Failed(Failure::TurnedAway))]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_cut_short_is_a_failure_and_gains_no_end_marker() {
    let failed = [Some(Verdict::Failed(Failure::MayHaveRun))];
    let rig = Rig::new(LlmLayer::default(), events(4));
    assert_eq!(send(&rig.service, costing(1)).await.unwrap().body(), &TEXT_EVENT.repeat(4));
    assert_eq!(*rig.verdicts.lock(), failed);

    let rig = Rig::new(LlmLayer::default().fail_cut_answers(), events(4));
    let error = send(&rig.service, costing(1)).await.unwrap_err();
    assert!(error.into_inner().unwrap().is::<CutShort>());
    assert_eq!(*rig.verdicts.lock(), failed);
}

#[tokio::test(start_paused = true)]
async fn history_that_the_server_keeps_is_part_of_the_next_estimate() {
    let layer = LlmLayer::default();
    let answer = r#"{"id":"resp_1","usage":{"input_tokens":300,"output_tokens":200}}"#;
    let rig = Rig::new(layer.clone(), status(200).body(answer));
    send(&rig.service, post("v1/responses", r#"{"model":"m","input":"hi"}"#)).await.unwrap();
    let next = br#"{"model":"m","input":"more","previous_response_id":"resp_1"}"#;
    assert_eq!(layer.estimate("/v1/responses", next).cost.unwrap().amount(Unit::InputTokens), 501);
}

#[tokio::test(start_paused = true)]
async fn budgets_are_kept_for_each_credential_and_model() {
    let leeway = Leeway::llm().build().unwrap();
    let service = leeway.layer(Upstream::replying([status(200).body("{}")]));
    for (key, model) in [("k1", "a"), ("k1", "b"), ("k2", "a"), ("k1", "a")] {
        let request = Request::post("/v1/embeddings").header("authorization", key);
        send(&service, request.body(format!(r#"{{"model":"{model}"}}"#)).unwrap()).await.unwrap();
    }
    assert_eq!(leeway.budgets().learned().len(), 3);
}
