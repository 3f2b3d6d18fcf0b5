//! `leeway jobs`.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::value::RawValue;
use tower_leeway::jobs::{DeadLetter, JobError, Queue};

use crate::serve;
use crate::stores::{Namespace, QueueFlags};
use crate::text::{quoted, say};

const AFTER_HELP: &str = "\
Examples:
  leeway jobs stats --jobs sqlite:jobs.db
  leeway jobs dead --jobs sqlite:jobs.db --kind errored
  leeway jobs resend --jobs sqlite:jobs.db --all
  leeway jobs work --jobs redis://127.0.0.1 --config leeway.toml --workers 200";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    queue: QueueFlags,
    #[command(flatten)]
    namespace: Namespace,
}

#[derive(Subcommand)]
enum Action {
    /// Prints the queue's counts as JSON, with dead letters grouped by kind of error
    Stats,
    /// Prints each dead letter as a line of JSON, with its payload and errors
    Dead {
        /// Only those whose last error is of this kind
        #[arg(long)]
        kind: Option<String>,
    },
    /// Queues dead letters again, with their attempts reset
    Resend(Selection),
    /// Deletes dead letters
    Purge(Selection),
    /// Runs jobs, and serves nothing
    Work(Box<serve::Engine>),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Selection {
    /// Ids, as `leeway jobs dead` prints them
    ids: Vec<String>,
    /// Those whose last error is of this kind
    #[arg(long)]
    kind: Option<String>,
    /// All of them
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    id: &'a str,
    priority: u8,
    attempts: u32,
    errors: &'a [JobError],
    payload: &'a RawValue,
}

pub async fn run(Arguments { action, queue, namespace }: Arguments) -> anyhow::Result<ExitCode> {
    // Only a worker may make a new queue; for the rest, a missing file is a slip.
    let path = queue.jobs.as_deref().and_then(|url| url.strip_prefix("sqlite:"));
    if let Some(path) = path.filter(|_| !matches!(action, Action::Work(_))) {
        ensure!(Path::new(path.trim_prefix("//")).exists(), "--jobs: there is no file {path}");
    }
    let queue = queue
        .open(&namespace)
        .await?
        .context("name the queue with --jobs, as in --jobs sqlite:jobs.db")?;
    match action {
        Action::Work(engine) => return serve::work(&engine, queue, &namespace).await,
        Action::Stats => {
            writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(&queue.stats().await?)?)?
        }
        Action::Dead { kind } => list(&queue, kind.as_deref()).await?,
        Action::Resend(chosen) => {
            return change(&queue, chosen, "sent again", async |id| queue.resend(id).await).await;
        }
        Action::Purge(chosen) => {
            return change(&queue, chosen, "purged", async |id| queue.purge(id).await).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn list(queue: &Queue, kind: Option<&str>) -> anyhow::Result<()> {
    let mut letters = queue.dead_letters(kind);
    while let page @ [_, ..] = &*letters.next_page().await? {
        for DeadLetter { job, errors, .. } in page {
            let line = Line {
                id: &job.id,
                priority: job.priority as u8 + 1,
                attempts: job.attempts,
                errors,
                payload: &job.payload,
            };
            // In JSON, a line break can only be space between values.
            let line = serde_json::to_string(&line)?.replace(['\n', '\r'], " ");
            match writeln!(std::io::stdout(), "{line}") {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(()),
                written => written?,
            }
        }
    }
    Ok(())
}

async fn change(
    queue: &Queue,
    Selection { mut ids, kind, .. }: Selection,
    done: &str,
    change: impl AsyncFn(&str) -> Result<bool, tower_leeway::jobs::QueueError>,
) -> anyhow::Result<ExitCode> {
    // Listed first, so that one which fails again meanwhile is not sent twice.
    if ids.is_empty() {
        let mut letters = queue.dead_letters(kind.as_deref());
        while let page @ [_, ..] = &*letters.next_page().await? {
            ids.extend(page.iter().map(|letter| letter.job.id.clone()));
        }
    }
    let mut missing = 0;
    for ids in ids.chunks(500) {
        let found = try_join_all(ids.iter().map(|id| change(id))).await?;
        for (id, _) in ids.iter().zip(found).filter(|(_, is_found)| !is_found) {
            say(format_args!("there is no dead letter \"{}\"", quoted(id)));
            missing += 1;
        }
    }
    writeln!(std::io::stdout(), "{} {done}", ids.len() - missing)?;
    Ok(if missing == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
