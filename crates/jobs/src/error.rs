use std::fmt;

/// Why a queue did not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueError {
    /// A job with this id and another payload exists.
    Conflict,
    /// The queue holds as many jobs, or bytes, as it may.
    Full,
    /// So many jobs have failed that no more are taken until they are dealt with.
    TooManyDead,
    /// A payload or a result is larger than this limit, in bytes.
    TooLarge(usize),
    /// An id, a payload or the store's address cannot be used.
    Invalid(String),
    /// The lease ran out, and the job is no longer its holder's.
    LeaseLost,
    /// The store failed. What was asked may still have been done, and is safe to ask again.
    Store(String),
}

impl QueueError {
    pub(crate) fn store(cause: impl fmt::Display) -> Self {
        Self::Store(cause.to_string())
    }
}

impl fmt::Display for QueueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Conflict => f.write_str("a job with this id and another payload exists"),
            Self::Full => f.write_str("the queue is full"),
            Self::TooManyDead => f.write_str("there are too many dead letters to take new jobs"),
            Self::TooLarge(limit) => write!(f, "it is larger than the limit of {limit} bytes"),
            Self::LeaseLost => f.write_str("the lease on the job has been lost"),
            Self::Invalid(cause) | Self::Store(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for QueueError {}
