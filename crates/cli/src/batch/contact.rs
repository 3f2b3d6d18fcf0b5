use std::time::{Duration, Instant};

use tower_leeway::BoxError;

use super::upstream::Answer;
use crate::text::{brief, explain, quoted};

/// An address that has never answered is more likely wrong than down.
const FIRST_CONTACT: Duration = Duration::from_secs(60);

pub enum Trouble {
    /// It has just begun, and the user should know.
    Waiting(String),
    TooLong(String),
}

/// How the attempts are going, which the results of finished lines do not show.
#[derive(Default)]
pub struct Contact {
    has_answered: bool,
    /// Since when attempts have only failed, and how the last did.
    trouble: Option<(Instant, String)>,
    is_reported: bool,
}

impl Contact {
    pub fn observe(&mut self, result: &Result<Answer, BoxError>) {
        self.has_answered |= result.is_ok();
        let what = match result {
            Ok(response) if response.status().is_server_error() || response.status() == 429 => {
                format!("status {}", response.status())
            }
            Ok(_) => return (self.trouble, self.is_reported) = (None, false),
            Err(error) => explain(&**error),
        };
        self.trouble =
            Some((self.trouble.take().map_or_else(Instant::now, |(since, _)| since), what));
    }

    pub fn trouble(&mut self, patience: Duration) -> Option<Trouble> {
        let (since, what) = self.trouble.as_ref()?;
        let patience = if self.has_answered { patience } else { patience.min(FIRST_CONTACT) };
        let detail = format!("{} ({})", brief(patience), quoted(what));
        if since.elapsed() >= patience {
            return Some(Trouble::TooLong(format!("calls have only failed for {detail}")));
        }
        let is_news = since.elapsed() >= Duration::from_secs(1)
            && !std::mem::replace(&mut self.is_reported, true);
        is_news.then(|| Trouble::Waiting(format!("waiting for the provider, up to {detail}")))
    }
}
