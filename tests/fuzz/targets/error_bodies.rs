//! The body of an error, and an error inside a stream.
#![no_main]

use http::{HeaderMap, StatusCode};
use tower_leeway::signals::{Answer, Signals, judge_error_payload};
use tower_leeway::{Failure, Verdict};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    assert_ne!(judge_error_payload(body).verdict, Verdict::Success);
    for status in [400, 403, 429, 500, 504] {
        let (status, headers) = (StatusCode::from_u16(status).unwrap(), HeaderMap::new());
        let verdict = Signals::read(Answer::new(status, &headers, body)).outcome.verdict;
        assert!(!matches!(verdict, Verdict::Success | Verdict::Failed(Failure::NotSent)));
    }
});
