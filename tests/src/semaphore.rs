//! What people do without us: guess a number of calls in flight, and retry.

use http::Response;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::Semaphore;
use tower::{BoxError, Service, ServiceExt, service_fn};

use crate::burst::{Chat, send_all};
use crate::secs;

/// Sends all calls, and counts those that fail. It retries as OpenAI's SDK does: twice, after
/// `retry-after-ms`, or else after a backoff.
pub async fn send_with_semaphore<S, B>(provider: S, permits: usize, calls: Vec<Chat>) -> usize
where
    S: Service<Chat, Response = Response<B>, Error: Into<BoxError>> + Clone,
    B: http_body::Body,
{
    let (semaphore, rng) = (Semaphore::new(permits), Mutex::new(SmallRng::seed_from_u64(0)));
    let client = service_fn(async |call: Chat| {
        let _permit = semaphore.acquire().await;
        for backoff in [0.5, 1.0] {
            let response = provider.clone().oneshot(call.clone()).await?;
            if response.status() != 429 {
                return Ok(response);
            }
            let hint = response.headers().get("retry-after-ms");
            let hint = hint.and_then(|hint| hint.to_str().ok()?.parse::<f64>().ok());
            let backoff = backoff * rng.lock().random_range(0.75..1.0);
            tokio::time::sleep(secs(hint.map_or(backoff, |millis| millis / 1e3))).await;
        }
        provider.clone().oneshot(call).await
    });
    send_all(&[client], calls).await
}
