use std::sync::Arc;
use std::task::Wake;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;
use tokio::time::Instant;
use tower_leeway_core::{Key, Reason, Refusal};
use tower_leeway_llm::Money;

use crate::{Funding, Local, Store, Treasury};

const DAY: u64 = 86_400;

/// The most that may be spent. The default has no cap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caps {
    /// For as long as the wallet lives.
    pub total: Option<Money>,
    /// In each day, from midnight UTC.
    pub daily: Option<Money>,
}

/// What has been spent, under its [`Caps`]. Clones share it.
///
/// A router has one, and so has each channel. As a request extension it caps a tenant.
#[derive(Clone, Debug)]
pub struct Wallet {
    books: Arc<Mutex<Books>>,
    settled: Arc<Settled>,
}

#[derive(Debug, Default)]
struct Settled(Arc<Notify>);

impl Wake for Settled {
    fn wake(self: Arc<Self>) {
        self.0.notify_waiters();
    }
}

#[derive(Debug)]
struct Books {
    caps: Caps,
    total: Money,
    /// A day's number, and what was spent in it.
    day: (u64, Money),
    reserved: Money,
    /// The time since the epoch is counted on tokio's clock from here, so that tests can pause it.
    origin: (Instant, Duration),
    treasury: Option<Box<dyn Treasury>>,
}

/// Why an amount cannot be reserved.
pub(crate) enum Shortfall {
    /// A cap has been reached.
    Spent,
    /// Calls in flight have reserved the rest, and will probably use less.
    UntilSettled(Key, OwnedNotified),
    /// A shared store will answer in a moment.
    Asking(OwnedNotified),
    StoreAway,
}

impl Books {
    /// Starts a new day if one has come, and gives the time until the next.
    fn turn_page(&mut self) -> Duration {
        let now = (self.origin.1 + self.origin.0.elapsed()).as_secs();
        if self.day.0 != now / DAY {
            self.day = (now / DAY, Money::ZERO);
        }
        Duration::from_secs(DAY - now % DAY)
    }

    fn refusal(&mut self, amount: Option<Money>) -> Option<Refusal> {
        if self.caps == Caps::default() {
            return None;
        }
        let (Some(amount), tomorrow) = (amount, self.turn_page()) else {
            return Some(Refusal::new(Reason::Unpriced));
        };
        let passes = |cap: Option<Money>, spent: Money| cap.is_some_and(|cap| spent + amount > cap);
        let (total, today) = self.treasury.as_ref().and_then(|it| it.spent()).unwrap_or_default();
        let for_good =
            passes(self.caps.total, self.total.max(total)) || passes(self.caps.daily, Money::ZERO);
        (for_good || passes(self.caps.daily, self.day.1.max(today)))
            .then(|| Refusal::new(Reason::SpendCap).with_wait((!for_good).then_some(tomorrow)))
    }
}

impl Wallet {
    /// A wallet with nothing spent.
    pub fn new(caps: Caps) -> Self {
        Self::in_store(caps, &Local, "")
    }

    /// The wallet of this name in a store, whose caps cover all who share it.
    pub fn in_store(caps: Caps, store: &dyn Store, name: &str) -> Self {
        let settled = Arc::<Settled>::default();
        let treasury = store.treasury(name, settled.clone().into());
        treasury.iter().for_each(|treasury| treasury.set_caps(caps));
        let origin = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let books = Books {
            caps,
            total: Money::ZERO,
            day: (0, Money::ZERO),
            reserved: Money::ZERO,
            origin,
            treasury,
        };
        Self { books: Arc::new(Mutex::new(books)), settled }
    }

    /// Changes the caps. What is spent stays spent.
    pub fn set_caps(&self, caps: Caps) {
        let mut books = self.books.lock();
        books.caps = caps;
        books.treasury.iter().for_each(|treasury| treasury.set_caps(caps));
        drop(books);
        self.settled.0.notify_waiters();
    }

    /// All that this process has spent.
    pub fn spent(&self) -> Money {
        self.books.lock().total
    }

    pub(crate) fn key(&self) -> Key {
        Key::of(Arc::as_ptr(&self.books))
    }

    /// Why this amount will not fit, however the calls in flight end.
    pub(crate) fn refusal(&self, amount: Option<Money>) -> Option<Refusal> {
        self.books.lock().refusal(amount)
    }

    /// Returns whether the treasury holds the amount too. With no cap, it is not troubled.
    fn reserve(&self, amount: Option<Money>) -> Result<bool, Shortfall> {
        let mut books = self.books.lock();
        let (reserved, changed) = (books.reserved, || self.settled.0.clone().notified_owned());
        if books.refusal(amount.map(|amount| amount + reserved)).is_some() {
            return Err(match books.refusal(amount) {
                Some(_) => Shortfall::Spent,
                None => Shortfall::UntilSettled(self.key(), changed()),
            });
        }
        let amount = amount.unwrap_or_default();
        let treasury = books.treasury.as_ref().filter(|_| books.caps != Caps::default());
        let is_shared = treasury.is_some();
        // The wait begins before the question, or the answer could come between them.
        match treasury.map(|treasury| (changed(), treasury.reserve(amount))) {
            None | Some((_, Funding::Granted)) => books.reserved += amount,
            Some((changed, Funding::Asking)) => return Err(Shortfall::Asking(changed)),
            Some((changed, Funding::Short)) => {
                return Err(Shortfall::UntilSettled(self.key(), changed));
            }
            Some((_, Funding::Away)) => return Err(Shortfall::StoreAway),
        }
        Ok(is_shared)
    }

    fn settle(&self, reserved: Money, spent: Money, is_shared: bool) {
        {
            let mut books = self.books.lock();
            books.turn_page();
            books.reserved = books.reserved - reserved;
            books.total += spent;
            books.day.1 += spent;
            books.treasury.iter().filter(|_| is_shared).for_each(|it| it.settle(reserved, spent));
        }
        self.settled.0.notify_waiters();
    }
}

/// An amount set aside in several wallets. Dropping it spends nothing.
#[derive(Default)]
pub(crate) struct Reservation {
    wallets: SmallVec<(Wallet, bool), 3>,
    amount: Money,
    spent: Money,
}

impl Reservation {
    pub(crate) fn make<'a>(
        wallets: impl IntoIterator<Item = &'a Wallet>,
        amount: Option<Money>,
    ) -> Result<Self, Shortfall> {
        let mut reservation = Self::default();
        reservation.amount = amount.unwrap_or_default();
        for wallet in wallets {
            let is_shared = wallet.reserve(amount)?;
            reservation.wallets.extend(amount.map(|_| (wallet.clone(), is_shared)));
        }
        Ok(reservation)
    }

    pub(crate) fn settle(mut self, spent: Money) {
        self.spent = spent;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for (wallet, is_shared) in &self.wallets {
            wallet.settle(self.amount, self.spent, *is_shared);
        }
    }
}
