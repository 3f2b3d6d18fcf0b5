//! What `leeway serve` and `leeway jobs work` have in common.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use tokio::sync::oneshot;
use tower_leeway::jobs::Queue;
use tower_leeway_gateway::{Client, Gateway, Jobs, Options};

use super::demo;
use super::source::Source;
use crate::interrupts::{Hangups, Interrupts};
use crate::settings;
use crate::stores::{FleetFlags, Namespace};
use crate::text::{self, say};

#[derive(Args)]
pub struct Engine {
    #[command(flatten)]
    pub(super) source: Source,
    /// Append a line of JSON for each call to this file
    #[arg(long, value_name = "FILE")]
    usage_log: Option<PathBuf>,
    /// How long calls have to end after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = text::duration)]
    grace: Duration,
    #[command(flatten)]
    fleet: FleetFlags,
    /// The most jobs in flight; with 0, other processes do the work [default: 100]
    #[arg(long, value_name = "N")]
    pub(super) workers: Option<u32>,
    /// How long a dead process keeps its jobs [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = text::duration)]
    lease: Option<Duration>,
}

/// A gateway that has been made, and hears signals.
pub(super) struct Started<'a> {
    engine: &'a Engine,
    gateway: Gateway,
    pub(super) client: Client,
    interrupts: Interrupts,
    hangups: Hangups,
}

impl Engine {
    pub(super) async fn start(
        &self,
        address: SocketAddr,
        queue: Option<Queue>,
        namespace: &Namespace,
    ) -> anyhow::Result<Started<'_>> {
        let (source, client) = (&self.source, settings::client()?);
        let setup = if source.simulate {
            demo::setup(source, &client).await?
        } else {
            source.read(&client)?
        };
        let mut options = Options::new(address);
        options.grace = self.grace;
        ensure!(
            queue.is_some() || (self.workers, self.lease) == (None, None),
            "--workers and --lease need --jobs"
        );
        options.jobs = queue.map(Jobs::new);
        if let Some(jobs) = &mut options.jobs {
            jobs.workers = self.workers.unwrap_or(jobs.workers);
            jobs.lease = self.lease.unwrap_or(jobs.lease);
            ensure!(jobs.lease >= Duration::from_millis(100), "--lease must be at least 100ms");
            ensure!(
                jobs.workers == 0 || !source.lacks_a_key(),
                "jobs run with the gateway's own key; name its variable with --api-key-env"
            );
        }
        if let Some(path) = &self.usage_log {
            let file = File::options().append(true).create(true).open(path);
            options.usage_log =
                Some(Box::new(file.with_context(|| format!("cannot open {}", path.display()))?));
        }
        options.fleet = self.fleet.join(namespace).await?;
        let gateway = Gateway::new(source.complete(setup)?, options)?;
        Ok(Started {
            engine: self,
            gateway,
            client,
            interrupts: Interrupts::listen()?,
            hangups: Hangups::listen()?,
        })
    }
}

impl Started<'_> {
    /// Runs `job`, and tells it when to stop.
    pub(super) async fn run(
        mut self,
        job: impl AsyncFnOnce(Gateway, oneshot::Receiver<()>),
    ) -> ExitCode {
        let (source, gateway, (stop, stopped)) =
            (&self.engine.source, &self.gateway, oneshot::channel());
        let reload = || anyhow::Ok(gateway.reload(source.complete(source.read(&self.client)?)?)?);
        let signals = async {
            loop {
                tokio::select! {
                    () = self.interrupts.next() => break,
                    () = self.hangups.next(), if source.config.is_some() => match reload() {
                        Ok(()) => say("reloaded the settings"),
                        Err(error) => say(format_args!("error: {error:#}; the old settings stay")),
                    },
                }
            }
            say(format_args!(
                "stopping, within {}; press Ctrl-C again to stop now",
                text::brief(self.engine.grace)
            ));
            drop(stop);
            self.interrupts.next().await;
        };
        tokio::select! {
            () = job(gateway.clone(), stopped) => ExitCode::SUCCESS,
            () = signals => ExitCode::from(130),
        }
    }
}
