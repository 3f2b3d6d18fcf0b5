//! The `async-openai` client behind the layers, streams included.
//!
//! ```no_run
//! use tower_leeway::Leeway;
//!
//! let paced = tower_leeway::reqwest::Client::new(reqwest::Client::new(), Leeway::llm().build()?);
//! let openai = async_openai::Client::new().with_http_service(tower_leeway::async_openai::service(paced));
//! # Ok::<(), tower_leeway::BoxError>(())
//! ```
//!
//! This replaces async-openai's own retries. Our errors come back as `OpenAIError::Boxed`.

use async_openai::error::OpenAIError;
use async_openai::middleware::HttpRequestFactory;
use tower::service_fn;
use tower::util::BoxCloneSyncService;

use crate::reqwest::Client;

/// What [`service`] makes.
pub type HttpService = BoxCloneSyncService<HttpRequestFactory, reqwest::Response, OpenAIError>;

/// The service to give to `async_openai::Client::with_http_service`.
pub fn service(client: Client) -> HttpService {
    BoxCloneSyncService::new(service_fn(move |factory: HttpRequestFactory| {
        let client = client.clone();
        async move {
            client
                .execute(factory.build().await?)
                .await
                .map_err(|error| OpenAIError::Boxed(error.into()))
        }
    }))
}
