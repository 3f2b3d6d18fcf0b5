use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;
use tokio::time::Instant;
use tower_leeway_core::{Key, Reason, Refusal};
use tower_leeway_llm::Money;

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
    settled: Arc<Notify>,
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
}

/// Why an amount cannot be reserved.
pub(crate) enum Shortfall {
    /// A cap has been reached.
    Spent,
    /// Calls in flight have reserved the rest, and will probably use less.
    UntilSettled(Key, OwnedNotified),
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
        let for_good = passes(self.caps.total, self.total) || passes(self.caps.daily, Money::ZERO);
        (for_good || passes(self.caps.daily, self.day.1))
            .then(|| Refusal::new(Reason::SpendCap).with_wait((!for_good).then_some(tomorrow)))
    }
}

impl Wallet {
    /// A wallet with nothing spent.
    pub fn new(caps: Caps) -> Self {
        let origin = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let books = Books {
            caps,
            total: Money::ZERO,
            day: (0, Money::ZERO),
            reserved: Money::ZERO,
            origin,
        };
        Self { books: Arc::new(Mutex::new(books)), settled: Arc::default() }
    }

    /// Changes the caps. What is spent stays spent.
    pub fn set_caps(&self, caps: Caps) {
        self.books.lock().caps = caps;
        self.settled.notify_waiters();
    }

    /// All that has been spent.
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

    fn reserve(&self, amount: Option<Money>) -> Result<(), Shortfall> {
        let mut books = self.books.lock();
        let reserved = books.reserved;
        if books.refusal(amount.map(|amount| amount + reserved)).is_some() {
            return Err(match books.refusal(amount) {
                Some(_) => Shortfall::Spent,
                None => Shortfall::UntilSettled(self.key(), self.settled.clone().notified_owned()),
            });
        }
        books.reserved += amount.unwrap_or_default();
        Ok(())
    }

    fn settle(&self, reserved: Money, spent: Money) {
        {
            let mut books = self.books.lock();
            books.turn_page();
            books.reserved = books.reserved - reserved;
            books.total += spent;
            books.day.1 += spent;
        }
        self.settled.notify_waiters();
    }
}

/// An amount set aside in several wallets. Dropping it spends nothing.
#[derive(Default)]
pub(crate) struct Reservation {
    wallets: SmallVec<[Wallet; 3]>,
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
            wallet.reserve(amount)?;
            reservation.wallets.extend(amount.map(|_| wallet.clone()));
        }
        Ok(reservation)
    }

    pub(crate) fn settle(mut self, spent: Money) {
        self.spent = spent;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.wallets.iter().for_each(|wallet| wallet.settle(self.amount, self.spent));
    }
}
