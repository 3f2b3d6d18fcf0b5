//! Bursts through a router, over simulated providers.

use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use tower_leeway::router::{Channel, Endpoint, Router};
use tower_leeway_sim::{Provider, Scenario};

/// Providers with these shares of 300,000 tokens a minute, nearly spent.
pub fn providers(sizes: &[u64], seed: u64) -> Vec<Provider> {
    let provider = |(index, size): (u64, &u64)| {
        Scenario::openai(size * 1_500, size * 300_000)
            .starting_with(0.05)
            .seed(seed * 8 + index)
            .start()
    };
    (0..).zip(sizes).map(provider).collect()
}

pub fn router<S>(channels: impl IntoIterator<Item = (String, S)>, seed: u64) -> Router<S>
where
    S: tower::Service<Request<Full<Bytes>>>,
{
    let mut builder = Router::builder().retry(|retry| retry.seed(seed));
    for (index, (url, service)) in channels.into_iter().enumerate() {
        builder =
            builder.channel(Channel::new(index.to_string(), Endpoint::new(&url).unwrap()), service);
    }
    builder.build().unwrap()
}

/// The share refused, and the time over the ideal for the providers' sum.
pub fn figures(providers: &[Provider], sizes: &[u64]) -> (f64, f64) {
    let reports: Vec<_> = providers.iter().map(Provider::report).collect();
    let weighted =
        reports.iter().zip(sizes).map(|(it, size)| it.ideal.as_secs_f64() * *size as f64);
    let ideal = weighted.sum::<f64>() / sizes.iter().sum::<u64>() as f64;
    let sum = |figure: fn(&tower_leeway_sim::Report) -> u64| {
        reports.iter().map(figure).sum::<u64>() as f64
    };
    let elapsed = reports.iter().map(|report| report.elapsed).max().unwrap();
    (sum(|it| it.refused) / sum(|it| it.admitted), elapsed.as_secs_f64() / ideal)
}
