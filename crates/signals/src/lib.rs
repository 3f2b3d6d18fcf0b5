//! Reads what a response says about limits: its budgets, the wait it asks for, and whether the
//! call is worth repeating. It does no I/O, and needs no provider to be named.
//!
//! The layers call it for you. Use it directly to look at a response yourself, or implement
//! [`Dialect`] to teach the layers a provider with forms of its own.
//!
//! ```
//! use http::{HeaderMap, StatusCode};
//! use tower_leeway_signals::{Answer, Signals};
//!
//! let mut headers = HeaderMap::new();
//! headers.insert("x-ratelimit-remaining-tokens", "0".parse()?);
//! headers.insert("retry-after", "1.5".parse()?);
//! let signals = Signals::read(Answer::new(StatusCode::TOO_MANY_REQUESTS, &headers, b""));
//!
//! assert_eq!(signals.reading.budgets()[0].name, "tokens");
//! assert_eq!(signals.outcome.wait, Some(std::time::Duration::from_millis(1500)));
//! assert_eq!(signals.retryable, Some(true));
//! # Ok::<(), http::header::InvalidHeaderValue>(())
//! ```

mod budgets;
mod grpc;
mod ietf;
mod judge;
mod payload;
mod values;

use std::error::Error;

use http::{HeaderMap, StatusCode};
use tower_leeway_core::{Outcome, Reading};

pub use budgets::read_budgets;
pub use grpc::judge_grpc;
pub use judge::Signals;
pub use payload::judge_error_payload;

/// A response, as far as it has been read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Answer<'a> {
    /// Its status.
    pub status: StatusCode,
    /// Its headers.
    pub headers: &'a HeaderMap,
    /// The start of its body. The layers leave it empty below status 400.
    pub body: &'a [u8],
}

impl<'a> Answer<'a> {
    /// A response from its parts.
    pub fn new(status: StatusCode, headers: &'a HeaderMap, body: &'a [u8]) -> Self {
        Self { status, headers, body }
    }
}

/// A provider's own way of reporting limits and errors. It outranks the built-in rules.
pub trait Dialect: Send + Sync + 'static {
    /// Adds to, or corrects, the budgets that the built-in rules found.
    fn read_budgets<'a>(&self, _headers: &'a HeaderMap, _reading: &mut Reading<'a>) {}

    /// Judges a response, or returns `None` to leave it to the built-in rules.
    fn judge(&self, _answer: Answer<'_>) -> Option<Outcome> {
        None
    }

    /// Judges an error of the inner service, or returns `None` to leave it to the built-in rules.
    fn judge_error(&self, _error: &(dyn Error + 'static)) -> Option<Outcome> {
        None
    }
}
