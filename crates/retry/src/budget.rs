use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// One retry, in the units that the balance is kept in.
const RETRY: u64 = 1_000_000;
/// A spent reserve is whole again after this long.
const RESERVE_REFILL: Duration = Duration::from_secs(20);
/// Quiet times save up no more than this many reserves.
const SAVINGS: u64 = 20;

/// Caps retries at a share of all calls, so that an outage is not met with more load.
///
/// Clones share one balance. The default allows 15%, with a reserve of 10.
#[derive(Clone, Debug)]
pub struct RetryBudget(Option<Arc<Account>>);

#[derive(Debug)]
struct Account {
    balance: AtomicU64,
    deposit: u64,
    reserve: u64,
    refilled_at: Mutex<Instant>,
}

impl RetryBudget {
    /// Each call earns `share` of a retry, and up to twenty times `reserve` can be saved.
    ///
    /// `reserve` retries are there from the start and come back over 20 s, so that a client
    /// which calls seldom can still retry.
    pub fn new(share: f64, reserve: u32) -> Self {
        let reserve = u64::from(reserve) * RETRY;
        let deposit = (share * RETRY as f64).round() as u64;
        let refilled_at = Mutex::new(Instant::now());
        Self(Some(Arc::new(Account { balance: reserve.into(), deposit, reserve, refilled_at })))
    }

    /// No cap.
    pub fn unlimited() -> Self {
        Self(None)
    }

    /// The retries that it would allow now, or `None` if it has no cap.
    pub fn balance(&self) -> Option<f64> {
        Some(self.0.as_ref()?.balance.load(Relaxed) as f64 / RETRY as f64)
    }

    /// The most retries that it can save up.
    #[doc(hidden)]
    pub fn most_saved(&self) -> f64 {
        self.0.as_ref().map_or(f64::INFINITY, |account| account.most() as f64 / RETRY as f64)
    }

    /// Adds retries to the balance, or takes them away, as when it is pooled with others.
    #[doc(hidden)]
    pub fn adjust(&self, retries: f64) {
        if let Some(account) = &self.0 {
            let change = (retries * RETRY as f64).round() as i64;
            account.balance.update(Relaxed, Relaxed, |it| {
                it.saturating_add_signed(change).min(account.most())
            });
        }
    }

    #[inline]
    pub(crate) fn deposit(&self) {
        if let Some(account) = &self.0 {
            account.add(account.deposit, account.most());
        }
    }

    pub(crate) fn withdraw(&self) -> bool {
        let Some(account) = &self.0 else { return true };
        let now = Instant::now();
        let elapsed =
            now.saturating_duration_since(std::mem::replace(&mut account.refilled_at.lock(), now));
        account.add(
            (account.reserve as f64 * elapsed.div_duration_f64(RESERVE_REFILL)) as u64,
            account.reserve,
        );
        account.balance.try_update(Relaxed, Relaxed, |balance| balance.checked_sub(RETRY)).is_ok()
    }
}

impl Account {
    #[inline]
    fn most(&self) -> u64 {
        self.reserve.max(RETRY) * SAVINGS
    }

    /// A full account is only read, so healthy traffic does not contend for it.
    #[inline]
    fn add(&self, amount: u64, up_to: u64) {
        let topped_up =
            |balance: u64| (balance < up_to).then(|| balance.saturating_add(amount).min(up_to));
        let _ = self.balance.try_update(Relaxed, Relaxed, topped_up);
    }
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self::new(0.15, 10)
    }
}
