//! The dashboard's card for the job queue.

use maud::{Markup, html};
use tower_leeway::jobs::{Queue, QueueStats};

use super::dashboard::figure;

const MOST_KINDS: usize = 8;
const MOST_LETTERS: usize = 5;

pub(super) async fn card(queue: &Queue, stats: &QueueStats) -> Markup {
    let mut letters = queue.dead_letters(None);
    let letters =
        if stats.dead == 0 { Vec::new() } else { letters.next_page().await.unwrap_or_default() };
    let [high, normal, low] = stats.ready;
    html! {
        section.jobs {
            h2 { "Jobs" }
            dl {
                (figure("High", high)) (figure("Normal", normal)) (figure("Low", low))
                (figure("Delayed", stats.delayed))
                (figure("Processing", stats.processing))
                (figure("Completed", stats.completed))
            }
            @if stats.dead == 0 {
                p.empty { "No dead letters." }
            } @else {
                table {
                    tr { th { "Dead letters" } th { (stats.dead) } }
                    @for (kind, count) in stats.dead_by_kind.iter().take(MOST_KINDS) { tr { td { (kind) } td { (count) } } }
                    tr { th { "Some of them" } th { "Last error" } }
                    @for letter in letters.iter().take(MOST_LETTERS) {
                        @let message = letter.errors.last().map_or("", |error| &error.message);
                        tr { td { (letter.job.id) } td { (message.chars().take(160).collect::<String>()) } }
                    }
                }
            }
        }
    }
}
