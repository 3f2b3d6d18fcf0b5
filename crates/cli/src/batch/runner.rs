//! Feeds lines through the preset, saves what comes back, and decides when to stop.

use std::cell::Cell;
use std::process::ExitCode;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::task::{JoinHandle, spawn_blocking};

use super::Arguments;
use super::call::{self, Finished};
use super::contact::Trouble;
use super::input::Input;
use super::output::{Output, Record, print};
use super::progress::Progress;
use super::upstream::Upstream;
use crate::interrupts::Interrupts;
use crate::text::{quoted, say};

/// Lines read ahead of those in flight, so that a model which waits seldom holds up another.
const READ_AHEAD: usize = 4_000;
const MOST_BYTES_HELD: usize = 32 << 20;
/// Some providers refuse a key with 403, which one line can also earn by itself.
const FORBIDDEN_IN_A_ROW: u32 = 5;
const TICK: Duration = Duration::from_millis(200);

const SOME_FAILED: u8 = 1;
const STOPPED: u8 = 3;
const INTERRUPTED: u8 = 130;

struct Run<'a> {
    upstream: &'a Upstream,
    output: Output,
    progress: Progress<'a>,
    patience: Duration,
    is_stopping: &'a Cell<bool>,
    /// The exit code and the reason, once the run is stopping.
    stop: Option<(u8, String)>,
    is_interrupted: bool,
    output_is_broken: bool,
    forbidden_in_a_row: u32,
    syncing: Option<JoinHandle<std::io::Result<()>>>,
}

pub async fn run(
    arguments: &Arguments,
    upstream: &Upstream,
    input: Input,
    (output, name): (Output, &str),
) -> anyhow::Result<ExitCode> {
    let is_stopping = Cell::new(false);
    let mut run = Run {
        upstream,
        output,
        progress: Progress::new(input.len(), input.answered(), upstream),
        patience: arguments.patience,
        is_stopping: &is_stopping,
        stop: None,
        is_interrupted: false,
        output_is_broken: false,
        forbidden_in_a_row: 0,
        syncing: None,
    };

    let (mut interrupts, mut ticks) = (Interrupts::listen()?, tokio::time::interval(TICK));
    let (mut lines, mut calls, mut bytes_held) =
        (input.unanswered().fuse(), FuturesUnordered::new(), 0);
    let most_calls =
        usize::from(arguments.concurrency.unwrap_or(1_000)) * upstream.gates.len() + READ_AHEAD;
    loop {
        while run.stop.is_none() && calls.len() < most_calls && bytes_held < MOST_BYTES_HELD {
            match lines.next() {
                Some(Ok(line)) => {
                    let size = line.body.len();
                    bytes_held += size;
                    calls.push(call::make(upstream, line, &is_stopping).map(move |it| (it, size)));
                }
                Some(Err(error)) => run.stop(STOPPED, format!("{error:#}")),
                None => break,
            }
        }
        // What is left once nothing is in flight is only waiting to be tried again.
        if calls.is_empty() || (run.stop.is_some() && upstream.in_flight() == 0) {
            break;
        }
        tokio::select! {
            Some((finished, size)) = calls.next() => {
                bytes_held -= size;
                run.handle(finished);
            }
            _ = ticks.tick() => run.tick(),
            () = interrupts.next() => if run.interrupt() { break },
        }
    }
    while let Some(Some((finished, _))) = calls.next().now_or_never() {
        run.handle(finished);
    }
    Ok(run.finish(name))
}

impl Run<'_> {
    fn stop(&mut self, code: u8, reason: String) {
        self.upstream.close();
        let in_flight = self.upstream.in_flight();
        if !self.is_stopping.replace(true) && in_flight > 0 && code == STOPPED {
            self.progress
                .note(&format!("stopping once {in_flight} calls in flight have ended: {reason}"));
        }
        self.stop.get_or_insert((code, reason));
    }

    /// Returns whether to leave at once.
    fn interrupt(&mut self) -> bool {
        let is_second = std::mem::replace(&mut self.is_interrupted, true);
        self.stop(INTERRUPTED, "interrupted".to_owned());
        let in_flight = self.upstream.in_flight();
        if !is_second && in_flight > 0 {
            self.progress.note(&format!(
                "waiting for {in_flight} calls in flight; press Ctrl-C again to abandon them"
            ));
        }
        is_second
    }

    fn handle(&mut self, finished: Finished) {
        match finished {
            Finished::Recorded(record) => self.save(&record),
            Finished::Stop(reason) => self.stop(STOPPED, reason),
            Finished::Unsent => {}
        }
    }

    fn save(&mut self, record: &Record) {
        let is_simulated = record.simulated.is_some();
        if record.error.is_none()
            && *self.output.is_simulated.get_or_insert(is_simulated) != is_simulated
        {
            self.output_is_broken = true;
            self.stop(
                STOPPED,
                "the output would mix simulated answers with real ones; choose another file"
                    .to_owned(),
            );
        }
        if !self.output_is_broken {
            match self.output.append(record) {
                Ok(()) => self.progress.count(record),
                Err(error) => self.cannot_write(&error),
            }
        }
        if self.output_is_broken
            && let Err(error) = self.output.rescue(record)
        {
            let fate = match print(record) {
                Ok(()) => "is on standard output",
                Err(_) => "is lost",
            };
            let id = quoted(&record.custom_id);
            self.progress.note(&format!("the answer to \"{id}\" {fate}: {error}"));
        }

        let forbidden = record.error.as_ref().filter(|_| {
            !record.was_passed_over
                && record.response.as_ref().is_some_and(|response| response.status_code == 403)
        });
        self.forbidden_in_a_row = if forbidden.is_some() { self.forbidden_in_a_row + 1 } else { 0 };
        // Once the key has worked, a run of 403s may be only one model that it may not use.
        let enough = if self.progress.succeeded() == 0 {
            FORBIDDEN_IN_A_ROW
        } else {
            4 * FORBIDDEN_IN_A_ROW
        };
        if let Some(problem) = forbidden.filter(|_| self.forbidden_in_a_row >= enough) {
            self.stop(
                STOPPED,
                format!(
                    "the provider refused the API key for {enough} calls in a row ({})",
                    problem.message
                ),
            );
        }
    }

    fn cannot_write(&mut self, error: &std::io::Error) {
        self.output_is_broken = true;
        self.stop(STOPPED, format!("cannot write the output: {error}"));
    }

    fn tick(&mut self) {
        self.progress.show();
        if self.syncing.as_ref().is_none_or(JoinHandle::is_finished) {
            let previous = self.syncing.replace(spawn_blocking(self.output.sync()));
            if let Some(Ok(Err(error))) = previous.and_then(FutureExt::now_or_never) {
                self.cannot_write(&error);
            }
        }

        let trouble = self.upstream.contact.lock().trouble(self.patience);
        match trouble {
            Some(Trouble::TooLong(reason)) => self.stop(STOPPED, reason),
            Some(Trouble::Waiting(news)) => self.progress.note(&news),
            None => {}
        }
    }

    fn finish(mut self, output: &str) -> ExitCode {
        if let Err(error) = self.output.sync()() {
            self.cannot_write(&error);
        }
        self.progress.summarise();
        if self.output.is_simulated == Some(true) {
            say(format_args!("the answers in {output} are simulated"));
        }
        if let Some(path) = self.output.rescue_path() {
            say(format_args!("answers that could not go in {output} are in {}", path.display()));
        }
        if let Some((code, reason)) = self.stop {
            say(format_args!("stopped: {reason}\nrun the same command again to go on"));
            return code.into();
        }
        if self.progress.failed() > 0 { SOME_FAILED.into() } else { ExitCode::SUCCESS }
    }
}
