//! The layers around a service that is not HTTP: a store that takes 1,000 rows a second.

use std::io;
use std::time::Instant;

use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_leeway::{BoxError, Call, Cost, Custom, Quota, RateLimitLayer, Repeat, RetryLayer};

async fn upsert(rows: Vec<u32>) -> io::Result<usize> {
    Ok(rows.len())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let protocol = Custom::<Vec<u32>, usize>::new()
        .describe(|rows| Call::from(Cost::requests(rows.len() as u64)))
        .repeat(|_| Repeat::Safe);
    let store = ServiceBuilder::new()
        .layer(RetryLayer::default().protocol(protocol.clone()))
        .layer(RateLimitLayer::new(Quota::per_second(1_000)).protocol(protocol))
        .service(service_fn(upsert));

    let started = Instant::now();
    for _ in 0..4 {
        let stored = store.clone().oneshot(vec![7; 500]).await?;
        println!("{stored} rows stored after {:.1?}", started.elapsed());
    }
    Ok(())
}
