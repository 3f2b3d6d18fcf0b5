use std::any::Any;
use std::fmt::Debug;
use std::ops::BitOr;
use std::task::Waker;

use crate::gate::Afterwards;
use crate::{
    Cost, Demand, Event, Gate, Key, Outcome, Reading, Reason, Refusal, Time, Unit, Usage, Verdict,
};

/// A limit, as a plain state machine. The [`Gate`](crate::Gate) does the locking and waiting.
pub trait Capacity: Any + Debug + Send + Sync {
    /// What the gate must tell this capacity. What nobody needs costs nothing.
    fn needs(&self) -> Needs;

    /// When `demand` would fit. It may be several calls' worth, and more than the limit holds.
    fn check(&mut self, moment: &mut Moment<'_>, demand: &Demand) -> Wait;

    /// A time before which `demand` surely cannot all have been admitted. The gate refuses at
    /// once a call whose deadline is earlier, so err on the early side.
    fn earliest(&mut self, _moment: &mut Moment<'_>, _demand: &Demand) -> Time {
        Time::ZERO
    }

    /// Asked about a call that does not fit: why, and may it wait?
    fn standing(&mut self, moment: &mut Moment<'_>, cost: Cost) -> Standing;

    /// Takes the cost of a call that [`check`](Self::check) has just let through.
    fn charge(&mut self, moment: &mut Moment<'_>, call: &Admission);

    /// The head of a call's response has come, or an error in its place.
    fn answered(
        &mut self,
        _moment: &mut Moment<'_>,
        _call: &Admission,
        _outcome: &Outcome,
        _reading: &Reading<'_>,
    ) {
    }

    /// A call is over. This comes once for each charge.
    fn finished(&mut self, _moment: &mut Moment<'_>, _call: &Admission, _ending: &Ending) {}

    /// Whether a key with no call in flight could be forgotten without gaining by it.
    fn is_at_rest(&mut self, moment: &mut Moment<'_>) -> bool;
}

/// When a demand would fit. A later answer is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// It fits now.
    None,
    /// Ask again at this time, or sooner if a call in flight is answered or ends.
    Until(Time),
    /// Ask again when a call in flight is answered or ends.
    Release,
}

impl Wait {
    /// No wait if `time` has come, and otherwise until then.
    #[inline]
    pub fn until(time: Time, now: Time) -> Self {
        if time <= now { Self::None } else { Self::Until(time) }
    }

    /// The time to ask again, if there is one.
    pub fn time(self) -> Option<Time> {
        match self {
            Self::Until(time) => Some(time),
            Self::None | Self::Release => None,
        }
    }
}

/// Whether a call that does not fit may wait, and the refusal it gets if it does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It may wait, if the line allows.
    MayWait(Refusal),
    /// It may keep a place that it has, or rejoin as a retry. A new call is refused.
    NoNewCalls(Refusal),
    /// Waiting is useless.
    Hopeless(Refusal),
}

impl Standing {
    /// The refusal that the call gets if it does not wait.
    pub fn refusal(self) -> Refusal {
        let (Self::MayWait(refusal) | Self::NoNewCalls(refusal) | Self::Hopeless(refusal)) = self;
        refusal
    }

    /// Orders standings, from a short wait up to a call that can never pass.
    pub fn gravity(&self) -> impl Ord + use<> {
        match self {
            Self::MayWait(refusal) => (u8::from(refusal.reason != Reason::Asking), refusal.wait),
            Self::NoNewCalls(refusal) => (2, refusal.wait),
            Self::Hopeless(refusal) => (3 + u8::from(refusal.wait.is_none()), refusal.wait),
        }
    }
}

/// What a [`Capacity`] wants to be told. Combine them with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs(u8);

impl Needs {
    /// Only checks and charges.
    pub const NOTHING: Self = Self(0);
    /// A true [`Admission::at`].
    pub const TIME: Self = Self(1);
    /// [`Capacity::finished`].
    pub const ENDINGS: Self = Self(2);
    /// [`Capacity::answered`], and endings.
    pub const ANSWERS: Self = Self(4 | Self::ENDINGS.0);
    /// Answers with their budgets read. It promises to hold calls back after a throttle, so
    /// retries of throttled calls are spared the retry budget.
    pub const READINGS: Self = Self(8 | Self::ANSWERS.0);

    #[inline]
    pub(crate) const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Needs {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// An admitted call, as capacities know it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Admission {
    /// Rises with each call that the gate admits.
    pub serial: u64,
    /// When it was admitted, if [`Needs::TIME`] was asked for.
    pub at: Time,
    /// What it was charged.
    pub cost: Cost,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Ending {
    /// The last word on it, or `None` if it was dropped before an answer came.
    pub verdict: Option<Verdict>,
    /// The tokens that it really used, if the response said.
    pub usage: Option<Usage>,
    /// The verdict on its answer, if one was reported before this.
    pub answer: Option<Verdict>,
    /// It was never made, and its whole cost is given back.
    pub refunded: bool,
}

impl Ending {
    /// What the call really took in this unit, if that is known.
    #[inline]
    pub fn used(&self, unit: Unit) -> Option<u64> {
        if self.refunded { Some(0) } else { self.usage?.amount(unit) }
    }
}

/// The present, as a [`Capacity`] sees it. The clock is read at most once, and only if asked.
pub struct Moment<'a> {
    gate: &'a Gate,
    now: Option<Time>,
    pub(crate) key: Key,
    pub(crate) waiting_since: Option<Time>,
    /// Seldom needed, and so not made until it is.
    pub(crate) afterwards: Option<Afterwards>,
}

impl<'a> Moment<'a> {
    #[inline]
    pub(crate) fn new(gate: &'a Gate) -> Self {
        Self { gate, now: None, key: Key::NONE, waiting_since: None, afterwards: None }
    }

    /// The time.
    #[inline]
    pub fn now(&mut self) -> Time {
        *self.now.get_or_insert_with(|| self.gate.now())
    }

    #[inline]
    pub(crate) fn time_if_read(&self) -> Time {
        self.now.unwrap_or_default()
    }

    /// The key whose capacity is being asked, or [`Key::NONE`] for a shared one.
    pub fn key(&self) -> Key {
        self.key
    }

    /// When the call being charged joined the line, if it had to.
    #[inline]
    pub fn waiting_since(&self) -> Option<Time> {
        self.waiting_since
    }

    /// Makes the gate ask this capacity again, for one that is changed from outside. It takes the
    /// gate's lock, so wake it with no lock held that the capacity takes.
    pub fn waker(&self) -> Waker {
        self.gate.waker(self.key)
    }

    /// Sends an event once the gate's lock is released.
    pub fn emit(&mut self, event: Event<'static>) {
        self.afterwards().events.push(event);
    }

    pub(crate) fn afterwards(&mut self) -> &mut Afterwards {
        self.afterwards.get_or_insert_default()
    }
}

impl Debug for Moment<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Moment").field("key", &self.key).finish_non_exhaustive()
    }
}
