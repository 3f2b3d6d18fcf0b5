//! Our own cases for each dialect, written from providers' documents.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tower_leeway_signals::{Answer, Signals};

/// 1,800,000,000 s after the epoch.
const DATE: &str = "Fri, 15 Jan 2027 08:00:00 GMT";

/// What is read from headers given as `name: value | name: value`: each budget as
/// `name remaining/limit reset`, then the verdict and any wait.
fn read(status: u16, headers: &str, body: &str) -> String {
    let mut map = HeaderMap::new();
    map.insert("date", HeaderValue::from_static(DATE));
    for (name, value) in headers.split(" | ").filter_map(|header| header.split_once(": ")) {
        map.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
    }
    let Signals { reading, outcome, .. } =
        Signals::read(Answer::new(StatusCode::from_u16(status).unwrap(), &map, body.as_bytes()));
    let show = |figure: Option<f64>| figure.map_or("?".to_owned(), |figure| figure.to_string());
    let budgets = reading.budgets().iter().map(|it| {
        let reset = it.reset.map(|reset| reading.time_until(reset).as_secs_f64());
        format!("{} {}/{} {}; ", it.name, show(it.remaining), show(it.limit), show(reset))
    });
    let wait = outcome.wait.map_or_default(|wait| format!(" {}", wait.as_secs_f64()));
    format!("{}{}{wait}", budgets.collect::<String>(), outcome.verdict.as_str())
}

#[test]
#[rustfmt::skip]
fn budgets_are_read_in_every_dialect() {
    for (provider, headers, expected) in [
        ("OpenAI", "x-ratelimit-limit-project-tokens: 800 | x-ratelimit-remaining-project-tokens: 70 | x-ratelimit-reset-project-tokens: 1h2m3.5s", "project-tokens 70/800 3723.5"),
        ("Azure, in seconds", "x-ratelimit-limit-tokens: 6000 | x-ratelimit-remaining-tokens: 5000 | x-ratelimit-reset-tokens: 10 | x-ratelimit-renewalperiod-tokens: 60", "tokens 5000/6000 10"),
        ("Azure, in milliseconds", "x-ratelimit-limit-tokens: 6000 | x-ratelimit-remaining-tokens: 5990 | x-ratelimit-reset-tokens: 100 | x-ratelimit-renewalperiod-tokens: 60", "tokens 5990/6000 0.1"),
        ("Anthropic", "anthropic-ratelimit-output-tokens-remaining: 3000 | anthropic-ratelimit-output-tokens-reset: 2027-01-15T08:00:21Z", "output-tokens 3000/? 21"),
        ("Anthropic, in the past", "anthropic-ratelimit-requests-limit: 9 | anthropic-ratelimit-requests-reset: 1970-01-01T00:00:00Z", "requests ?/9 0"),
        ("Mistral", "x-ratelimit-limit-tokens-month: 90000000000 | x-ratelimit-tokens-query-cost: 4", "tokens-month ?/90000000000 ?"),
        ("Cerebras", "x-ratelimit-remaining-requests-day: 8 | x-ratelimit-reset-requests-day: 70.25", "requests-day 8/? 70.25"),
        ("Together", "x-ratelimit-limit: 3 | x-ratelimit-remaining: 5 | x-ratelimit-reset: 1 | retry-after: 1", "default 5/3 1"),
        ("Fireworks", "x-ratelimit-remaining-tokens-generated: 44 | x-ratelimit-over-limit: no", "tokens-generated 44/? ?"),
        ("Cohere", "x-trial-endpoint-call-limit: 12 | x-trial-endpoint-call-remaining: 2", "trial-endpoint-call 2/12 ?"),
        ("GitHub", "x-ratelimit-remaining: 4 | x-ratelimit-reset: 1800000033 | x-ratelimit-resource: search", "search 4/? 33"),
        ("GitLab", "ratelimit-limit: 70 | ratelimit-observed: 3 | ratelimit-reset: 1800000008", "default ?/70 8"),
        ("Discord", "x-ratelimit-reset: 1800000099.5 | x-ratelimit-reset-after: 2.5 | x-ratelimit-bucket: b", "default ?/? 2.5"),
        ("Shopify", "x-shopify-shop-api-call-limit: 11/80", "default 69/80 ?"),
        ("Reddit", "x-ratelimit-used: 1 | x-ratelimit-remaining: 99.0 | x-ratelimit-reset: 300", "default 99/? 300"),
        ("Docker Hub", "ratelimit-limit: 50;w=3600 | ratelimit-remaining: 6;w=3600", "default 6/50 ?"),
        ("Envoy", "x-ratelimit-limit: 7, 7;w=1;name=\"n\", 70;w=60 | x-ratelimit-reset: 1", "default ?/7 1"),
        ("IETF draft 7", "ratelimit: limit=8, remaining=2, reset=5", "default 2/8 5"),
        ("IETF draft 8", "ratelimit: \"s\";r=1;t=2, \"d\";r=30 | ratelimit-policy: \"d\";q=40;w=86400", "s 1/? 2; d 30/40 ?"),
        ("A broken policy", "ratelimit: \"s\";r=1;t=2 | ratelimit-policy: \"a\";\"s\";q=4", "s 1/? 2"),
        ("Absurd neighbours", "x-ratelimit-limit-tokens: NaN | x-ratelimit-remaining-tokens: 5 | x-ratelimit-reset-tokens: 99999999h", "tokens 5/? ?"),
    ] {
        assert_eq!(read(200, headers, ""), format!("{expected}; success"), "{provider}");
    }
}

#[test]
fn every_form_of_retry_after_is_read() {
    for (headers, expected) in [
        ("retry-after: 4", "4"),
        ("retry-after: 0.5", "0.5"),
        ("retry-after: 9 | retry-after-ms: 8250", "8.25"),
        ("retry-after: 9 | retry-after-ms: 0", "9"),
        ("retry-after: Fri, 15 Jan 2027 08:01:00 GMT", "60"),
        ("retry-after: Friday, 15-Jan-27 08:01:00 GMT", "60"),
        ("retry-after: Fri Jan 15 08:01:00 2027", "60"),
        ("retry-after: Fri, 15 Jan 2027 07:00:00 GMT", "0"),
        ("retry-after: later | retry-after: 3", "3"),
        ("retry-after: -5", ""),
        ("retry-after: 999999999999999999999999", ""),
    ] {
        assert_eq!(read(429, headers, ""), format!("throttled {expected}").trim(), "{headers}");
    }
}

#[test]
#[rustfmt::skip]
fn errors_are_judged_by_status_headers_and_body() {
    for (status, headers, body, expected) in [
        (429, "", r#"{"error":{"code":"project_spend_limit_exceeded"}}"#, "quota_spent"),
        (429, "", r#"{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}"#, "quota_spent"),
        (429, "", r#"{"code":"request_quota_exceeded"}"#, "throttled"),
        (429, "x-should-retry: false", "", "too_large"),
        (413, "", r#"{"error":{"code":"rate_limit_exceeded"}}"#, "too_large"),
        (429, "", r#"[{"error":{"details":[{"retryDelay":"6s"}]}}]"#, "throttled 6"),
        (429, "", r#"{"error":{"details":[{"violations":[{"quotaId":"CallsPerDay"}]}]}}"#, "quota_spent"),
        (429, "", r#"{"retry_after":1.25}"#, "throttled 1.25"),
        (429, "", r#"{"error":{"metadata":{"headers":{"X-RateLimit-Reset":"1800000005000"}}}}"#, "default ?/? 5; throttled"),
        (402, "", r#"{"error":{"metadata":{"limit_source":"openrouter_in_flight_budget"}}}"#, "throttled"),
        (402, "", "", "quota_spent"),
        (400, "x-amzn-errortype: ThrottlingException:detail", "", "throttled"),
        (403, "x-ratelimit-remaining: 0", "", "default 0/? ?; throttled"),
        (403, "", r#"{"message":"Over a secondary rate limit"}"#, "throttled"),
        (403, "x-ratelimit-remaining: 7", "", "default 7/? ?; caller_fault"),
        (529, "", "<html>", "turned_away"),
        (200, "", r#"{"errors":[{"message":"Throttled"}]}"#, "throttled"),
    ] {
        assert_eq!(read(status, headers, body), expected, "{status} {headers} {body}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2_000) })]

    #[test]
    fn no_value_panics_or_voids_its_neighbours(
        name in "retry-after(-ms)?|ratelimit(-policy)?|date|x-ratelimit-(limit|remaining|reset|renewalperiod)(-after|-x)?",
        value in r#"([0-9]{1,25}|[-.,;=" eE]|ms|s|h|w|r|t|q|inf|NaN|T00:00:00Z){0,8}"#,
        status in 200..600_u16,
    ) {
        let read = read(status, &format!("{name}: {value} | x-ratelimit-remaining-tokens: 7"), "");
        prop_assert!(read.contains("tokens 7/? ?;"), "{read}");
    }
}
