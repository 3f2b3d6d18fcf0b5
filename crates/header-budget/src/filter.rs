//! A Kalman filter over what a budget hides: its level, other people's use of it, and the price
//! of each thing that we do.
//!
//! Between two readings, `level += (refill - foreign) * time - prices · amounts`. Each reading
//! shows how wrong that was, and the error is shared out by how unsure we are of each term.

use tower_leeway_core::Unit;

use crate::ledger::{Amounts, ITEMS, Item, Seconds};

const LEVEL: usize = 0;
const FOREIGN: usize = 1;
const PRICES: usize = 2;
const TERMS: usize = PRICES + ITEMS;

type Vector = [f64; TERMS];

/// Other people's rate is taken to wander by this share of the refill in a second, which makes
/// the filter average it over about five.
const FOREIGN_DRIFT: f64 = 0.04;
/// A reading this many deviations off is a jump, such as a changed limit, and not noise.
const JUMP: f64 = 3.5;

/// What happened between two readings.
#[derive(Default)]
pub(crate) struct Stretch {
    /// The level that it is expected to end at.
    pub(crate) level: f64,
    /// The budget was full on the way, so the level before no longer matters.
    pub(crate) was_full: bool,
    /// The time and the amounts since it was last full.
    pub(crate) time: Seconds,
    pub(crate) amounts: Amounts,
}

#[derive(Clone, Debug)]
pub(crate) struct Filter {
    estimate: Vector,
    covariance: [Vector; TERMS],
    /// How unsure each price was at first.
    doubts: Amounts,
    /// The variance by which the level keeps straying from the model, whatever the cause.
    unrest: f64,
    /// The variance by which readings miss the level, as when they are taken late.
    scatter: f64,
    last_error: f64,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// A first guess at each price, and its doubt. The guesses lean high, which is safe.
fn first_prices(unit: Unit, unpriced_call: f64) -> [(f64, f64); ITEMS] {
    let mut prices = [(0.0, 0.0); ITEMS];
    let mut set = |item: Item, price, doubt| prices[item as usize] = (price, doubt);
    if unit == Unit::Requests {
        set(Item::Requests, 1.0, 0.02);
        return prices;
    }
    set(Item::UnpricedCalls, unpriced_call, 2.0 * unpriced_call);
    if unit != Unit::OutputTokens {
        set(Item::Input, 1.0, 0.4);
        set(Item::InputCorrection, 0.0, 0.3);
        set(Item::CachedInput, 0.0, 0.5);
    }
    if unit != Unit::InputTokens {
        set(Item::OutputCap, if unit == Unit::Tokens { 1.0 } else { 0.3 }, 0.6);
        set(Item::Output, if unit == Unit::Tokens { 0.0 } else { 0.7 }, 0.4);
        set(Item::ReleasedCap, 0.0, 0.3);
    }
    if unit == Unit::Tokens {
        set(Item::Overlap, 0.0, 0.3);
    }
    prices
}

impl Filter {
    pub(crate) fn new(unit: Unit, unpriced_call: f64, foreign_doubt: f64) -> Self {
        let prices = first_prices(unit, unpriced_call);
        let doubts = prices.map(|(_, doubt)| doubt);
        let mut filter = Self {
            estimate: [0.0; TERMS],
            covariance: [[0.0; TERMS]; TERMS],
            doubts,
            unrest: 0.0,
            scatter: 0.0,
            last_error: 0.0,
        };
        for (term, (price, doubt)) in (PRICES..).zip(prices) {
            (filter.estimate[term], filter.covariance[term][term]) = (price, doubt * doubt);
        }
        filter.forget_foreign(foreign_doubt);
        filter
    }

    pub(crate) fn level(&self) -> f64 {
        self.estimate[LEVEL]
    }

    /// Other people's use in a second, and its standard deviation.
    pub(crate) fn foreign(&self) -> (f64, f64) {
        (self.estimate[FOREIGN], self.covariance[FOREIGN][FOREIGN].max(0.0).sqrt())
    }

    pub(crate) fn price(&self, amounts: &Amounts) -> f64 {
        dot(&self.estimate[PRICES..], amounts)
    }

    pub(crate) fn price_deviation(&self, amounts: &Amounts) -> f64 {
        let rows = self.covariance[PRICES..].iter().zip(amounts);
        rows.map(|(row, amount)| amount * dot(&row[PRICES..], amounts)).sum::<f64>().max(0.0).sqrt()
    }

    /// How far off the level may be a few readings from now.
    pub(crate) fn level_deviation(&self) -> f64 {
        (self.covariance[LEVEL][LEVEL].max(0.0) + 3.0 * self.unrest).sqrt()
    }

    pub(crate) fn set_level(&mut self, level: f64, variance: f64) {
        self.restart(LEVEL, level, variance);
    }

    pub(crate) fn forget_foreign(&mut self, doubt: f64) {
        self.restart(FOREIGN, 0.0, doubt * doubt);
    }

    fn restart(&mut self, term: usize, value: f64, variance: f64) {
        self.estimate[term] = value;
        for other in 0..TERMS {
            (self.covariance[term][other], self.covariance[other][term]) = (0.0, 0.0);
        }
        self.covariance[term][term] = variance;
    }

    /// Moves on by a stretch with no reading at its end, and becomes no less sure for it.
    pub(crate) fn coast(&mut self, stretch: &Stretch) {
        self.estimate[LEVEL] = stretch.level;
    }

    /// Moves on by a stretch that took `elapsed`, and learns from the `remaining` read at its
    /// end, whose own error has the variance `noise`. `scale` is the budget's usual refill.
    pub(crate) fn observe(
        &mut self,
        stretch: &Stretch,
        elapsed: Seconds,
        scale: f64,
        remaining: f64,
        noise: f64,
    ) {
        self.covariance[FOREIGN][FOREIGN] += (FOREIGN_DRIFT * scale).powi(2) * elapsed.min(10.0);
        self.loosen_prices(1e-4 * elapsed.min(10.0));

        self.unrest *= (-elapsed / 3.0).exp();
        let noise = noise + self.scatter;

        let mut dependence = [0.0; TERMS];
        (dependence[LEVEL], dependence[FOREIGN]) = (f64::from(!stretch.was_full), -stretch.time);
        dependence[PRICES..]
            .iter_mut()
            .zip(stretch.amounts)
            .for_each(|(term, amount)| *term = -amount);
        let mut with_level = self.covariance.map(|row| dot(&row, &dependence));
        with_level[LEVEL] = dot(&with_level, &dependence).max(0.0) + self.unrest;

        let error = remaining - stretch.level;
        let expected = with_level[LEVEL] + noise;
        let is_jump = error * error > JUMP * JUMP * expected;
        // A jump up is good news, and no reason to keep more in reserve.
        let surprise =
            (error * error).min(if error > 0.0 { JUMP * JUMP * expected } else { f64::MAX });
        self.unrest = (self.unrest + 0.1 * (surprise - expected)).max(0.9 * self.unrest);
        // An error that the next reading takes back was in the reading, not in the level.
        let reversal = (-error * std::mem::replace(&mut self.last_error, error))
            .clamp(-4.0 * expected, 4.0 * expected);
        self.scatter = (0.98 * self.scatter + 0.15 * reversal).max(0.0);
        if is_jump {
            with_level[LEVEL] += error * error;
        }

        self.estimate[LEVEL] = stretch.level;
        for (term, covariance) in with_level.into_iter().enumerate() {
            (self.covariance[LEVEL][term], self.covariance[term][LEVEL]) = (covariance, covariance);
        }
        let gain = with_level.map(|covariance| covariance / (with_level[LEVEL] + noise));
        for ((estimate, row), gain) in self.estimate.iter_mut().zip(&mut self.covariance).zip(gain)
        {
            *estimate += gain * error;
            row.iter_mut()
                .zip(with_level)
                .for_each(|(entry, covariance)| *entry -= gain * covariance);
        }

        if is_jump {
            self.covariance[FOREIGN][FOREIGN] +=
                (error / elapsed.max(3.0)).abs().min(scale).powi(2);
            self.loosen_prices(0.05);
        }
    }

    fn loosen_prices(&mut self, share: f64) {
        for (term, doubt) in (PRICES..).zip(self.doubts) {
            // Without a ceiling, the doubt about an item that never occurs would grow for ever.
            if self.covariance[term][term] < doubt * doubt {
                self.covariance[term][term] += share * doubt * doubt;
            }
        }
    }
}
