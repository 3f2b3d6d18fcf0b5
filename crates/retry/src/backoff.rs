use std::time::Duration;

/// How long to wait before each retry. The default is full jitter from 0.5 s, capped at 20 s.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    base: Duration,
    cap: Duration,
    factor: f64,
    jitter: Jitter,
}

/// How delays are spread, so that calls which failed together do not return together.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Jitter {
    /// Exactly the delay.
    None,
    /// Anything from zero to the delay.
    Full,
    /// The delay plus up to this share of it: `0.25` adds 0 to 25%.
    Proportional(f64),
    /// Anything from the base to three times the delay before.
    Decorrelated,
}

impl Backoff {
    /// The same delay each time.
    pub fn constant(delay: Duration) -> Self {
        Self::exponential(delay, Duration::MAX).factor(1.0)
    }

    /// `base`, then twice as long each time. No delay exceeds `cap`, jitter included.
    pub fn exponential(base: Duration, cap: Duration) -> Self {
        Self { base, cap, factor: 2.0, jitter: Jitter::None }
    }

    /// Exponential, with [`Jitter::Full`].
    pub fn full_jitter(base: Duration, cap: Duration) -> Self {
        Self::exponential(base, cap).jitter(Jitter::Full)
    }

    /// Grows by this factor, which is at least one, in place of two.
    #[must_use]
    pub fn factor(self, factor: f64) -> Self {
        Self { factor: factor.max(1.0), ..self }
    }

    /// Sets the jitter.
    #[must_use]
    pub fn jitter(self, jitter: Jitter) -> Self {
        Self { jitter, ..self }
    }

    /// A delay to follow so many earlier ones.
    pub fn after(&self, retries: u32) -> Duration {
        let previous =
            self.jitter(Jitter::None).delay(retries.saturating_sub(1), Duration::ZERO, 0.0);
        self.delay(retries, previous, rand::random())
    }

    /// The delay after `retries` earlier ones, the last of which was `previous`.
    /// `chance` is uniform from 0 to 1.
    pub(crate) fn delay(&self, retries: u32, previous: Duration, chance: f64) -> Duration {
        let (base, cap) = (self.base.as_secs_f64(), self.cap.as_secs_f64());
        let grown = (base * self.factor.powf(retries.into()).min(f64::MAX)).min(cap);
        let seconds = match self.jitter {
            Jitter::None => grown,
            Jitter::Full => grown * chance,
            Jitter::Proportional(share) => grown * (1.0 + share.max(0.0) * chance),
            Jitter::Decorrelated => base + (3.0 * previous.as_secs_f64().max(base) - base) * chance,
        };
        Duration::try_from_secs_f64(seconds).unwrap_or(self.cap).min(self.cap)
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::full_jitter(Duration::from_millis(500), Duration::from_secs(20))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn each_jitter_spans_its_stated_range() {
        let span = |jitter| {
            let backoff = Backoff::exponential(SECOND, 60 * SECOND).jitter(jitter);
            [0.0, 1.0].map(|chance| backoff.delay(2, 5 * SECOND, chance).as_secs_f64())
        };
        assert_eq!(span(Jitter::None), [4.0, 4.0]);
        assert_eq!(span(Jitter::Full), [0.0, 4.0]);
        assert_eq!(span(Jitter::Proportional(0.25)), [4.0, 5.0]);
        assert_eq!(span(Jitter::Decorrelated), [1.0, 15.0]);
        assert_eq!(Backoff::constant(SECOND).delay(9, SECOND, 0.5), SECOND);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_setting_makes_a_delay_pass_the_cap(
            (base, cap, previous) in any::<(Duration, Duration, Duration)>(),
            (factor, share, retries) in (prop::num::f64::ANY, prop::num::f64::ANY, any::<u32>()),
            chance in 0.0..=1.0,
        ) {
            for jitter in [Jitter::None, Jitter::Full, Jitter::Proportional(share), Jitter::Decorrelated] {
                let backoff = Backoff::exponential(base, cap).factor(factor).jitter(jitter);
                prop_assert!(backoff.delay(retries, previous, chance) <= cap);
            }
        }
    }
}
