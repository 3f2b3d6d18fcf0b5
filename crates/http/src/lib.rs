//! How the tower-leeway layers read HTTP. It is every layer's default, so you meet it only to
//! mark a request or to add a [`Dialect`].
//!
//! These request extensions are read: `Cost`, `Priority`, `Deadline`, `Repeat`, `Key`, [`Tenant`]
//! and [`Model`]. Responses come back with a [`Body`], which frees the call's slot when it ends.

mod ahead;
mod body;
#[cfg(feature = "compression")]
mod decode;
mod marks;
mod peek;
mod request;
mod response;

use std::fmt;
use std::sync::Arc;

use tower_leeway_core::Outcome;

pub use body::Body;
#[cfg(feature = "compression")]
pub use decode::{Decoder, decode_start};
pub use marks::{Model, ResponseExt, Settlement, Tenant};
pub use peek::Peek;
pub use request::strip_credentials;
pub use response::{error_start, set_outcome};
pub use tower_leeway_signals::{Answer, Dialect};

/// The protocol of `http::Request` and `http::Response`.
#[derive(Clone, Default)]
pub struct Http(Option<Arc<Vec<Arc<dyn Dialect>>>>);

impl Http {
    /// The built-in rules.
    pub const fn new() -> Self {
        Self(None)
    }

    /// The built-in rules, and gRPC's `grpc-status` and retry pushback.
    pub fn grpc() -> Self {
        Self::new().classify(|answer| tower_leeway_signals::judge_grpc(answer.headers))
    }

    /// Adds a dialect. The first to judge a response decides.
    #[must_use]
    pub fn dialect(mut self, dialect: impl Dialect) -> Self {
        Arc::make_mut(self.0.get_or_insert_default()).push(Arc::new(dialect));
        self
    }

    /// Adds a dialect that only judges responses. Return `None` for those it does not know.
    #[must_use]
    pub fn classify<F>(self, classifier: F) -> Self
    where
        F: Fn(Answer<'_>) -> Option<Outcome> + Send + Sync + 'static,
    {
        self.dialect(Classifier(classifier))
    }

    #[inline]
    fn dialects(&self) -> &[Arc<dyn Dialect>] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }
}

struct Classifier<F>(F);

impl<F> Dialect for Classifier<F>
where
    F: Fn(Answer<'_>) -> Option<Outcome> + Send + Sync + 'static,
{
    fn judge(&self, answer: Answer<'_>) -> Option<Outcome> {
        (self.0)(answer)
    }
}

impl fmt::Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Http").field("dialects", &self.dialects().len()).finish()
    }
}
