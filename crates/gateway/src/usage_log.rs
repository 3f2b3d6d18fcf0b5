//! One line of JSON for each call, written by a thread so that a slow disk holds up no call.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use http::StatusCode;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::sync::oneshot;
use tower_leeway::core::Reading;
use tower_leeway::router::Bill;

const MOST_UNWRITTEN: usize = 50_000;

#[derive(Default)]
pub(crate) struct Details {
    pub(crate) asked: Option<String>,
    pub(crate) reading: Reading<'static>,
    pub(crate) is_degraded: bool,
}

pub(crate) struct Entry<'a> {
    pub(crate) tenant: Option<&'a str>,
    pub(crate) details: &'a Details,
    pub(crate) status: Option<StatusCode>,
    pub(crate) latency: Duration,
    pub(crate) bill: &'a Bill,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    tenant: Option<&'a str>,
    channel: Option<&'a str>,
    model: Option<&'a str>,
    degraded: bool,
    status: Option<u16>,
    outcome: Option<&'static str>,
    tokens: Tokens,
    cost: Option<Box<RawValue>>,
    attempts: u64,
    wait_s: f64,
    latency_s: f64,
    budgets: Vec<Budget<'a>>,
}

#[derive(Serialize)]
struct Tokens {
    input: u64,
    cached: u64,
    output: u64,
}

#[derive(Serialize)]
struct Budget<'a> {
    name: &'a str,
    limit: Option<f64>,
    remaining: Option<f64>,
}

enum Message {
    Line(Vec<u8>),
    Flush(oneshot::Sender<()>),
}

pub(crate) struct UsageLog {
    sender: SyncSender<Message>,
    lost: Arc<AtomicU64>,
}

impl UsageLog {
    pub(crate) fn start(sink: Box<dyn Write + Send>) -> Self {
        let ((sender, receiver), lost) =
            (sync_channel(MOST_UNWRITTEN), Arc::<AtomicU64>::default());
        let counted = lost.clone();
        std::thread::spawn(move || drain(&receiver, sink, &counted));
        Self { sender, lost }
    }

    /// The lines that could not be written.
    pub(crate) fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    pub(crate) fn write(&self, entry: &Entry<'_>) {
        let (attempts, totals) = (entry.bill.attempts(), entry.bill.totals());
        let (last, usage) = (attempts.last(), totals.usage);
        let budgets = entry.details.reading.budgets().iter();
        let line = Line {
            time: format!("{:.3}", jiff::Timestamp::now()),
            tenant: entry.tenant,
            channel: last.map(|it| &*it.routed.channel),
            model: last.map_or(entry.details.asked.as_deref(), |it| it.routed.model.as_deref()),
            degraded: entry.details.is_degraded,
            status: entry.status.map(|status| status.as_u16()),
            outcome: last.and_then(|it| Some(it.verdict?.as_str())),
            tokens: Tokens { input: usage.input, cached: usage.cached_input, output: usage.output },
            cost: totals.cost.and_then(|cost| RawValue::from_string(cost.to_string()).ok()),
            attempts: totals.attempts,
            wait_s: totals.wait.as_secs_f64(),
            latency_s: entry.latency.as_secs_f64(),
            budgets: budgets
                .map(|it| Budget { name: &it.name, limit: it.limit, remaining: it.remaining })
                .collect(),
        };
        let sent = serde_json::to_vec(&line)
            .is_ok_and(|line| self.sender.try_send(Message::Line(line)).is_ok());
        self.lost.fetch_add(u64::from(!sent), Relaxed);
    }

    /// Waits until all lines so far have been written.
    pub(crate) async fn flush(&self) {
        let (sender, (done, flushed)) = (self.sender.clone(), oneshot::channel());
        std::thread::spawn(move || sender.send(Message::Flush(done)));
        // An error means that the writer is gone, and there is nothing to wait for.
        let _ = flushed.await;
    }
}

fn drain(receiver: &Receiver<Message>, mut sink: Box<dyn Write + Send>, lost: &AtomicU64) {
    while let Ok(first) = receiver.recv() {
        let (mut text, mut lines, mut waiting) = (Vec::new(), 0, Vec::new());
        for message in [first].into_iter().chain(receiver.try_iter().take(1_000)) {
            match message {
                Message::Line(line) => {
                    text.extend(line.into_iter().chain(*b"\n"));
                    lines += 1;
                }
                Message::Flush(done) => waiting.push(done),
            }
        }
        if let Err(error) = sink.write_all(&text).and_then(|()| sink.flush())
            && lost.fetch_add(lines, Relaxed) == 0
        {
            tracing::error!(target: "leeway", %error, "cannot write the usage log");
        }
        drop(waiting);
    }
}
