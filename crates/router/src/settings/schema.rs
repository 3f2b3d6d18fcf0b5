//! The file's keys.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::num::{NonZeroU32, NonZeroUsize};
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{Deserializer, Error, Visitor};
use toml::Spanned;
use tower_leeway_core::Priority;
use tower_leeway_llm::{Money, Price};
use tower_leeway_rate_limit::Quota;

use crate::{Auth, Caps, Tier};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct File {
    pub(super) channel: Vec<ChannelTable>,
    pub(super) model: Vec<ModelTable>,
    pub(super) tenant: Vec<TenantTable>,
    pub(super) attempts: Option<NonZeroU32>,
    pub(super) timeout: Option<Text<TimeLimit>>,
    pub(super) deadline: Option<Text<TimeLimit>>,
    pub(super) max_waiting: Option<usize>,
    pub(super) spill_after: Option<Text<Time>>,
    pub(super) max_latency: Option<Text<Time>>,
    pub(super) max_spend: Cap,
    pub(super) max_daily_spend: Cap,
    pub(super) fallback: Option<String>,
    pub(super) admin_key_env: Option<Spanned<String>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ChannelTable {
    pub(super) name: Spanned<Name>,
    pub(super) url: Spanned<String>,
    pub(super) api_key_env: Option<Spanned<String>>,
    pub(super) auth: Option<Text<Auth>>,
    #[serde(default)]
    pub(super) headers: BTreeMap<String, Spanned<String>>,
    pub(super) models: Option<Vec<String>>,
    #[serde(default)]
    pub(super) rename: BTreeMap<String, String>,
    #[serde(default)]
    pub(super) prices: BTreeMap<String, PriceTable>,
    #[serde(default)]
    pub(super) priority: i32,
    pub(super) weight: Option<NonZeroU32>,
    #[serde(default)]
    pub(super) quotas: Vec<Text<Quota>>,
    pub(super) concurrency: Option<NonZeroUsize>,
    pub(super) max_spend: Cap,
    pub(super) max_daily_spend: Cap,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ModelTable {
    pub(super) name: Spanned<String>,
    pub(super) tier: Option<Text<Tier>>,
    pub(super) price: Option<PriceTable>,
    pub(super) max_output: Option<u64>,
    pub(super) cheaper: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TenantTable {
    pub(super) name: Spanned<Name>,
    pub(super) key_env: Spanned<String>,
    #[serde(default)]
    pub(super) quotas: Vec<Text<Quota>>,
    pub(super) max_priority: Option<Text<Priority>>,
    pub(super) tier: Option<Text<Tier>>,
    pub(super) max_spend: Cap,
    pub(super) max_daily_spend: Cap,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PriceTable {
    input: Text<Money>,
    cached: Option<Text<Money>>,
    output: Text<Money>,
}

impl From<&PriceTable> for Price {
    fn from(PriceTable { input, cached, output }: &PriceTable) -> Self {
        Price::new(input.0, output.0).cached(cached.as_ref().unwrap_or(input).0)
    }
}

type Cap = Option<Spanned<Text<Money>>>;

pub(super) fn caps(total: &Cap, daily: &Cap) -> Caps {
    let [total, daily] = [total, daily].map(|cap| cap.as_ref().map(|it| it.get_ref().0));
    Caps { total, daily }
}

/// A name that goes into headers, logs and labels.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name(pub(super) String);

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let is_plain = (1..=64).contains(&name.chars().count()) && !name.contains(char::is_control);
        is_plain.then_some(Self(name)).ok_or("a name must be 1 to 64 characters, on one line")
    }
}

#[derive(Debug)]
pub(super) struct Time(pub(super) Duration);

impl FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.parse::<jiff::SignedDuration>().ok().and_then(|it| it.try_into().ok());
        parsed
            .map(Self)
            .ok_or("expected a duration in quotes, such as \"300ms\", \"30s\" or \"1h30m\"")
    }
}

#[derive(Debug)]
pub(super) struct TimeLimit(pub(super) Duration);

impl FromStr for TimeLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let Time(limit) = text.parse()?;
        (!limit.is_zero()).then_some(Self(limit)).ok_or("expected more than zero")
    }
}

/// A value that is read from text. A number counts as the text that it was written in, which for a
/// float is the shortest that gives it, so `0.15` is exactly that.
#[derive(Debug)]
pub(super) struct Text<T>(pub(super) T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(TextVisitor(PhantomData))
    }
}

struct TextVisitor<T>(PhantomData<T>);

impl<T: FromStr<Err: Display>> Visitor<'_> for TextVisitor<T> {
    type Value = Text<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text or a number")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Text<T>, E> {
        text.trim().parse().map(Text).map_err(E::custom)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Text<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Text<T>, E> {
        self.visit_str(&number.to_string())
    }
}
