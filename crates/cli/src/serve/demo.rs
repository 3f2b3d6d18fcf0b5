//! `leeway serve --simulate`: two simulated providers, and traffic to look at.

use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::BodyExt;
use tokio::net::TcpListener;
use tower_leeway::llm::Price;
use tower_leeway::router::{Channel, Endpoint, ModelSpec, Router};
use tower_leeway_gateway::{Client, Setup};
use tower_leeway_sim::{Counts, Limit, Scenario, chat_body};

use super::source::Source;

/// The demo's own calls go to a model of their own, so that they hold up nobody else's.
const MODEL: &str = "demo";

pub async fn setup(source: &Source, client: &Client) -> anyhow::Result<Setup> {
    let hidden = Limit::new(Counts::Requests, 6, Duration::from_secs(1)).hidden();
    let channels = [
        ("demo-main", Scenario::openai(600, 120_000), true),
        ("demo-spare", Scenario::openai(300, 200_000).limit(hidden), true),
        ("simulated", Scenario::openai(3_000, 1_000_000), false),
    ];
    let price = Price::new("0.15".parse()?, "0.6".parse()?);
    let mut router = Router::builder().model(ModelSpec::new(MODEL).price(price));
    for (name, scenario, is_demo) in channels {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let channel =
            Channel::new(name, Endpoint::new(&format!("http://{}", listener.local_addr()?))?);
        tokio::spawn(scenario.start().serve(listener));
        let channel =
            if is_demo { channel.models([MODEL]) } else { source.limit(channel.priority(1)) };
        router = router.channel(channel, client.clone());
    }
    Ok(Setup::new(router.spill_after(Duration::MAX)))
}

/// Calls in waves that rise above the demo channels' quotas and fall below them.
pub async fn traffic(client: Client, gateway: SocketAddr) {
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    for second in 0_u32.. {
        seconds.tick().await;
        for call in 0..(8.0 + 8.0 * (f64::from(second) / 25.0).sin()) as usize {
            let body = chat_body(100 + 47 * call, 200).replacen("simulated", MODEL, 1);
            let request = http::Request::post(format!("http://{gateway}/v1/chat/completions"));
            let Ok(request) = request.body(body.into()) else { return };
            let sent = client.request(request);
            tokio::spawn(async { sent.await.ok()?.into_body().collect().await.ok() });
        }
    }
}
