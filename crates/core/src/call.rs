use std::fmt;
use std::ops::{Add, AddAssign, SubAssign};
use std::time::Duration;

use tokio::time::Instant;

use crate::{Key, ParseChoiceError, parse_choice};

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unit {
    /// Calls, each by its weight.
    Requests,
    /// Input and output tokens together.
    Tokens,
    /// Tokens of the prompt.
    InputTokens,
    /// Tokens of the answer.
    OutputTokens,
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requests => "requests",
            Self::Tokens => "tokens",
            Self::InputTokens => "input tokens",
            Self::OutputTokens => "output tokens",
        })
    }
}

/// What one call is expected to take from the limits. The default is one request and no tokens.
///
/// Each figure is capped at `u32::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    requests: u32,
    input: u32,
    output: u32,
}

fn capped(amount: u64) -> u32 {
    u32::try_from(amount).unwrap_or(u32::MAX)
}

impl Cost {
    /// A call that counts as `weight` requests.
    pub fn requests(weight: u64) -> Self {
        Self { requests: capped(weight), ..Self::default() }
    }

    /// One request with this many input tokens.
    pub fn tokens(input: u64) -> Self {
        Self { input: capped(input), ..Self::default() }
    }

    /// Adds the most tokens that the answer may have.
    #[must_use]
    pub fn with_output(self, cap: u64) -> Self {
        Self { output: capped(cap), ..self }
    }

    /// Makes the call count as `weight` requests.
    #[must_use]
    pub fn with_requests(self, weight: u64) -> Self {
        Self { requests: capped(weight), ..self }
    }

    /// The cost in one unit.
    #[inline]
    pub fn amount(self, unit: Unit) -> u64 {
        Demand::from(self).amount(unit)
    }
}

impl Default for Cost {
    #[inline]
    fn default() -> Self {
        Self { requests: 1, input: 0, output: 0 }
    }
}

/// The costs of several calls, added up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    calls: u64,
    unpriced: u64,
    requests: u64,
    input: u64,
    output: u64,
}

impl Demand {
    /// How many calls there are.
    #[inline]
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// How many of them give no estimate of their tokens.
    #[inline]
    pub fn unpriced_calls(&self) -> u64 {
        self.unpriced
    }

    /// The total in one unit.
    #[inline]
    pub fn amount(&self, unit: Unit) -> u64 {
        match unit {
            Unit::Requests => self.requests,
            Unit::Tokens => self.input + self.output,
            Unit::InputTokens => self.input,
            Unit::OutputTokens => self.output,
        }
    }

    #[inline]
    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            calls: with(self.calls, other.calls),
            unpriced: with(self.unpriced, other.unpriced),
            requests: with(self.requests, other.requests),
            input: with(self.input, other.input),
            output: with(self.output, other.output),
        }
    }
}

impl From<Cost> for Demand {
    #[inline]
    fn from(cost: Cost) -> Self {
        Self {
            calls: 1,
            unpriced: u64::from(cost.input == 0 && cost.output == 0),
            requests: cost.requests.into(),
            input: cost.input.into(),
            output: cost.output.into(),
        }
    }
}

impl<T: Into<Demand>> Add<T> for Demand {
    type Output = Self;

    #[inline]
    fn add(self, other: T) -> Self {
        self.combine(other.into(), u64::saturating_add)
    }
}

impl AddAssign<Cost> for Demand {
    fn add_assign(&mut self, cost: Cost) {
        *self = *self + cost;
    }
}

impl SubAssign<Cost> for Demand {
    fn sub_assign(&mut self, cost: Cost) {
        *self = self.combine(cost.into(), u64::saturating_sub);
    }
}

/// The tokens that a call really used, as its provider reported them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens of the prompt, cached ones included.
    pub input: u64,
    /// The part of `input` that was read from the provider's cache.
    pub cached_input: u64,
    /// Tokens of the answer, reasoning included.
    pub output: u64,
}

impl Usage {
    /// Usage with nothing cached.
    pub fn new(input: u64, output: u64) -> Self {
        Self { input, cached_input: 0, output }
    }

    /// The usage in one unit, or `None` for requests, of which it says nothing.
    pub fn amount(&self, unit: Unit) -> Option<u64> {
        match unit {
            Unit::Requests => None,
            Unit::Tokens => Some(self.input.saturating_add(self.output)),
            Unit::InputTokens => Some(self.input),
            Unit::OutputTokens => Some(self.output),
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input = self.input.saturating_add(other.input);
        self.cached_input = self.cached_input.saturating_add(other.cached_input);
        self.output = self.output.saturating_add(other.output);
    }
}

/// Who goes first in a line. Priority is strict: a lower one waits while a higher one does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Before all others.
    High,
    /// The default.
    #[default]
    Normal,
    /// After all others, and the first to be evicted.
    Low,
}

/// Reads `high`, `normal` or `low`, or 1, 2 or 3.
impl std::str::FromStr for Priority {
    type Err = ParseChoiceError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let choices = [("high", Self::High), ("normal", Self::Normal), ("low", Self::Low)];
        let by_number = text.parse::<usize>().ok().and_then(|it| choices.get(it.checked_sub(1)?));
        parse_choice(by_number.map_or(text, |(name, _)| name), &choices)
    }
}

/// When the caller stops wanting the response. It covers waiting, retries and the response's head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(pub Instant);

impl Deadline {
    /// The deadline that far from now.
    pub fn after(duration: Duration) -> Self {
        // `Instant` panics on overflow, and thirty years is as good as never.
        const LONGEST: Duration = Duration::from_secs(30 * 365 * 86_400);
        Self(Instant::now() + duration.min(LONGEST))
    }

    /// The time left, or zero once it has passed.
    pub fn remaining(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    /// The earlier of two deadlines, either of which may be absent.
    #[inline]
    pub fn earlier(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        match (a, b) {
            (Some(a), Some(b)) => Some(a.min(b)),
            _ => a.or(b),
        }
    }
}

/// What harm sending a call twice could do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repeat {
    /// It cannot be sent again at all, as when its body is a stream that is not recorded.
    Never,
    /// It could take effect twice, so it is repeated only when it surely did not run.
    #[default]
    Unsafe,
    /// It changes nothing but could be billed twice, like LLM inference. It is repeated after
    /// an error answer, and not after a timeout.
    Stateless,
    /// None. It may be repeated after any failure, and hedged.
    Safe,
}

/// What a gate needs to know about a call. A [`Cost`] converts into one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Call {
    pub(crate) cost: Cost,
    pub(crate) key: Key,
    pub(crate) tenant: Key,
    pub(crate) priority: Priority,
    pub(crate) deadline: Option<Deadline>,
    pub(crate) is_returning: bool,
}

impl Call {
    /// Sets what the call takes from the limits.
    #[must_use]
    #[inline]
    pub fn cost(self, cost: Cost) -> Self {
        Self { cost, ..self }
    }

    /// Sets whose per-key limits it counts against.
    #[must_use]
    #[inline]
    pub fn key(self, key: Key) -> Self {
        Self { key, ..self }
    }

    /// Adds a part to its key.
    #[must_use]
    #[inline]
    pub fn and_key(self, part: Key) -> Self {
        self.key(self.key.and(part))
    }

    /// Marks it as no newcomer, like a retry, so that it may wait for an open breaker to close.
    #[must_use]
    pub fn returning(self) -> Self {
        Self { is_returning: true, ..self }
    }

    /// Sets who it takes turns as in the line. Without a tenant, keys take turns.
    #[must_use]
    #[inline]
    pub fn tenant(self, tenant: Key) -> Self {
        Self { tenant, ..self }
    }

    /// Sets its priority in the line.
    #[must_use]
    #[inline]
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Sets a deadline, unless it has an earlier one.
    #[must_use]
    #[inline]
    pub fn deadline(self, deadline: impl Into<Option<Deadline>>) -> Self {
        Self { deadline: Deadline::earlier(self.deadline, deadline.into()), ..self }
    }

    #[inline]
    pub(crate) fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline.remaining().is_zero())
    }
}

impl From<Cost> for Call {
    fn from(cost: Cost) -> Self {
        Self::default().cost(cost)
    }
}
