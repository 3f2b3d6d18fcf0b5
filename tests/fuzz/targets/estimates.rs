//! Any body can be estimated, and renaming its model changes nothing else.
#![no_main]

use bytes::Bytes;
use http::Request;
use tower_leeway::LlmLayer;
use tower_leeway::llm::rename_model;

const PATH: &str = "/v1/chat/completions";

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let layer = LlmLayer::default();
    layer.estimate(&String::from_utf8_lossy(body), b"{}");
    layer.clone().tokenizer(|_: &str, _: &str| u64::MAX).estimate(PATH, body);

    let before = layer.estimate(PATH, body);
    let mut request = Request::post(PATH).body(Bytes::copy_from_slice(body)).unwrap();
    if before.model.is_some() && rename_model(&mut request, "other").is_ok() {
        let after = layer.estimate(PATH, request.body());
        assert_eq!((after.model.as_deref(), after.cost), (Some("other"), before.cost));
    }
});
