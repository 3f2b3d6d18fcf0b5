use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tower_leeway_core::{
    Admission, Capacity, Cost, Demand, Ending, Key, Moment, Needs, Reason, Refusal, Standing, Wait,
};
use tower_leeway_rate_limit::Quota;

use crate::Fleet;
use crate::books::{Answer, TIMER_SLACK};
use crate::lease::Lease;
use crate::wire::{Rule, duration, millis};

/// Calls take unequal times to reach the upstream, so a window is kept this much too long.
const WINDOW_MARGIN: (f64, Duration) = (0.01, Duration::from_millis(100));
pub(crate) const AWAY: Refusal = Refusal::new(Reason::StoreAway);

/// Quotas and slots that a [`Fleet`] shares, as a capacity for a gate of your own. Among a gate's
/// per-key capacities, each key has its own.
#[derive(Debug)]
pub struct SharedLimits {
    fleet: Fleet,
    name: Arc<str>,
    /// In the same order in every process, with slots last.
    limits: Vec<Limit>,
}

#[derive(Debug)]
struct Limit {
    kind: Kind,
    /// Made at first use, when the key is known.
    lease: Option<Arc<Lease>>,
    /// Calls before this one were not charged to it.
    first_serial: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Quota(Quota),
    Slots(usize),
}

impl Kind {
    fn name(self) -> String {
        let Self::Quota(quota) = self else { return "slots".to_owned() };
        let shape = if quota.is_sliding_window() { "window" } else { "bucket" };
        format!("quota:{}:{}:{shape}", quota.unit(), quota.period().as_micros())
    }

    fn rule(self) -> Rule {
        match self {
            Self::Slots(size) => Rule::Slots { size: size as u64 },
            Self::Quota(quota) if quota.is_sliding_window() => {
                let margin = quota.period().mul_f64(WINDOW_MARGIN.0).min(WINDOW_MARGIN.1);
                Rule::Window { size: quota.size(), period: millis(quota.period() + margin) }
            }
            Self::Quota(quota) => Rule::Bucket {
                size: quota.size(),
                limit: quota.limit(),
                period: millis(quota.period()),
            },
        }
    }

    fn amount(self, demand: &Demand) -> u64 {
        match self {
            Self::Quota(quota) => quota.amount(demand),
            Self::Slots(_) => demand.calls(),
        }
    }

    /// A bucket charges a waiter as of a moment ago, or even pacing would lose that on each call.
    /// A burst saves up that time by itself, and to count it twice would pass the limit.
    fn backdating(self, amount: u64, late: Duration) -> Duration {
        let Rule::Bucket { size, limit, period } = self.rule() else { return Duration::ZERO };
        let saved_up = duration(size.saturating_sub(amount) as f64 * period / limit.max(1) as f64);
        late.min(TIMER_SLACK).saturating_sub(saved_up)
    }
}

impl SharedLimits {
    pub(crate) fn new(fleet: &Fleet, name: &str) -> Self {
        Self { fleet: fleet.clone(), name: name.into(), limits: Vec::new() }
    }

    /// Replaces the quotas and the limit on calls in flight. What is spent stays spent.
    pub fn replace(&mut self, quotas: &[Quota], slots: Option<usize>) {
        let mut kinds: Vec<_> =
            quotas.iter().copied().map(Kind::Quota).chain(slots.map(Kind::Slots)).collect();
        // Of two with one name, which would share one count, the smaller stays.
        kinds.sort_by_cached_key(|kind| (kind.name(), kind.rule().size()));
        kinds.dedup_by_key(|kind| kind.name());
        let mut old = std::mem::take(&mut self.limits);
        for kind in kinds {
            let same = old
                .iter()
                .position(|limit| limit.kind.name() == kind.name())
                .map(|it| old.remove(it));
            let (lease, first_serial) = same.map_or((None, None), |it| (it.lease, it.first_serial));
            lease.iter().for_each(|lease| lease.state.lock().books.rule = kind.rule());
            self.limits.push(Limit { kind, lease, first_serial });
        }
    }

    /// The gravest answer other than yes. Limits after one that is denied are not asked, so no
    /// process sits on a later one while it waits for an earlier.
    fn obstacle(
        &mut self,
        moment: &mut Moment<'_>,
        demand: &Demand,
    ) -> Option<(Kind, Answer, Instant)> {
        let (now, mut asking) = ((!self.limits.is_empty()).then(Instant::now)?, None);
        for Limit { kind, lease, .. } in &mut self.limits {
            let lease = lease.get_or_insert_with(|| {
                let key = Some(moment.key()).filter(|key| *key != Key::NONE);
                let key = key.map_or_default(|key| format!(":{:x}", u64::from(key)));
                Lease::new(&self.fleet, format!("{}:{}{key}", self.name, kind.name()), kind.rule())
            });
            let answer = match kind.amount(demand) {
                amount if amount > kind.rule().size() => Answer::No(None),
                amount => lease.check(amount, now, || moment.waker()),
            };
            match answer {
                Answer::Yes => {}
                Answer::Asking => asking = Some((*kind, answer, now)),
                Answer::No(_) | Answer::Away => return Some((*kind, answer, now)),
            }
        }
        asking
    }
}

/// A clone has the same limits, and leases of its own.
impl Clone for SharedLimits {
    fn clone(&self) -> Self {
        let limits =
            self.limits.iter().map(|it| Limit { kind: it.kind, lease: None, first_serial: None });
        Self { fleet: self.fleet.clone(), name: self.name.clone(), limits: limits.collect() }
    }
}

impl Capacity for SharedLimits {
    fn needs(&self) -> Needs {
        Needs::ENDINGS | Needs::TIME
    }

    fn check(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Wait {
        match self.obstacle(moment, demand) {
            None => Wait::None,
            Some((_, Answer::No(Some(time)), now)) => Wait::Until(moment.now() + (time - now)),
            Some(_) => Wait::Release,
        }
    }

    fn standing(&mut self, moment: &mut Moment<'_>, cost: Cost) -> Standing {
        let mut quotas = self.limits.iter().filter_map(|limit| match limit.kind {
            Kind::Quota(quota) => Some(quota),
            Kind::Slots(_) => None,
        });
        if let Some(refusal) = quotas.find_map(|quota| quota.too_large(cost)) {
            return Standing::Hopeless(refusal);
        }
        Standing::MayWait(match self.obstacle(moment, &cost.into()) {
            Some((_, Answer::Away, _)) => return Standing::Hopeless(AWAY),
            Some((Kind::Quota(quota), Answer::No(time), now)) => Refusal::new(Reason::RateLimited)
                .with_wait(time.map(|time| time - now))
                .with_quota(quota.limit(), quota.period()),
            Some((Kind::Slots(_), Answer::No(_), _)) => Refusal::new(Reason::Busy),
            _ => Refusal::new(Reason::Asking),
        })
    }

    fn charge(&mut self, moment: &mut Moment<'_>, call: &Admission) {
        let Some(now) = (!self.limits.is_empty()).then(Instant::now) else { return };
        let late = moment.waiting_since().map_or_default(|since| moment.now() - since);
        for Limit { kind, lease, first_serial } in &mut self.limits {
            first_serial.get_or_insert(call.serial);
            let amount = kind.amount(&call.cost.into());
            let at = now.checked_sub(kind.backdating(amount, late)).unwrap_or(now);
            lease.iter().for_each(|lease| lease.take(amount, at, now));
        }
    }

    fn finished(&mut self, moment: &mut Moment<'_>, call: &Admission, ending: &Ending) {
        for limit in self
            .limits
            .iter()
            .filter(|it| it.first_serial.is_some_and(|first| first <= call.serial))
        {
            let Some(lease) = &limit.lease else { continue };
            let Kind::Quota(quota) = limit.kind else {
                lease.change(|books| books.release(1, 0, Instant::now()));
                continue;
            };
            let (charged, Some(used)) =
                (quota.amount(&call.cost.into()), ending.used(quota.unit()))
            else {
                continue;
            };
            let (now, age) = (Instant::now(), moment.now() - call.at);
            lease.change(|books| {
                match used.checked_sub(charged) {
                    Some(excess) => books.spend(excess, now),
                    None => books.give_back(charged - used, now.checked_sub(age).unwrap_or(now)),
                }
                false
            });
        }
    }

    fn is_at_rest(&mut self, _: &mut Moment<'_>) -> bool {
        // The server keeps the count, but while it is away only the lease does.
        let mut leases = self.limits.iter().flat_map(|limit| &limit.lease);
        leases.all(|lease| lease.state.lock().books.is_idle())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_is_backdated_only_by_what_the_burst_does_not_save_up() {
        let backdating = |quota, amount| {
            millis(Kind::Quota(quota).backdating(amount, Duration::from_secs(1))).round()
        };
        let quota = Quota::per_second(1_000);
        assert_eq!([1, 3, 200].map(|burst| backdating(quota.burst(burst), 1)), [5.0, 3.0, 0.0]);
        assert_eq!(backdating(quota.burst(200), 200), 5.0);
        assert_eq!(backdating(quota.sliding_window(), 1_000), 0.0);
    }
}
