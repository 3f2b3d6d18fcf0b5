//! What the benchmarks share.

use std::time::Instant;

use tokio::runtime::{Builder, Runtime};

pub const ROUNDS: usize = 9;

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The nanoseconds that each of so many runs of `work` takes.
pub async fn time_each(runs: u32, mut work: impl AsyncFnMut()) -> f64 {
    let start = Instant::now();
    for _ in 0..runs {
        work().await;
    }
    start.elapsed().as_nanos() as f64 / f64::from(runs)
}
