//! `leeway simulate`.

use std::io::Write;
use std::net::SocketAddr;
use std::ops::Range;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, ValueEnum, value_parser};
use tokio::net::TcpListener;
use tower_leeway_sim::{Counts, Limit, Report, Scenario, Style};

use crate::text::{self, brief, say};

#[derive(Args)]
#[command(after_help = "Example:\n  leeway simulate --rpm 600 --tpm 200000 --outage 10s..40s")]
pub struct Arguments {
    /// The address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8001", value_parser = text::address)]
    listen: SocketAddr,
    /// Whose habits to copy
    #[arg(long, value_enum, default_value = "openai")]
    provider: Provider,
    /// Requests a minute
    #[arg(long, value_name = "N", default_value_t = 3_000, value_parser = value_parser!(u64).range(1..))]
    rpm: u64,
    /// Tokens a minute (anthropic: input tokens, with a fifth as many for output; github: unused)
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
    tpm: u64,
    /// Also limit requests a second, in no header
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    hidden_rps: Option<u64>,
    /// The share of each limit that is left at the start
    #[arg(long, value_name = "0..1", default_value = "1", value_parser = share)]
    start: f64,
    /// The share of each refill that an unseen client takes
    #[arg(long, value_name = "0..1", default_value = "0", value_parser = share)]
    others: f64,
    /// The median latency
    #[arg(long, value_name = "TIME", default_value = "300ms", value_parser = text::duration)]
    latency: Duration,
    /// Answer 503 in this span after the first call, such as 10s..40s; may be repeated
    #[arg(long, value_name = "FROM..TO", value_parser = span)]
    outage: Vec<Range<Duration>>,
    /// Seeds all that is random
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Provider {
    /// Continuous refill, with exact headers
    Openai,
    /// Input and output apart, with rounded headers
    Anthropic,
    /// One-minute windows with an epoch reset, refusing with 403
    Github,
    /// No headers, only bare 429s
    Silent,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a number from 0 to 1")
}

fn span(text: &str) -> Result<Range<Duration>, String> {
    let (from, to) = text.split_once("..").ok_or("expected two times, such as 10s..40s")?;
    Some(text::duration(from)?..text::duration(to)?)
        .filter(|span| !span.is_empty())
        .ok_or("it must end after it starts".into())
}

impl Arguments {
    fn scenario(&self) -> Scenario {
        let minute = |counts, size| Limit::new(counts, size, Duration::from_secs(60));
        let requests = minute(Counts::Requests, self.rpm);
        let scenario = match self.provider {
            Provider::Openai => Scenario::openai(self.rpm, self.tpm),
            Provider::Anthropic => Scenario::anthropic(self.rpm, self.tpm, self.tpm / 5),
            Provider::Github => Scenario::new(Style::GitHub).limit(requests.fixed_window()),
            Provider::Silent => {
                Scenario::new(Style::Silent).limit(requests).limit(minute(Counts::Tokens, self.tpm))
            }
        };
        let hidden = self
            .hidden_rps
            .map(|rate| Limit::new(Counts::Requests, rate, Duration::from_secs(1)).hidden());
        let scenario = hidden.into_iter().fold(scenario, Scenario::limit);
        let scenario =
            self.outage.iter().fold(scenario, |scenario, span| scenario.outage(span.clone(), 503));
        let scenario = scenario.latency(self.latency).reordering(self.latency / 15);
        scenario.starting_with(self.start).shared_with_others(self.others).seed(self.seed)
    }
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let listener = TcpListener::bind(arguments.listen)
        .await
        .with_context(|| format!("cannot listen on {}", arguments.listen))?;
    let mut interrupts = crate::interrupts::Interrupts::listen()?;
    writeln!(std::io::stdout(), "simulated provider at http://{}", listener.local_addr()?)?;
    let provider = arguments.scenario().start();
    tokio::select! {
        never = provider.clone().serve(listener) => match never {},
        () = interrupts.next() => say(describe(&provider.report())),
    }
    Ok(ExitCode::SUCCESS)
}

pub fn describe(report: &Report) -> String {
    let Report { admitted, refused, failed, elapsed, ideal, .. } = *report;
    format!(
        "the simulated provider took {admitted} calls in {}, where its limits allow {}; it refused {refused} and failed {failed}",
        brief(elapsed),
        brief(ideal),
    )
}
