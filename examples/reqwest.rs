//! A hundred calls at once through a `reqwest::Client`.

use futures_util::future::try_join_all;
use tower_leeway::{BoxError, Leeway};
use tower_leeway_sim::chat_body;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (base, provider) = tower_leeway_examples::start_provider().await?;

    let plain = reqwest::Client::builder()
        .retry(reqwest::retry::never())
        .redirect(reqwest::redirect::Policy::none())
        .build()?;
    let client = tower_leeway::reqwest::Client::new(plain.clone(), Leeway::llm().build()?);

    let call = |_| async {
        let request = plain.post(format!("{base}/chat/completions")).body(chat_body(100, 50));
        Ok::<_, BoxError>(client.execute(request.build()?).await?.error_for_status()?.text().await?)
    };
    try_join_all((0..100).map(call)).await?;
    println!("{:#?}", provider.report());
    Ok(())
}
