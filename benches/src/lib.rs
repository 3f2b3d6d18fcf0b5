//! What the benchmarks share.

use std::time::Instant;

use tokio::runtime::{Builder, Runtime};
use tower_leeway::core::{Clock, Time};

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

/// The clock that governor reads.
#[derive(Debug)]
pub struct Tsc(quanta::Clock, u64);

impl Default for Tsc {
    fn default() -> Self {
        let clock = quanta::Clock::new();
        let origin = clock.raw();
        Self(clock, origin)
    }
}

impl Clock for Tsc {
    fn now(&self) -> Time {
        Time::from_nanos(self.0.delta_as_nanos(self.1, self.0.raw()))
    }
}

/// The process's resident memory, in bytes. It needs Linux.
pub fn resident() -> f64 {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<f64>().unwrap() * 4096.0
}
