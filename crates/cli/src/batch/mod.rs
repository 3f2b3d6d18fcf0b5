//! `leeway batch`.

mod call;
mod endpoint;
mod input;
mod output;
mod progress;
mod resume;
mod runner;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::{ArgGroup, Args, value_parser};
use tower_leeway_sim::Scenario;

use self::endpoint::{Auth, Endpoint};
use self::input::Input;
use self::runner::Job;
use crate::text::{self, say};

const AFTER_HELP: &str = "\
Run the same command again to resume: only lines with no successful answer are sent.

Examples:
  leeway batch requests.jsonl --simulate --output simulated.jsonl
  leeway batch requests.jsonl --url https://api.openai.com --output answers.jsonl
  leeway batch requests.jsonl --url http://localhost:8000/v1 --api-key-env MY_KEY --output answers.jsonl

Exit codes:
  0    every line has a successful answer
  1    every line was tried, and some failed
  2    bad arguments or files; nothing was sent
  3    stopped early: a spent account, a refused key, a long outage or a full disk
  130  interrupted";

#[derive(Args)]
#[command(group = ArgGroup::new("provider").required(true), after_help = AFTER_HELP)]
pub struct Arguments {
    /// A file with one call on each line: custom_id, method, url and body
    input: PathBuf,
    /// Where answers go, one on each line
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// The provider's address, with or without /v1
    #[arg(long, value_name = "BASE", group = "provider")]
    url: Option<String>,
    /// Use a built-in simulated provider, which costs nothing
    #[arg(long, group = "provider")]
    simulate: bool,
    /// The variable that holds the API key [default: the provider's usual one, if BASE is its host]
    #[arg(long, value_name = "NAME", conflicts_with = "simulate")]
    api_key_env: Option<String>,
    /// The header that carries the key [default: by the host and the path]
    #[arg(long, value_enum, conflicts_with = "simulate")]
    auth: Option<Auth>,
    /// A header to add to every call; may be repeated
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The most calls in flight
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = value_parser!(u16).range(1..))]
    concurrency: u16,
    /// How long one call may be silent
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = text::duration)]
    timeout: Duration,
    /// Stop when calls have only failed for this long
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = text::duration)]
    patience: Duration,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(!arguments.timeout.is_zero(), "--timeout must be more than zero");
    let endpoint = Endpoint::new(&arguments)?;
    let mut input = Input::check(&arguments.input)?;
    let (output, answered) = resume::open(&arguments.output, &mut input, &endpoint)?;
    let total = input.len();
    if answered == total {
        say(format_args!(
            "nothing to send: {} has an answer for each of the {total} lines",
            arguments.output.display()
        ));
        return Ok(ExitCode::SUCCESS);
    }
    if answered > 0 {
        say(format_args!("resuming: {answered} of {total} lines have an answer already"));
    }

    let job = Job { arguments: &arguments, endpoint, output, total, answered };
    if !arguments.simulate {
        let client =
            tower_leeway::hyper::client().context("cannot load the system's TLS certificates")?;
        return job.run(input, client).await;
    }
    // Most of the quota is spent at the start, so that even a short file shows the pacing.
    let provider = Scenario::openai(3_000, 250_000).starting_with(0.1).start();
    let code = job.run(input, provider.clone()).await?;
    say(crate::simulate::describe(&provider.report()));
    Ok(code)
}
