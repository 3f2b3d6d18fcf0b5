//! The path that an adaptive limit takes, exactly, against each of several upstreams.
//!
//! After a deliberate change, run with `UPDATE_EXPECT=1` and read the difference.

use std::fmt::Write;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;
use tower_leeway::{Adaptive, Call, ConcurrencyLayer, Key, Outcome, Share, Verdict};
use tower_leeway_tests::{paused, secs};

/// A call's seconds and verdict, from its phase of three, the calls open and a chance from 0 to 1.
type Upstream = fn(usize, f64, f64) -> (f64, Option<Verdict>);

const OK: Option<Verdict> = Some(Verdict::Success);
const THROTTLED: Option<Verdict> = Some(Verdict::Throttled);
const CALLS_IN_A_PHASE: usize = 3_000;

fn crowding(phase: usize, open: f64) -> f64 {
    (open / [40.0, 12.0, 60.0][phase]).max(1.0)
}

async fn path(bounds: Adaptive, callers: usize, upstream: Upstream) -> String {
    let (layer, mut rng) = (ConcurrencyLayer::adaptive(bounds), SmallRng::seed_from_u64(0));
    let (mut open, mut text, mut sum) = (FuturesUnordered::new(), String::new(), 0);
    for call in 0..3 * CALLS_IN_A_PHASE {
        let mut permit = loop {
            match (open.len() < callers).then(|| layer.gate().try_acquire(Call::default())) {
                Some(Ok(permit)) => break permit,
                _ => open.next().await.unwrap(),
            }
        };
        let (seconds, verdict) =
            upstream(call / CALLS_IN_A_PHASE, open.len() as f64 + 1.0, rng.random());
        let ended = sleep(secs(seconds));
        open.push(async move {
            ended.await;
            verdict.into_iter().for_each(|it| permit.answered(&Outcome::new(it), Default::default));
        });
        sum += layer.handle().slots(Key::NONE)[0].limit;
        if call % 500 == 499 {
            write!(text, " {}", std::mem::take(&mut sum) as f64 / 500.0).unwrap();
        }
    }
    text
}

#[test]
fn the_mean_limit_over_each_500_calls() {
    let (usual, many) = (Adaptive::default(), usize::MAX);
    let queues: Upstream =
        |phase, open, chance| (crowding(phase, open) * (0.1 + chance / 50.0), OK);
    let cases: [(_, _, _, Upstream); _] = [
        ("queues", usual, many, queues),
        ("queues, started high", usual.starting_at(30), many, queues),
        ("queues, bounded", Adaptive::between(20, 45), many, queues),
        ("queues, with few callers", usual, 25, queues),
        ("queues, varying tenfold", usual, many, |phase, open, chance| {
            (crowding(phase, open) * 10_f64.powf(chance), OK)
        }),
        ("queues, varying a hundredfold", usual, many, |phase, open, chance| {
            (crowding(phase, open) * 100_f64.powf(chance), OK)
        }),
        ("queues, in milliseconds", usual, many, |phase, open, _| {
            (crowding(phase, open) / 500.0, OK)
        }),
        ("refuses", usual, many, |phase, open, chance| match crowding(phase, open) > 1.0 {
            true => (0.02, THROTTLED),
            false => (1.0 + chance, OK),
        }),
        ("refuses by chance", usual, many, |phase, _, chance| {
            (1.0, if chance < [0.02, 0.13, 0.3][phase] { THROTTLED } else { OK })
        }),
        ("slows by itself", Adaptive::between(1, 100), many, |phase, _, chance| {
            ([1.0, 3.0, 0.5][phase] * (1.0 + chance), OK)
        }),
        ("has stragglers", usual, many, |phase, open, chance| {
            (if chance < 0.01 { 9.0 } else { 0.1 * crowding(phase, open) }, OK)
        }),
        ("loses its callers", usual, many, |phase, open, chance| {
            (0.1 * crowding(phase, open), OK.filter(|_| chance < [0.5, 0.17, 0.9][phase]))
        }),
    ];
    let rows = cases.map(|(name, bounds, callers, upstream)| {
        format!("{name}:{}\n", paused(path(bounds, callers, upstream)))
    });
    expect_test::expect_file!["adaptive_baseline.txt"].assert_eq(&rows.concat());
}

#[test]
fn a_new_limit_is_an_adaptive_ones_most() {
    let layer = ConcurrencyLayer::adaptive(Adaptive::default().starting_at(30));
    layer.handle().set_limit(Share::Global, 10);
    assert_eq!(layer.handle().slots(Key::NONE)[0].limit, 10);
}

#[tokio::test(start_paused = true)]
async fn overloads_that_come_singly_cut_by_their_share_once_it_is_over_a_tenth() {
    for (every, expected) in [(4, 75), (10, 100)] {
        let layer = ConcurrencyLayer::adaptive(Adaptive::default().starting_at(100));
        for call in 0..100 {
            let verdict = if call % every == 0 { Verdict::Throttled } else { Verdict::Success };
            let mut permit = layer.gate().try_acquire(Call::default()).unwrap();
            permit.answered(&verdict.into(), Default::default);
        }
        assert_eq!(layer.handle().slots(Key::NONE)[0].limit, expected);
    }
}
