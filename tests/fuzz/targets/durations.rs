//! One value in each place where a time or an amount can stand.
#![no_main]

use http::{HeaderMap, HeaderValue, StatusCode};
use tower_leeway::Quota;
use tower_leeway::llm::Money;
use tower_leeway::signals::{Answer, Signals};

const PLACES: [&str; 7] = [
    "retry-after",
    "retry-after-ms",
    "x-ratelimit-reset",
    "x-ratelimit-reset-after",
    "x-ratelimit-reset-requests",
    "anthropic-ratelimit-input-tokens-reset",
    "date",
];

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(text.parse::<Quota>().ok().is_none_or(|quota| quota.limit() > 0));
    drop(text.parse::<Money>().map(|money| money.to_string()));

    let Ok(value) = HeaderValue::from_str(text) else { return };
    let body = serde_json::json!({"error": {
        "message": format!("Please try again in {text}"),
        "details": [{"retryDelay": text}],
    }});
    let body = body.to_string();
    for place in PLACES {
        let mut headers = HeaderMap::new();
        headers.insert("x-ratelimit-remaining-tokens", 7.into());
        headers.insert("x-ratelimit-remaining", 0.into());
        headers.insert(place, value.clone());
        let answer = Answer::new(StatusCode::TOO_MANY_REQUESTS, &headers, body.as_bytes());
        let signals = Signals::read(answer);
        tower_leeway_fuzz::assert_sane(&signals);
        let budgets = signals.reading.budgets();
        assert!(budgets.iter().any(|it| it.remaining == Some(7.0)), "it voided a neighbour");
    }
});
