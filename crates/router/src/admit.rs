//! Finds an attempt its channel.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::{Instant, sleep};
use tower_leeway_core::{
    Acquire, AttemptScope, Call, Error, Key, Permit, Reason, Refusal, Standing,
};

use crate::plan::{Choice, Plan};
use crate::route::Target;
use crate::wallet::{Reservation, Shortfall};

/// This many in each hundred are added to the estimated input that a spend cap reserves.
const INPUT_MARGIN: u64 = 50;
/// How long a channel that had no room is passed over, at least and at most.
const BUSY_HINT: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(100));
/// The wait hint where no channel can give one.
const USUAL_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Admitted<'a> {
    pub(crate) choice: &'a Choice,
    pub(crate) target: &'a Target,
    pub(crate) permit: Permit,
    pub(crate) reservation: Reservation,
}

type Won<'a> = Result<(&'a Target, Permit), Refusal>;

/// One attempt's search among one model's channels.
struct Search<'a, S> {
    plan: &'a Plan<S>,
    choice: &'a Choice,
    call: Call,
    since: Instant,
    /// Channels whose own caps are, for now, all reserved by calls in flight.
    reserved_out: SmallVec<usize, 2>,
}

struct Counted<'a>(&'a AtomicUsize);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

fn refusal_of(error: Error) -> Refusal {
    error.refusal().copied().unwrap_or(Refusal::new(Reason::Closed))
}

impl<S> Plan<S> {
    /// Waits for a channel, for each model in turn. A refusal is that of the first.
    pub(crate) async fn admit(&self, since: Instant) -> Result<Admitted<'_>, Refusal> {
        let (call, mut first) = (AttemptScope::current().apply(self.call), None);
        for choice in &self.choices {
            if choice.is_degraded && first.is_some_and(|it: Refusal| it.reason == Reason::SpendCap)
            {
                break;
            }
            let mut admission = pin!(Search::new(self, choice, call, since).admit());
            let waiting = poll_fn(|cx| {
                let polled = admission.as_mut().poll(cx);
                AttemptScope::report(|report| report.waiting = polled.is_pending());
                polled
            });
            match waiting.await {
                Ok(admitted) => return Ok(admitted),
                Err(refusal) => first = first.or(Some(refusal)),
            }
        }
        Err(first.unwrap_or(Refusal::new(Reason::UnknownModel)))
    }

    /// Whether the next attempt would go to a channel that the call has not failed on.
    pub(crate) fn has_alternative(&self, is_final: bool) -> bool {
        // Another model stands in only once this one's channels are out.
        let choices = self.choices.iter().take(if is_final { usize::MAX } else { 1 });
        choices.into_iter().any(|choice| {
            let search = Search::new(self, choice, self.call, Instant::now());
            let mut targets = self.route(choice).targets.iter();
            targets.any(|target| search.is_promising(target, is_final))
        })
    }
}

impl<'a, S> Search<'a, S> {
    fn new(plan: &'a Plan<S>, choice: &'a Choice, call: Call, since: Instant) -> Self {
        Self { plan, choice, call, since, reserved_out: SmallVec::new() }
    }

    fn at(&self, target: &Target) -> Call {
        Plan::<S>::at(self.call, self.choice, target)
    }

    fn targets(&self) -> &'a [Target] {
        &self.plan.route(self.choice).targets
    }

    fn over_a_cap(&self, target: &Target) -> Option<Refusal> {
        if self.reserved_out.contains(&target.index) {
            return Some(Refusal::new(Reason::Busy).with_wait(USUAL_WAIT));
        }
        let price = self.plan.price(self.choice, target, INPUT_MARGIN);
        self.plan.wallets(target).find_map(|wallet| wallet.refusal(price))
    }

    fn obstacle(&self, target: &Target) -> Option<Standing> {
        self.over_a_cap(target)
            .map(Standing::Hopeless)
            .or_else(|| target.live.gate.obstacle(self.at(target)))
    }

    /// Whether the call has failed there, and if so whether for good.
    fn failure(&self, target: &Target) -> Option<bool> {
        let tried = self.plan.tried.lock();
        tried.iter().filter(|it| it.channel == target.index).map(|it| it.is_final).max()
    }

    /// Whether a channel is untried, and up. `at_worst` takes one that will be up later, too.
    fn is_promising(&self, target: &Target, at_worst: bool) -> bool {
        self.failure(target).is_none()
            && match self.obstacle(target) {
                None => true,
                Some(Standing::Hopeless(_)) => false,
                Some(Standing::NoNewCalls(_)) => at_worst,
                Some(Standing::MayWait(it)) => {
                    at_worst
                        || it.reason != Reason::Paused
                        || it.wait <= Some(self.plan.table.rules.spill_after)
                }
            }
    }

    async fn admit(mut self) -> Result<Admitted<'a>, Refusal> {
        let (plan, choice, mut turn) = (self.plan, self.choice, None);
        loop {
            let (target, permit) = match self.targets() {
                [only] if self.failure(only) != Some(true) => self.join(only).await?,
                _ => match self.offer() {
                    Some(won) => won,
                    None => Box::pin(self.wait()).await?,
                },
            };
            let price = plan.price(choice, target, INPUT_MARGIN);
            let mut reserved = Reservation::make(plan.wallets(target), price);
            while let Err(Shortfall::Asking(answered)) = reserved {
                Box::pin(answered).await;
                reserved = Reservation::make(plan.wallets(target), price);
            }
            match reserved {
                Ok(reservation) => return Ok(Admitted { choice, target, permit, reservation }),
                Err(shortfall) => {
                    permit.refund();
                    Box::pin(self.overcome(shortfall, target, &mut turn)).await?;
                }
            }
        }
    }

    /// Turns to another channel, or waits for calls in flight to settle. Those who wait for one
    /// wallet queue at the turnstile, and only the first, who holds the `turn`, is woken.
    async fn overcome(
        &mut self,
        shortfall: Shortfall,
        target: &Target,
        turn: &mut Option<(Key, Permit)>,
    ) -> Result<(), Refusal> {
        let (wallet, settled) = match shortfall {
            Shortfall::UntilSettled(wallet, settled) => (wallet, settled),
            Shortfall::StoreAway => return Err(Refusal::new(Reason::StoreAway)),
            Shortfall::Spent | Shortfall::Asking(_) => return Ok(()),
        };
        if wallet == target.live.wallet.key() {
            self.reserved_out.push(target.index);
            if self.targets().iter().any(|other| self.is_promising(other, false)) {
                return Ok(());
            }
        }
        self.reserved_out.clear();
        let table = &self.plan.table;
        if table.rules.places == 0 {
            return Err(Refusal::new(Reason::Busy).with_wait(USUAL_WAIT));
        }
        if turn.as_ref().is_some_and(|(held, _)| *held == wallet) {
            settled.await;
        } else {
            *turn = None;
            let granted = table.turnstile.acquire(self.call.key(wallet)).await;
            *turn = Some((wallet, granted.map_err(|it| refusal_of(it).with_wait(USUAL_WAIT))?));
        }
        Ok(())
    }

    /// With no choice to make, a call waits in the channel's own line.
    async fn join(&self, only: &'a Target) -> Won<'a> {
        self.over_a_cap(only).map_or(Ok(()), Err)?;
        Ok((only, only.live.gate.acquire(self.at(only)).await.map_err(refusal_of)?))
    }

    /// The usual case: a first attempt, nobody waiting, and room at the first priority.
    fn offer(&self) -> Option<(&'a Target, Permit)> {
        let route = self.plan.route(self.choice);
        if route.waiting.load(Relaxed) > 0 || !self.plan.tried.lock().is_empty() {
            return None;
        }
        let now = (self.since - self.plan.table.origin).as_nanos() as u64;
        let hopeful =
            route.in_turn(route.levels.first()?).filter(|it| it.busy_until.load(Relaxed) <= now);
        hopeful.filter(|target| self.over_a_cap(target).is_none()).find_map(|target| {
            let missed = |standing: Standing| {
                let wait =
                    standing.refusal().wait.unwrap_or_default().clamp(BUSY_HINT.0, BUSY_HINT.1);
                target.busy_until.store(now + wait.as_nanos() as u64, Relaxed);
            };
            Some((target, target.live.gate.offer(self.at(target)).map_err(missed).ok()?))
        })
    }

    async fn wait(&self) -> Won<'a> {
        let (table, route) = (&self.plan.table, self.plan.route(self.choice));
        let is_retry = !self.plan.tried.lock().is_empty();
        let has_untried = is_retry && self.targets().iter().any(|it| self.is_promising(it, false));
        let is_open = |target: &Target| match self.failure(target) {
            None => true,
            Some(is_final) => !is_final && !has_untried,
        };
        let least = self.least_obstacle(is_open);
        match least {
            Some(Standing::Hopeless(refusal)) => return Err(refusal),
            Some(Standing::NoNewCalls(refusal)) if !is_retry => return Err(refusal),
            _ => {}
        }

        route.waiting.fetch_add(1, Relaxed);
        let _counted = Counted(&route.waiting);
        // A retry has had its turn, and would hold up those who can use the channels that it cannot.
        let _turn = if is_retry || table.rules.places == 0 {
            Permit::default()
        } else {
            let hint = least.and_then(|standing| standing.refusal().wait).max(Some(USUAL_WAIT));
            let turn = table.turnstile.acquire(self.call.and_key(self.choice.key)).await;
            turn.map_err(|error| refusal_of(error).with_wait(hint))?
        };
        self.race(is_open).await
    }

    /// What is in the way at the best of the channels.
    fn least_obstacle(&self, is_open: impl Fn(&Target) -> bool) -> Option<Standing> {
        let mut least = None;
        for target in self.targets().iter().filter(|target| is_open(target)) {
            let standing = self.obstacle(target)?;
            if matches!(standing, Standing::MayWait(_)) {
                return Some(standing);
            }
            least = least.into_iter().chain([standing]).min_by_key(Standing::gravity);
        }
        least.or(Some(Standing::Hopeless(Refusal::new(Reason::ChannelsOut))))
    }

    /// Stands in the lines of one priority after another, and takes the first permit.
    /// Leaving the other lines costs nothing, since a waiter is charged only when it claims.
    async fn race(&self, is_open: impl Fn(&Target) -> bool) -> Won<'a> {
        let route = self.plan.route(self.choice);
        let (mut lines, mut refusals, mut patience) = (Vec::new(), Vec::new(), Duration::ZERO);
        for (number, level) in route.levels.iter().enumerate() {
            let mut soonest = Duration::MAX;
            let mut joinable = Vec::new();
            for target in route.in_turn(level).filter(|target| is_open(target)) {
                let over = self.over_a_cap(target).map(Standing::Hopeless);
                match over.map_or_else(|| target.live.gate.offer(self.at(target)), Err) {
                    Ok(permit) => return Ok((target, permit)),
                    Err(Standing::Hopeless(refusal)) => refusals.push(refusal),
                    Err(standing) => {
                        if let Standing::MayWait(refusal) = standing {
                            soonest = soonest.min(refusal.wait.unwrap_or_default());
                        }
                        joinable.push(target);
                    }
                }
            }
            for target in joinable {
                let mut line =
                    vec![(target, target.live.gate.acquire(self.at(target).returning()))];
                // A permit may come at once, and a second must not be taken then.
                if let Some(won) =
                    first_permit(&mut line, &mut refusals, Some(Duration::ZERO)).await
                {
                    return Ok(won);
                }
                lines.append(&mut line);
            }

            patience = patience.saturating_add(self.plan.table.rules.spill_after);
            let left = patience.saturating_sub(self.since.elapsed());
            // Each call behind this one would wait about as long again.
            let backlog = route.waiting.load(Relaxed).try_into().unwrap_or(u32::MAX);
            let limit = if soonest.saturating_mul(backlog) > left { Duration::ZERO } else { left };
            let is_last = number + 1 == route.levels.len();
            if let Some(won) =
                first_permit(&mut lines, &mut refusals, (!is_last).then_some(limit)).await
            {
                return Ok(won);
            }
        }
        let is_lasting = |it: &Refusal| {
            matches!(
                it.reason,
                Reason::ChannelsOut | Reason::SpendCap | Reason::Unpriced | Reason::TooLarge { .. }
            )
        };
        let best =
            refusals.into_iter().min_by_key(|it| (is_lasting(it), it.wait.is_none(), it.wait));
        Err(best.unwrap_or(Refusal::new(Reason::ChannelsOut)))
    }
}

/// The first permit from any line, unless all refuse or `limit` passes first.
async fn first_permit<'a>(
    lines: &mut Vec<(&'a Target, Acquire)>,
    refusals: &mut Vec<Refusal>,
    limit: Option<Duration>,
) -> Option<(&'a Target, Permit)> {
    let mut timer = pin!(limit.filter(|limit| !limit.is_zero()).map(sleep));
    poll_fn(|cx| {
        let mut index = 0;
        while let Some((target, acquire)) = lines.get_mut(index) {
            match Pin::new(acquire).poll(cx) {
                Poll::Ready(Ok(permit)) => return Poll::Ready(Some((*target, permit))),
                Poll::Ready(Err(error)) => {
                    refusals.push(refusal_of(error));
                    drop(lines.remove(index));
                }
                Poll::Pending => index += 1,
            }
        }
        if lines.is_empty() || limit == Some(Duration::ZERO) {
            return Poll::Ready(None);
        }
        timer.as_mut().as_pin_mut().map_or(Poll::Pending, |timer| timer.poll(cx).map(|()| None))
    })
    .await
}
