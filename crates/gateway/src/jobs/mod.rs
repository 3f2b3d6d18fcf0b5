//! Calls that are stored now and made later.

mod order;
pub(crate) mod routes;
mod work;

use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tower_leeway::jobs::Queue;

/// A gateway's job queue, and its workers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Jobs {
    /// The queue.
    pub queue: Queue,
    /// The most jobs in flight. With none, other processes must do the work. The default is 100.
    pub workers: u32,
    /// How long a dead process keeps its jobs. The default is 30 s.
    pub lease: Duration,
}

impl Jobs {
    /// This queue, with the defaults.
    pub fn new(queue: Queue) -> Self {
        Self { queue, workers: 100, lease: Duration::from_secs(30) }
    }
}

/// A job's payload, which is part of the stored format. It has no headers, and so no key.
#[derive(Deserialize, Serialize)]
struct StoredCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    created_at: Option<serde_json::Value>,
    method: String,
    url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Box<RawValue>>,
}

impl StoredCall {
    fn request(&self) -> http::Result<Request<Bytes>> {
        let body = self
            .body
            .as_ref()
            .map_or_else(Bytes::new, |it| Bytes::copy_from_slice(it.get().as_bytes()));
        Request::builder()
            .method(&*self.method)
            .uri(&self.url)
            .header(CONTENT_TYPE, "application/json")
            .body(body)
    }
}
