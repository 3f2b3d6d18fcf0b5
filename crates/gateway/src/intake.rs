//! Takes requests in, within limits on each head and body and on all bodies together.

use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use crate::problem::Problem;

/// A sender has this long, and a second more for each `SLOWEST` bytes that it has sent.
const PATIENCE: Duration = Duration::from_secs(20);
const SLOWEST: usize = 64 << 10;
pub(crate) const LARGEST_HEAD: usize = 64 << 10;

/// hyper applies the limit only to a head that is still incomplete after a read.
pub(crate) fn check_head<B>(request: &Request<B>) -> Result<(), Problem> {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let fields = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    if target + fields.sum::<usize>() <= LARGEST_HEAD {
        return Ok(());
    }
    let message = format!("the head is larger than the limit of {LARGEST_HEAD} bytes");
    Err(Problem::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "too_large", message))
}

pub(crate) struct Intake {
    max_body: usize,
    max_held: usize,
    held: AtomicUsize,
}

/// Bytes that count as held until this is dropped.
pub(crate) struct Held<'a> {
    intake: &'a Intake,
    bytes: usize,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.intake.held.fetch_sub(self.bytes, Relaxed);
    }
}

impl Intake {
    pub(crate) fn new(max_body: usize, max_held: usize) -> Self {
        Self { max_body, max_held, held: AtomicUsize::new(0) }
    }

    pub(crate) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    fn check_size(&self, size: u64) -> Result<(), Problem> {
        let message = || format!("the body is larger than the limit of {} bytes", self.max_body);
        let too_large = || Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message());
        if size > self.max_body as u64 { Err(too_large()) } else { Ok(()) }
    }

    pub(crate) async fn read(
        &self,
        body: impl Body<Data = Bytes>,
    ) -> Result<(Bytes, Held<'_>), Problem> {
        self.check_size(body.size_hint().lower())?;
        let most = body.size_hint().upper().unwrap_or(u64::MAX).min(self.max_body as u64) as usize;
        let (mut body, mut held, started) =
            (pin!(body), Held { intake: self, bytes: 0 }, Instant::now());
        let mut whole = Vec::new();
        while !body.is_end_stream() {
            let due = started + PATIENCE + Duration::from_secs((held.bytes / SLOWEST) as u64);
            let too_slow = |_| {
                Problem::new(StatusCode::REQUEST_TIMEOUT, "too_slow", "the body came too slowly")
            };
            let Some(frame) = timeout_at(due, body.frame()).await.map_err(too_slow)? else { break };
            let Ok(data) = frame.map_err(|_| Problem::invalid("the body broke off"))?.into_data()
            else {
                continue;
            };
            held.bytes += data.len();
            if self.held.fetch_add(data.len(), Relaxed) + data.len() > self.max_held {
                return Err(Problem::overloaded(
                    "line_full",
                    "too many bytes are waiting to be sent",
                ));
            }
            self.check_size(held.bytes as u64)?;
            if held.bytes > whole.capacity() {
                // Plain doubling could take twice what the limits allow.
                let capacity = (2 * held.bytes).min(most).max(held.bytes);
                whole.reserve_exact(capacity - whole.len());
            }
            // A copy, because a frame would keep the connection's whole buffer alive.
            whole.extend_from_slice(&data);
        }
        Ok((whole.into(), held))
    }
}
