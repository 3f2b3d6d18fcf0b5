//! The one background task. Each round trip reports and renews all that is listed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::books::{LEASE, SPAN};
use crate::fleet::Shared;
use crate::lease::Lease;
use crate::wire::{Ask, BudgetChange, Grant, Reply, Request, millis};
use crate::{Connection, RedisError, Script};

const HEARTBEAT: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_millis(750);
const PURSES_EVERY: Duration = Duration::from_secs(1);
/// Bounds how long one script holds the server.
const MOST_LEASES: usize = 500;

pub(crate) struct Syncer {
    connection: Connection,
    script: Script,
    member: String,
    pauses_heard: String,
    /// Changes when the server has lost its keys.
    epoch: String,
    purses_listed: Instant,
}

impl Syncer {
    pub(crate) fn new(connection: Connection) -> Self {
        let (script, member) =
            (Script::new(include_str!("sync.lua")), rand::random::<u64>().to_string());
        Self {
            connection,
            script,
            member,
            pauses_heard: String::new(),
            epoch: String::new(),
            purses_listed: Instant::now(),
        }
    }

    pub(crate) async fn run(mut self, fleet: Weak<Shared>, urgent: Arc<Notify>) {
        let news = self.connection.another().listen(|| urgent.notify_one());
        let syncing = async {
            let mut rest = HEARTBEAT;
            loop {
                let _ = timeout(rest, urgent.notified()).await;
                let Some(fleet) = fleet.upgrade() else { return };
                let leaving = std::mem::take(&mut *fleet.leaving.lock());
                if !leaving.is_empty() {
                    return self.leave(&fleet).await;
                }
                rest = match self.sync(&fleet, false).await {
                    Ok(rest) => rest,
                    Err(_) => {
                        sleep(HEARTBEAT).await;
                        Duration::ZERO
                    }
                };
            }
        };
        tokio::select! {
            () = news => {}
            () = syncing => {}
        }
    }

    async fn leave(&mut self, fleet: &Shared) {
        let rounds = fleet.listed.lock().len() / MOST_LEASES;
        for _ in 0..=rounds {
            if self.sync(fleet, true).await.is_err() {
                break;
            }
        }
        lose_contact(fleet, Vec::new());
    }

    /// Makes one round trip, and says how long the next may be put off.
    pub(crate) async fn sync(
        &mut self,
        fleet: &Shared,
        is_leaving: bool,
    ) -> Result<Duration, RedisError> {
        if self.purses_listed.elapsed() >= PURSES_EVERY {
            self.purses_listed = Instant::now();
            Lease::list_all(&fleet.purses);
        }
        let (leases, mut has_more) = {
            let mut listed = fleet.listed.lock();
            let count = listed.len().min(MOST_LEASES);
            (Vec::from_iter(listed.drain(..count)), !listed.is_empty())
        };
        let sent = Instant::now();
        let budgets =
            Vec::from_iter(fleet.budgets.lock().iter().map(|(name, (budget, left_with))| {
                let balance = budget.balance().unwrap_or_default();
                BudgetChange {
                    name: name.clone(),
                    change: balance - left_with,
                    balance,
                    most: budget.most_saved(),
                }
            }));
        let request = Request {
            member: &self.member,
            lease: millis(LEASE),
            is_leaving,
            asks: leases
                .iter()
                .map(|lease| lease.state.lock().books.report(sent, is_leaving))
                .collect(),
            pauses: fleet.pauses.write().report(sent),
            pauses_heard: &self.pauses_heard,
            budgets,
        };
        let of_leases =
            leases.iter().flat_map(|it| [format!("of:{}", it.name), format!("log:{}", it.name)]);
        let keys = Vec::from_iter(
            ["members", "pauses", "news", "common"].map(str::to_owned).into_iter().chain(of_leases),
        );
        let result = self.connection.run::<Reply>(&self.script, keys, &request, TIMEOUT).await;
        let Request { asks, budgets, .. } = request;
        let reply = match result {
            Ok(reply) => reply,
            Err(error) => {
                if !lose_contact(fleet, leases) && fleet.members.load(Relaxed) > 0 {
                    tracing::warn!(target: "leeway", %error, "the shared limits are out of reach");
                }
                return Err(error);
            }
        };

        fleet.members.store(reply.members, Relaxed);
        if fleet.is_away.swap(false, Relaxed) {
            tracing::warn!(target: "leeway", "the shared limits are back");
        }
        fleet.pauses.write().hear(&reply.pauses, sent, Instant::now());
        if std::mem::replace(&mut self.epoch, reply.epoch) != self.epoch {
            [&fleet.leases, &fleet.purses].into_iter().for_each(Lease::list_all);
            has_more = true;
        }
        self.pauses_heard = reply.pauses_heard;
        for (reported, part) in budgets.iter().zip(reply.budgets) {
            if let Some((budget, left_with)) = fleet.budgets.lock().get_mut(&reported.name) {
                budget.adjust(part - reported.balance);
                *left_with = part;
            }
        }
        let mut has_news = false;
        for ((lease, ask), grant) in leases.into_iter().zip(&asks).zip(&reply.grants) {
            has_news |= hand_over(fleet, lease, ask, grant, sent);
        }
        Ok(match (has_more, has_news) {
            (true, _) => Duration::ZERO,
            (_, true) => SPAN,
            _ => HEARTBEAT,
        })
    }
}

/// Returns whether the lease will soon have more to report.
fn hand_over(fleet: &Shared, lease: Arc<Lease>, ask: &Ask, grant: &Grant, sent: Instant) -> bool {
    let mut state = lease.state.lock();
    state.books.hear(ask, grant, sent, Instant::now());
    state.is_listed = !state.books.is_idle();
    if state.is_listed {
        fleet.listed.lock().push_back(lease.clone());
    }
    let (waker, has_news) = (state.waker.take(), state.books.has_news());
    // Waking takes the gate's lock, under which this one is taken.
    drop(state);
    waker.into_iter().for_each(|waker| waker.wake());
    has_news
}

/// Turns every waiter to the rule for when Redis is away. Returns whether it was away already.
fn lose_contact(fleet: &Shared, unanswered: Vec<Arc<Lease>>) -> bool {
    fleet.listed.lock().extend(unanswered);
    let was_away = fleet.is_away.swap(true, Relaxed);
    let listed =
        if was_away { Vec::new() } else { Vec::from_iter(fleet.listed.lock().iter().cloned()) };
    for lease in listed {
        let mut state = lease.state.lock();
        state.books.lose_contact();
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(|waker| waker.wake());
    }
    was_away
}
