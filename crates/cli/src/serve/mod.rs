//! `leeway serve` and `leeway check`.

mod demo;
mod source;

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use tokio::net::TcpSocket;
use tower_leeway_gateway::{Gateway, Options, Setup};

use self::source::Source;
use crate::interrupts::{Hangups, Interrupts};
use crate::settings;
use crate::text::{self, say};

/// Connections that the system queues for us, so that a burst of callers is not made to wait for
/// a second try at connecting.
const BACKLOG: u32 = 8_192;

const AFTER_HELP: &str = "\
Examples:
  leeway serve --simulate
  leeway serve --upstream https://api.openai.com --listen 127.0.0.1:8080
  leeway serve --upstream http://localhost:8000 --rate 50/s --max-waiting 0
  leeway serve --config leeway.toml --usage-log usage.jsonl";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = text::address)]
    listen: SocketAddr,
    /// Append a line of JSON for each call to this file
    #[arg(long, value_name = "FILE")]
    usage_log: Option<PathBuf>,
    /// How long calls have to end after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = text::duration)]
    grace: Duration,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (source, client) = (&arguments.source, settings::client()?);
    let setup =
        if source.simulate { demo::setup(source, &client).await? } else { source.read(&client)? };
    let mut options = Options::new(arguments.listen);
    options.grace = arguments.grace;
    if let Some(path) = &arguments.usage_log {
        let file = File::options().append(true).create(true).open(path);
        options.usage_log =
            Some(Box::new(file.with_context(|| format!("cannot open {}", path.display()))?));
    }
    let gateway = Gateway::new(source.complete(setup)?, options)?;

    let (mut interrupts, mut hangups) = (Interrupts::listen()?, Hangups::listen()?);
    let listener = listen(arguments.listen)
        .with_context(|| format!("cannot listen on {}", arguments.listen))?;
    let address = listener.local_addr()?;
    writeln!(std::io::stdout(), "gateway at http://{address}")?;
    say(format_args!("dashboard at http://{address}/_leeway/"));
    let traffic = source.simulate.then(|| tokio::spawn(demo::traffic(client.clone(), address)));

    let reload = || anyhow::Ok(gateway.reload(source.complete(source.read(&client)?)?)?);
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let signals = async {
        loop {
            tokio::select! {
                () = interrupts.next() => break,
                () = hangups.next(), if source.config.is_some() => match reload() {
                    Ok(()) => say("reloaded the settings"),
                    Err(error) => say(format_args!("error: {error:#}; the old settings stay")),
                },
            }
        }
        say(format_args!(
            "stopping, within {}; press Ctrl-C again to stop now",
            text::brief(arguments.grace)
        ));
        traffic.iter().for_each(|traffic| traffic.abort());
        drop(stop);
        interrupts.next().await;
    };
    tokio::select! {
        () = gateway.clone().serve(listener, async { stopped.await.unwrap_or(()) }) => Ok(ExitCode::SUCCESS),
        () = signals => Ok(ExitCode::from(130)),
    }
}

fn listen(address: SocketAddr) -> std::io::Result<tokio::net::TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("settings").required(true))]
pub struct CheckArguments {
    /// The settings file
    #[arg(group = "settings")]
    file: Option<PathBuf>,
    /// The same, as `serve` takes it
    #[arg(long, value_name = "FILE", group = "settings")]
    config: Option<PathBuf>,
    /// The address that it will be served on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = text::address)]
    listen: SocketAddr,
}

pub fn check(arguments: CheckArguments) -> anyhow::Result<ExitCode> {
    let path = arguments.file.or(arguments.config).unwrap_or_default();
    let (file, name) = (settings::read(&path)?, path.display().to_string());
    let setup = Setup::from_settings(&file, settings::client()?, &settings::variable)
        .context(name.clone())?;
    setup.check(arguments.listen).context(name.clone())?;
    let (tenants, channels) = (setup.tenants.len(), setup.router.build()?.channels().len());
    writeln!(std::io::stdout(), "{name} is valid; channels: {channels}, tenants: {tenants}")?;
    Ok(ExitCode::SUCCESS)
}
