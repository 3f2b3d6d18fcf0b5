//! An answer reads the same however it is cut into frames, and passes unchanged.
#![no_main]

use std::io::Write;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::Response;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower_leeway::llm::{Opening, Receipt, Settled};
use tower_leeway::{LlmLayer, Outcome};

fn settle(kind: &str, answer: &[u8], size: usize) -> Option<Settled> {
    let frames = answer.chunks(size).map(Bytes::copy_from_slice).map(Frame::data);
    let body = StreamBody::new(stream::iter(frames.map(Ok::<_, !>)));
    let response = Response::builder().header("content-type", kind).body(body).unwrap();
    let (layer, receipt) = (LlmLayer::default(), Receipt::default());
    let (estimate, copy) = (layer.estimate("/v1/responses", br#"{"model":"m"}"#), receipt.clone());
    let metered = layer.meter(&estimate, response, move |settled| copy.set(settled));
    assert_eq!(metered.collect().now_or_never().unwrap().unwrap().to_bytes(), answer);
    receipt.get()
}

fn open(answer: &[u8], size: usize) -> (bool, Option<Outcome>) {
    let mut opening = Opening::default();
    drop(answer.chunks(size).try_for_each(|frame| opening.write_all(frame)));
    (opening.is_over(), opening.error())
}

libfuzzer_sys::fuzz_target!(|answer: &[u8]| {
    let (whole, cut) = (usize::MAX, 1 + answer.len() % 23);
    for kind in ["text/event-stream", "application/json"] {
        assert_eq!(settle(kind, answer, whole).unwrap(), settle(kind, answer, cut).unwrap());
    }
    assert_eq!(open(answer, whole), open(answer, cut));
});
