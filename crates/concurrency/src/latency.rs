use std::time::Duration;

/// The mean and spread of the logarithms of latencies.
///
/// Queueing multiplies latency, so in logarithms it is a shift of the mean, while an answer a
/// hundred times longer is only a few units of noise that averaging removes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LogLatency {
    count: f64,
    sum: f64,
    sum_of_squares: f64,
}

impl LogLatency {
    /// A baseline forgets beyond this many samples, so that it can follow the workload.
    const MEMORY: f64 = 2_000.0;

    pub(crate) fn add(&mut self, latency: Duration) {
        // Differences below a millisecond are scheduling, not queueing.
        let value = (latency.as_secs_f64() + 1e-3).ln();
        self.count += 1.0;
        self.sum += value;
        self.sum_of_squares += value * value;
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        let keep = (Self::MEMORY / self.count).min(1.0);
        self.count = self.count * keep + other.count;
        self.sum = self.sum * keep + other.sum;
        self.sum_of_squares = self.sum_of_squares * keep + other.sum_of_squares;
    }

    pub(crate) fn count(&self) -> f64 {
        self.count
    }

    pub(crate) fn mean(&self) -> f64 {
        self.sum / self.count.max(1.0)
    }

    pub(crate) fn variance(&self) -> f64 {
        (self.sum_of_squares / self.count.max(1.0) - self.mean().powi(2)).max(0.0)
    }

    /// Whether the mean could be off by more than a tenth.
    pub(crate) fn is_imprecise(&self) -> bool {
        self.variance() > 0.01 * self.count
    }

    /// How far the two means could differ by chance alone: one standard error.
    pub(crate) fn noise_against(&self, other: &Self) -> f64 {
        (self.variance() / self.count.max(1.0) + other.variance() / other.count.max(1.0)).sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_baseline_weighs_no_more_than_its_memory() {
        let mut baseline = LogLatency { count: 4_000.0, sum: 4_000.0, sum_of_squares: 4_000.0 };
        baseline.merge(&LogLatency { count: 2_000.0, sum: 6_000.0, sum_of_squares: 18_000.0 });
        assert_eq!((baseline.count(), baseline.mean(), baseline.variance()), (4_000.0, 2.0, 1.0));
    }
}
