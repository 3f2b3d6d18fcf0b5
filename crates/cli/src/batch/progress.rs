//! What the user sees during a run and after it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tower_leeway::header_budget::HeaderBudgetHandle;
use tower_leeway::llm::Money;
use tower_leeway::router::{ChannelState, Totals};

use super::output::Record;
use super::upstream::Upstream;
use crate::text::{brief, quoted, say};

/// Where there is no terminal, a line is printed this often.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// The rate is measured over this long.
const RATE_WINDOW: Duration = Duration::from_secs(20);

pub struct Progress<'a> {
    bar: ProgressBar,
    upstream: &'a Upstream,
    total: u64,
    answered_before: u64,
    succeeded: u64,
    failed: BTreeMap<String, u64>,
    started: Instant,
    last_line: Instant,
    recent: VecDeque<(Instant, u64)>,
}

impl<'a> Progress<'a> {
    pub fn new(total: u64, answered_before: u64, upstream: &'a Upstream) -> Self {
        let style = ProgressStyle::with_template("{bar:16} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let (bar, started) = (ProgressBar::new(total).with_style(style), Instant::now());
        let (failed, recent) = (BTreeMap::new(), VecDeque::from([(started, answered_before)]));
        Self {
            bar,
            upstream,
            total,
            answered_before,
            succeeded: 0,
            failed,
            started,
            last_line: started,
            recent,
        }
    }

    pub fn count(&mut self, record: &Record) {
        let Some(problem) = &record.error else {
            self.succeeded += 1;
            return;
        };
        let kind = record
            .response
            .as_ref()
            .map_or(problem.code.to_owned(), |response| format!("status {}", response.status_code));
        *self.failed.entry(kind).or_default() += 1;
    }

    pub fn succeeded(&self) -> u64 {
        self.succeeded
    }

    pub fn failed(&self) -> u64 {
        self.failed.values().sum()
    }

    fn done(&self) -> u64 {
        self.answered_before + self.succeeded + self.failed()
    }

    pub fn note(&self, line: &str) {
        self.bar.suspend(|| say(line));
    }

    pub fn show(&mut self) {
        let (now, done) = (Instant::now(), self.done());
        self.recent.push_back((now, done));
        while self.recent.pop_front_if(|(time, _)| now - *time > RATE_WINDOW).is_some() {}
        if self.bar.is_hidden() && now - self.last_line < LINE_INTERVAL {
            return;
        }

        let (since, done_then) = self.recent.front().copied().unwrap_or((now, done));
        let rate = (done - done_then) as f64 / (now - since).as_secs_f64().max(1e-3);
        let left = Duration::try_from_secs_f64((self.total - done) as f64 / rate)
            .map_or("?".to_owned(), brief);
        let throttled = self.upstream.stats.snapshot().throttled;
        let line = format!(
            "{done}/{} done, {rate:.1}/s, {}, 429s: {throttled}, {left} left",
            self.total,
            self.budget_left()
        );
        if self.bar.is_hidden() {
            self.last_line = now;
            say(line);
        } else {
            self.bar.set_position(done);
            self.bar.set_message(line);
        }
    }

    /// The budget that is nearest to spent.
    fn budget_left(&self) -> String {
        let learned = self
            .upstream
            .gates
            .iter()
            .flat_map(|gate| HeaderBudgetHandle::from(gate.clone()).learned());
        let budgets = learned.flat_map(|(_, learned)| learned.budgets);
        let shares = budgets.map(|budget| (budget.level / budget.limit, budget.name));
        let tightest = shares.min_by(|a, b| a.0.total_cmp(&b.0));
        tightest.map_or("budget unknown".to_owned(), |(share, name)| {
            format!("{} budget {:.0}%", quoted(&name), share * 100.0)
        })
    }

    pub fn summarise(&self) {
        self.bar.finish_and_clear();
        let (stats, elapsed, unsent) =
            (self.upstream.stats.snapshot(), self.started.elapsed(), self.total - self.done());
        let rate = self.succeeded as f64 / elapsed.as_secs_f64();
        say(format_args!(
            "{} succeeded, {} failed, {unsent} not done, in {} ({rate:.1}/s)",
            self.succeeded,
            self.failed(),
            brief(elapsed)
        ));
        // A router admits, and then does not send, a call that a spend cap holds back.
        let sent = self.upstream.router.as_ref().map_or(stats.admitted, |router| {
            router.channels().iter().map(|channel| channel.totals.attempts).sum()
        });
        say(format_args!(
            "calls: {sent} sent, {} retries, 429s: {}",
            stats.retried, stats.throttled
        ));
        if stats.succeeded > 0 {
            let [p50, p95, p99] =
                [stats.latency.p50, stats.latency.p95, stats.latency.p99].map(brief);
            say(format_args!("latency: p50 {p50}, p95 {p95}, p99 {p99}"));
            say(format_args!(
                "tokens: {} in ({} cached), {} out",
                stats.usage.input, stats.usage.cached_input, stats.usage.output
            ));
        }
        if let Some(router) = &self.upstream.router {
            for ChannelState { name, totals, .. } in router.channels() {
                let Totals { attempts, succeeded, usage, .. } = totals;
                let cost = totals.cost.map_or_default(|cost| format!(", cost {cost}"));
                say(format_args!(
                    "channel {name}: {attempts} calls, {succeeded} succeeded, tokens {} in, {} out{cost}",
                    usage.input, usage.output
                ));
            }
            if router.spent() > Money::ZERO {
                say(format_args!("cost: {}", router.spent()));
            }
        }
        if let Some(simulator) = &self.upstream.simulator {
            say(crate::simulate::describe(&simulator.report()));
        }
        if !self.failed.is_empty() {
            let kinds: Vec<_> =
                self.failed.iter().map(|(kind, count)| format!("{count} with {kind}")).collect();
            say(format_args!("failed: {}; see `error` in the output", kinds.join(", ")));
        }
    }
}
