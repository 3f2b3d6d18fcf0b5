//! A hundred calls at once through hyper-util's client.

use futures_util::future::try_join_all;
use http_body_util::BodyExt;
use tower::{ServiceBuilder, ServiceExt};
use tower_leeway::{BoxError, Leeway};
use tower_leeway_sim::chat_body;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (base, provider) = tower_leeway_examples::start_provider().await?;

    let client =
        ServiceBuilder::new().layer(Leeway::llm().build()?).service(tower_leeway::hyper::client()?);

    let call = |_| async {
        let request =
            http::Request::post(format!("{base}/chat/completions")).body(chat_body(100, 50))?;
        client.clone().oneshot(request).await?.into_body().collect().await
    };
    try_join_all((0..100).map(call)).await?;
    println!("{:#?}", provider.report());
    Ok(())
}
