//! A hundred streamed calls at once through `async-openai`.

use async_openai::config::OpenAIConfig;
use async_openai::types::chat::{
    ChatCompletionRequestUserMessage, CreateChatCompletionRequestArgs,
};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tower_leeway::{BoxError, Leeway};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (base, provider) = tower_leeway_examples::start_provider().await?;

    let plain = reqwest::Client::builder().retry(reqwest::retry::never()).build()?;
    let paced = tower_leeway::reqwest::Client::new(plain, Leeway::llm().build()?);
    let config = OpenAIConfig::new().with_api_base(base).with_api_key("none");
    let openai = async_openai::Client::with_config(config)
        .with_http_service(tower_leeway::async_openai::service(paced));

    let request = CreateChatCompletionRequestArgs::default()
        .model("simulated")
        .messages([ChatCompletionRequestUserMessage::from("Hello!").into()])
        .build()?;
    let call = |_| async {
        openai.chat().create_stream(request.clone()).await?.try_collect::<Vec<_>>().await
    };
    try_join_all((0..100).map(call)).await?;
    println!("{:#?}", provider.report());
    Ok(())
}
