use std::ops::Range;
use std::time::Duration;

use crate::Provider;

const MINUTE: Duration = Duration::from_secs(60);

/// How a provider reports its limits and refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Style {
    /// `x-ratelimit-*-NAME` with exact figures and durations.
    OpenAi,
    /// `anthropic-ratelimit-*`, with tokens rounded to thousands and resets to seconds.
    Anthropic,
    /// `x-ratelimit-*` with an epoch reset, refusing with 403.
    GitHub,
    /// No headers at all, and a bare 429.
    Silent,
}

/// What a [`Limit`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counts {
    /// Calls.
    Requests,
    /// The prompt and the output cap, when the call arrives.
    Tokens,
    /// The prompt, when the call arrives.
    InputTokens,
    /// The answer, when it is complete. This one can go into debt.
    OutputTokens,
}

/// One of a provider's limits. It refills continuously unless made a fixed window.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub(crate) counts: Counts,
    pub(crate) size: f64,
    pub(crate) period: f64,
    pub(crate) is_window: bool,
    pub(crate) is_hidden: bool,
}

impl Limit {
    /// `size` in each `period`, which are at least one and a millisecond.
    pub fn new(counts: Counts, size: u64, period: Duration) -> Self {
        let (size, period) = (size.max(1) as f64, period.as_secs_f64().clamp(1e-3, 1e9));
        Self { counts, size, period, is_window: false, is_hidden: false }
    }

    /// Comes back all at once, in windows aligned to the provider's clock.
    #[must_use]
    pub fn fixed_window(self) -> Self {
        Self { is_window: true, ..self }
    }

    /// Shows in no header.
    #[must_use]
    pub fn hidden(self) -> Self {
        Self { is_hidden: true, ..self }
    }
}

/// A provider's limits and habits. Times count from its first call.
///
/// By default it has no limits, answers in about 300 ms and reorders calls by up to 20 ms.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(crate) style: Style,
    pub(crate) limits: Vec<Limit>,
    pub(crate) start_share: f64,
    pub(crate) latency: Duration,
    pub(crate) reordering: Duration,
    pub(crate) token_factor: Range<f64>,
    pub(crate) counts_cap: bool,
    pub(crate) stamps_at_completion: bool,
    pub(crate) others_share: f64,
    pub(crate) outages: Vec<(Range<Duration>, u16)>,
    pub(crate) changes: Vec<(Duration, f64)>,
    pub(crate) headers_stop: Option<Duration>,
    pub(crate) seed: u64,
}

impl Scenario {
    /// A provider of this style, with no limits yet.
    pub fn new(style: Style) -> Self {
        Self {
            style,
            limits: Vec::new(),
            start_share: 1.0,
            latency: Duration::from_millis(300),
            reordering: Duration::from_millis(20),
            token_factor: 1.0..1.0,
            counts_cap: true,
            stamps_at_completion: false,
            others_share: 0.0,
            outages: Vec::new(),
            changes: Vec::new(),
            headers_stop: None,
            seed: 0,
        }
    }

    /// OpenAI, with so many requests and tokens a minute.
    pub fn openai(requests: u64, tokens: u64) -> Self {
        Self::new(Style::OpenAi)
            .limit(Limit::new(Counts::Requests, requests, MINUTE))
            .limit(Limit::new(Counts::Tokens, tokens, MINUTE))
    }

    /// Anthropic, with so many requests, input tokens and output tokens a minute.
    pub fn anthropic(requests: u64, input: u64, output: u64) -> Self {
        let limits = [
            (Counts::Requests, requests),
            (Counts::InputTokens, input),
            (Counts::OutputTokens, output),
        ];
        limits.into_iter().fold(Self::new(Style::Anthropic), |scenario, (counts, size)| {
            scenario.limit(Limit::new(counts, size, MINUTE))
        })
    }

    /// Adds a limit.
    #[must_use]
    pub fn limit(mut self, limit: Limit) -> Self {
        self.limits.push(limit);
        self
    }

    /// Starts the reported limits with this share left, from 0 to 1.
    #[must_use]
    pub fn starting_with(self, share: f64) -> Self {
        Self { start_share: share.clamp(0.0, 1.0), ..self }
    }

    /// Sets the median latency, up to an hour. Nineteen calls in twenty take from 0.4 to 2.7 times it.
    #[must_use]
    pub fn latency(self, median: Duration) -> Self {
        Self { latency: median.min(60 * MINUTE), ..self }
    }

    /// Delays each call by up to this, at most an hour, before it is counted.
    #[must_use]
    pub fn reordering(self, most: Duration) -> Self {
        Self { reordering: most.min(60 * MINUTE), ..self }
    }

    /// Counts each prompt as a quarter of its characters, times a factor drawn from this range.
    #[must_use]
    pub fn token_factor(self, range: Range<f64>) -> Self {
        Self { token_factor: range, ..self }
    }

    /// Leaves the output cap out of [`Counts::Tokens`].
    #[must_use]
    pub fn ignoring_output_cap(self) -> Self {
        Self { counts_cap: false, ..self }
    }

    /// Reports the levels as they are when the answer leaves, not when the call came.
    #[must_use]
    pub fn stamping_at_completion(self) -> Self {
        Self { stamps_at_completion: true, ..self }
    }

    /// Lets an unseen client take this share of every refill, from 0 to 1.
    #[must_use]
    pub fn shared_with_others(self, share: f64) -> Self {
        Self { others_share: share.clamp(0.0, 1.0), ..self }
    }

    /// Answers every call that comes in this span with `status`.
    #[must_use]
    pub fn outage(mut self, span: Range<Duration>, status: u16) -> Self {
        self.outages.push((span, status));
        self
    }

    /// Multiplies every limit by `factor` at this time.
    #[must_use]
    pub fn changing_limits(mut self, at: Duration, factor: f64) -> Self {
        self.changes.push((at, factor));
        self.changes.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
        self
    }

    /// Stops reporting its limits at this time.
    #[must_use]
    pub fn headers_stopping(self, at: Duration) -> Self {
        Self { headers_stop: Some(at), ..self }
    }

    /// Seeds all that is random, the phase of its clock included.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Makes the provider.
    pub fn start(self) -> Provider {
        Provider::new(self)
    }
}
