//! Where a gateway's channels come from: one address and some flags, or a settings file.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args, value_parser};
use tower_leeway::router::{Auth, Channel, Endpoint, Router};
use tower_leeway_gateway::{Client, Setup};

use crate::stores::{Rates, UPSTREAM};
use crate::{settings, text};

#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true))]
pub struct Source {
    /// The provider's address; any method and path is passed on to it
    #[arg(long, value_name = "URL", group = "source")]
    upstream: Option<String>,
    /// A settings file of channels and tenants, read again on SIGHUP
    #[arg(long, value_name = "FILE", group = "source", conflicts_with_all = ["api_key_env", "auth", "concurrency"])]
    pub config: Option<PathBuf>,
    /// Serve simulated providers, with some traffic of its own, which costs nothing
    #[arg(long, group = "source", conflicts_with_all = ["api_key_env", "auth"])]
    pub simulate: bool,
    /// Call with the key in this variable, in place of each caller's own
    #[arg(long, value_name = "NAME")]
    api_key_env: Option<String>,
    /// The header that carries that key: bearer, x-api-key, api-key or x-goog-api-key
    #[arg(long, value_name = "KIND", requires = "api_key_env")]
    auth: Option<Auth>,
    #[command(flatten)]
    rates: Rates,
    /// The most calls in flight [default: 10000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    concurrency: Option<u32>,
    /// The most calls that wait; with 0 they are refused instead [default: 10000]
    #[arg(long, value_name = "N")]
    max_waiting: Option<usize>,
    /// The longest that a call may take to get its response's head
    #[arg(long, value_name = "TIME", value_parser = text::duration)]
    deadline: Option<Duration>,
    /// The variable that holds the key to the pages under /_leeway/
    #[arg(long, value_name = "NAME")]
    admin_key_env: Option<String>,
}

impl Source {
    /// Gives a channel the limits in the flags.
    pub fn limit(&self, channel: Channel) -> Channel {
        let channel = self.rates.quotas().fold(channel.usual_concurrency(10_000), Channel::quota);
        self.concurrency.iter().fold(channel, |channel, slots| channel.concurrency(*slots as usize))
    }

    /// Whether it calls a provider that surely wants a key, with none but its callers'.
    pub fn lacks_a_key(&self) -> bool {
        self.api_key_env.is_none()
            && self.upstream.as_ref().is_some_and(|url| url.trim().starts_with("https:"))
    }

    /// What `--upstream` or `--config` describes.
    pub fn read(&self, client: &Client) -> anyhow::Result<Setup> {
        if let Some(path) = &self.config {
            let setup =
                Setup::from_settings(&settings::read(path)?, client.clone(), &settings::variable);
            return setup.with_context(|| path.display().to_string());
        }
        let endpoint =
            Endpoint::new(self.upstream.as_deref().unwrap_or_default()).context("--upstream")?;
        let endpoint = match self.api_key_env.as_deref() {
            None => endpoint.callers_key(),
            name => endpoint.key_from_env(name, &settings::variable).context("--api-key-env")?,
        };
        let channel = Channel::new(UPSTREAM, self.auth.into_iter().fold(endpoint, Endpoint::auth));
        Ok(Setup::new(Router::builder().channel(self.limit(channel), client.clone())))
    }

    /// Applies the flags that outrank a settings file.
    pub fn complete(&self, mut setup: Setup) -> anyhow::Result<Setup> {
        if let Some(places) = self.max_waiting {
            setup.router = setup.router.max_waiting(places);
        }
        if let Some(deadline) = self.deadline {
            ensure!(!deadline.is_zero(), "--deadline must be more than zero");
            setup.router = setup.router.retry(|retry| retry.deadline(deadline));
        }
        if let Some(name) = &self.admin_key_env {
            let key = settings::variable(name)
                .map(|key| key.trim().to_owned())
                .filter(|key| key.len() >= 8);
            setup.admin_key = Some(
                key.context("--admin-key-env must name a variable with at least 8 characters")?,
            );
        }
        Ok(setup)
    }
}
