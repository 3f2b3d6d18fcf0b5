//! [`Books`], shared between the calls that use them and the task that syncs them.

use std::sync::{Arc, Weak};
use std::task::Waker;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::books::{Answer, Books};
use crate::wire::Rule;
use crate::{Fleet, WhenAway};

#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) fleet: Fleet,
    /// The same in every process.
    pub(crate) name: String,
    pub(crate) state: Mutex<State>,
}

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) books: Books,
    /// Whether the syncing task has it on its list.
    pub(crate) is_listed: bool,
    /// Set while a call waits to hear from the server.
    pub(crate) waker: Option<Waker>,
}

impl Lease {
    pub(crate) fn new(fleet: &Fleet, name: String, rule: Rule) -> Arc<Self> {
        // Short enough for Lua to print exactly.
        let books = Books::new(rule, rand::random_range(0..1 << 46), Instant::now());
        let state = Mutex::new(State { books, is_listed: false, waker: None });
        let lease = Arc::new(Self { fleet: fleet.clone(), name, state });
        let mut all =
            if matches!(rule, Rule::Purse { .. }) { &fleet.0.purses } else { &fleet.0.leases }
                .lock();
        if all.len() == all.capacity() {
            all.retain(|lease| lease.strong_count() > 0);
            let room = all.len();
            all.reserve(room);
        }
        all.push(Arc::downgrade(&lease));
        lease
    }

    /// Has the next round trips cover each of these that has a limit.
    pub(crate) fn list_all(leases: &Mutex<Vec<Weak<Self>>>) {
        let leases = Vec::from_iter(leases.lock().iter().filter_map(Weak::upgrade));
        for lease in leases {
            let state = &mut *lease.state.lock();
            if state.books.rule.size() < u64::MAX {
                lease.list(state, false);
            }
        }
    }

    /// Changes the books. If `change` returns true, the server hears of it at once.
    pub(crate) fn change(self: &Arc<Self>, change: impl FnOnce(&mut Books) -> bool) {
        let state = &mut *self.state.lock();
        let is_urgent = change(&mut state.books);
        self.list(state, is_urgent);
    }

    fn list(self: &Arc<Self>, state: &mut State, is_urgent: bool) {
        if !std::mem::replace(&mut state.is_listed, true) {
            self.fleet.0.listed.lock().push_back(self.clone());
        }
        if is_urgent {
            self.fleet.0.urgent.notify_one();
        }
    }

    /// Unless the answer is yes, the waker is woken when the server has next been heard from.
    pub(crate) fn check(
        self: &Arc<Self>,
        amount: u64,
        now: Instant,
        waker: impl FnOnce() -> Waker,
    ) -> Answer {
        let (state, fleet) = (&mut *self.state.lock(), self.fleet.state());
        let answer = match self.fleet.0.when_away {
            _ if !fleet.is_away => state.books.check(amount, now),
            WhenAway::Share => state.books.check_share(amount, fleet.members, now),
            WhenAway::Refuse => Answer::Away,
            WhenAway::Allow => Answer::Yes,
        };
        if answer != Answer::Yes {
            state.waker.get_or_insert_with(waker);
            self.list(state, answer == Answer::Asking);
        }
        answer
    }

    pub(crate) fn take(self: &Arc<Self>, amount: u64, at: Instant, now: Instant) {
        self.change(|books| books.take(amount, self.fleet.state().members, at, now));
    }
}
