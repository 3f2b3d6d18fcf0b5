//! `--redis`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::process::Command;
use tower_leeway_tests::redis::Redis;

use super::{Gateway, body, status};
use crate::rig::{Folder, Provider, answer, run};

/// A provider, and when each call reached it.
async fn timed() -> (Provider, Arc<Mutex<Vec<Instant>>>) {
    let times = Arc::<Mutex<Vec<_>>>::default();
    let noted = times.clone();
    let provider = Provider::start(move |_, call| {
        noted.lock().push(Instant::now());
        answer(call)
    });
    (provider.await, times)
}

/// The calls a second, past the first second's. A call can be held up on its way for longer than
/// the window's margin when the machine is busy, so that much is allowed for.
fn rate(times: &[Instant]) -> f64 {
    let shortest = times.windows(51).map(|run| run[50] - run[0]).min().unwrap();
    let rate = (times.len() - 100) as f64 / (times[times.len() - 1] - times[99]).as_secs_f64();
    println!("fleet | {rate:.2} a second; 51 calls took at least {shortest:.1?}");
    assert!(shortest > Duration::from_millis(950));
    rate
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn three_gateways_send_one_rate_whichever_have_the_traffic() {
    let (mut redis, (provider, times)) = (Redis::start_with("").await, timed().await);
    let arguments = ["--upstream", &provider.url, "--rate", "50/s", "--redis", &redis.url];
    let gateways = join_all((0..3).map(|_| Gateway::start(&arguments))).await;
    for busy in [3, 1] {
        let calls = join_all((0..600).map(|call| status(gateways[call % busy].chat("a")))).await;
        assert!(calls.iter().all(|status| *status == 200));
        assert!((48.5..=50.1).contains(&rate(&std::mem::take(&mut *times.lock()))));
    }

    redis.kill().await;
    assert_eq!(status(gateways[0].chat("a")).await, 200);
    let health = body(gateways[0].get("/_leeway/health")).await;
    assert_eq!([&health["status"], &health["redis"]["state"]], ["degraded", "away"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server and openssl"]
async fn batches_share_a_rate_over_tls() {
    let (keys, (provider, times)) = (Folder::with_input(""), timed().await);
    let make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let made =
        Command::new("openssl").args(make.split(' ')).current_dir(keys.path("")).output().await;
    assert!(made.unwrap().status.success());
    let [key, cert] = ["key", "cert"].map(|name| keys.path(name).display().to_string());
    let tls = format!(
        "--port 0 --tls-port PORT --tls-key-file {key} --tls-cert-file {cert} --tls-auth-clients no"
    );
    let redis = Redis::start_with(&tls).await;

    let (folders, url) =
        ([(); 2].map(|()| Folder::with_lines(125)), redis.url.replace("redis:", "rediss:"));
    let batch = |folder: &Folder| {
        folder.batch(&["--url", &provider.url, "--rate", "50/s", "--redis", &url])
    };
    run(&mut batch(&folders[0])).await.expect(2, "certificate");
    join_all(folders.iter().map(async |it| {
        run(batch(it).env("SSL_CERT_FILE", &cert)).await.expect(0, "125 succeeded")
    }))
    .await;
    assert!(rate(&times.lock()) > 45.0);
}
