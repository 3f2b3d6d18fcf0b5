//! What the integration tests share.

pub mod burst;
pub mod channels;
#[cfg(doctest)]
mod manual;
pub mod redis;
pub mod semaphore;
pub mod upstream;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpListener;

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

pub fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Runs a future on a paused clock of its own.
pub fn paused<T>(future: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(future)
}

/// So many cases of a property test, the same on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

pub async fn loopback() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Checks times in seconds, allowing for a timer that rounds up to the millisecond.
#[track_caller]
pub fn assert_times(actual: &[f64], expected: &[f64]) {
    let is_close = |(actual, expected): (&f64, &f64)| (-1e-6..0.011).contains(&(actual - expected));
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{actual:?} is not {expected:?}"
    );
}
