use std::str::FromStr;
use std::sync::Arc;

use tower_leeway_core::{ParseChoiceError, parse_choice};
use tower_leeway_llm::Price;

/// How able a model is. As a request extension, it is the least that `auto` may choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// For short, simple prompts.
    Fast,
    /// For most.
    Balanced,
    /// For the hardest.
    Premium,
}

impl FromStr for Tier {
    type Err = ParseChoiceError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_choice(
            text,
            &[("fast", Self::Fast), ("balanced", Self::Balanced), ("premium", Self::Premium)],
        )
    }
}

/// A call for `auto`, as the rule that judges its complexity sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Prompt<'a> {
    /// The request's JSON.
    pub body: &'a [u8],
    /// Its estimated input.
    pub tokens: u64,
}

impl Prompt<'_> {
    /// The built-in rule: fast below 500 tokens, balanced below 8,000, and premium from there.
    pub fn tier_by_length(&self) -> Tier {
        match self.tokens {
            ..500 => Tier::Fast,
            500..8_000 => Tier::Balanced,
            _ => Tier::Premium,
        }
    }
}

/// What is known of a model, under the name that callers use.
#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub(crate) name: Arc<str>,
    pub(crate) tier: Option<Tier>,
    pub(crate) price: Option<Price>,
    pub(crate) max_output: u64,
    pub(crate) cheaper: Option<Arc<str>>,
}

impl ModelSpec {
    pub(crate) const USUAL_MAX_OUTPUT: u64 = 4_096;

    /// A model with no tier and no price.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        let max_output = Self::USUAL_MAX_OUTPUT;
        Self { name: name.into(), tier: None, price: None, max_output, cheaper: None }
    }

    /// Lets `auto` choose it.
    #[must_use]
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier: Some(tier), ..self }
    }

    /// Sets its price on channels that have none of their own for it.
    #[must_use]
    pub fn price(self, price: Price) -> Self {
        Self { price: Some(price), ..self }
    }

    /// The output that is reserved for a call with no cap of its own. The default is 4,096.
    #[must_use]
    pub fn max_output(self, tokens: u64) -> Self {
        Self { max_output: tokens, ..self }
    }

    /// Lets this other model answer, marked as degraded, when the line is full or all of this
    /// one's channels are out.
    #[must_use]
    pub fn cheaper(self, model: impl Into<Arc<str>>) -> Self {
        Self { cheaper: Some(model.into()), ..self }
    }
}
