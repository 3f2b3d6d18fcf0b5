//! `leeway batch`.

mod call;
mod contact;
mod dry_run;
mod input;
mod output;
mod progress;
mod resume;
mod runner;
mod upstream;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use clap::{ArgGroup, Args, value_parser};
use tower_leeway::llm::Money;
use tower_leeway::router::Auth;

use self::input::{Input, Line};
use self::upstream::Upstream;
use crate::stores::{FleetFlags, Namespace, Rates};
use crate::text::{self, say};

const AFTER_HELP: &str = "\
Run the same command again to resume: only lines with no successful answer are sent.

Examples:
  leeway batch requests.jsonl --simulate --output simulated.jsonl
  leeway batch requests.jsonl --url https://api.openai.com --output answers.jsonl
  leeway batch requests.jsonl --url http://localhost:8000/v1 --api-key-env MY_KEY --output answers.jsonl
  leeway batch requests.jsonl --config leeway.toml --max-spend 25 --output answers.jsonl

Exit codes:
  0    every line has a successful answer
  1    every line was tried, and some failed
  2    bad arguments or files; nothing was sent
  3    stopped early: a spent account, a refused key, a spend cap, a long outage or a full disk
  130  interrupted";

#[derive(Args)]
#[command(group = ArgGroup::new("provider").required(true), after_help = AFTER_HELP)]
pub struct Arguments {
    /// A file with one call on each line: custom_id, method, url and body
    input: PathBuf,
    /// Where answers go, one on each line
    #[arg(long, short, value_name = "FILE", required_unless_present = "dry_run")]
    output: Option<PathBuf>,
    /// The provider's address, with or without /v1
    #[arg(long, value_name = "BASE", group = "provider")]
    url: Option<String>,
    /// Use a built-in simulated provider, which costs nothing
    #[arg(long, group = "provider")]
    simulate: bool,
    /// A settings file, whose channels share the calls
    #[arg(long, value_name = "FILE", group = "provider", conflicts_with_all = ["api_key_env", "auth", "header", "concurrency"])]
    config: Option<PathBuf>,
    /// Stop before this run could spend more, by the prices in the settings
    #[arg(long, value_name = "AMOUNT", conflicts_with_all = ["url", "simulate"])]
    max_spend: Option<Money>,
    /// Estimate the whole file's tokens, cost and time, and send nothing
    #[arg(long)]
    dry_run: bool,
    /// The variable that holds the API key [default: the provider's usual one, if BASE is its host]
    #[arg(long, value_name = "NAME", conflicts_with = "simulate")]
    api_key_env: Option<String>,
    /// The header that carries the key: bearer, x-api-key, api-key or x-goog-api-key [default: by the host and the path]
    #[arg(long, value_name = "KIND", conflicts_with = "simulate")]
    auth: Option<Auth>,
    /// A header to add to every call; may be repeated
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The most calls in flight [default: 1000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    concurrency: Option<u16>,
    #[command(flatten)]
    rates: Rates,
    #[command(flatten)]
    fleet: FleetFlags,
    #[command(flatten)]
    namespace: Namespace,
    /// How long one call may be silent
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = text::duration)]
    timeout: Duration,
    /// Stop when calls have only failed for this long
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = text::duration)]
    patience: Duration,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    ensure!(!arguments.timeout.is_zero(), "--timeout must be more than zero");
    let fleet =
        if arguments.dry_run { None } else { arguments.fleet.join(&arguments.namespace).await? };
    let ended = send(&arguments, Upstream::new(&arguments, fleet.as_ref())?).await;
    if let Some(fleet) = fleet {
        fleet.leave().await;
    }
    ended
}

async fn send(arguments: &Arguments, upstream: Upstream) -> anyhow::Result<ExitCode> {
    let is_routable = |line: &Line| {
        let Some(router) = &upstream.router else { return Ok(()) };
        let quotes = router.quote(&line.request()?)?;
        let is_priced = quotes.iter().any(|quote| quote.price.is_some());
        ensure!(
            is_priced || arguments.max_spend.is_none(),
            "--max-spend needs a price for its model"
        );
        Ok(())
    };
    let mut input = Input::check(&arguments.input, &is_routable)?;
    let Some(path) = arguments.output.as_ref().filter(|_| !arguments.dry_run) else {
        return dry_run::run(input, &upstream).map(|()| ExitCode::SUCCESS);
    };

    anyhow::ensure!(path != "-", "the output must be a file, since a run is resumed from it");
    let (output, name) = (resume::open(path, &mut input, &upstream)?, path.display().to_string());
    let (answered, total) = (input.answered(), input.len());
    let kind = if output.is_simulated == Some(true) { "a simulated" } else { "an" };
    if answered == total {
        say(format_args!(
            "nothing to send: {name} has {kind} answer for each of the {total} lines"
        ));
        return Ok(ExitCode::SUCCESS);
    }
    if answered > 0 {
        say(format_args!("resuming: {answered} of {total} lines have {kind} answer already"));
    }
    runner::run(arguments, &upstream, input, (output, &name)).await
}
