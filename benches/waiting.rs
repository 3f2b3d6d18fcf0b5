//! Long lines, and many keys.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use governor::RateLimiter;
use tower::{Layer, Service};
use tower_leeway::{
    Call, ConcurrencyLayer, Cost, Key, KeyBy, Keys, Leeway, Line, Quota, RateLimitLayer,
};
use tower_leeway_benches::{Tsc, median, resident, runtime};

const KEYS: usize = 1_000_000;

fn each(started: Instant, count: usize) -> f64 {
    started.elapsed().as_nanos() as f64 / count as f64
}

/// Lines up so many tasks for 100 slots, and lets them through. Gives the nanoseconds for each,
/// the most polls, and the most places that any was overtaken by.
async fn serve(count: usize) -> (f64, usize, usize) {
    let layer = ConcurrencyLayer::new(0).line(Line::new(count));
    let (admitted, started) = (Arc::new(AtomicUsize::new(0)), Instant::now());
    let wait = |place: usize| {
        let (mut acquire, admitted, mut polls) =
            (layer.gate().acquire(Cost::default()), admitted.clone(), 0);
        tokio::spawn(poll_fn(move |cx| {
            polls += 1;
            let overtaken = |permit: Result<_, _>| {
                permit.map(|_| admitted.fetch_add(1, Relaxed).saturating_sub(place))
            };
            Pin::new(&mut acquire).poll(cx).map(|permit| (polls, overtaken(permit).unwrap()))
        }))
    };
    let tasks = Vec::from_iter((0..count).map(wait));
    // Tasks start in order, so all are waiting by the time that this one has run.
    tokio::spawn(async {}).await.unwrap();
    layer.handle().set_limit(tower_leeway::Share::Global, 100);
    let mut worst = (0, 0);
    for task in tasks {
        let (polls, overtaken) = task.await.unwrap();
        worst = (worst.0.max(polls), worst.1.max(overtaken));
    }
    (each(started, count), worst.0, worst.1)
}

/// Lines up so many, and cancels them in a scattered order. Gives nanoseconds and bytes for each.
fn cancel(count: usize) -> (f64, f64) {
    let layer = ConcurrencyLayer::new(0).line(Line::new(count));
    let (before, started) = (resident(), Instant::now());
    let mut waiters =
        Vec::from_iter((0..count).map(|_| Some(layer.gate().acquire(Cost::default()))));
    let (joining, bytes) = (each(started, count), (resident() - before) / count as f64);
    let started = Instant::now();
    (0..count).for_each(|step| waiters[step * 7_919 % count] = None);
    (joining + each(started, count), bytes)
}

/// Gives the nanoseconds for a new key and for a known one, and the longest that a thousand took.
fn keyed(mut check: impl FnMut(usize) -> bool) -> (f64, f64, Duration) {
    let mut longest = Duration::ZERO;
    let mut pass = |stride| {
        let started = Instant::now();
        for thousand in 0..KEYS / 1_000 {
            let started = Instant::now();
            assert!((thousand * 1_000..).take(1_000).all(|step| check(step * stride % KEYS)));
            longest = longest.max(started.elapsed());
        }
        each(started, KEYS)
    };
    (pass(1), median([7_919, 104_729, 1_299_709].map(pass)), longest)
}

fn main() {
    println!("bytes for each of a million waiters: {:.0}", cancel(1_000_000).1);
    let upstream =
        tower::service_fn(|_| std::future::ready(Ok::<_, !>(http::Response::new(String::new()))));
    let future =
        Leeway::http().build().unwrap().layer(upstream).call(http::Request::new(String::new()));
    println!("bytes in the preset's future: {}\n", size_of_val(&future));

    println!(
        "{:>9}{:>12}{:>15}{:>12}{:>11}",
        "waiters", "ns, served", "ns, cancelled", "most polls", "overtaken"
    );
    for count in [1_000, 100_000, 1_000_000] {
        let rounds = [(); 3].map(|()| runtime().block_on(serve(count)));
        let (served, cancelled) =
            (median(rounds.map(|it| it.0)), median([(); 3].map(|()| cancel(count).0)));
        let [polls, overtaken] =
            [rounds.map(|it| it.1), rounds.map(|it| it.2)].map(|it| it.into_iter().max().unwrap());
        println!("{count:>9}{served:>12.0}{cancelled:>15.0}{polls:>12}{overtaken:>11}");
    }

    println!(
        "\n{:<16}{:>10}{:>12}{:>24}",
        "a million keys", "ns, new", "ns, known", "slowest thousand calls"
    );
    let ours = RateLimitLayer::keyed(Keys::by(KeyBy::TENANT).max(KEYS), Quota::per_second(100))
        .clock(Tsc::default());
    let theirs = RateLimiter::keyed(governor::Quota::per_second(100.try_into().unwrap()));
    let ours = keyed(|key| ours.gate().try_acquire(Call::default().key(Key::of(key))).is_ok());
    for (name, (new, known, longest)) in
        [("ours", ours), ("governor", keyed(|key| theirs.check_key(&key).is_ok()))]
    {
        println!("{name:<16}{new:>10.0}{known:>12.0}{longest:>24.1?}");
    }
}
