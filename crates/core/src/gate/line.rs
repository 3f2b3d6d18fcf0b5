use std::time::Duration;

/// How many calls may wait at a gate, for how long, and what happens to the rest.
///
/// The default has 100,000 places, no longest wait, and refuses when full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line {
    pub(super) places: usize,
    pub(super) when_full: WhenFull,
    pub(super) longest_wait: Option<Duration>,
}

/// What a full [`Line`] does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// Refuse the call at once, with a wait hint where one is known.
    #[default]
    Refuse,
    /// Keep `poll_ready` pending until a place is free. Callers that skip it are refused.
    Wait,
    /// Refuse the last call of a lower priority in its favour, if there is one.
    EvictLowest,
}

impl Line {
    /// A line with this many places. With none, calls are refused in place of waiting.
    pub fn new(places: usize) -> Self {
        Self { places, when_full: WhenFull::Refuse, longest_wait: None }
    }

    /// No line: a call passes now or is refused.
    pub fn none() -> Self {
        Self::new(0)
    }

    /// Chooses what happens when every place is taken.
    #[must_use]
    pub fn when_full(self, when_full: WhenFull) -> Self {
        Self { when_full, ..self }
    }

    /// Refuses a call as soon as it is known that it would wait longer than this.
    #[must_use]
    pub fn longest_wait(self, wait: Duration) -> Self {
        Self { longest_wait: Some(wait), ..self }
    }
}

impl Default for Line {
    fn default() -> Self {
        Self::new(100_000)
    }
}
