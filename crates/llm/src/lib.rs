//! Marks an LLM call with its model and estimated tokens, and settles the estimate against the
//! usage that the answer reports.
//!
//! It reads OpenAI's chat, responses, completions and embeddings, Anthropic's messages and
//! Gemini's content calls, and so every provider that copies one of them. Other calls pass through.
//!
//! ```
//! use tower_leeway_llm::LlmLayer;
//!
//! let layer = LlmLayer::default();
//! let body = br#"{"model":"m","max_tokens":50,"messages":[{"role":"user","content":"Hello!"}]}"#;
//! let estimate = layer.estimate("/v1/chat/completions", body);
//!
//! assert_eq!(estimate.model.as_deref(), Some("m"));
//! assert!(estimate.cost.is_some());
//! ```
//!
//! # Where it goes
//!
//! Outermost, above `RetryLayer`. It limits nothing itself: the layers beneath use its marks.

mod body;
mod estimate;
mod history;
mod json_scan;
mod layer;
mod opening;
mod price;
mod rename;
mod scan;
mod usage;
mod walk;

pub use body::{Body, CutShort, Receipt, Settled, is_event_stream};
pub use estimate::{Estimate, Tokenizer};
pub use layer::{Llm, LlmLayer, ResponseFuture};
pub use opening::Opening;
pub use price::{Money, ParseMoneyError, Price};
pub use rename::rename_model;
