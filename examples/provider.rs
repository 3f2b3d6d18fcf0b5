//! A simulated provider for the examples to call, so that they need no account.

use tokio::net::TcpListener;
use tower_leeway_sim::{Provider, Scenario};

/// Serves a provider that has little quota left, and gives its base URL.
pub async fn start_provider() -> std::io::Result<(String, Provider)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let base = format!("http://{}/v1", listener.local_addr()?);
    let provider = Scenario::openai(1_200, 1_000_000).starting_with(0.02).start();
    tokio::spawn(provider.clone().serve(listener));
    Ok((base, provider))
}
