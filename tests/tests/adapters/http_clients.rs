use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_openai::config::OpenAIConfig;
use async_openai::types::chat::{
    ChatCompletionRequestUserMessage, CreateChatCompletionRequestArgs,
};
use axum::Router;
use axum::response::Redirect;
use axum::routing::any;
use futures_util::future::try_join_all;
use futures_util::{TryStreamExt, stream};
use http::{Method, Request, StatusCode};
use tokio::io::AsyncReadExt;
use tower::Layer;
use tower_leeway::{Backoff, Deadline, Error, Leeway, Reason, ResponseExt, Stats};
use tower_leeway_sim::Scenario;
use tower_leeway_tests::upstream::send;
use tower_leeway_tests::{loopback, millis};

fn quick() -> Leeway {
    Leeway::llm().retry(|retry| retry.backoff(Backoff::constant(millis(1)))).build().unwrap()
}

/// Turns its first call away, and then echoes each body.
async fn flaky() -> String {
    let (calls, (listener, address)) = (Arc::new(AtomicUsize::new(0)), loopback().await);
    let app = Router::new().fallback(any(async move |body: String| {
        let is_first = calls.fetch_add(1, SeqCst) == 0;
        (if is_first { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }, body)
    }));
    tokio::spawn(axum::serve(listener, app).into_future());
    format!("http://{address}/path?query")
}

/// A port that is ours, and on which nothing listens.
fn deaf() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

#[tokio::test]
async fn hyper_repeats_a_post_only_if_it_surely_did_not_run() {
    let client = quick().layer(tower_leeway::hyper::client().unwrap());
    let post = |url: String| send(&client, Request::post(url).body("text".to_owned()).unwrap());
    let response = post(flaky().await).await.unwrap();
    assert_eq!((response.attempts(), &response.body()[..]), (2, &b"text"[..]));

    let (_port, address) = deaf();
    let error = post(format!("http://{address}")).await.unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (3, false));

    let (listener, address) = loopback().await;
    let hang_up = async { listener.accept().await.unwrap().0.read(&mut [0; 1_000]).await.unwrap() };
    let error = tokio::join!(post(format!("http://{address}")), hang_up).0.unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (1, true));
}

#[tokio::test]
async fn reqwest_keeps_the_url_and_sends_a_stream_once() {
    let plain = reqwest::Client::new();
    let client = tower_leeway::reqwest::Client::new(plain.clone(), quick());
    let url = flaky().await;
    let response = client.execute(plain.post(&url).body("text").build().unwrap()).await.unwrap();
    assert_eq!((response.url().as_str(), response.extensions().attempts()), (&*url, 2));
    assert_eq!(response.text().await.unwrap(), "text");

    let body = reqwest::Body::wrap_stream(stream::iter(["a", "b"].map(Ok::<_, std::io::Error>)));
    let response = client.execute(plain.post(flaky().await).body(body).build().unwrap()).await;
    let response = response.unwrap();
    assert_eq!((response.status().as_u16(), response.text().await.unwrap()), (503, "ab".into()));
}

#[tokio::test]
async fn a_post_that_reqwest_redirected_is_not_repeated() {
    let plain = reqwest::Client::new();
    let client = tower_leeway::reqwest::Client::new(plain.clone(), quick());
    for (method, expected) in [(Method::POST, 503), (Method::GET, 200)] {
        let (result, (listener, address)) = (flaky().await, loopback().await);
        let app = Router::new().fallback(any(async move || Redirect::to(&result)));
        tokio::spawn(axum::serve(listener, app).into_future());
        let request = plain.request(method, format!("http://{address}")).build().unwrap();
        assert_eq!(client.execute(request).await.unwrap().status(), expected);
    }
}

#[tokio::test]
async fn reqwests_errors_hold_no_url() {
    let (plain, (_port, address)) = (reqwest::Client::new(), deaf());
    let client = tower_leeway::reqwest::Client::new(plain.clone(), quick());
    let request = plain.post(format!("http://{address}/?key=secret")).build().unwrap();
    let error = client.execute(request).await.unwrap_err();
    assert_eq!((error.attempts(), format!("{error:?}").contains("secret")), (3, false));
}

#[tokio::test]
async fn reqwest_middleware_retries_reads_marks_and_keeps_reqwests_errors() {
    let client =
        reqwest_middleware::ClientBuilder::new(reqwest::Client::new()).with(quick()).build();
    let url = flaky().await;
    let response = client.post(&url).body("text").send().await.unwrap();
    assert_eq!((response.url().as_str(), response.extensions().attempts()), (&*url, 2));

    let late = client.get(&url).with_extension(Deadline::after(millis(0))).send().await;
    let Err(reqwest_middleware::Error::Middleware(error)) = late else { panic!("{late:?}") };
    assert_eq!(Error::find(error.as_ref()).unwrap().refusal().unwrap().reason, Reason::Deadline);
    let (_port, address) = deaf();
    assert!(client.post(format!("http://{address}")).send().await.unwrap_err().is_connect());
}

#[tokio::test]
async fn async_openai_is_paced_and_metered_streams_included() {
    let (listener, address) = loopback().await;
    let provider =
        Scenario::openai(3_000, 1_000_000).starting_with(0.005).latency(millis(20)).start();
    tokio::spawn(provider.clone().serve(listener));
    let stats = Stats::default();
    let leeway = Leeway::llm().listener(stats.clone()).build().unwrap();
    let paced = tower_leeway::reqwest::Client::new(reqwest::Client::new(), leeway);
    let config =
        OpenAIConfig::new().with_api_base(format!("http://{address}/v1")).with_api_key("k");
    let openai = async_openai::Client::with_config(config)
        .with_http_service(tower_leeway::async_openai::service(paced));

    let mut request = CreateChatCompletionRequestArgs::default();
    request.model("m").messages([ChatCompletionRequestUserMessage::from("hi").into()]);
    let call = |_| async {
        let plain = openai.chat().create(request.build()?).await?.usage;
        let chunks: Vec<_> =
            openai.chat().create_stream(request.build()?).await?.try_collect().await?;
        let used =
            [plain.as_ref(), chunks[0].usage.as_ref()].map(|it| it.unwrap().completion_tokens);
        Ok::<_, async_openai::error::OpenAIError>(u64::from(used[0] + used[1]))
    };
    let used: u64 = try_join_all((0..40).map(call)).await.unwrap().into_iter().sum();
    let seen = stats.snapshot();
    assert_eq!((seen.succeeded, seen.usage.output, provider.report().refused), (80, used, 0));
}
