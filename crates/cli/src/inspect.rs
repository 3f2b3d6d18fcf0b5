//! `leeway inspect`.

use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use clap::Args;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::{Value, json};
use tower_leeway::core::Budget;
use tower_leeway::http::decode_start;
use tower_leeway::signals::{Answer, Signals};
use tower_leeway::{Failure, Verdict};

use crate::text::{self, brief, quoted};

/// What follows this much is not read. Error bodies are a few hundred bytes.
const MOST_BYTES: usize = 16 << 20;
const MOST_HEADERS: usize = 1_000;

#[derive(Args)]
#[command(after_help = "Example:\n  curl -si https://api.github.com/zen | leeway inspect")]
pub struct Arguments {
    /// Print one line of JSON: budgets, retry_after_s and retryable
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    ensure!(
        !io::stdin().is_terminal(),
        "give it a response on standard input, as in `curl -si URL | leeway inspect`"
    );
    let mut input = Vec::new();
    text::decoded(io::stdin())
        .take(MOST_BYTES as u64)
        .read_to_end(&mut input)
        .context("cannot read standard input")?;
    let (status, headers, body) = last_response(&input)?;
    // curl leaves the header in place whether or not it has decoded the body.
    let decoded = decode_start(&headers, body, MOST_BYTES);
    let body = if decoded.is_empty() || body.trim_ascii_start().starts_with(b"{\"") {
        body
    } else {
        &decoded
    };
    let signals = Signals::read(Answer::new(status, &headers, body));
    let report =
        if arguments.json { to_json(&signals).to_string() } else { explain(status, &signals) };
    writeln!(io::stdout(), "{report}")?;
    Ok(ExitCode::SUCCESS)
}

/// curl prints every head that it gets: a proxy's, `100 Continue`, and each redirect's.
///
/// This is a transcript and not the wire: versions such as `HTTP/2` and a missing last blank line
/// are normal, and one bad header must not void the rest, so an HTTP parser would not do.
fn last_response(input: &[u8]) -> anyhow::Result<(StatusCode, HeaderMap, &[u8])> {
    let mut rest = input.trim_ascii_start();
    ensure!(
        !rest.is_empty(),
        "standard input is empty; expected a response as `curl -i` prints it"
    );
    loop {
        let Some(status) = status_of(next_line(&mut rest)) else {
            bail!("line 1 is not a status line such as `HTTP/2 429`; did you give curl `-i`?");
        };
        let mut headers = HeaderMap::new();
        loop {
            let line = next_line(&mut rest);
            if line.is_empty() {
                break;
            }
            ensure!(
                headers.len() < MOST_HEADERS,
                "the response has more than {MOST_HEADERS} headers"
            );
            if let Some((name, value)) = header_of(line) {
                headers.append(name, value);
            }
        }
        if status_of(next_line(&mut rest.trim_ascii_start())).is_none() {
            return Ok((status, headers, rest));
        }
        rest = rest.trim_ascii_start();
    }
}

fn next_line<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let end = rest.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
    let (line, after) = rest.split_at(end.unwrap_or(rest.len()));
    *rest = after.strip_prefix(b"\r\n").or(after.get(1..)).unwrap_or_default();
    line.trim_ascii()
}

fn status_of(line: &[u8]) -> Option<StatusCode> {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.next()?.get(..5).filter(|start| start.eq_ignore_ascii_case(b"HTTP/"))?;
    StatusCode::from_bytes(words.next()?).ok()
}

fn header_of(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
    Some((
        HeaderName::from_bytes(name.trim_ascii()).ok()?,
        HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?,
    ))
}

/// A whole number is printed as one.
fn number(value: Option<f64>) -> Value {
    value.map_or(
        Value::Null,
        |value| if value.fract() == 0.0 { json!(value as u64) } else { json!(value) },
    )
}

fn to_json(signals: &Signals<'_>) -> Value {
    let budget = |budget: &Budget<'_>| {
        let reset = budget.reset.map(|reset| signals.reading.time_until(reset).as_secs_f64());
        json!({"name": budget.name, "limit": number(budget.limit), "remaining": number(budget.remaining), "reset_s": number(reset)})
    };
    json!({
        "budgets": signals.reading.budgets().iter().map(budget).collect::<Vec<_>>(),
        "retry_after_s": number(signals.outcome.wait.map(|wait| wait.as_secs_f64())),
        "retryable": signals.retryable,
    })
}

fn explain(status: StatusCode, signals: &Signals<'_>) -> String {
    let meaning = match signals.outcome.verdict {
        Verdict::Success => "a success",
        Verdict::KeyRefused => "the key was refused",
        Verdict::Throttled => "throttled",
        Verdict::QuotaSpent => "the account or its quota is spent",
        Verdict::TooLarge => "the call is larger than a limit",
        Verdict::Failed(Failure::NotSent | Failure::TurnedAway) => "turned away unprocessed",
        Verdict::Failed(Failure::Errored) => "the server failed",
        Verdict::Failed(Failure::MayHaveRun) => "no answer in time, and the call may have run",
        _ => "the request was at fault",
    };
    let mut lines = vec![format!("status {}: {meaning}", status.as_u16())];
    lines.extend(match signals.retryable {
        _ if signals.outcome.verdict == Verdict::Success => None,
        Some(true) => Some("retry: the same call may succeed after a wait".to_owned()),
        Some(false) => Some("retry: no, it would fail again".to_owned()),
        None => Some("retry: only after hours".to_owned()),
    });
    lines.extend(signals.outcome.wait.map(|wait| format!("wait asked for: {}", brief(wait))));
    for budget in signals.reading.budgets() {
        let figure = |value: Option<f64>| value.map_or("?".to_owned(), |value| value.to_string());
        let window = budget.window.map_or_default(|window| format!(" per {}", brief(window)));
        let reset = budget
            .reset
            .map(|reset| format!(", resets in {}", brief(signals.reading.time_until(reset))));
        let (name, remaining, limit) =
            (quoted(&budget.name), figure(budget.remaining), figure(budget.limit));
        lines.push(format!(
            "budget {name}: {remaining} left of {limit}{window}{}",
            reset.unwrap_or_default()
        ));
    }
    if signals.reading.budgets().is_empty() {
        lines.push("no budgets are reported".to_owned());
    }
    lines.join("\n")
}
