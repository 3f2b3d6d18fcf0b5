//! `leeway serve`.

mod check;
mod demo;
mod engine;
mod source;

use std::io::Write;
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;
use tokio::net::TcpSocket;
use tower_leeway::jobs::Queue;

pub use self::check::{CheckArguments, check};
pub use self::engine::Engine;
use crate::stores::{Namespace, QueueFlags};
use crate::text::{self, say};

/// Connections that the system queues for us, so that a burst of callers is not made to wait for
/// a second try at connecting.
const BACKLOG: u32 = 8_192;

const AFTER_HELP: &str = "\
Examples:
  leeway serve --simulate
  leeway serve --upstream https://api.openai.com --listen 127.0.0.1:8080
  leeway serve --upstream http://localhost:8000 --rate 50/s --max-waiting 0
  leeway serve --config leeway.toml --usage-log usage.jsonl
  leeway serve --config leeway.toml --redis redis://127.0.0.1 --jobs redis://127.0.0.1";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// The address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = text::address)]
    listen: SocketAddr,
    #[command(flatten)]
    engine: Engine,
    #[command(flatten)]
    queue: QueueFlags,
    #[command(flatten)]
    namespace: Namespace,
}

pub async fn run(
    Arguments { listen: address, engine, queue, namespace }: Arguments,
) -> anyhow::Result<ExitCode> {
    let started = engine.start(address, queue.open(&namespace).await?, &namespace).await?;
    let listener = listen(address).with_context(|| format!("cannot listen on {address}"))?;
    let address = listener.local_addr()?;
    writeln!(std::io::stdout(), "gateway at http://{address}")?;
    say(format_args!("dashboard at http://{address}/_leeway/"));
    let traffic = engine
        .source
        .simulate
        .then(|| tokio::spawn(demo::traffic(started.client.clone(), address)));
    let serve = async |gateway: tower_leeway_gateway::Gateway,
                       stopped: tokio::sync::oneshot::Receiver<()>| {
        let stop = async {
            stopped.await.unwrap_or(());
            traffic.iter().for_each(|traffic| traffic.abort());
        };
        gateway.serve(listener, stop).await;
    };
    Ok(started.run(serve).await)
}

/// `leeway jobs work`.
pub async fn work(
    engine: &Engine,
    queue: Queue,
    namespace: &Namespace,
) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(engine.workers != Some(0), "with --workers 0 there would be nothing to do");
    let started = engine.start(([127, 0, 0, 1], 0).into(), Some(queue), namespace).await?;
    say("working on jobs");
    Ok(started
        .run(async |gateway, stopped| gateway.work(async { stopped.await.unwrap_or(()) }).await)
        .await)
}

fn listen(address: SocketAddr) -> std::io::Result<tokio::net::TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
