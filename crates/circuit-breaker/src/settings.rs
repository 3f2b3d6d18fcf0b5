use std::time::Duration;

/// When a breaker opens, for how long, and what closes it.
///
/// The default opens after 5 failures in a row, for 60 s. It then allows 3 probes at a time, and
/// closes when 2 have succeeded. Counts below one are read as one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Breaker {
    pub(crate) failures: Trip,
    pub(crate) slow_calls: Option<(Duration, Rate)>,
    pub(crate) open_for: Duration,
    pub(crate) open_at_most: Duration,
    pub(crate) probes: u32,
    pub(crate) successes_to_close: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Trip {
    InARow(u32),
    Rate(Rate),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rate {
    pub(crate) share: f64,
    pub(crate) window: Duration,
    pub(crate) min_calls: u32,
}

impl Breaker {
    /// Opens after this many failures with no success between them.
    pub fn failures_in_a_row(count: u32) -> Self {
        Self {
            failures: Trip::InARow(count),
            slow_calls: None,
            open_for: Duration::from_secs(60),
            open_at_most: Duration::ZERO,
            probes: 3,
            successes_to_close: 2,
        }
    }

    /// Opens when `share` (0 to 1) of the calls in the last `window` failed, given `min_calls`.
    pub fn failure_rate(share: f64, window: Duration, min_calls: u32) -> Self {
        Self { failures: Trip::Rate(Rate { share, window, min_calls }), ..Self::default() }
    }

    /// Also opens when `share` of the calls in the last `window`, given `min_calls`, took longer
    /// than `slower_than` to give their response's head.
    #[must_use]
    pub fn or_slow_rate(
        self,
        slower_than: Duration,
        share: f64,
        window: Duration,
        min_calls: u32,
    ) -> Self {
        Self { slow_calls: Some((slower_than, Rate { share, window, min_calls })), ..self }
    }

    /// Stays open this long before probing.
    #[must_use]
    pub fn open_for(self, period: Duration) -> Self {
        Self { open_for: period, ..self }
    }

    /// Doubles the open period after each failed probe, up to this.
    #[must_use]
    pub fn growing_to(self, longest: Duration) -> Self {
        Self { open_at_most: longest, ..self }
    }

    /// Allows this many probes at a time, and closes after this many have succeeded.
    #[must_use]
    pub fn probes(self, at_a_time: u32, successes_to_close: u32) -> Self {
        Self { probes: at_a_time.max(1), successes_to_close, ..self }
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self::failures_in_a_row(5)
    }
}
