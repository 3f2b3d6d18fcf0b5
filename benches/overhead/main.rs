//! The cost of a call that is admitted at once and succeeds, beside the fastest peers.

mod peers;
mod upstream;

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use http_body_util::BodyExt;
use tower::util::MapResponse;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_leeway::core::Clock;
use tower_leeway::{
    CircuitBreakerLayer, ConcurrencyLayer, Leeway, LeewayBuilder, Quota, RateLimitLayer, RetryLayer,
};
use tower_leeway_benches::{ROUNDS, Tsc, median, runtime, time_each};

use self::upstream::{Chat, Instant, PendingOnce, bare, chat, real, with_budgets};

const CALLS: u32 = 200_000;
const SLOTS: usize = 100;
/// Never reached, on either side.
const A_SECOND: u32 = 1_000_000_000;

/// Makes calls, and gives the nanoseconds for each.
type Run = Box<dyn Fn() -> f64>;

fn time<S: Service<R>, R>(mut service: S, request: fn() -> R) -> f64 {
    runtime().block_on(time_each(CALLS, async || {
        let Ok(ready) = service.ready().await else { panic!("not ready") };
        assert!(black_box(ready.call(black_box(request())).await).is_ok());
    }))
}

fn alone<S: Service<R> + Clone + 'static, R: 'static>(service: S, request: fn() -> R) -> Run {
    Box::new(move || time(service.clone(), request))
}

fn shared<S: Service<R> + Clone + Send + 'static, R: 'static>(
    service: S,
    request: fn() -> R,
) -> Run {
    Box::new(move || {
        let (other, together) = (service.clone(), std::sync::Barrier::new(2));
        let run = |service| {
            together.wait();
            time(service, request)
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| run(other));
            run(service.clone()).max(other.join().unwrap())
        })
    })
}

fn quota() -> Quota {
    Quota::per_second(A_SECOND.into())
}

/// All that is on by default stays on, header learning too, which the peers do not have.
fn preset(has_tsc: bool) -> LeewayBuilder<tower::layer::util::Identity> {
    let preset = Leeway::http().concurrency(SLOTS).quota(quota()).quota(quota());
    if has_tsc { preset.clock(Tsc::default()) } else { preset }
}

fn rate_limit(has_tsc: bool) -> RateLimitLayer {
    let layer = RateLimitLayer::new(quota());
    if has_tsc { layer.clock(Tsc::default()) } else { layer }
}

/// Each row's name, and its runs: ours with a TSC clock and with the default, the peer's, and
/// tower-resilience's.
fn rows() -> Vec<(&'static str, [Run; 4])> {
    let row = |name, ours: &dyn Fn(bool) -> Run, peer, resilience| {
        (name, [ours(true), ours(false), peer, resilience])
    };
    let built = |has_tsc| preset(has_tsc).build().unwrap();
    let unlearning = |has_tsc| preset(has_tsc).learner(None).build().unwrap();
    let stack = |has_tsc| {
        let limits = (ConcurrencyLayer::new(SLOTS), rate_limit(has_tsc).and(quota()));
        ServiceBuilder::new().layer((RetryLayer::default(), CircuitBreakerLayer::default(), limits))
    };
    let (all, resilient) = (|| peers::stack(Instant), || peers::resilient_stack(Instant));
    vec![
        row(
            "preset",
            &|it| alone(built(it).layer(Instant), bare),
            alone(all(), bare),
            alone(resilient(), bare),
        ),
        row(
            "preset-shared",
            &|it| shared(built(it).layer(Instant), bare),
            shared(all(), bare),
            shared(resilient(), bare),
        ),
        row(
            "preset-real",
            &|it| alone(built(it).layer(PendingOnce), real),
            alone(peers::stack(PendingOnce), real),
            alone(peers::resilient_stack(PendingOnce), real),
        ),
        row(
            "stack",
            &|it| alone(stack(it).service(Instant), bare),
            alone(all(), bare),
            alone(resilient(), bare),
        ),
        row(
            "rate-limit",
            &|it| alone(rate_limit(it).layer(Instant), bare),
            alone(peers::rate_limit(Instant), bare),
            alone(peers::resilient_rate().layer(Instant), bare),
        ),
        row(
            "retry",
            &|_| alone(RetryLayer::default().layer(Instant), bare),
            alone(peers::retry(Instant), bare),
            alone(peers::resilient_retry(Instant), bare),
        ),
        row(
            "circuit-breaker",
            &|_| alone(CircuitBreakerLayer::default().layer(Instant), bare),
            alone(peers::breaker(Instant), bare),
            alone(peers::resilient_breaker(Instant), bare),
        ),
        row(
            "concurrency",
            &|_| alone(ConcurrencyLayer::new(SLOTS).layer(Instant), bare),
            alone(peers::slots(Instant), bare),
            alone(peers::resilient_slots().layer(Instant), bare),
        ),
        row(
            "no-learning",
            &|it| alone(unlearning(it).layer(Instant), bare),
            alone(all(), bare),
            alone(resilient(), bare),
        ),
        row(
            "no-learning-shared",
            &|it| shared(unlearning(it).layer(Instant), bare),
            shared(all(), bare),
            shared(resilient(), bare),
        ),
    ]
}

/// The least that any preset could do: copy the request, read a TSC clock, and count a slot up
/// and down.
fn floor() -> f64 {
    let (clock, slots) = (Tsc::default(), AtomicUsize::new(0));
    let least = Instant.map_request(|request: http::Request<()>| {
        black_box((
            request.clone(),
            clock.now(),
            slots.fetch_add(1, SeqCst),
            slots.fetch_sub(1, SeqCst),
        ));
        request
    });
    time(least, bare)
}

/// What no peer does: a chat call estimated, its budgets learned from, and its body read for usage.
fn whole_llm_call() -> f64 {
    let service = Leeway::llm().build().unwrap().layer(MapResponse::new(PendingOnce, with_budgets));
    let service = ServiceExt::<Chat>::and_then(service, |response: http::Response<_>| {
        BodyExt::collect(response.into_body())
    });
    median([(); ROUNDS].map(|()| time(service.clone(), chat)))
}

fn main() {
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let mut ratios = Vec::new();
    println!(
        "{:<20}{:>8}{:>15}{:>8}{:>18}",
        "ns a call", "ours", "default clock", "peer", "tower-resilience"
    );
    for (name, runs) in
        rows().into_iter().filter(|(name, _)| only.as_ref().is_none_or(|it| it == name))
    {
        // The first round takes the preset past its slow start. Sides take turns, so drift hits all.
        let [_, rounds @ ..] = [(); ROUNDS + 1].map(|()| runs.each_ref().map(|run| run()));
        let [ours, default, peer, resilience] =
            [0, 1, 2, 3].map(|side| median(rounds.map(|round| round[side])));
        println!("{name:<20}{ours:>8.0}{default:>15.0}{peer:>8.0}{resilience:>18.0}");
        ratios.push((name, ours / peer));
    }
    println!("{:<20}{:>23.0}", "a whole LLM call", whole_llm_call());
    println!("{:<20}{:>8.0}", "a preset's floor", median([(); ROUNDS].map(|()| floor())));
    println!(
        "{:<20}{:>8.0}\n",
        "no middleware",
        median([(); ROUNDS].map(|()| time(Instant, bare)))
    );
    ratios.iter().for_each(|(name, ratio)| println!("ratio {name} {ratio:.2}"));
}
