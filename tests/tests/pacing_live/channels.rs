use tower_leeway::router::Router;
use tower_leeway_sim::{Provider, Scenario};
use tower_leeway_tests::burst::{mixed_calls, send_all};
use tower_leeway_tests::channels::{figures, providers, router};
use tower_leeway_tests::{loopback, secs};

type Client = tower_leeway::hyper::Client<http_body_util::Full<bytes::Bytes>>;

async fn over_sockets(providers: &[Provider]) -> [Router<Client>; 1] {
    let mut channels = Vec::new();
    for provider in providers {
        let (listener, address) = loopback().await;
        tokio::spawn(provider.clone().serve(listener));
        channels.push((format!("http://{address}"), tower_leeway::hyper::client().unwrap()));
    }
    [router(channels, 0)]
}

#[tokio::test(flavor = "multi_thread")]
async fn channels_add_up_and_cover_for_each_other_over_real_sockets() {
    let burst = async |sizes: &[u64], calls| {
        let providers = providers(sizes, 0);
        let lost = send_all(&over_sockets(&providers).await, mixed_calls(calls, 0)).await;
        let (refused, time) = figures(&providers, sizes);
        println!("pacing | {} channels | {:.2}% | {time:.3} |", sizes.len(), refused * 100.0);
        assert!(lost == 0 && refused <= 0.001 && time <= 1.05);
    };
    let outage = async {
        let healthy = Scenario::openai(3_000, 1_000_000).starting_with(0.05);
        let breaking = healthy.clone().outage(secs(5.0)..secs(11.0), 500).start();
        let lost = send_all(
            &over_sockets(&[breaking.clone(), healthy.start()]).await,
            mixed_calls(1_500, 0),
        )
        .await;
        let report = breaking.report();
        println!("pacing | A channel that breaks for 6 s gets {} calls", report.failed);
        assert!(lost == 0 && report.failed <= 25 && report.elapsed > secs(15.0), "{report:?}");
    };
    tokio::join!(burst(&[1, 4], 1_600), burst(&[1, 1, 2, 3, 5], 3_600), outage);
}
