use std::fmt::Debug;
use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

/// A moment on a gate's [`Clock`], in nanoseconds. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// The clock's origin.
    pub const ZERO: Self = Self(0);

    /// The moment `nanos` after the clock's origin.
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the clock's origin.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;

    #[inline]
    fn sub(self, duration: Duration) -> Time {
        Time(self.0.saturating_sub(nanos(duration)))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A monotonic clock to use in place of tokio's, such as one that reads the TSC.
///
/// Waiting still uses tokio's timer, so the clock should run at the same speed.
pub trait Clock: Debug + Send + Sync + 'static {
    /// The present moment, from any fixed origin.
    fn now(&self) -> Time;
}

#[derive(Clone, Debug)]
pub(crate) enum TimeSource {
    /// Follows `tokio::time::pause`.
    Tokio {
        origin: Instant,
    },
    Custom(Arc<dyn Clock>),
}

impl TimeSource {
    pub(crate) fn tokio() -> Self {
        Self::Tokio { origin: Instant::now() }
    }

    #[inline]
    pub(crate) fn now(&self) -> Time {
        match self {
            Self::Tokio { origin } => Time::ZERO + origin.elapsed(),
            Self::Custom(clock) => clock.now(),
        }
    }
}
