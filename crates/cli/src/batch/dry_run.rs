//! What a batch would take, without sending it.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use tower_leeway::core::Demand;
use tower_leeway::llm::Money;
use tower_leeway::router::ChannelState;
use tower_leeway::{LlmLayer, Unit};

use super::input::Input;
use super::upstream::Upstream;
use crate::text::brief;

pub fn run(input: Input, upstream: &Upstream) -> anyhow::Result<()> {
    let (estimator, mut total) = (LlmLayer::default(), Demand::default());
    let mut by_channels = BTreeMap::<Vec<Arc<str>>, Demand>::new();
    let (mut least, mut most, mut uncapped, mut unpriced) = (Money::ZERO, Money::ZERO, 0, 0);
    for line in input.unanswered() {
        let request = line?.request()?;
        let quotes = upstream.router.as_ref().map(|router| router.quote(&request)).transpose()?;
        let quotes = quotes.unwrap_or_default();
        let estimate = || estimator.estimate(request.uri().path(), request.body()).cost;
        let cost = quotes.first().map(|quote| quote.cost).or_else(estimate).unwrap_or_default();
        total += cost;
        uncapped += u64::from(cost.amount(Unit::OutputTokens) == 0);
        let prices = || quotes.iter().filter_map(|quote| quote.price);
        least += prices().min().unwrap_or_default();
        most += prices().max().unwrap_or_default();
        unpriced += u64::from(prices().next().is_none());
        *by_channels
            .entry(quotes.into_iter().map(|quote| quote.routed.channel).collect())
            .or_default() += cost;
    }

    let [input, output] = [Unit::InputTokens, Unit::OutputTokens].map(|unit| total.amount(unit));
    let except = |calls: u64, why: &str| {
        if calls == 0 { String::new() } else { format!(" ({calls} calls {why})") }
    };
    let range =
        if least == most { most.to_string() } else { format!("{least} to {most}, by channel,") };
    let cost = match unpriced == total.calls() {
        true => "unknown, as no prices are set".to_owned(),
        false => format!(
            "{range} if each answer is as long as it may be{}",
            except(unpriced, "have no price")
        ),
    };
    let channels = upstream.router.as_ref().map_or_default(|router| router.channels());
    let time = least_time(&by_channels, &channels);
    let time = time.map_or("unknown, as the quotas are not all set".to_owned(), |it| {
        format!("at least {}", brief(it))
    });
    let report = format!(
        "calls: {}\ntokens: about {input} in, up to {output} out{}\ncost: {cost}\ntime: {time}\nnothing was sent",
        total.calls(),
        except(uncapped, "set no cap"),
    );
    Ok(writeln!(std::io::stdout(), "{report}")?)
}

/// Each set of channels must carry the calls that can go nowhere else.
fn least_time(
    demands: &BTreeMap<Vec<Arc<str>>, Demand>,
    channels: &[ChannelState],
) -> Option<Duration> {
    let time_of = |names: &Vec<Arc<str>>| {
        let confined =
            demands.iter().filter(|(others, _)| others.iter().all(|it| names.contains(it)));
        let demand = confined.fold(Demand::default(), |sum, (_, demand)| sum + *demand);
        let serving: Vec<_> =
            channels.iter().filter(|channel| names.contains(&channel.name)).collect();
        if serving.is_empty() || serving.iter().any(|channel| channel.quotas.is_empty()) {
            return None;
        }
        let fits = |seconds| {
            serving.iter().map(|it| share_within(it, &demand, seconds)).sum::<f64>() >= 1.0
        };
        let (mut short, mut long) = (0.0, 1e12_f64);
        for _ in 0..64 {
            let middle = long.midpoint(short);
            *if fits(middle) { &mut long } else { &mut short } = middle;
        }
        Some(Duration::from_secs_f64(long))
    };
    demands.keys().map(time_of).try_fold(Duration::ZERO, |longest, time| Some(longest.max(time?)))
}

/// The share of a demand that a channel's quotas allow in so long, from full.
fn share_within(channel: &ChannelState, demand: &Demand, seconds: f64) -> f64 {
    let shares = channel.quotas.iter().map(|quota| {
        let refill = quota.limit() as f64 * seconds / quota.period().as_secs_f64();
        (quota.size() as f64 + refill) / demand.amount(quota.unit()) as f64
    });
    shares.fold(f64::INFINITY, f64::min)
}
