//! Each style's way of reporting its limits.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::account::{Account, Meter};
use crate::{Counts, Style};

pub(crate) fn set(headers: &mut HeaderMap, name: &str, value: impl ToString) {
    if let (Ok(name), Ok(value)) =
        (HeaderName::try_from(name), HeaderValue::try_from(value.to_string()))
    {
        headers.insert(name, value);
    }
}

pub(crate) fn date(now: f64) -> String {
    httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(now as u64))
}

pub(crate) fn name(counts: Counts) -> &'static str {
    match counts {
        Counts::Requests => "requests",
        Counts::Tokens => "tokens",
        Counts::InputTokens => "input-tokens",
        Counts::OutputTokens => "output-tokens",
    }
}

fn go_duration(seconds: f64) -> String {
    let millis = (seconds * 1e3) as u64;
    let seconds = (millis % 60_000) as f64 / 1e3;
    match millis {
        0 => "0s".to_owned(),
        1..1_000 => format!("{millis}ms"),
        1_000..60_000 => format!("{seconds}s"),
        60_000..3_600_000 => format!("{}m{seconds}s", millis / 60_000),
        _ => format!("{}h{}m{seconds}s", millis / 3_600_000, millis / 60_000 % 60),
    }
}

pub(crate) fn budgets(style: Style, account: &Account) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let figures = |meter: &Meter| {
        (
            meter.limit.size,
            (meter.level + 1e-6).max(0.0).floor(),
            meter.time_to(meter.limit.size, account.now),
        )
    };
    let mut token_sum = None;
    for meter in account.meters.iter().filter(|meter| !meter.limit.is_hidden) {
        let (name, (limit, remaining, reset)) = (name(meter.limit.counts), figures(meter));
        match style {
            Style::OpenAi => {
                set(&mut headers, &format!("x-ratelimit-limit-{name}"), limit);
                set(&mut headers, &format!("x-ratelimit-remaining-{name}"), remaining);
                set(&mut headers, &format!("x-ratelimit-reset-{name}"), go_duration(reset));
            }
            Style::Anthropic => {
                anthropic(&mut headers, name, (limit, remaining, account.now + reset));
                if meter.limit.counts != Counts::Requests {
                    let (limits, remainders, first_reset) =
                        token_sum.unwrap_or((0.0, 0.0, f64::MAX));
                    token_sum = Some((
                        limits + limit,
                        remainders + remaining,
                        first_reset.min(account.now + reset),
                    ));
                }
            }
            Style::GitHub => {
                set(&mut headers, "x-ratelimit-limit", limit);
                set(&mut headers, "x-ratelimit-remaining", remaining);
                set(&mut headers, "x-ratelimit-used", limit - remaining);
                set(&mut headers, "x-ratelimit-reset", (account.now + reset - 1e-6).ceil());
                set(&mut headers, "x-ratelimit-resource", "core");
            }
            Style::Silent => {}
        }
    }
    if let Some(sum) = token_sum {
        anthropic(&mut headers, "tokens", sum);
    }
    headers
}

fn anthropic(headers: &mut HeaderMap, name: &str, (limit, remaining, full_at): (f64, f64, f64)) {
    let step = if name == "requests" { 1.0 } else { 1_000.0 };
    set(headers, &format!("anthropic-ratelimit-{name}-limit"), limit);
    set(
        headers,
        &format!("anthropic-ratelimit-{name}-remaining"),
        (remaining / step).round() * step,
    );
    if let Ok(time) = jiff::Timestamp::from_second(full_at as i64) {
        set(headers, &format!("anthropic-ratelimit-{name}-reset"), time);
    }
}
