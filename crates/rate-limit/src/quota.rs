use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use tower_leeway_core::{Cost, Demand, Reason, Refusal, Unit};

/// So much in so long. It counts requests in a token bucket unless told otherwise.
///
/// A limit of zero admits nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub(crate) limit: u64,
    pub(crate) period: Duration,
    pub(crate) unit: Unit,
    pub(crate) shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Bucket { burst: u64 },
    SlidingWindow,
}

impl Quota {
    /// `limit` in each `period`, which is kept between a nanosecond and a hundred years.
    pub fn new(limit: u64, period: Duration) -> Self {
        let period = period.clamp(Duration::from_nanos(1), Duration::from_secs(100 * 365 * 86_400));
        Self { limit, period, unit: Unit::Requests, shape: Shape::Bucket { burst: limit } }
    }

    /// `limit` a second.
    pub fn per_second(limit: u64) -> Self {
        Self::new(limit, Duration::from_secs(1))
    }

    /// `limit` a minute.
    pub fn per_minute(limit: u64) -> Self {
        Self::new(limit, Duration::from_secs(60))
    }

    /// `limit` an hour.
    pub fn per_hour(limit: u64) -> Self {
        Self::new(limit, Duration::from_secs(3_600))
    }

    /// `limit` a day.
    pub fn per_day(limit: u64) -> Self {
        Self::new(limit, Duration::from_secs(86_400))
    }

    /// Counts tokens, input and output together.
    #[must_use]
    pub fn tokens(self) -> Self {
        self.counting(Unit::Tokens)
    }

    /// Counts in this unit.
    #[must_use]
    pub fn counting(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    /// Makes it a token bucket that holds `burst`, where the default is the whole limit.
    /// A burst of one paces calls evenly.
    #[must_use]
    pub fn burst(self, burst: u64) -> Self {
        Self { shape: Shape::Bucket { burst }, ..self }
    }

    /// Makes it an exact sliding window: no span as long as the period ever holds more than the
    /// limit. A bucket can admit its burst and then a period's refill within one period.
    #[must_use]
    pub fn sliding_window(self) -> Self {
        Self { shape: Shape::SlidingWindow, ..self }
    }

    /// How much it allows in a period.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Its period.
    pub fn period(&self) -> Duration {
        self.period
    }

    /// What it counts.
    pub fn unit(&self) -> Unit {
        self.unit
    }

    /// The most that can be taken at once.
    pub fn size(&self) -> u64 {
        match self.shape {
            Shape::Bucket { burst } if self.limit > 0 => burst,
            _ => self.limit,
        }
    }

    /// Whether it is a sliding window, and not a bucket.
    pub fn is_sliding_window(&self) -> bool {
        self.shape == Shape::SlidingWindow
    }

    /// What `demand` takes from it. An output cap is only a ceiling, so one larger than the quota
    /// reserves all of the quota and is not refused.
    #[inline]
    pub fn amount(&self, demand: &Demand) -> u64 {
        let (amount, size) = (demand.amount(self.unit), self.size());
        let is_cap_that_overflows =
            amount > size && demand.calls() == 1 && amount - self.output_in(demand) < size;
        if is_cap_that_overflows { size } else { amount }
    }

    pub(crate) fn output_in(&self, demand: &Demand) -> u64 {
        let counts_output = matches!(self.unit, Unit::Tokens | Unit::OutputTokens);
        if counts_output { demand.amount(Unit::OutputTokens) } else { 0 }
    }

    /// The refusal for a cost that can never fit.
    pub fn too_large(&self, cost: Cost) -> Option<Refusal> {
        let (cost, limit) = (self.amount(&cost.into()), self.size());
        (cost > limit).then_some(Refusal::new(Reason::TooLarge { cost, limit, unit: self.unit }))
    }
}

/// Reads `50/s`, `3000/min`, `40000 tokens/hour` or `9000 input-tokens/day`.
impl FromStr for Quota {
    type Err = ParseQuotaError;

    fn from_str(text: &str) -> Result<Self, ParseQuotaError> {
        let text = text.to_ascii_lowercase().replace('_', "");
        let (amount, period) = text.split_once('/').ok_or(ParseQuotaError)?;
        let (limit, unit) = amount.trim().split_once(' ').unwrap_or((amount.trim(), "requests"));
        let limit = limit.parse().ok().filter(|limit| *limit > 0).ok_or(ParseQuotaError)?;
        let quota = match period.trim() {
            "s" | "sec" | "second" => Self::per_second(limit),
            "m" | "min" | "minute" => Self::per_minute(limit),
            "h" | "hour" => Self::per_hour(limit),
            "d" | "day" => Self::per_day(limit),
            _ => return Err(ParseQuotaError),
        };
        let units = [Unit::Requests, Unit::Tokens, Unit::InputTokens, Unit::OutputTokens];
        let unit =
            units.into_iter().find(|known| known.to_string() == unit.trim().replace('-', " "));
        unit.map(|unit| quota.counting(unit)).ok_or(ParseQuotaError)
    }
}

/// The error of reading a [`Quota`] from text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseQuotaError;

impl fmt::Display for ParseQuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("expected a quota above zero, such as 50/s, 3000/min or \"40000 tokens/day\"")
    }
}

impl std::error::Error for ParseQuotaError {}
