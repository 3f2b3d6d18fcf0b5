//! One process's part of one shared limit. It is given the time, and never waits or locks.

use std::time::Duration;

use tokio::time::Instant;

use crate::wire::{Ask, Grant, Rule, Spent, duration, millis};

/// The server takes back what a holder has not renewed for this long.
pub(crate) const LEASE: Duration = Duration::from_secs(5);
/// Recent use is counted in two spans of this length, and unused allowance is kept for one.
pub(crate) const SPAN: Duration = Duration::from_millis(50);
/// With this many calls lately, allowance is fetched ahead of need.
const BRISK: u64 = 3;
/// What is set aside for a call that something else holds back is let go after about this long,
/// or two processes could each hold what the other waits for.
const LONGEST_PROMISE: Duration = Duration::from_secs(2);
/// While Redis is away, a window's share is paced evenly but for this part of it.
const WINDOW_BURST: f64 = 1.0 / 20.0;
/// Timers fire late, and that much may be made up for.
pub(crate) const TIMER_SLACK: Duration = Duration::from_millis(5);

/// Whether an amount can be taken now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Answer {
    Yes,
    /// The server will know.
    Asking,
    /// Not before this time, or until something is released.
    No(Option<Instant>),
    /// Redis is away, and the choice was to refuse.
    Away,
}

#[derive(Clone, Copy, Debug, Default)]
struct Use {
    calls: u64,
    amount: u64,
}

#[derive(Debug)]
pub(crate) struct Books {
    pub(crate) rule: Rule,
    holder: u64,
    /// Leased, and free to take until `valid_until`.
    spare: u64,
    valid_until: Instant,
    /// Slots in flight, or money reserved.
    busy: u64,
    used: u64,
    confirmed: u64,
    last_use: Instant,
    /// With the time of the oldest call in it.
    refund: Option<(u64, Instant)>,
    /// The largest amount that did not fit since the last report.
    wanted: u64,
    /// The part of `spare` that a call has been told it may take, and until when.
    promised: (u64, Instant),
    last_progress: Instant,
    /// The least amount known not to fit, and until when.
    denied: Option<(u64, Option<Instant>)>,
    recent: ([Use; 2], Instant),
    round_trip: Duration,
    is_contended: bool,
    has_heard: bool,
    pub(crate) heard: (Spent, Instant),
    /// While Redis is away, when this process's share will all have come back.
    paced_until: Option<Instant>,
}

impl Books {
    pub(crate) fn new(rule: Rule, holder: u64, now: Instant) -> Self {
        Self {
            rule,
            holder,
            spare: 0,
            valid_until: now,
            busy: 0,
            used: 0,
            confirmed: 0,
            last_use: now,
            refund: None,
            wanted: 0,
            promised: (0, now),
            last_progress: now,
            denied: None,
            recent: (Default::default(), now),
            round_trip: Duration::ZERO,
            is_contended: false,
            has_heard: false,
            heard: (Spent::default(), now),
            paced_until: None,
        }
    }

    fn promise(&mut self, amount: u64, now: Instant) {
        let standing = if now < self.promised.1 { self.promised.0 } else { 0 };
        self.promised = (amount.max(standing), now + SPAN.max(4 * self.round_trip));
    }

    pub(crate) fn check(&mut self, amount: u64, now: Instant) -> Answer {
        if now >= self.valid_until {
            self.spare = 0;
        }
        if amount <= self.spare {
            self.promise(amount, now);
            return Answer::Yes;
        }
        self.wanted = self.wanted.max(amount);
        match self.denied {
            Some((least, until)) if amount >= least && until.is_none_or(|time| now < time) => {
                Answer::No(until)
            }
            _ => Answer::Asking,
        }
    }

    /// The milliseconds that one unit of a share takes to come back, and the units that it holds.
    fn pace(&self, members: u64) -> Option<(f64, f64)> {
        let members = members as f64;
        match self.rule {
            Rule::Bucket { size, limit, period } => {
                Some((period * members / limit.max(1) as f64, size as f64 / members))
            }
            Rule::Window { size, period } => {
                let share = size.max(1) as f64 / members;
                let share = if share < 1.0 { share } else { share.floor() };
                let burst = (share * WINDOW_BURST).floor();
                Some((period / (share - burst), burst))
            }
            Rule::Slots { .. } | Rule::Purse { .. } => None,
        }
    }

    /// As [`check`](Self::check), against this process's share of the limit.
    pub(crate) fn check_share(&mut self, amount: u64, members: u64, now: Instant) -> Answer {
        let (spent, heard_at) = self.heard;
        if let Some((interval, burst)) = self.pace(members) {
            // What the fleet had spent must first come back, but what it had left is free.
            let owed = spent.all / members as f64 * interval;
            let until = *self.paced_until.get_or_insert(heard_at + duration(owed));
            if let Rule::Window { size, period } = self.rule
                && now < heard_at + duration(period)
                && self.used - self.confirmed + amount
                    <= size.saturating_sub(spent.all as u64) / members
            {
                return Answer::Yes;
            }
            let wait = until
                .saturating_duration_since(now)
                .saturating_sub(duration((burst - amount as f64) * interval));
            return if wait.is_zero() { Answer::Yes } else { Answer::No(Some(now + wait)) };
        }
        let share = match self.rule {
            Rule::Purse { .. } if !self.has_heard => return Answer::Away,
            Rule::Purse { size, daily } => {
                size.saturating_sub(spent.all as u64).min(daily.saturating_sub(spent.today as u64))
                    / members
            }
            rule => (rule.size() / members).max(1),
        };
        let taken = self.busy.saturating_add(self.used - self.confirmed);
        if taken.saturating_add(amount) <= share { Answer::Yes } else { Answer::No(None) }
    }

    fn recent(&mut self, now: Instant) -> &mut [Use; 2] {
        let (spans, since) = &mut self.recent;
        let (elapsed, span) =
            (now.saturating_duration_since(*since), SPAN.max(2 * self.round_trip));
        if elapsed >= span {
            (*spans, *since) =
                ([Use::default(), if elapsed < 2 * span { spans[0] } else { Use::default() }], now);
        }
        spans
    }

    /// What to have at hand, if calls are coming fast.
    fn reserve(&mut self, now: Instant) -> u64 {
        let [this, last] = *self.recent(now);
        let is_hoarding = self.is_contended && matches!(self.rule, Rule::Slots { .. });
        if this.calls + last.calls < BRISK || is_hoarding {
            0
        } else {
            this.amount.saturating_add(last.amount)
        }
    }

    /// Takes an amount that has just been checked, as of `at`. Returns whether to fetch more.
    pub(crate) fn take(&mut self, amount: u64, members: u64, at: Instant, now: Instant) -> bool {
        let before = self.spare;
        self.spare = before.saturating_sub(amount);
        self.promised.0 = self.promised.0.saturating_sub(amount);
        self.last_progress = now;
        let [this, _] = self.recent(now);
        *this = Use { calls: this.calls + 1, amount: this.amount.saturating_add(amount) };
        match self.pace(members) {
            None => self.busy = self.busy.saturating_add(amount),
            Some((interval, _)) => {
                self.spend(amount, at);
                let earliest = now.checked_sub(TIMER_SLACK).unwrap_or(now);
                self.paced_until = self
                    .paced_until
                    .map(|it| it.max(earliest) + duration(amount as f64 * interval));
            }
        }
        // Only each time that it halves, so that a limit with little to spare is not hammered.
        before.checked_ilog2() != self.spare.checked_ilog2() && self.spare < self.reserve(now) / 2
    }

    /// Counts what was used beyond the leases, or money that has been settled.
    pub(crate) fn spend(&mut self, amount: u64, at: Instant) {
        self.used = self.used.saturating_add(amount);
        self.last_use = self.last_use.max(at);
    }

    /// Ends a slot or a reservation, of which `spent` is gone. Returns whether to report at once.
    pub(crate) fn release(&mut self, amount: u64, spent: u64, now: Instant) -> bool {
        self.busy = self.busy.saturating_sub(amount);
        self.spend(spent, now);
        if !self.is_contended {
            self.spare = self.spare.saturating_add(amount).saturating_sub(spent);
        }
        self.is_contended || self.reserve(now) == 0
    }

    pub(crate) fn give_back(&mut self, amount: u64, charged_at: Instant) {
        let (earlier, oldest) = self.refund.unwrap_or((0, charged_at));
        self.refund = Some((earlier.saturating_add(amount), oldest.min(charged_at)));
    }

    /// Whether the server should hear from it within a [`SPAN`].
    pub(crate) fn has_news(&self) -> bool {
        self.spare > 0 || self.used > self.confirmed || self.refund.is_some()
    }

    /// Whether the server has nothing of its on record.
    pub(crate) fn is_idle(&self) -> bool {
        !self.has_news() && self.busy == 0 && self.wanted == 0 && self.denied.is_none()
    }

    /// Gives up what it will not soon use, and says what it has done and wants.
    pub(crate) fn report(&mut self, now: Instant, is_leaving: bool) -> Ask {
        let (wanted, reserve) =
            (std::mem::take(&mut self.wanted).min(self.rule.size()), self.reserve(now));
        let patience = LONGEST_PROMISE + Duration::from_millis(self.holder % 1_000);
        let is_promised = now < self.promised.1 && now < self.last_progress + patience;
        let promised = if is_promised { self.promised.0 } else { 0 };
        // Part of a need is kept only until it is denied, since others may lack just that part.
        let useful = if self.denied.is_some() { 0 } else { wanted.max(reserve.saturating_mul(2)) };
        self.spare = if is_leaving { 0 } else { self.spare.min(promised.max(useful)) };
        let (need, refund) = (wanted.saturating_sub(self.spare), self.refund.take());
        let ago = |time: Instant| millis(now.saturating_duration_since(time));
        Ask {
            rule: self.rule,
            holder: self.holder,
            used: self.used,
            confirmed: self.confirmed,
            used_ago: ago(self.last_use),
            refund: refund.map_or(0, |(amount, _)| amount),
            refund_ago: refund.map_or(0.0, |(_, oldest)| ago(oldest)),
            spare: self.spare,
            busy: self.busy,
            need: if is_leaving { 0 } else { need },
            extra: if is_leaving { 0 } else { reserve.saturating_sub(self.spare) },
            heard: self.heard.0,
            heard_ago: ago(self.heard.1),
        }
    }

    /// Takes in the answer to a report that was made at `sent`.
    pub(crate) fn hear(&mut self, ask: &Ask, grant: &Grant, sent: Instant, now: Instant) {
        let granted = grant.granted as u64;
        self.has_heard = true;
        (self.confirmed, self.heard, self.is_contended) =
            (ask.used, (grant.spent, now), grant.is_contended);
        (self.round_trip, self.valid_until, self.paced_until) =
            (now - sent, sent + LEASE / 2, None);
        self.spare = self.spare.saturating_add(granted);
        let least = (ask.spare + ask.need).min(self.spare.saturating_add(ask.need));
        self.denied =
            (granted < ask.need).then(|| (least, grant.wait.map(|wait| now + duration(wait))));
        if ask.need > 0 && self.denied.is_none() {
            self.last_progress = now;
            self.promise(least, now);
        }
    }

    /// The server may take back its leases before it is next reached.
    pub(crate) fn lose_contact(&mut self) {
        (self.spare, self.denied) = (0, None);
    }
}
