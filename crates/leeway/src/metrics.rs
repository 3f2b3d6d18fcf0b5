use metrics::{counter, gauge, histogram};
use tower_leeway_core::{Event, Listener, Verdict};

/// A listener that feeds the [`metrics`] crate. Every metric has the label `stack`.
///
/// | Metric | Other labels |
/// | --- | --- |
/// | `leeway_admitted_total`, `leeway_throttled_total`, `leeway_retried_total` | |
/// | `leeway_refused_total` | `reason` |
/// | `leeway_finished_total`, `leeway_latency_seconds` | `verdict` |
/// | `leeway_wait_seconds` | |
/// | `leeway_tokens_total` | `kind`: `input` or `output` |
/// | `leeway_budget_remaining`, the last reading of any key | `unit` |
/// | `leeway_breaker_changes_total` | `to` |
///
/// No label comes from a request or a response, so their number is fixed.
#[derive(Clone, Copy, Debug)]
pub struct Metrics {
    stack: &'static str,
}

impl Metrics {
    /// A listener whose metrics have this `stack` label.
    pub fn new(stack: &'static str) -> Self {
        Self { stack }
    }
}

impl Listener for Metrics {
    fn on_event(&self, event: &Event<'_>) {
        let stack = self.stack;
        match *event {
            Event::Admitted { .. } => {
                counter!("leeway_admitted_total", "stack" => stack).increment(1)
            }
            Event::Throttled { .. } => {
                counter!("leeway_throttled_total", "stack" => stack).increment(1)
            }
            Event::Retried { .. } => {
                counter!("leeway_retried_total", "stack" => stack).increment(1)
            }
            Event::Waited { wait, .. } => {
                histogram!("leeway_wait_seconds", "stack" => stack).record(wait)
            }
            Event::Refused { refusal, .. } => {
                counter!("leeway_refused_total", "stack" => stack, "reason" => refusal.reason.as_str()).increment(1);
            }
            Event::BreakerChanged { to, .. } => {
                counter!("leeway_breaker_changes_total", "stack" => stack, "to" => to.as_str())
                    .increment(1);
            }
            Event::BudgetRead { budget, .. } => {
                if let Some((unit, remaining)) = budget.unit.zip(budget.remaining) {
                    gauge!("leeway_budget_remaining", "stack" => stack, "unit" => unit.to_string())
                        .set(remaining);
                }
            }
            Event::Finished { verdict, latency, usage, .. } => {
                let verdict = verdict.map_or("cancelled", Verdict::as_str);
                counter!("leeway_finished_total", "stack" => stack, "verdict" => verdict)
                    .increment(1);
                histogram!("leeway_latency_seconds", "stack" => stack, "verdict" => verdict)
                    .record(latency);
                for (kind, tokens) in usage
                    .iter()
                    .flat_map(|usage| [("input", usage.input), ("output", usage.output)])
                {
                    counter!("leeway_tokens_total", "stack" => stack, "kind" => kind)
                        .increment(tokens);
                }
            }
            _ => {}
        }
    }
}
