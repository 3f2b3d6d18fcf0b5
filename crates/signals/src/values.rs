//! Single values. Whatever is malformed or absurd reads as `None`.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderValue};
use jiff::fmt::friendly::SpanParser;
use tower_leeway_core::Reset;

/// No provider's window is longer than a year, so a longer wait is a mistake.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(400 * 86_400);

pub(crate) fn text(value: &HeaderValue) -> Option<&str> {
    value.to_str().or_else(|_| std::str::from_utf8(value.as_bytes())).ok().map(str::trim_ascii)
}

/// Every value of a header that is text.
pub(crate) fn texts<'a>(
    headers: &'a HeaderMap,
    name: &'static str,
) -> impl Iterator<Item = &'a str> {
    headers.get_all(name).into_iter().filter_map(text)
}

/// A count that fits 64 bits.
pub(crate) fn count(number: f64) -> Option<f64> {
    (0.0..=u64::MAX as f64).contains(&number).then_some(number.abs())
}

/// The first number of a list, without its parameters, as in `20, 20;w=1` or `100;w=21600`.
pub(crate) fn number(text: &str) -> Option<f64> {
    match text.parse::<u64>() {
        Ok(whole) => Some(whole as f64),
        Err(_) => count(first_item(text).trim_ascii().parse().ok()?),
    }
}

pub(crate) fn first_item(list: &str) -> &str {
    &list[..list.bytes().position(|byte| matches!(byte, b',' | b';')).unwrap_or(list.len())]
}

pub(crate) fn seconds(number: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(number).ok().filter(|wait| *wait <= LONGEST_WAIT)
}

/// A duration with units, as in `17ms` or `2m5.5s`.
pub(crate) fn duration(text: &str) -> Option<Duration> {
    let duration = Duration::try_from(SpanParser::new().parse_duration(text).ok()?).ok()?;
    (duration <= LONGEST_WAIT).then_some(duration)
}

/// Any of HTTP's three date forms, or RFC 3339.
pub(crate) fn date(text: &str) -> Option<SystemTime> {
    let rfc_3339 = || {
        let since_epoch = text.parse::<jiff::Timestamp>().ok()?.as_duration();
        SystemTime::UNIX_EPOCH.checked_add(since_epoch.try_into().ok()?)
    };
    httpdate::parse_http_date(text).ok().or_else(rfc_3339)
}

pub(crate) fn response_date(headers: &HeaderMap) -> Option<SystemTime> {
    texts(headers, "date").find_map(date)
}

/// A bare number's size tells epoch milliseconds from epoch seconds from seconds to go.
pub(crate) fn numeric_reset(number: f64) -> Option<Reset> {
    if number < 1e9 {
        return seconds(number).map(Reset::After);
    }
    let since_epoch = if number < 1e12 { number } else { number / 1e3 };
    SystemTime::UNIX_EPOCH
        .checked_add(Duration::try_from_secs_f64(since_epoch).ok()?)
        .map(Reset::At)
}

/// The wait that the headers ask for. Of several, the longest counts.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let in_millis = ["retry-after-ms", "x-ms-retry-after-ms"]
        .into_iter()
        .flat_map(|name| texts(headers, name))
        .filter_map(|text| seconds(number(text)? / 1e3))
        .filter(|wait| !wait.is_zero());
    let wait = |text| match date(text) {
        Some(time) => {
            let now = response_date(headers).unwrap_or_else(SystemTime::now);
            Some(time.duration_since(now).unwrap_or_default()).filter(|wait| *wait <= LONGEST_WAIT)
        }
        None => seconds(number(text)?),
    };
    in_millis.max().or_else(|| texts(headers, "retry-after").filter_map(wait).max())
}
