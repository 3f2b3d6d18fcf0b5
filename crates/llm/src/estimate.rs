//! What a request is likely to cost.

use std::borrow::Cow;

use serde::Deserialize;
use tower_leeway_core::{Cost, Key};

use crate::history::History;
use crate::walk::{Findings, walk};

/// The ends of the paths at which a model is run.
const INFERENCE_PATHS: [&str; 12] = [
    "/completions",
    "/responses",
    "/embeddings",
    "/messages",
    "/chat",
    "/embed",
    ":generateContent",
    ":streamGenerateContent",
    ":embedContent",
    ":batchEmbedContents",
    "/converse",
    "/converse-stream",
];

/// Azure, Gemini and Bedrock name the model in the path, after one of these.
const MODEL_IN_PATH: [&str; 3] = ["/deployments/", "/models/", "/model/"];

/// Counts a text's tokens exactly, in place of the built-in guess from its characters.
/// Any `Fn(model, text) -> u64` is one. It runs on the caller's task.
pub trait Tokenizer: Send + Sync + 'static {
    /// The tokens in `text` for `model`.
    fn count(&self, model: &str, text: &str) -> u64;
}

impl<F: Fn(&str, &str) -> u64 + Send + Sync + 'static> Tokenizer for F {
    fn count(&self, model: &str, text: &str) -> u64 {
        self(model, text)
    }
}

/// What a request's path and body say.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The model, or Azure's deployment.
    pub model: Option<String>,
    /// Its input tokens and output cap, if it is an inference call.
    pub cost: Option<Cost>,
    /// Whether running it twice would change nothing but the bill.
    pub is_stateless: bool,
    pub(crate) conversation: Option<Key>,
}

#[derive(Deserialize)]
struct Named<'a> {
    #[serde(borrow)]
    model: Cow<'a, str>,
}

pub(crate) fn estimate(
    path: &str,
    body: &[u8],
    tokenizer: Option<&dyn Tokenizer>,
    history: &History,
) -> Estimate {
    let path = path.split('?').next().unwrap_or(path).trim_end_matches('/');
    let in_path = model_in_path(path);
    let findings = match tokenizer {
        None => walk(body, &guess_quarter_tokens),
        Some(tokenizer) => {
            // The model may come after the text, so it is looked for first.
            let named = serde_json::from_slice::<Named<'_>>(body).map(|named| named.model);
            let model = named.as_deref().ok().or(in_path).unwrap_or_default();
            walk(body, &|text| tokenizer.count(model, text).saturating_mul(4))
        }
    };
    let Some(Findings {
        model,
        quarter_tokens,
        cap,
        answers,
        previous,
        conversation,
        in_background,
    }) = findings
    else {
        return Estimate { model: in_path.map(str::to_owned), ..Estimate::default() };
    };
    let model = in_path.map(str::to_owned).or(model);
    let is_inference = model.is_some() && INFERENCE_PATHS.iter().any(|end| path.ends_with(end));
    let cost = is_inference.then(|| {
        let kept = previous.or(conversation).and_then(|id| history.tokens(id)).unwrap_or(0);
        Cost::tokens(quarter_tokens.div_ceil(4).saturating_add(kept).max(1))
            .with_output(cap.saturating_mul(answers.max(1)))
    });
    Estimate {
        model,
        cost,
        is_stateless: is_inference && conversation.is_none() && !in_background,
        conversation,
    }
}

pub(crate) fn model_in_path(path: &str) -> Option<&str> {
    let tails =
        || path.bytes().enumerate().filter(|(_, byte)| *byte == b'/').map(|(at, _)| &path[at..]);
    let rest = MODEL_IN_PATH
        .iter()
        .find_map(|marker| tails().find_map(|tail| tail.strip_prefix(marker)))?;
    let (model, _action) = rest.split_once('/').or_else(|| rest.split_once(':'))?;
    Some(model)
}

/// Four characters of English make a token, two of Cyrillic or Arabic, one of Chinese or Hindi,
/// and half an emoji. UTF-8's first byte tells those groups apart.
fn guess_quarter_tokens(text: &str) -> u64 {
    if text.is_ascii() {
        return text.len() as u64;
    }
    let weight = |&byte: &u8| match byte {
        0x00..0x80 => 1,
        0x80..0xC0 => 0,
        0xC0..0xE0 => 2,
        0xE0..0xF0 => 4,
        0xF0.. => 8,
    };
    text.as_bytes().iter().map(weight).sum()
}
