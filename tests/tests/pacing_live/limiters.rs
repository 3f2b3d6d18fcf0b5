//! Limiters that we did not write.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Instant;

use futures_util::future::join_all;
use http::Request;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;
use tower::Layer;
use tower_leeway::{Leeway, Stats};
use tower_leeway_tests::burst::send_all;
use tower_leeway_tests::loopback;

/// Sends all calls at once, and says whether the share refused and the time are within bounds.
async fn meets(name: &str, url: String, calls: usize, ideal: f64, most: (f64, f64)) -> bool {
    let stats = Stats::default();
    let leeway = Leeway::http().listener(stats.clone()).build().unwrap();
    let client = leeway.layer(tower_leeway::hyper::client().unwrap());
    let call = |_| Request::get(&url).body(Default::default()).unwrap();
    let started = Instant::now();
    let lost = send_all(&[client], (0..calls).map(call).collect()).await;
    let refused = stats.snapshot().failed as f64 / calls as f64;
    let time = started.elapsed().as_secs_f64() / ideal;
    println!(
        "pacing | {name} | {calls} calls, {ideal:.0} s | {:.2}% | {time:.3} |",
        refused * 100.0
    );
    lost == 0 && refused <= most.0 && time <= most.1
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn nginx_limit_req() {
    let (folder, address) = (tempfile::tempdir().unwrap(), loopback().await.1);
    let cases = [
        ("nginx, burst 20, 429", "burst=20 nodelay; limit_req_status 429", 21),
        ("nginx, burst 100, 503", "burst=100 nodelay", 101),
        ("nginx, burst 5, 429", "burst=5 nodelay; limit_req_status 429", 6),
    ];
    let (mut zones, mut locations) = (String::new(), String::new());
    for (index, (_, rule, _)) in cases.iter().enumerate() {
        zones += &format!("limit_req_zone $server_port zone=z{index}:1m rate=50r/s;");
        locations += &format!("location /{index} {{ limit_req zone=z{index} {rule}; empty_gif; }}");
    }
    let paths =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path .;"));
    let config = format!(
        "daemon off; master_process off; pid pid; error_log log; events {{ worker_connections 4096; }}
         http {{ access_log off; {} {zones} server {{ listen {address}; {locations} }} }}",
        paths.concat(),
    );
    std::fs::write(folder.path().join("nginx.conf"), config).unwrap();
    let mut command = Command::new("nginx");
    command.arg("-p").arg(folder.path()).args(["-c", "nginx.conf", "-e", "stderr"]);
    let mut nginx = command.kill_on_drop(true).spawn().expect("nginx is not on the PATH");
    while TcpStream::connect(address).await.is_err() {
        assert!(nginx.try_wait().unwrap().is_none(), "nginx did not start");
    }

    let run = cases.iter().enumerate().map(|(index, (name, _, at_once))| {
        let ideal = f64::from(2_000 - at_once) / 50.0;
        meets(name, format!("http://{address}/{index}"), 2_000, ideal, (0.02, 1.10))
    });
    assert_eq!(join_all(run).await, [true; 3]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs node, and `npm ci` in tests/node"]
async fn express_rate_limit() {
    let mut command = Command::new("node");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/node/express.mjs")).stdout(Stdio::piped());
    let mut node = command.kill_on_drop(true).spawn().expect("node is not on the PATH");
    let mut lines = BufReader::new(node.stdout.take().unwrap()).lines();
    let address: SocketAddr = lines.next_line().await.unwrap().unwrap().parse().unwrap();

    // Windows of 300 calls in 10 s, of which the fifth opens after 40 s.
    let run = ["legacy", "draft-6", "draft-7", "draft-8"].map(async |mode| {
        let name = format!("express-rate-limit, {mode}");
        // The legacy reset is an epoch time rounded up, which loses up to a second in each window.
        let most_time = if mode == "legacy" { 1.12 } else { 1.03 };
        meets(&name, format!("http://{address}/{mode}"), 1_220, 40.0, (0.001, most_time)).await
    });
    assert_eq!(join_all(run).await, [true; 4]);
}
