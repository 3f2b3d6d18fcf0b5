//! A hundred calls at once through `reqwest-middleware`, the last of them first.

use futures_util::future::try_join_all;
use tower_leeway::{BoxError, Leeway, Priority};
use tower_leeway_sim::chat_body;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (base, provider) = tower_leeway_examples::start_provider().await?;

    let plain = reqwest::Client::builder()
        .retry(reqwest::retry::never())
        .redirect(reqwest::redirect::Policy::none())
        .build()?;
    let client = reqwest_middleware::ClientBuilder::new(plain).with(Leeway::llm().build()?).build();

    let call = |number| {
        let priority = if number == 99 { Priority::High } else { Priority::Normal };
        let request = client.post(format!("{base}/chat/completions")).with_extension(priority);
        async { Ok::<_, BoxError>(request.body(chat_body(100, 50)).send().await?.text().await?) }
    };
    try_join_all((0..100).map(call)).await?;
    println!("{:#?}", provider.report());
    Ok(())
}
