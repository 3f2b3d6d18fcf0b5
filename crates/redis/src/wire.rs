//! What `sync.lua` is told, and what it answers. Times are in milliseconds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

pub(crate) fn duration(millis: f64) -> Duration {
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);
    Duration::try_from_secs_f64(millis.max(0.0) / 1e3).unwrap_or(LONGEST).min(LONGEST)
}

/// How an allowance comes back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Rule {
    Bucket {
        size: u64,
        limit: u64,
        period: f64,
    },
    Window {
        size: u64,
        period: f64,
    },
    Slots {
        size: u64,
    },
    /// Money, in billionths.
    #[cfg_attr(not(feature = "router"), expect(dead_code))]
    Purse {
        size: u64,
        daily: u64,
    },
}

impl Rule {
    pub(crate) fn size(self) -> u64 {
        match self {
            Self::Bucket { size, .. } | Self::Window { size, .. } | Self::Slots { size } => size,
            Self::Purse { size, daily } => size.min(daily),
        }
    }
}

#[derive(Serialize)]
pub(crate) struct Request<'a> {
    pub(crate) member: &'a str,
    pub(crate) lease: f64,
    pub(crate) is_leaving: bool,
    pub(crate) asks: Vec<Ask>,
    pub(crate) pauses: Vec<(String, f64)>,
    pub(crate) pauses_heard: &'a str,
    pub(crate) budgets: Vec<BudgetChange>,
}

/// One lease's report, and what it wants.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Ask {
    #[serde(flatten)]
    pub(crate) rule: Rule,
    pub(crate) holder: u64,
    /// All that it has ever used, so that a report which is sent twice counts once.
    pub(crate) used: u64,
    /// The part of that which the server has confirmed, in case it has forgotten.
    pub(crate) confirmed: u64,
    pub(crate) used_ago: f64,
    pub(crate) refund: u64,
    /// The age of the oldest call that is refunded.
    pub(crate) refund_ago: f64,
    pub(crate) spare: u64,
    pub(crate) busy: u64,
    /// Granted whole or not at all.
    pub(crate) need: u64,
    /// Granted only where there is plenty.
    pub(crate) extra: u64,
    /// What it last heard that all had spent, in case the keys are gone.
    pub(crate) heard: Spent,
    pub(crate) heard_ago: f64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Spent {
    pub(crate) all: f64,
    pub(crate) today: f64,
}

#[derive(Serialize)]
pub(crate) struct BudgetChange {
    pub(crate) name: String,
    pub(crate) change: f64,
    pub(crate) balance: f64,
    pub(crate) most: f64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Reply {
    pub(crate) members: u64,
    pub(crate) epoch: String,
    pub(crate) grants: Vec<Grant>,
    /// Every pause, if they have changed.
    pub(crate) pauses: Vec<(String, f64)>,
    pub(crate) pauses_heard: String,
    /// This member's part of each retry budget.
    pub(crate) budgets: Vec<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Grant {
    pub(crate) granted: f64,
    /// When a need that was not met would be, if time alone brings that.
    pub(crate) wait: Option<f64>,
    pub(crate) is_contended: bool,
    pub(crate) spent: Spent,
}
