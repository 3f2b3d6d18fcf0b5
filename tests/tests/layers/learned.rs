//! What a learner concludes from a reading: waits, forecasts, and when a key can be forgotten.

use std::assert_matches;

use futures_util::FutureExt;
use tokio::time::advance;
use tower::Layer;
use tower_leeway::core::{Reading, Refill, Reset, Standing};
use tower_leeway::header_budget::{Learned, Learner};
use tower_leeway::{
    Backoff, Call, Cost, Deadline, HeaderBudgetLayer, Key, KeyBy, Keys, Leeway, Outcome, Reason,
    ResponseExt, Unit, Verdict,
};
use tower_leeway_tests::secs;
use tower_leeway_tests::upstream::{Upstream, get, reason, send, status};

/// A budget of 600, with what is left of it and the seconds to its reset.
type Budget = (Unit, Refill, f64, Option<f64>);

const fn bucket(left: f64) -> Budget {
    (Unit::Requests, Refill::Continuous, left, Some((600.0 - left) / 2.0))
}

const fn window(left: f64) -> Budget {
    (Unit::Requests, Refill::Windowed, left, Some(200.0))
}

fn reading((unit, refill, left, reset): Budget) -> Reading<'static> {
    let mut reading = Reading::default();
    let budget = reading.entry("a").unwrap();
    (budget.unit, budget.refill, budget.limit) = (Some(unit), refill, Some(600.0));
    (budget.remaining, budget.reset) = (Some(left), reset.map(secs).map(Reset::After));
    budget.window = reset.map(|_| secs(300.0));
    reading
}

struct Rig(HeaderBudgetLayer);

impl Rig {
    /// It has room for one key, whose first call is a minute and a half after it is made.
    async fn new(learner: Learner) -> Self {
        let layer = HeaderBudgetLayer::new(learner.without_slow_start());
        let layer = layer.keys(Keys::by(KeyBy::TENANT).max(1));
        advance(secs(90.0)).await;
        Self(layer)
    }

    async fn after(budget: Budget) -> Self {
        let rig = Self::new(Learner::default()).await;
        rig.answer(Cost::default(), Verdict::Success, reading(budget));
        rig
    }

    fn answer(&self, cost: Cost, outcome: impl Into<Outcome>, reading: Reading<'static>) {
        self.0.gate().try_acquire(cost).unwrap().answered(&outcome.into(), || reading);
    }

    fn learned(&self) -> Learned {
        self.0.handle().learned().remove(0).1
    }

    fn standing(&self) -> Option<Standing> {
        self.0.gate().obstacle(Call::default())
    }

    async fn seconds_until_forgotten(&self) -> u32 {
        for second in 0.. {
            if self.0.gate().try_acquire(Call::default().key(Key::of("other"))).is_ok() {
                return second;
            }
            advance(secs(1.0)).await;
        }
        unreachable!()
    }
}

fn pause(seconds: f64) -> Outcome {
    Outcome::new(Verdict::Throttled).with_wait(secs(seconds))
}

#[tokio::test(start_paused = true)]
async fn a_key_is_forgotten_only_when_it_is_idle_unpaused_and_full() {
    for (budget, seconds) in [(bucket(599.0), 60), (bucket(400.0), 100), (window(599.0), 200)] {
        assert_eq!(Rig::after(budget).await.seconds_until_forgotten().await, seconds);
    }
    let rig = Rig::new(Learner::default()).await;
    rig.answer(Cost::requests(900), Verdict::Success, reading(bucket(599.0)));
    rig.0.gate().try_acquire(Cost::requests(1)).map(drop).unwrap();
    rig.answer(Cost::default(), pause(70.0), Reading::default());
    assert_eq!(rig.learned().paused_for, secs(70.0));
    assert_eq!(rig.seconds_until_forgotten().await, 70);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_is_given_up_only_if_the_budget_surely_cannot_meet_it() {
    // Prices are estimates, so a forecast counts on only four fifths of one.
    for (budget, cost, surely_not_before) in [
        (bucket(20.0), 100, Some(30.0)),
        (window(0.0), 1, Some(200.0)),
        (window(20.0), 100, None),
        ((Unit::Requests, Refill::Continuous, 20.0, None), 100, None),
    ] {
        let rig = Rig::after(budget).await;
        let is_given_up = |seconds| {
            let call = Call::from(Cost::requests(cost)).deadline(Deadline::after(secs(seconds)));
            let result = rig.0.gate().acquire(call).now_or_never();
            result.is_some_and(|it| reason(&it) == Some(Reason::Deadline))
        };
        let edge = surely_not_before.unwrap_or(0.2);
        let expected = [surely_not_before.is_some(), false];
        assert_eq!([edge - 0.1, edge + 0.1].map(is_given_up), expected, "{budget:?}");
    }

    let rig = Rig::after(bucket(220.0)).await;
    let _unconfirmed = rig.0.gate().try_acquire(Cost::requests(100)).unwrap();
    for (seconds, is_given_up) in [(49.9, true), (50.1, false)] {
        let call = Call::from(Cost::requests(400)).deadline(Deadline::after(secs(seconds)));
        assert_eq!(rig.0.gate().acquire(call).now_or_never().is_some(), is_given_up);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_names_the_budget_and_is_hopeless_only_past_the_longest_wait() {
    for (longest, is_hopeless) in [(210.0, false), (190.0, true)] {
        for outcome in [Outcome::SUCCESS, pause(200.0)] {
            let rig = Rig::new(Learner::default().longest_wait(secs(longest))).await;
            rig.answer(Cost::default(), outcome, reading(window(0.0)));
            let standing = rig.standing().unwrap();
            assert_eq!(matches!(standing, Standing::Hopeless(_)), is_hopeless);
            assert_eq!(standing.refusal().quota, Some((600, secs(300.0))));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_probe_that_passes_wipes_what_was_learned_and_the_settings_outlast_it() {
    let rig = Rig::after(window(500.0)).await;
    advance(secs(61.0)).await;
    rig.answer(Cost::default(), Verdict::Success, Reading::default());
    assert_eq!(rig.learned().budgets.len(), 1);

    let rig = Rig::new(Learner::default().longest_wait(secs(100.0))).await;
    for _ in 0..2 {
        rig.answer(Cost::default(), pause(200.0), reading(window(0.0)));
        assert_matches!(rig.standing(), Some(Standing::Hopeless(_)));
        advance(secs(60.0)).await;
        rig.answer(Cost::default(), Verdict::Success, Reading::default());
        assert!(rig.learned().budgets.is_empty());
        (0..9).for_each(|_| rig.answer(Cost::default(), Verdict::Success, Reading::default()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttle_shows_a_hidden_limit_only_if_the_budget_had_room_for_the_call() {
    let tokens = |left| (Unit::Tokens, Refill::Windowed, left, Some(200.0));
    for (budget, is_hidden) in
        [(window(1.0), false), (window(2.0), true), (tokens(100.0), false), (tokens(101.0), true)]
    {
        let rig = Rig::new(Learner::default()).await;
        rig.answer(Cost::tokens(50), Verdict::Throttled, reading(budget));
        assert_eq!(rig.learned().hidden_rate.is_some(), is_hidden, "{budget:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_success_under_a_limit_of_zero_says_that_there_is_no_such_limit() {
    for (verdict, budgets) in [(Verdict::Success, 0), (Verdict::Throttled, 1)] {
        let (rig, mut reading) = (Rig::new(Learner::default()).await, reading(window(0.0)));
        reading.entry("a").unwrap().limit = Some(0.0);
        rig.answer(Cost::default(), verdict, reading);
        assert_eq!(rig.learned().budgets.len(), budgets);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bare_429_from_a_provider_that_serves_us_costs_half_an_attempt() {
    let asking = || status(429).header("retry-after-ms", 1);
    for (served, refusal, allowed, made) in [
        (30, status(429), 3, 6),
        (29, status(429), 3, 3),
        (30, asking(), 3, 3),
        (30, status(503), 3, 3),
        // After 21 in a row, most recent calls have been refused.
        (30, status(429), 20, 31),
    ] {
        let upstream = Upstream::new(
            move |count, _| if count < served { status(200) } else { refusal.clone() },
        );
        let retry = |it: tower_leeway::RetryLayer| {
            let it = it.backoff(Backoff::constant(secs(0.0))).attempts(allowed);
            it.budget(tower_leeway::retry::RetryBudget::unlimited())
        };
        let service = Leeway::http().retry(retry).build().unwrap().layer(upstream);
        for _ in 0..served {
            send(&service, get("a")).await.unwrap();
        }
        assert_eq!(send(&service, get("a")).await.unwrap().attempts(), made, "{served} {allowed}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_never_all_end_are_counted_after_the_ledger_has_let_them_go() {
    let rig = Rig::new(Learner::default()).await;
    let mut large = reading(window(50_000.0));
    large.entry("a").unwrap().limit = Some(50_001.0);
    rig.answer(Cost::default(), Verdict::Success, large);
    let permits = Vec::from_iter((0..40_000).map(|_| rig.0.gate().try_acquire(Cost::default())));
    assert!(permits.iter().all(Result::is_ok));
    assert_eq!(rig.learned().budgets[0].level, 10_000.0);
    assert!(rig.0.gate().try_acquire(Cost::requests(10_001)).is_err());
}
