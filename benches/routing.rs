//! What choosing a channel costs: a whole call through a router, less one with no choice to make.

use bytes::Bytes;
use http::{Request, Response};
use tower::service_fn;
use tower_leeway::router::{Channel, Endpoint, Router};
use tower_leeway_benches::{ROUNDS, median, runtime, time_each};

const BODY: &[u8] = br#"{"model":"m","messages":[{"role":"user","content":"hello"}]}"#;

fn time(channels: usize, busy: usize) -> f64 {
    runtime().block_on(async {
        let upstream = service_fn(async |_| Ok::<_, !>(Response::new("{}".to_owned())));
        let router = (0..channels).fold(Router::builder(), |router, index| {
            let channel = Channel::new(index.to_string(), Endpoint::new("http://host").unwrap());
            router.channel(channel.concurrency(1), upstream)
        });
        let router = router.build().unwrap();
        let call = async || {
            let request = Request::post("/v1/chat/completions").body(Bytes::from_static(BODY));
            router.send(request.unwrap()).await.unwrap()
        };
        // An unread answer holds its channel's only slot.
        let mut held = Vec::new();
        for _ in 0..busy {
            held.push(call().await);
        }
        time_each(100_000, async || drop(call().await)).await
    })
}

fn main() {
    let cases = [(1, 0), (2, 0), (100, 0), (100, 50), (100, 99)];
    let rounds = [(); ROUNDS].map(|()| cases.map(|(channels, busy)| time(channels, busy)));
    println!("{:>8}{:>6}{:>14}{:>14}", "channels", "busy", "ns, the call", "ns, choosing");
    for (index, (channels, busy)) in cases.into_iter().enumerate() {
        let call = median(rounds.map(|round| round[index]));
        let choosing = median(rounds.map(|round| round[index] - round[0]));
        println!("{channels:>8}{busy:>6}{call:>14.0}{choosing:>14.0}");
    }
}
