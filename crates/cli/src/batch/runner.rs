//! Feeds lines through the preset, saves what comes back, and decides when to stop.

use std::cell::Cell;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::{Request, Response};
use http_body_util::Full;
use parking_lot::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};
use tower::{Layer, Service, ServiceExt};
use tower_leeway::{BoxError, Breaker, Leeway, Stats};

use super::Arguments;
use super::call::{self, Finished};
use super::endpoint::Endpoint;
use super::input::Input;
use super::output::{Output, Record};
use super::progress::Progress;
use crate::interrupts::Interrupts;
use crate::text::{brief, quoted, say};

/// A provider that wants a longer wait than this ends the run, which can be resumed later.
pub const LONGEST_WAIT: Duration = Duration::from_secs(3_660);
/// An address that has never answered is more likely wrong than down.
const FIRST_CONTACT: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 5;
/// Lines read ahead of those in flight, so that the line is never empty when there is room.
const READ_AHEAD: usize = 256;
const MOST_BYTES_HELD: usize = 64 << 20;
/// Some providers refuse a key with 403, which one line can also earn by itself.
const FORBIDDEN_IN_A_ROW: u32 = 5;
const TICK: Duration = Duration::from_millis(200);

const SOME_FAILED: u8 = 1;
const STOPPED: u8 = 3;
const INTERRUPTED: u8 = 130;

pub struct Job<'a> {
    pub arguments: &'a Arguments,
    pub endpoint: Endpoint,
    pub output: Output,
    pub total: u64,
    pub answered: u64,
}

/// How the attempts are going, which the results of finished lines do not show.
#[derive(Default)]
struct Contact {
    has_answered: bool,
    /// Since when attempts have only failed, and how the last did.
    trouble: Option<(Instant, String)>,
    is_reported: bool,
}

impl Contact {
    fn observe<B>(&mut self, result: &Result<Response<B>, BoxError>) {
        self.has_answered |= result.is_ok();
        let what = match result {
            Ok(response) if response.status().is_server_error() || response.status() == 429 => {
                format!("status {}", response.status())
            }
            Ok(_) => return (self.trouble, self.is_reported) = (None, false),
            Err(error) => call::explain(&**error),
        };
        self.trouble =
            Some((self.trouble.take().map_or_else(Instant::now, |(since, _)| since), what));
    }
}

struct Run<'a> {
    leeway: Leeway,
    output: Output,
    progress: Progress,
    patience: Duration,
    contact: Arc<Mutex<Contact>>,
    is_stopping: &'a Cell<bool>,
    /// The exit code and the reason, once the run is stopping.
    stop: Option<(u8, String)>,
    output_is_broken: bool,
    forbidden_in_a_row: u32,
    syncing: Option<JoinHandle<std::io::Result<()>>>,
}

impl Job<'_> {
    pub async fn run<S, B>(self, input: Input, client: S) -> anyhow::Result<ExitCode>
    where
        S: Service<Request<Full<Bytes>>, Response = Response<B>, Error: Into<BoxError>> + Clone,
        B: http_body::Body<Error: Into<BoxError>>,
    {
        let Self { arguments, endpoint, output, total, answered } = self;
        let (stats, contact) = (Stats::default(), Arc::<Mutex<Contact>>::default());
        let leeway = preset(arguments, stats.clone())?;
        let client = client.map_err(Into::into).map_result(|result| {
            contact.lock().observe(&result);
            result
        });
        let service = leeway.layer(client);
        let (progress, is_stopping) =
            (Progress::new(total, answered, stats, leeway.budgets()), Cell::new(false));
        let mut run = Run {
            leeway,
            output,
            progress,
            patience: arguments.patience,
            contact: contact.clone(),
            is_stopping: &is_stopping,
            stop: None,
            output_is_broken: false,
            forbidden_in_a_row: 0,
            syncing: None,
        };

        let (mut interrupts, mut ticks) = (Interrupts::listen()?, tokio::time::interval(TICK));
        let (mut lines, mut calls, mut bytes_held) =
            (input.unanswered().fuse(), FuturesUnordered::new(), 0);
        loop {
            while run.stop.is_none()
                && calls.len() < usize::from(arguments.concurrency) + READ_AHEAD
                && bytes_held < MOST_BYTES_HELD
            {
                match lines.next() {
                    Some(Ok(line)) => {
                        let size = line.body.len();
                        bytes_held += size;
                        calls.push(
                            call::make(service.clone(), &endpoint, line, || is_stopping.get())
                                .map(move |finished| (finished, size)),
                        );
                    }
                    Some(Err(error)) => run.stop(STOPPED, format!("{error:#}")),
                    None => break,
                }
            }
            // What is left once nothing is in flight is only waiting to be tried again.
            if calls.is_empty() || (run.stop.is_some() && run.leeway.gate().state().in_flight == 0)
            {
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
        Ok(run.finish(&arguments.output.display().to_string()))
    }
}

fn preset(arguments: &Arguments, stats: Stats) -> anyhow::Result<Leeway> {
    let timeout = arguments.timeout;
    let builder = Leeway::llm()
        .concurrency(usize::from(arguments.concurrency))
        .breaker(
            Breaker::default().open_for(Duration::from_secs(1)).growing_to(Duration::from_secs(8)),
        )
        .retry(|retry| retry.wait_out_outages().attempts(ATTEMPTS).longest_wait(LONGEST_WAIT))
        .retry(|retry| retry.attempt_timeout(timeout).body_timeout(timeout));
    Ok(builder.listener(stats).build()?)
}

impl Run<'_> {
    fn stop(&mut self, code: u8, reason: String) {
        self.leeway.gate().close();
        self.is_stopping.set(true);
        self.stop.get_or_insert((code, reason));
    }

    /// Returns whether to leave at once.
    fn interrupt(&mut self) -> bool {
        let is_second = self.stop.is_some();
        self.stop(INTERRUPTED, "interrupted".to_owned());
        let in_flight = self.leeway.gate().state().in_flight;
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
            self.progress
                .note(&format!("the answer to \"{}\" is lost: {error}", quoted(&record.custom_id)));
        }

        let forbidden = record.error.as_ref().filter(|_| {
            record.response.as_ref().is_some_and(|response| response.status_code == 403)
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

        let contact = self.contact.clone();
        let Contact { has_answered, trouble: Some((since, what)), is_reported } =
            &mut *contact.lock()
        else {
            return;
        };
        let patience = if *has_answered { self.patience } else { self.patience.min(FIRST_CONTACT) };
        if since.elapsed() >= patience {
            self.stop(
                STOPPED,
                format!("calls have only failed for {} ({})", brief(patience), quoted(what)),
            );
        } else if since.elapsed() >= Duration::from_secs(1) && !std::mem::replace(is_reported, true)
        {
            self.progress.note(&format!(
                "waiting for the provider, up to {} ({})",
                brief(patience),
                quoted(what)
            ));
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
