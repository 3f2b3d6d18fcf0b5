use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use smallvec::SmallVec;

use crate::Unit;

/// One allowance, as a response reported it. Any figure may be missing.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Budget<'a> {
    /// The provider's name for it, such as `tokens`, or `default`.
    pub name: Cow<'a, str>,
    /// What it counts. `None` marks a budget that does not limit how fast calls may go.
    pub unit: Option<Unit>,
    /// Its size when full.
    pub limit: Option<f64>,
    /// What is left.
    pub remaining: Option<f64>,
    /// When it is full again.
    pub reset: Option<Reset>,
    /// The period that the limit is for.
    pub window: Option<Duration>,
    /// How budgets reported in this form usually refill. Readings can prove it wrong.
    pub refill: Refill,
}

impl<'a> Budget<'a> {
    /// A budget of requests with no figures yet.
    pub fn new(name: impl Into<Cow<'a, str>>) -> Self {
        Self {
            name: name.into(),
            unit: Some(Unit::Requests),
            limit: None,
            remaining: None,
            reset: None,
            window: None,
            refill: Refill::Windowed,
        }
    }

    /// Whether it reports nothing left.
    pub fn is_spent(&self) -> bool {
        self.remaining == Some(0.0)
    }

    /// A copy that borrows nothing.
    pub fn into_owned<'b>(self) -> Budget<'b> {
        Budget { name: Cow::Owned(self.name.into_owned()), ..self }
    }
}

/// How a budget comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refill {
    /// A little at a time.
    Continuous,
    /// All at once, when a window ends.
    Windowed,
}

/// When a budget is full again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reset {
    /// That long after the provider took the reading.
    After(Duration),
    /// At that time on the provider's clock.
    At(SystemTime),
}

impl Reset {
    /// The time to it from a response of this date, or else from now. It is never below zero.
    #[inline]
    pub fn time_from(self, date: Option<SystemTime>) -> Duration {
        match self {
            Self::After(wait) => wait,
            Self::At(time) => {
                time.duration_since(date.unwrap_or_else(SystemTime::now)).unwrap_or_default()
            }
        }
    }
}

/// The budgets that one response reported.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading<'a> {
    budgets: SmallVec<Budget<'a>, 4>,
    /// The provider's clock as it answered, where a [`Reset::At`] needs it.
    pub date: Option<SystemTime>,
}

impl<'a> Reading<'a> {
    /// The most budgets kept from one response. Further ones are ignored.
    pub const MAX_BUDGETS: usize = 16;

    /// The budgets, in the order they were found.
    pub fn budgets(&self) -> &[Budget<'a>] {
        &self.budgets
    }

    /// The budget of that name, added if it is new and there is room.
    pub fn entry(&mut self, name: impl Into<Cow<'a, str>>) -> Option<&mut Budget<'a>> {
        let name = name.into();
        let index = self.budgets.iter().position(|budget| budget.name == name);
        if index.is_none() && self.budgets.len() < Self::MAX_BUDGETS {
            self.budgets.push(Budget::new(name));
            return self.budgets.last_mut();
        }
        self.budgets.get_mut(index?)
    }

    /// Keeps the budgets for which `keep`, which may also change them, returns true.
    pub fn retain(&mut self, keep: impl FnMut(&mut Budget<'a>) -> bool) {
        self.budgets.retain_mut(keep);
    }

    /// The time from the response to `reset`, never below zero. Without a
    /// [`date`](Self::date) it counts from this machine's clock.
    pub fn time_until(&self, reset: Reset) -> Duration {
        reset.time_from(self.date)
    }

    /// The time until every spent window has ended, if one is spent.
    pub fn spent_for(&self) -> Option<Duration> {
        let spent = self
            .budgets
            .iter()
            .filter(|budget| budget.is_spent() && budget.refill == Refill::Windowed);
        spent.filter_map(|budget| Some(self.time_until(budget.reset?))).max()
    }

    /// A copy that borrows nothing.
    pub fn into_owned<'b>(self) -> Reading<'b> {
        let budgets = self.budgets.into_iter().map(Budget::into_owned).collect();
        Reading { budgets, date: self.date }
    }
}
