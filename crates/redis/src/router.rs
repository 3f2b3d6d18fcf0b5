//! A fleet as a router's store.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;
use tower_leeway_core::{Gate, GateBuilder, Share};
use tower_leeway_llm::Money;
use tower_leeway_rate_limit::Quota;
use tower_leeway_retry::RetryBudget;
use tower_leeway_router::{Caps, Funding, Store, Treasury};

use crate::books::Answer;
use crate::lease::Lease;
use crate::wire::Rule;
use crate::{Fleet, SharedLimits};

/// An older figure is asked for again, since a new day may have begun.
const FRESH: Duration = Duration::from_secs(1);

impl Store for Fleet {
    fn add_limits(&self, name: &str, gate: GateBuilder) -> GateBuilder {
        gate.global(self.limits(name, &[], None)).per_key(self.pause(name))
    }

    fn set_limits(&self, gate: &Gate, quotas: &[Quota], slots: Option<usize>) {
        gate.update(Share::Global, |limits: &mut SharedLimits, _| limits.replace(quotas, slots));
    }

    fn add_budget(&self, budget: &RetryBudget) {
        self.share_budget("router", budget);
    }

    fn treasury(&self, name: &str, changed: Waker) -> Option<Box<dyn Treasury>> {
        let lease = Lease::new(self, format!("{name}:spend"), rule(Caps::default()));
        Some(Box::new(Purse { lease, changed }))
    }
}

fn rule(caps: Caps) -> Rule {
    let [size, daily] = [caps.total, caps.daily].map(|cap| cap.map_or(u64::MAX, Money::billionths));
    Rule::Purse { size, daily }
}

#[derive(Debug)]
struct Purse {
    lease: Arc<Lease>,
    changed: Waker,
}

impl Treasury for Purse {
    fn set_caps(&self, caps: Caps) {
        self.lease.state.lock().books.rule = rule(caps);
        if caps != Caps::default() {
            self.lease.change(|_| true);
        }
    }

    fn spent(&self) -> Option<(Money, Money)> {
        let (spent, at) = self.lease.state.lock().books.heard;
        let [all, today] = [spent.all, spent.today].map(|it| Money::from_billionths(it as u64));
        (at.elapsed() < FRESH).then_some((all, today))
    }

    fn reserve(&self, amount: Money) -> Funding {
        let (amount, now) = (amount.billionths(), Instant::now());
        match self.lease.check(amount, now, || self.changed.clone()) {
            Answer::Yes => {
                self.lease.take(amount, now, now);
                Funding::Granted
            }
            Answer::Asking => Funding::Asking,
            Answer::No(_) if !self.lease.fleet.state().is_away => Funding::Short,
            Answer::No(_) | Answer::Away => Funding::Away,
        }
    }

    fn settle(&self, reserved: Money, spent: Money) {
        self.lease.change(|books| {
            books.release(reserved.billionths(), spent.billionths(), Instant::now())
        });
    }
}
