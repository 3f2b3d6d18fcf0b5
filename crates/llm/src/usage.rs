use serde::Deserialize;
use tower_leeway_core::Usage;

/// Every provider's usage object. Floats, because Cohere sends them.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(crate) struct Reported {
    #[serde(alias = "promptTokenCount")]
    prompt_tokens: Option<f64>,
    #[serde(alias = "inputTokens")]
    input_tokens: Option<f64>,
    #[serde(alias = "candidatesTokenCount")]
    completion_tokens: Option<f64>,
    #[serde(alias = "outputTokens")]
    output_tokens: Option<f64>,
    #[serde(rename = "thoughtsTokenCount")]
    thought_tokens: Option<f64>,
    #[serde(alias = "totalTokenCount", alias = "totalTokens")]
    total_tokens: Option<f64>,
    // Anthropic and Bedrock count these apart from the input; everyone else, within it.
    #[serde(alias = "cacheWriteInputTokens")]
    cache_creation_input_tokens: Option<f64>,
    #[serde(alias = "cacheReadInputTokens")]
    cache_read_input_tokens: Option<f64>,
    #[serde(rename = "cachedContentTokenCount")]
    cached_tokens: Option<f64>,
    prompt_tokens_details: Option<Details>,
    input_tokens_details: Option<Details>,
    /// Cohere's.
    tokens: Option<Pair>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Details {
    cached_tokens: Option<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Pair {
    input_tokens: Option<f64>,
    output_tokens: Option<f64>,
}

impl Reported {
    /// A stream's later reports are cumulative, and may leave out what has not changed.
    pub(crate) fn overwritten_by(self, later: Self) -> Self {
        Self {
            input_tokens: later.input_tokens.or(self.input_tokens),
            output_tokens: later.output_tokens.or(self.output_tokens),
            cache_creation_input_tokens: later
                .cache_creation_input_tokens
                .or(self.cache_creation_input_tokens),
            cache_read_input_tokens: later.cache_read_input_tokens.or(self.cache_read_input_tokens),
            ..later
        }
    }

    /// `None` if it is in no form that we know, or is not believable.
    pub(crate) fn usage(&self) -> Option<Usage> {
        let apart = self.cache_creation_input_tokens.unwrap_or(0.0)
            + self.cache_read_input_tokens.unwrap_or(0.0);
        let input = self.prompt_tokens.or(self.input_tokens.map(|input| input + apart));
        let input =
            input.or(self.tokens.and_then(|pair| pair.input_tokens)).or(self.total_tokens)?;
        let output = self
            .completion_tokens
            .or(self.output_tokens)
            .or(self.tokens.and_then(|pair| pair.output_tokens));
        // xAI's reasoning shows only in the total.
        let output = (output.unwrap_or(0.0) + self.thought_tokens.unwrap_or(0.0))
            .max(self.total_tokens.unwrap_or(0.0) - input);
        let details = self
            .prompt_tokens_details
            .or(self.input_tokens_details)
            .and_then(|details| details.cached_tokens);
        let cached = details.or(self.cached_tokens).or(self.cache_read_input_tokens).unwrap_or(0.0);

        let mut usage = Usage::new(input as u64, output as u64);
        usage.cached_input = cached.min(input) as u64;
        let is_believable = |tokens: f64| (0.0..1e9).contains(&tokens);
        // Some proxies fill in zeros where they know nothing, and no prompt is free.
        (input > 0.0 && is_believable(input) && is_believable(output)).then_some(usage)
    }
}
