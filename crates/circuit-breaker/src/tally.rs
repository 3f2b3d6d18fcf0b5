use tower_leeway_core::Time;

use crate::settings::Rate;

const SLICES: u64 = 10;

/// Good and bad calls over a window, which moves a tenth of its length at a time.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally([Slice; SLICES as usize]);

#[derive(Clone, Copy, Debug, Default)]
struct Slice {
    number: u64,
    calls: u32,
    bad: u32,
}

impl Tally {
    /// Counts a call, and says whether the window has now reached `rate`.
    pub(crate) fn count(&mut self, now: Time, bad: bool, rate: &Rate) -> bool {
        let number = now.as_nanos() / ((Time::ZERO + rate.window).as_nanos() / SLICES).max(1);
        let slice = &mut self.0[(number % SLICES) as usize];
        if slice.number != number {
            *slice = Slice { number, calls: 0, bad: 0 };
        }
        slice.calls = slice.calls.saturating_add(1);
        slice.bad = slice.bad.saturating_add(bad.into());

        let recent = self.0.iter().filter(|slice| number.saturating_sub(slice.number) < SLICES);
        let (calls, bad) = recent.fold((0.0, 0.0), |(calls, bad), slice| {
            (calls + f64::from(slice.calls), bad + f64::from(slice.bad))
        });
        bad > 0.0 && calls >= f64::from(rate.min_calls) && bad / calls >= rate.share
    }
}
