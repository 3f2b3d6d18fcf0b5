use serde_json::{Value, json};
use tower_leeway::{LlmLayer, Unit};

const CHAT: &str = "/v1/chat/completions";

fn tokens(path: &str, body: &Value) -> (u64, u64) {
    let cost = LlmLayer::default().estimate(path, body.to_string().as_bytes()).cost.unwrap();
    (cost.amount(Unit::InputTokens), cost.amount(Unit::OutputTokens))
}

fn chat(content: impl Into<Value>) -> Value {
    json!({"model": "m", "messages": [{"role": "user", "content": content.into()}]})
}

#[test]
fn every_format_gives_its_text_and_its_cap() {
    let text = "word".repeat(500);
    let turn = json!({"role": "user", "content": text});
    let parts = json!({"parts": [{"text": text}]});
    for (path, body, cap) in [
        (
            CHAT,
            json!({"model": "m", "messages": [turn, turn], "max_completion_tokens": 30, "n": 2}),
            60,
        ),
        (
            "/v1/responses",
            json!({"model": "m", "instructions": text, "input": [turn], "max_output_tokens": 7}),
            7,
        ),
        ("/v1/completions", json!({"model": "m", "prompt": [text, text], "max_tokens": 9}), 9),
        ("/v1/embeddings", json!({"model": "m", "input": [vec![7; 1_000]]}), 0),
        (
            "/v1/messages",
            json!({"model": "m", "system": text, "messages": [turn], "max_tokens": 5}),
            5,
        ),
        ("/openai/deployments/d/chat/completions", json!({"messages": [turn, turn]}), 0),
        (
            "/v1beta/models/g:generateContent",
            json!({"systemInstruction": parts, "contents": [parts], "generationConfig": {"maxOutputTokens": 3}}),
            3,
        ),
    ] {
        let (input, output) = tokens(path, &body);
        assert!((1_000..1_020).contains(&input) && output == cap, "{path}: {input}, {output}");
    }
}

#[test]
fn an_image_costs_the_same_whatever_its_base64_length() {
    let images = |data: String| {
        let url = format!("data:image/png;base64,{data}");
        [
            json!({"type": "image_url", "image_url": {"url": url}}),
            json!({"type": "input_image", "image_url": url}),
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}),
            json!({"inlineData": {"mimeType": "image/png", "data": data}}),
        ]
    };
    for image in [100, 1_000_000].into_iter().flat_map(|size| images("iVBO".repeat(size))) {
        assert!((765..790).contains(&tokens(CHAT, &chat(vec![image])).0));
    }
}

#[test]
fn tools_count_with_their_keys() {
    let mut body = chat("hi");
    let fields: serde_json::Map<_, _> =
        (0..50).map(|index| (format!("parameter_{index:02}"), json!({"type": "string"}))).collect();
    body["tools"] = json!([{"function": {"name": "f", "parameters": {"properties": fields}}}]);
    assert!((250..350).contains(&tokens(CHAT, &body).0));
}

#[test]
fn other_scripts_take_more_tokens_for_each_character() {
    let counts = ["a", "ж", "字", "😀"].map(|letter| tokens(CHAT, &chat(letter.repeat(400))).0 - 3);
    assert_eq!(counts, [100, 200, 400, 800]);
    let escaped = format!(r#"{{"model":"m","input":"{}"}}"#, r"\u5b57".repeat(400));
    let cost = LlmLayer::default().estimate("/v1/embeddings", escaped.as_bytes()).cost.unwrap();
    assert_eq!(cost.amount(Unit::Tokens), 400);
}

#[test]
fn an_exact_tokenizer_replaces_the_guess() {
    let layer = LlmLayer::default().tokenizer(|model: &str, text: &str| {
        assert_eq!(model, "late");
        text.split(' ').count() as u64
    });
    let estimate = layer.estimate("/v1/embeddings", br#"{"input":"a b c d e f g","model":"late"}"#);
    assert_eq!(estimate.cost.unwrap().amount(Unit::Tokens), 7);
}

#[test]
fn only_stateless_inference_is_marked_as_such() {
    let is_stateless =
        |path, body: &str| LlmLayer::default().estimate(path, body.as_bytes()).is_stateless;
    assert!(is_stateless("/v1/responses", r#"{"model":"m","previous_response_id":"resp_1"}"#));
    assert!(!is_stateless("/v1/responses", r#"{"model":"m","conversation":"c"}"#));
    assert!(!is_stateless("/v1/responses", r#"{"model":"m","background":true}"#));
    assert!(!is_stateless("/v1/fine_tuning/jobs", r#"{"model":"m"}"#));
    assert!(!is_stateless("/v1/threads/t/messages", r#"{"role":"user","content":"hi"}"#));
}

#[test]
fn a_body_that_is_broken_or_nested_without_end_has_no_estimate() {
    let deep = format!(r#"{{"model":"m","messages":{}"#, "[".repeat(100_000));
    for body in ["", "[1]", r#"{"model":"m","messages":"#, &deep] {
        assert_eq!(LlmLayer::default().estimate(CHAT, body.as_bytes()).cost, None);
    }
}
