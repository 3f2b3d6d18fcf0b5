//! The `leeway` command.

mod batch;
mod inspect;
mod interrupts;
mod settings;
mod simulate;
mod text;

use std::process::ExitCode;

use clap::Parser;

/// Calls rate-limited APIs at their full quota, with no limits configured.
#[derive(Parser)]
#[command(name = "leeway", version)]
enum Command {
    /// Sends a file of calls in OpenAI's Batch format, and saves the answers
    Batch(batch::Arguments),
    /// Explains what a raw HTTP response on standard input says about limits
    Inspect(inspect::Arguments),
    /// Serves a simulated provider with real quotas
    Simulate(simulate::Arguments),
}

/// The exit code for bad arguments or files, which is also clap's.
const UNUSABLE: u8 = 2;

#[tokio::main]
async fn main() -> ExitCode {
    // Each call in flight is a socket. If the limit stays low, connecting fails and is retried.
    let _ = rlimit::increase_nofile_limit(1 << 16);
    let result = match Command::parse() {
        Command::Batch(arguments) => batch::run(arguments).await,
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Simulate(arguments) => simulate::run(arguments).await,
    };
    result.unwrap_or_else(|error| {
        text::say(format_args!("error: {error:#}"));
        ExitCode::from(UNUSABLE)
    })
}
