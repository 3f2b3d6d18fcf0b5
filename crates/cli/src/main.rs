//! The `leeway` command.

mod batch;
mod inspect;
mod interrupts;
mod jobs;
mod serve;
mod settings;
mod simulate;
mod stores;
mod text;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

const AFTER_HELP: &str = "\
Examples:
  leeway batch requests.jsonl --url https://api.openai.com --output answers.jsonl
  leeway serve --upstream https://api.openai.com
  source <(leeway completions bash)

Exit codes:
  0    done
  1    some lines failed (batch), or an id was not found (jobs)
  2    bad arguments or files, or a store that cannot be used
  3    a batch stopped early
  130  interrupted";

/// Calls rate-limited APIs at their full quota, with no limits configured.
#[derive(Parser)]
#[command(name = "leeway", version, after_help = AFTER_HELP)]
enum Command {
    /// Sends a file of calls in OpenAI's Batch format, and saves the answers
    Batch(Box<batch::Arguments>),
    /// Runs a gateway that any SDK can point at
    Serve(Box<serve::Arguments>),
    /// Looks after a job queue, or works on it
    Jobs(jobs::Arguments),
    /// Checks a settings file
    Check(serve::CheckArguments),
    /// Explains what a raw HTTP response on standard input says about limits
    Inspect(inspect::Arguments),
    /// Serves a simulated provider with real quotas
    Simulate(simulate::Arguments),
    /// Prints the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

/// The exit code for bad arguments or files, which is also clap's.
const UNUSABLE: u8 = 2;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // Each call in flight is a socket. If the limit stays low, connecting fails and is retried.
    let _ = rlimit::increase_nofile_limit(1 << 16);
    let (command, has_one_core) =
        (Command::parse(), std::thread::available_parallelism().is_ok_and(|it| it.get() == 1));
    let mut runtime =
        if has_one_core { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let result =
        runtime.enable_all().build().map_err(Into::into).and_then(|it| it.block_on(run(command)));
    result.unwrap_or_else(|error| {
        text::say(format_args!("error: {error:#}"));
        ExitCode::from(UNUSABLE)
    })
}

async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Batch(arguments) => batch::run(*arguments).await,
        Command::Serve(arguments) => {
            log_warnings();
            serve::run(*arguments).await
        }
        Command::Jobs(arguments) => {
            log_warnings();
            jobs::run(arguments).await
        }
        Command::Check(arguments) => serve::check(arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "leeway", &mut script);
            std::io::Write::write_all(&mut std::io::stdout(), &script)
                .map(|()| ExitCode::SUCCESS)
                .map_err(Into::into)
        }
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Simulate(arguments) => simulate::run(arguments).await,
    }
}

/// `LEEWAY_LOG=leeway=debug` shows every wait, retry and reading.
fn log_warnings() {
    let filter = EnvFilter::try_from_env("LEEWAY_LOG").unwrap_or_else(|_| "leeway=warn".into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    log.with_writer(std::io::stderr).log_internal_errors(false).init();
}
