use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use rust_decimal::Decimal;
use tower_leeway_core::Usage;

/// An exact amount, never below zero, in whatever currency the prices are in.
/// Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Money(Decimal);

impl Money {
    /// Nothing.
    pub const ZERO: Self = Self(Decimal::ZERO);

    /// The nearest float, for a gauge or a plot.
    pub fn to_f64(self) -> f64 {
        self.0.try_into().unwrap_or(f64::MAX)
    }

    /// The amount in billionths, rounded up, for a store that counts in integers.
    pub fn billionths(self) -> u64 {
        self.0.saturating_mul(1_000_000_000.into()).ceil().try_into().unwrap_or(u64::MAX)
    }

    /// So many billionths.
    pub fn from_billionths(count: u64) -> Self {
        Self(Decimal::from_i128_with_scale(count.into(), 9))
    }

    /// What `tokens` cost, if this is the price of a million.
    fn per_million(self, tokens: u64) -> Self {
        Self(self.0.saturating_mul(Decimal::from_i128_with_scale(tokens.into(), 6)))
    }
}

/// Reads a decimal number such as `0.15`, with or without a `$`.
impl FromStr for Money {
    type Err = ParseMoneyError;

    fn from_str(text: &str) -> Result<Self, ParseMoneyError> {
        let amount = Decimal::from_str_exact(text.trim().trim_start_matches('$')).ok();
        amount.filter(|amount| !amount.is_sign_negative()).map(Self).ok_or(ParseMoneyError)
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.normalize().to_string())
    }
}

impl Add for Money {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Money {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Money {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0).max(Decimal::ZERO))
    }
}

impl Sum for Money {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Self::add)
    }
}

/// The error of reading [`Money`] from text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseMoneyError;

impl fmt::Display for ParseMoneyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("expected an amount of zero or more, such as 0.15")
    }
}

impl std::error::Error for ParseMoneyError {}

/// What a million tokens cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Price {
    input: Money,
    cached: Money,
    output: Money,
}

impl Price {
    /// For input, cached or not, and for output.
    pub fn new(input: Money, output: Money) -> Self {
        Self { input, cached: input, output }
    }

    /// Sets the price of input that is read from the provider's cache.
    #[must_use]
    pub fn cached(self, cached: Money) -> Self {
        Self { cached, ..self }
    }

    /// What this usage costs.
    pub fn of(&self, usage: Usage) -> Money {
        self.input.per_million(usage.input.saturating_sub(usage.cached_input))
            + self.cached.per_million(usage.cached_input)
            + self.output.per_million(usage.output)
    }
}
