//! Budgets that are spelt as one header for each figure.

use std::borrow::Cow;
use std::time::Duration;

use http::HeaderMap;
use tower_leeway_core::{Budget, Reading, Refill, Reset, Unit};

use crate::{ietf, values};

pub(crate) const DEFAULT_NAME: &str = "default";

#[derive(Clone, Copy)]
enum Field {
    Limit,
    Remaining,
    Reset,
    /// Discord's: the same moment as `Reset`, but free of any difference between clocks.
    ResetAfter,
    Window,
    /// Shopify's `32/40`.
    UsedOfLimit,
}

const FIELDS: [(&str, Field); 4] = [
    ("limit", Field::Limit),
    ("remaining", Field::Remaining),
    ("reset", Field::Reset),
    ("renewalperiod", Field::Window),
];

/// What follows one of these is a field and a name, in either order.
const MARKERS: [&str; 3] = ["ratelimit-", "rate-limit-", "ratelimitbysize-"];

/// The first word found in a budget's name says what it counts.
const TOKEN_UNITS: [(&str, Unit); 5] = [
    ("input", Unit::InputTokens),
    ("prompt", Unit::InputTokens),
    ("output", Unit::OutputTokens),
    ("generated", Unit::OutputTokens),
    ("completion", Unit::OutputTokens),
];

/// A budget's name may end in its window.
const WINDOWS: [(&str, u64); 6] = [
    ("10-second", 10),
    ("second", 1),
    ("minute", 60),
    ("hour", 3_600),
    ("day", 86_400),
    ("month", 30 * 86_400),
];

/// Reads every budget in a response's headers.
pub fn read_budgets(headers: &HeaderMap) -> Reading<'_> {
    let mut reading = Reading::default();
    let (mut has_ietf, mut resource, mut by_size) = (false, None, false);
    for (header, value) in headers {
        let header = header.as_str();
        if let Some((name, field)) = classify(header) {
            by_size |=
                header.starts_with("x-ratelimitbysize") || header.starts_with("ratelimitbysize");
            if let Some((text, budget)) = values::text(value).zip(reading.entry(name)) {
                record(budget, field, text);
            }
        } else if header == "x-ratelimit-resource" {
            resource = values::text(value).filter(|name| !name.is_empty());
        } else {
            has_ietf |= matches!(header, "ratelimit" | "ratelimit-policy");
        }
    }
    if reading.budgets().is_empty() && !has_ietf {
        return reading;
    }
    reading.retain(|budget| {
        describe(budget, by_size);
        if let Some(resource) = resource.filter(|_| budget.name == DEFAULT_NAME) {
            budget.name = Cow::Borrowed(resource);
        }
        true
    });
    if has_ietf {
        ietf::read(headers, &mut reading);
    }
    tidy(&mut reading, headers);
    reading
}

/// Adds the budgets of headers that came inside a body.
pub(crate) fn read_embedded(embedded: &HeaderMap, headers: &HeaderMap, reading: &mut Reading<'_>) {
    let mut embedded = embedded.clone();
    embedded.extend(headers.get("date").map(|date| (http::header::DATE, date.clone())));
    let found = read_budgets(&embedded).into_owned();
    for budget in found.budgets() {
        if let Some(entry) = reading.entry(budget.name.clone()) {
            *entry = budget.clone();
        }
    }
    reading.date = reading.date.or(found.date);
}

/// Splits a header's name into a budget's name and a field.
fn classify(header: &str) -> Option<(&str, Field)> {
    if let Some(rest) = header.strip_prefix("x-ratelimit-")
        && let Some(found) = field_first(rest).filter(|_| rest != "reset-after")
    {
        return Some(found);
    }
    // Most headers are not ours. Each that is has one of these words, or ends in a field.
    let last_word = header.rsplit('-').next().unwrap_or(header);
    if !FIELDS.iter().any(|(word, _)| *word == last_word) && !has(header, "limit") {
        return None;
    }
    let marked = |text| MARKERS.iter().find_map(|marker| str::strip_prefix(text, marker));
    let bare = header.trim_prefix("x-");
    let after_marker = marked(bare).or_else(|| {
        let mut dashes = bare.bytes().enumerate().filter(|(_, byte)| *byte == b'-');
        dashes.find_map(|(index, _)| marked(&bare[index + 1..]))
    });
    match after_marker {
        Some("reset-after") => Some((DEFAULT_NAME, Field::ResetAfter)),
        Some("over-limit") => None,
        Some(rest) => field_first(rest).or_else(|| field_last(rest)),
        None if bare == "shopify-shop-api-call-limit" => Some((DEFAULT_NAME, Field::UsedOfLimit)),
        None if bare.starts_with("anthropic-priority-") => field_last(&bare["anthropic-".len()..]),
        None => field_last(bare).filter(|(name, _)| name.ends_with("-call")),
    }
}

/// For texts this short, `str::contains` spends longer getting ready than searching.
#[inline]
fn has(text: &str, word: &str) -> bool {
    text.as_bytes().windows(word.len()).any(|part| part == word.as_bytes())
}

#[inline]
fn field_first(text: &str) -> Option<(&str, Field)> {
    FIELDS.iter().find_map(|&(word, field)| match text.strip_prefix(word)? {
        "" => Some((DEFAULT_NAME, field)),
        rest => Some((rest.strip_prefix('-').filter(|name| !name.is_empty())?, field)),
    })
}

fn field_last(text: &str) -> Option<(&str, Field)> {
    FIELDS
        .iter()
        .find_map(|&(word, field)| Some((text.strip_suffix(word)?.strip_suffix('-')?, field)))
}

/// Of repeated headers, the first readable one counts, but for the lowest `remaining`.
fn record(budget: &mut Budget<'_>, field: Field, text: &str) {
    match field {
        Field::Limit => {
            budget.limit = budget.limit.or_else(|| values::number(text));
            if text.as_bytes().contains(&b';') {
                budget.window = budget.window.or_else(|| ietf::window_of(text, budget.limit?));
            }
        }
        Field::Remaining => {
            budget.remaining =
                budget.remaining.into_iter().chain(values::number(text)).reduce(f64::min);
        }
        Field::Reset if budget.reset.is_some() => {}
        Field::Reset => match values::number(text) {
            Some(number) => budget.reset = values::numeric_reset(number),
            None => {
                // OpenAI's durations and Anthropic's timestamps both say when a bucket is full.
                let first = values::first_item(text);
                let time = || values::date(text).map(Reset::At);
                budget.reset = values::duration(first).map(Reset::After).or_else(time);
                if budget.reset.is_some() {
                    budget.refill = Refill::Continuous;
                }
            }
        },
        Field::ResetAfter => {
            budget.reset =
                values::number(text).and_then(values::seconds).map(Reset::After).or(budget.reset);
        }
        Field::Window => budget.window = values::number(text).and_then(values::seconds),
        Field::UsedOfLimit => {
            let (used, limit) = text.split_once('/').unwrap_or_default();
            budget.limit = values::number(limit);
            let left = budget.limit.zip(values::number(used)).map(|(limit, used)| limit - used);
            budget.remaining = left.map(|left| left.max(0.0));
        }
    }
    if matches!(field, Field::Limit) && text == "-1" {
        budget.unit = None;
    }
}

/// Fills in what a budget's name and its figures together imply.
fn describe(budget: &mut Budget<'_>, by_size: bool) {
    let name = &*budget.name;
    if budget.unit.is_none() && budget.remaining.is_none() {
        // A limit of -1 says that there is no such budget, whatever its reset says.
        budget.reset = None;
    } else if name.starts_with("priority-") {
        // Once it is spent, calls go on at the ordinary tier.
        budget.unit = None;
    } else if by_size || has(name, "token") || has(name, "character") {
        let unit = TOKEN_UNITS.iter().find(|(word, _)| has(name, word));
        budget.unit = Some(unit.map_or(Unit::Tokens, |&(_, unit)| unit));
    } else {
        budget.unit = Some(Unit::Requests);
    }
    if let Some(period) = budget.window
        && is_in_millis(budget, period)
        && let Some(Reset::After(reset)) = &mut budget.reset
    {
        *reset /= 1_000;
    }
    let named = WINDOWS.iter().find(|(word, _)| budget.name.ends_with(word));
    budget.window = budget.window.or(named.map(|&(_, seconds)| Duration::from_secs(seconds)));
}

/// Azure's bare resets are seconds or milliseconds, and only their size tells which.
fn is_in_millis(budget: &Budget<'_>, period: Duration) -> bool {
    let (Some(Reset::After(reset)), Refill::Windowed) = (budget.reset, budget.refill) else {
        return false;
    };
    let refill_millis = budget
        .limit
        .zip(budget.remaining)
        .map(|(limit, remaining)| (limit - remaining) / limit * period.as_secs_f64() * 1e3);
    let is_named = budget.name != DEFAULT_NAME;
    let fits =
        |millis: f64| (0.8 * millis - 1.0..=1.1 * millis + 1.0).contains(&reset.as_secs_f64());
    is_named && (reset > 2 * period || refill_millis.is_some_and(fits))
}

/// Drops resets that are absurdly far off, and then budgets with no figure left.
fn tidy(reading: &mut Reading<'_>, headers: &HeaderMap) {
    if reading.budgets().iter().any(|budget| matches!(budget.reset, Some(Reset::At(_)))) {
        reading.date = values::response_date(headers);
    }
    let date = reading.date;
    reading.retain(|budget| {
        budget.reset = budget.reset.filter(|&reset| reset.time_from(date) <= values::LONGEST_WAIT);
        budget.window = budget.window.filter(|window| !window.is_zero());
        budget.limit.is_some() || budget.remaining.is_some() || budget.reset.is_some()
    });
}
