mod choosing;
mod cost;
mod failover;
mod settings;

use bytes::Bytes;
use http::{Request, Response};
use tower_leeway::Error;
use tower_leeway::header_budget::Learner;
use tower_leeway::router::{Channel, Endpoint, Routed, Router, RouterBuilder};
use tower_leeway_tests::upstream::{Upstream, post};

fn channel(name: &str) -> Channel {
    let endpoint = Endpoint::new(&format!("http://{name}.test")).unwrap();
    Channel::new(name, endpoint.key(&format!("the-key-of-{name}")).unwrap())
}

/// With no slow start, so that times are plain.
fn over<'a>(
    channels: impl IntoIterator<Item = (Channel, &'a Upstream)>,
) -> RouterBuilder<Upstream> {
    let builder = Router::builder().learner(Learner::default().without_slow_start());
    let builder = builder.retry(|retry| retry.seed(0));
    channels
        .into_iter()
        .fold(builder, |builder, (channel, it)| builder.channel(channel, it.clone()))
}

/// `a`, and `b` at the next priority.
fn a_then_b(a: &Upstream, b: &Upstream) -> RouterBuilder<Upstream> {
    over([(channel("a"), a), (channel("b").priority(1), b)])
}

fn chat(model: &str) -> Request<String> {
    post("v1/chat/completions", &format!(r#"{{"model":"{model}","max_tokens":100}}"#))
}

/// `channel/model`, with a `!` if degraded.
fn who(result: &Result<Response<Bytes>, Error>) -> String {
    let routed = result.as_ref().unwrap().extensions().get::<Routed>().unwrap();
    let mark = if routed.is_degraded { "!" } else { "" };
    format!("{}/{}{mark}", routed.channel, routed.model.as_deref().unwrap_or_default())
}
