//! What the targets share.

use tower_leeway::signals::Signals;

/// Whatever was read is fit to do arithmetic on.
pub fn assert_sane(signals: &Signals<'_>) {
    for budget in signals.reading.budgets() {
        let mut figures = budget.limit.into_iter().chain(budget.remaining);
        assert!(figures.all(|figure| figure.is_finite() && figure >= 0.0), "{budget:?}");
    }
    signals.reading.spent_for();
}
