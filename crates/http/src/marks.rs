//! The extensions that the layers read from requests and leave on responses.

use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;
use http::{Extensions, Response};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tower_leeway_core::{Key, Outcome, Permit, Reading, Usage, Verdict};

/// A request extension: on whose behalf the call is made. Tenants take turns in a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tenant(Key);

impl Tenant {
    /// The tenant with this name or id.
    pub fn new(id: impl Hash) -> Self {
        Self(Key::of(id))
    }

    /// Its key in a gate that is keyed by tenant alone.
    pub fn key(self) -> Key {
        self.0
    }
}

/// A request extension: the model that the call asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Model(pub Arc<str>);

impl Model {
    /// The model with this name.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }
}

/// A request extension by which an outer layer takes over the ending of a call.
///
/// The gates leave a successful call's permits here and not in its body, so that a layer which
/// reads the body can end the call with its real usage.
#[derive(Clone, Debug, Default)]
pub struct Settlement(Arc<Mutex<SmallVec<Permit, 1>>>);

impl Settlement {
    pub(crate) fn keep(&self, permit: Permit) {
        self.0.lock().push(permit);
    }

    /// Ends the call at every gate. See [`Permit::finish`].
    pub fn finish(&self, verdict: Option<Verdict>, usage: Option<Usage>) {
        let permits = std::mem::take(&mut *self.0.lock());
        permits.into_iter().for_each(|permit| permit.finish(verdict, usage));
    }
}

/// Left on an error response by the first layer to see it, so that its body is read once.
#[derive(Clone)]
pub(crate) struct Judgement {
    pub(crate) outcome: Outcome,
    pub(crate) reading: Reading<'static>,
    pub(crate) body_start: Bytes,
    pub(crate) is_complete: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Attempts(pub(crate) u32);

/// What the layers found out about a response.
///
/// It is also implemented for [`Extensions`], for clients with a response type of their own.
pub trait ResponseExt {
    /// How many times the call was sent.
    fn attempts(&self) -> u32;

    /// The verdict on it, and any wait that it asked for.
    fn outcome(&self) -> Outcome;
}

impl ResponseExt for Extensions {
    fn attempts(&self) -> u32 {
        self.get::<Attempts>().map_or(1, |attempts| attempts.0)
    }

    fn outcome(&self) -> Outcome {
        self.get::<Judgement>().map_or(Outcome::SUCCESS, |judgement| judgement.outcome)
    }
}

impl<B> ResponseExt for Response<B> {
    fn attempts(&self) -> u32 {
        self.extensions().attempts()
    }

    fn outcome(&self) -> Outcome {
        self.extensions().outcome()
    }
}
