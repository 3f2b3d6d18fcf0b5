//! Which models a call may use, and at what price.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tower_leeway_core::{
    Call, Cost, Key, KeyBy, Priority, ReadRequest, Reason, Refusal, Unit, Usage,
};
use tower_leeway_http::Http;
use tower_leeway_llm::{Estimate, Money};

use crate::route::{Route, Target};
use crate::router::Table;
use crate::{Bill, ModelSpec, Prompt, Routed, Tier, Wallet};

/// The model name that leaves the choice to the router, once some model has a tier.
pub(crate) const AUTO: &str = "auto";

const FREE_PATHS: [&str; 4] = ["/count_tokens", ":countTokens", "/input_tokens", "/moderations"];
const NO_MODEL: usize = 0;
const OTHER_MODELS: usize = 1;

/// What a call would take on one channel.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quote {
    /// The channel and the model.
    pub routed: Routed,
    /// Its estimated input, and its output cap if it has one.
    pub cost: Cost,
    /// The price of that input and of the most output, if there is a price.
    pub price: Option<Money>,
}

/// A model that a call may use.
#[derive(Clone)]
pub(crate) struct Choice {
    route: usize,
    pub(crate) model: Option<Arc<str>>,
    pub(crate) key: Key,
    pub(crate) is_degraded: bool,
}

/// A channel that a call has been sent to.
#[derive(Clone, Copy)]
pub(crate) struct Tried {
    pub(crate) channel: usize,
    /// It would fail there again.
    pub(crate) is_final: bool,
}

/// All that a call's attempts share.
pub(crate) struct Plan<S> {
    pub(crate) table: Arc<Table<S>>,
    pub(crate) estimate: Estimate,
    /// In the order to try them.
    pub(crate) choices: SmallVec<Choice, 1>,
    /// Keyed by the caller's credential.
    pub(crate) call: Call,
    cost: Cost,
    /// It can cost nothing, like a `GET`.
    is_free: bool,
    wallet: Option<Wallet>,
    pub(crate) bill: Option<Bill>,
    pub(crate) tried: Mutex<SmallVec<Tried, 2>>,
}

impl<S> Table<S> {
    pub(crate) fn estimate(&self, request: &Request<Bytes>) -> Estimate {
        let is_post = request.method() == Method::POST;
        if is_post {
            self.rules.llm.estimate(request.uri().path(), request.body())
        } else {
            Estimate::default()
        }
    }

    /// The routes that `auto` chooses among.
    pub(crate) fn tiered(&self) -> impl Iterator<Item = (usize, &Route, Tier)> {
        let served = self.routes.iter().enumerate().filter(|(_, route)| !route.targets.is_empty());
        served.filter_map(|(index, route)| Some((index, route, route.spec.as_ref()?.tier?)))
    }

    fn choice(&self, route: usize, asked: Option<&str>, is_degraded: bool) -> Choice {
        let named = self.routes[route].spec.as_ref().map(|spec| spec.name.clone());
        let model = named.or_else(|| asked.map(Arc::from));
        Choice { route, key: model.as_deref().map_or(Key::NONE, Key::of), model, is_degraded }
    }

    /// The models that suit a call, the cheapest first, and those that are too slow last.
    fn choose(&self, request: &Request<Bytes>, cost: Cost) -> SmallVec<Choice, 1> {
        let marks = request.extensions();
        let prompt = Prompt { body: request.body(), tokens: cost.amount(Unit::InputTokens) };
        let wanted = match marks.get() {
            Some(Priority::High) => Some(Tier::Premium),
            _ => Some((self.rules.complexity)(&prompt)).max(marks.get().copied()),
        };
        let needed = wanted.min(self.tiered().map(|(.., tier)| tier).max());
        let mut suited: Vec<_> = self.tiered().filter(|(.., tier)| Some(*tier) >= needed).collect();
        // One output for all, so that a model is not the dearer for being able to say more.
        let usage = most_usage(cost, prompt.tokens.min(ModelSpec::USUAL_MAX_OUTPUT));
        suited.sort_by_cached_key(|(_, route, tier)| {
            let too_slow =
                route.latency().filter(|it| self.rules.max_latency.is_some_and(|most| *it > most));
            let price =
                route.targets.iter().filter_map(|target| Some(target.price?.of(usage))).min();
            (too_slow, price.is_none(), price, *tier)
        });
        suited.into_iter().map(|(route, ..)| self.choice(route, None, false)).collect()
    }
}

fn most_usage(cost: Cost, without_cap: u64) -> Usage {
    let cap = cost.amount(Unit::OutputTokens);
    Usage::new(cost.amount(Unit::InputTokens), if cap > 0 { cap } else { without_cap })
}

impl<S> Plan<S> {
    pub(crate) fn new(
        table: Arc<Table<S>>,
        request: &Request<Bytes>,
        estimate: Estimate,
    ) -> Result<Self, Refusal> {
        let (marks, asked) = (request.extensions(), estimate.model.as_deref());
        let cost = marks.get().copied().or(estimate.cost).unwrap_or_default();
        let mut choices = if asked == Some(AUTO) && table.tiered().next().is_some() {
            table.choose(request, cost)
        } else {
            let named = |name| table.by_name.get(name).copied().unwrap_or(OTHER_MODELS);
            SmallVec::from([table.choice(asked.map_or(NO_MODEL, named), asked, false)])
        };
        let Some(first) =
            choices.first().map(|it| it.route).filter(|it| !table.routes[*it].targets.is_empty())
        else {
            return Err(Refusal::new(Reason::UnknownModel));
        };
        let cheaper = |route: &usize| {
            table.by_name.get(table.routes[*route].spec.as_ref()?.cheaper.as_ref()?).copied()
        };
        choices.extend(
            std::iter::successors(cheaper(&first), cheaper).map(|it| table.choice(it, None, true)),
        );
        Ok(Self {
            call: Http::new().describe(request, KeyBy::CREDENTIAL).0.cost(cost),
            is_free: request.method().is_safe()
                || request.method() == Method::DELETE
                || FREE_PATHS.iter().any(|end| request.uri().path().ends_with(end)),
            wallet: marks.get().cloned(),
            bill: marks.get().cloned(),
            tried: Mutex::default(),
            table,
            estimate,
            choices,
            cost,
        })
    }

    pub(crate) fn route(&self, choice: &Choice) -> &Route {
        &self.table.routes[choice.route]
    }

    /// The call, as a target's gate knows it.
    pub(crate) fn at(call: Call, choice: &Choice, target: &Target) -> Call {
        if target.channel.endpoint.uses_callers_key() {
            call.and_key(choice.key)
        } else {
            call.key(choice.key)
        }
    }

    pub(crate) fn wallets<'a>(&'a self, target: &'a Target) -> impl Iterator<Item = &'a Wallet> {
        self.wallet.iter().chain([&target.live.wallet, &self.table.wallet])
    }

    /// The price of the estimated input, with `margin` more in each hundred, and the most output.
    pub(crate) fn price(&self, choice: &Choice, target: &Target, margin: u64) -> Option<Money> {
        if self.is_free {
            return Some(Money::ZERO);
        }
        let price = target.price.filter(|_| self.cost.amount(Unit::Tokens) > 0)?;
        let mut usage = most_usage(self.cost, self.route(choice).spec.as_ref()?.max_output);
        usage.input += (usage.input * margin).div_ceil(100);
        Some(price.of(usage))
    }

    pub(crate) fn routed(choice: &Choice, target: &Target) -> Routed {
        Routed {
            channel: target.channel.name.clone(),
            model: choice.model.clone(),
            is_degraded: choice.is_degraded,
        }
    }

    pub(crate) fn quotes(&self) -> Result<Vec<Quote>, Refusal> {
        let choice = self.choices.first().ok_or(Refusal::new(Reason::UnknownModel))?;
        let quote = |target| Quote {
            routed: Self::routed(choice, target),
            cost: self.cost,
            price: self.price(choice, target, 0),
        };
        Ok(self.route(choice).targets.iter().map(quote).collect())
    }
}
