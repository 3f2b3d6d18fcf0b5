//! Each limit on what a caller can make the gateway hold.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;
use tower_leeway::router::{Channel, Endpoint, Router};
use tower_leeway_gateway::{Gateway, Options, Setup};

/// A gateway, and its upstream, which never answers.
async fn start(change: impl FnOnce(&mut Options)) -> (SocketAddr, TcpListener) {
    let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (listener, upstream) = (bind().await, bind().await);
    let endpoint = Endpoint::new(&format!("http://{}", upstream.local_addr().unwrap())).unwrap();
    let client = tower_leeway::hyper::client().unwrap();
    let setup = Setup::new(Router::builder().channel(Channel::new("a", endpoint), client));
    let address = listener.local_addr().unwrap();
    let mut options = Options::new(address);
    change(&mut options);
    tokio::spawn(Gateway::new(setup, options).unwrap().serve(listener, std::future::pending()));
    (address, upstream)
}

async fn send(address: SocketAddr, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

fn post(stated: usize, sent: usize) -> String {
    format!(
        "POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: {stated}\r\n\r\n{}",
        "x".repeat(sent)
    )
}

async fn status(mut stream: TcpStream) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).await.unwrap();
    String::from_utf8_lossy(&start[9..]).into_owned()
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_whether_or_not_its_length_is_stated() {
    let (address, upstream) = start(|options| options.max_body = 100).await;
    assert_eq!(status(send(address, &post(101, 0)).await).await, "413");
    let chunks = format!("40\r\n{}\r\n", "x".repeat(64)).repeat(2);
    let chunked = format!("POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n{chunks}");
    assert_eq!(status(send(address, &chunked).await).await, "413");
    let _at_the_limit = send(address, &post(100, 100)).await;
    upstream.accept().await.unwrap();
}

#[tokio::test]
async fn a_head_past_the_limit_is_refused() {
    let (address, _upstream) = start(|_| {}).await;
    let head = format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(64 << 10));
    assert_eq!(status(send(address, &head).await).await, "431");
}

#[tokio::test]
async fn the_bytes_of_unanswered_calls_are_limited_together_and_come_back() {
    let (address, upstream) = start(|options| options.max_held = 100).await;
    let (first, (mut passed_on, _)) =
        (send(address, &post(60, 60)).await, upstream.accept().await.unwrap());
    assert_eq!(status(send(address, &post(60, 60)).await).await, "503");
    drop(first);
    passed_on.read_to_end(&mut Vec::new()).await.unwrap();
    let _second = send(address, &post(60, 60)).await;
    upstream.accept().await.unwrap();
}

#[tokio::test]
async fn a_connection_past_the_limit_is_turned_away() {
    let (address, _upstream) = start(|options| options.max_connections = 2).await;
    let _open = [send(address, "").await, send(address, "").await];
    assert_eq!(status(send(address, "").await).await, "503");
}

#[tokio::test]
async fn a_caller_that_keeps_us_waiting_is_closed_and_one_that_waits_for_us_is_not() {
    let (address, upstream) = start(|_| {}).await;
    let http2 = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let mut stalled = Vec::new();
    for start in ["", "GET / HT", http2, &post(10, 5)] {
        stalled.push(send(address, start).await);
    }
    let (patient, (mut passed_on, _)) =
        (send(address, &post(1, 1)).await, upstream.accept().await.unwrap());
    passed_on.read_u8().await.unwrap();

    tokio::time::pause();
    tokio::time::sleep_until(Instant::now() + Duration::from_secs(41)).await;
    tokio::time::resume();
    assert_eq!(status(stalled.pop().unwrap()).await, "408");
    for mut stream in stalled {
        let mut rest = Vec::new();
        let closed = tokio::time::timeout(Duration::from_secs(5), stream.read_to_end(&mut rest));
        assert!(closed.await.is_ok());
    }
    passed_on.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    assert_eq!(status(patient).await, "204");
}
