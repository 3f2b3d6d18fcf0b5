//! The IETF drafts' `RateLimit` and `RateLimit-Policy`, which are structured fields.

use std::time::Duration;

use http::HeaderMap;
use sfv::{BareItem, Dictionary, Item, List, ListEntry, Parser};
use tower_leeway_core::{Budget, Reading, Unit};

use crate::budgets::DEFAULT_NAME;
use crate::values;

pub(crate) fn read(headers: &HeaderMap, reading: &mut Reading<'_>) {
    // Each line is parsed alone, so that a broken one voids no other.
    for line in values::texts(headers, "ratelimit") {
        if let Ok(dictionary) = Parser::new(line).parse::<Dictionary>() {
            read_draft_7(&dictionary, reading);
        }
        for item in items(line) {
            let remaining = parameter(&item, "r");
            if let Some(budget) = remaining.and(name(&item)).and_then(|name| reading.entry(name)) {
                budget.remaining = remaining;
                budget.reset = parameter(&item, "t").and_then(values::numeric_reset);
            }
        }
    }
    for line in values::texts(headers, "ratelimit-policy") {
        reading.retain(|budget| {
            budget.window = budget.window.or_else(|| window_of(line, budget.limit?));
            true
        });
        for item in items(line) {
            let limit = parameter(&item, "q");
            if let Some(budget) = limit.and(name(&item)).and_then(|name| reading.entry(name)) {
                read_policy(&item, budget);
            }
        }
    }
}

fn read_draft_7(dictionary: &Dictionary, reading: &mut Reading<'_>) {
    let figure = |key: &str| match dictionary.get(key)? {
        ListEntry::Item(item) => number(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    if let Some(budget) = reading.entry(DEFAULT_NAME) {
        budget.limit = figure("limit").or(budget.limit);
        budget.remaining = figure("remaining").or(budget.remaining);
        budget.reset = figure("reset").and_then(values::numeric_reset).or(budget.reset);
    }
}

fn read_policy(policy: &Item, budget: &mut Budget<'_>) {
    budget.limit = parameter(policy, "q");
    budget.window = parameter(policy, "w").and_then(values::seconds);
    budget.unit = match policy.params.get("qu").and_then(word) {
        None | Some("requests") => Some(Unit::Requests),
        Some("concurrent-requests") => None,
        // Bytes and the like grow with a call's size, as tokens do, at a ratio that is learned.
        Some(_) => Some(Unit::Tokens),
    };
}

/// The window of the unnamed policy with this limit, in a list such as `10, 10;w=1, 50;w=60`.
pub(crate) fn window_of(policies: &str, limit: f64) -> Option<Duration> {
    items(policies)
        .filter(|item| number(&item.bare_item) == Some(limit))
        .find_map(|item| parameter(&item, "w").or_else(|| parameter(&item, "window")))
        .and_then(values::seconds)
}

fn items(line: &str) -> impl Iterator<Item = Item> {
    // express-rate-limit puts a space after each semicolon, which the grammar allows.
    let list = Parser::new(line).parse::<List>().unwrap_or_default();
    list.into_iter().filter_map(|entry| match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    })
}

fn word(value: &BareItem) -> Option<&str> {
    value
        .as_string()
        .map(|text| text.as_str())
        .or_else(|| value.as_token().map(|text| text.as_str()))
}

fn name(item: &Item) -> Option<String> {
    word(&item.bare_item).map(str::to_owned)
}

fn number(value: &BareItem) -> Option<f64> {
    let integer = value.as_integer().map(|integer| i64::from(integer) as f64);
    values::count(integer.or_else(|| value.as_decimal().map(f64::from))?)
}

fn parameter(item: &Item, key: &str) -> Option<f64> {
    number(item.params.get(key)?)
}
