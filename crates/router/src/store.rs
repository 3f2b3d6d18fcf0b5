//! Where limits are kept when several processes share them.

use std::fmt::Debug;
use std::task::Waker;

use tower_leeway_core::{Gate, GateBuilder};
use tower_leeway_llm::Money;
use tower_leeway_rate_limit::{Quota, QuotaSet};
use tower_leeway_retry::RetryBudget;

use crate::Caps;

/// Keeps a router's limits. `tower-leeway-redis` has one that a fleet shares; the default,
/// [`Local`], keeps them in this process.
pub trait Store: Debug + Send + Sync + 'static {
    /// Gives a gate the capacities for the limits of this name.
    fn add_limits(&self, name: &str, gate: GateBuilder) -> GateBuilder;

    /// Sets the quotas of such a gate, and a limit on calls in flight that the gate's own process
    /// keeps to already. What is spent stays spent.
    fn set_limits(&self, gate: &Gate, quotas: &[Quota], slots: Option<usize>);

    /// Pools the router's retry budget with those of other processes.
    fn add_budget(&self, _budget: &RetryBudget) {}

    /// Where others' spending from the wallet of this name is counted too. It wakes `changed`
    /// whenever a reservation that was not granted might be.
    fn treasury(&self, _name: &str, _changed: Waker) -> Option<Box<dyn Treasury>> {
        None
    }
}

/// The store of a process that shares nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Local;

impl Store for Local {
    fn add_limits(&self, _: &str, gate: GateBuilder) -> GateBuilder {
        gate.global(QuotaSet::default())
    }

    fn set_limits(&self, gate: &Gate, quotas: &[Quota], _: Option<usize>) {
        gate.update(tower_leeway_core::Share::Global, |set: &mut QuotaSet, moment| {
            set.replace(quotas, moment.now())
        });
    }
}

/// A wallet's account in a [`Store`]. Its methods must not block, and are called one at a time.
pub trait Treasury: Debug + Send + Sync {
    /// Sets the caps on what all processes spend.
    fn set_caps(&self, caps: Caps);

    /// What all have spent, ever and today, if that has lately been heard.
    fn spent(&self) -> Option<(Money, Money)>;

    /// Sets an amount aside, if it can now.
    fn reserve(&self, amount: Money) -> Funding;

    /// Ends a reservation.
    fn settle(&self, reserved: Money, spent: Money);
}

/// A [`Treasury`]'s answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Funding {
    /// The amount is set aside.
    Granted,
    /// It will know in a moment.
    Asking,
    /// The rest is spent or reserved.
    Short,
    /// It cannot find out.
    Away,
}
