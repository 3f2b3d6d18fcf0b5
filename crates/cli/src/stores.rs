//! The flags for what is kept outside the process: shared limits and the job queue.

use std::time::Duration;

use anyhow::Context;
use clap::{Args, value_parser};
use tower_leeway::Quota;
use tower_leeway::jobs::{Queue, QueueSettings};
use tower_leeway::redis::{Fleet, WhenAway};

use crate::text;

/// The name that one address has in a fleet, whichever command calls it.
pub const UPSTREAM: &str = "upstream";

#[derive(Args)]
pub struct Rates {
    /// A limit over all calls, such as 50/s, 3000/min or "90000 tokens/min"; may be repeated
    #[arg(long, conflicts_with = "config")]
    rate: Vec<Quota>,
    /// Make the first --rate a token bucket of this size, in place of a sliding window
    #[arg(long, value_name = "N", requires = "rate", value_parser = value_parser!(u64).range(1..))]
    burst: Option<u64>,
}

impl Rates {
    pub fn quotas(&self) -> impl Iterator<Item = Quota> {
        self.rate.iter().enumerate().map(|(index, rate)| match self.burst {
            Some(burst) if index == 0 => rate.burst(burst),
            _ => rate.sliding_window(),
        })
    }
}

#[derive(Args)]
pub struct Namespace {
    /// Keeps limits and jobs apart from others on the same Redis
    #[arg(long, value_name = "NAME", default_value = "default", global = true)]
    namespace: String,
}

#[derive(Args)]
pub struct FleetFlags {
    /// Share limits with every process that uses this Redis or Valkey
    #[arg(long, value_name = "URL", env = "LEEWAY_REDIS", hide_env_values = true)]
    redis: Option<String>,
    /// While Redis is away: share (go on with this process's share of each limit), refuse or allow
    #[arg(long, value_name = "CHOICE", default_value = "share")]
    redis_away: WhenAway,
}

impl FleetFlags {
    pub async fn join(&self, Namespace { namespace }: &Namespace) -> anyhow::Result<Option<Fleet>> {
        let Some(url) = &self.redis else { return Ok(None) };
        let fleet = Fleet::builder().name(namespace).when_away(self.redis_away);
        Ok(Some(fleet.connect(url).await.context("--redis")?))
    }
}

#[derive(Args)]
pub struct QueueFlags {
    /// The job queue: sqlite:PATH or redis://HOST
    #[arg(long, value_name = "STORE", env = "LEEWAY_JOBS", hide_env_values = true, global = true)]
    pub jobs: Option<String>,
    /// Refuse new jobs while this many are unfinished [default: 5000000]
    #[arg(long, value_name = "N", global = true)]
    max_jobs: Option<u64>,
    /// How long results are kept [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = text::duration, global = true)]
    keep_results: Option<Duration>,
    /// Raise an alert past this many dead letters [default: 100]
    #[arg(long, value_name = "N", global = true)]
    dead_alert: Option<u64>,
}

impl QueueFlags {
    pub async fn open(&self, Namespace { namespace }: &Namespace) -> anyhow::Result<Option<Queue>> {
        let Some(url) = &self.jobs else { return Ok(None) };
        let mut settings = QueueSettings::default();
        settings.name.clone_from(namespace);
        settings.max_jobs = self.max_jobs.unwrap_or(settings.max_jobs);
        settings.keep_results = self.keep_results.unwrap_or(settings.keep_results);
        settings.dead_alert = self.dead_alert.unwrap_or(settings.dead_alert);
        Ok(Some(Queue::open_with(url, settings).await.context("--jobs")?))
    }
}
