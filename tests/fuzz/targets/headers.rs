//! Responses' heads, a blank line between them, read and then learned from.
#![no_main]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tower_leeway::core::{Clock, Time};
use tower_leeway::header_budget::Learner;
use tower_leeway::signals::{Answer, Signals, judge_grpc};
use tower_leeway::{Cost, HeaderBudgetLayer};

#[derive(Clone, Debug, Default)]
struct Millis(Arc<AtomicU64>);

impl Clock for Millis {
    fn now(&self) -> Time {
        Time::from_nanos(self.0.load(Relaxed) * 1_000_000)
    }
}

fn field(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.parse().ok()?, value.parse().ok()?))
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let clock = Millis::default();
    let layer = HeaderBudgetLayer::new(Learner::default().without_slow_start());
    let layer = layer.clock(clock.clone());
    for head in text.split("\n\n") {
        let headers = HeaderMap::from_iter(head.lines().filter_map(field));
        let status = head.get(..3).and_then(|code| code.parse().ok()).unwrap_or(StatusCode::OK);
        let signals = Signals::read(Answer::new(status, &headers, b""));
        tower_leeway_fuzz::assert_sane(&signals);
        judge_grpc(&headers);

        if let Ok(mut permit) = layer.gate().try_acquire(Cost::tokens(100).with_output(50)) {
            clock.0.fetch_add(30, Relaxed);
            permit.answered(&signals.outcome, || signals.reading);
        }
        clock.0.fetch_add(1 << (head.len() % 18), Relaxed);
    }
    for budget in layer.handle().learned().iter().flat_map(|(_, learned)| &learned.budgets) {
        assert!(budget.level.is_finite() && budget.used_by_others.is_finite(), "{budget:?}");
    }
});
