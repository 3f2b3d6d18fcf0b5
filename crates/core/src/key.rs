use std::hash::{Hash, Hasher};
use std::ops::BitOr;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Several times quicker to start than xxh3's own streaming hasher.
struct Chained(u64);

impl Hasher for Chained {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxh3_64_with_seed(bytes, self.0);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// Names whoever a limit applies to.
///
/// It is a 64-bit hash, so a credential is never kept and a key takes the same room whatever its
/// length. It is the same in every process, so a fleet can share limits by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Key {
    /// The key of calls that have no other.
    pub const NONE: Self = Self(0);

    /// The key for a value. A `str` and a `String` with the same text give the same key.
    pub fn of(value: impl Hash) -> Self {
        let mut hasher = Chained(0);
        value.hash(&mut hasher);
        Self(hasher.finish())
    }

    /// The key for this one and `other` together. [`Key::NONE`] adds nothing.
    #[must_use]
    #[inline]
    pub fn and(self, other: Key) -> Self {
        match (self, other) {
            (Self::NONE, key) | (key, Self::NONE) => key,
            (a, b) => Self::of(u128::from(a.0) << 64 | u128::from(b.0)),
        }
    }
}

impl From<Key> for u64 {
    fn from(key: Key) -> Self {
        key.0
    }
}

/// The parts of a request that make its [`Key`]. Combine them with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyBy(u8);

impl KeyBy {
    /// All calls have one key.
    pub const NOTHING: Self = Self(0);
    /// On whose behalf the call is made.
    pub const TENANT: Self = Self(1);
    /// The API key or token that the call carries.
    pub const CREDENTIAL: Self = Self(2);
    /// The model that the call asks for.
    pub const MODEL: Self = Self(4);
    /// The host and port that the call goes to.
    pub const HOST: Self = Self(8);
    /// What providers count by: host, credential and model.
    pub const UPSTREAM: Self = Self(Self::HOST.0 | Self::CREDENTIAL.0 | Self::MODEL.0);

    /// Whether all of `parts` are among these.
    #[inline]
    pub const fn contains(self, parts: Self) -> bool {
        self.0 & parts.0 == parts.0
    }
}

impl BitOr for KeyBy {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// How a gate tells keys apart, and how many it keeps.
///
/// When the table is full, a key whose limits are back at rest makes room. If none is found, the
/// new key is refused with [`Reason::TooManyKeys`](crate::Reason::TooManyKeys): forgetting a
/// spent key would give it a fresh allowance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    pub(crate) by: KeyBy,
    pub(crate) max: usize,
}

impl Keys {
    /// Up to 100,000 keys, made from these parts of a request.
    pub const fn by(by: KeyBy) -> Self {
        Self { by, max: 100_000 }
    }

    /// Keeps at most this many keys, and at least one.
    #[must_use]
    pub fn max(self, max: usize) -> Self {
        Self { max: max.max(1), ..self }
    }
}

impl From<KeyBy> for Keys {
    fn from(by: KeyBy) -> Self {
        Self::by(by)
    }
}
