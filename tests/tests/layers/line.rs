//! The wait line, which every limiting layer shares.

use std::pin::pin;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};
use tokio_test::{assert_pending, assert_ready, task};
use tower::{Layer, Service, ServiceExt};
use tower_leeway::{
    Call, ConcurrencyLayer, Cost, Deadline, Line, Priority, Quota, RateLimitLayer, Reason, Tenant,
    WhenFull,
};
use tower_leeway_tests::upstream::{Mark, Upstream, get, reason, send, send_together, status};
use tower_leeway_tests::{assert_times, paused, secs};

fn slow() -> Upstream {
    Upstream::replying([status(200).after(secs(1.0))])
}

#[tokio::test(start_paused = true)]
async fn order_is_by_priority_then_by_turns_then_by_arrival() {
    let upstream = slow();
    let call = |name: &str, priority| get(name).with(Tenant::new(&name[..1])).with(priority);
    let mut calls = vec![get("first"), call("z", Priority::Low)];
    calls.extend(["a1", "a2", "a3", "b1", "b2", "c1"].map(|name| call(name, Priority::Normal)));
    calls.push(call("urgent", Priority::High));
    send_together(&ConcurrencyLayer::new(1).layer(upstream.clone()), calls).await;
    assert_eq!(upstream.names(), ["first", "urgent", "a1", "b1", "c1", "a2", "b2", "a3", "z"]);
}

#[tokio::test(start_paused = true)]
async fn a_late_tenant_neither_waits_for_a_backlog_nor_gets_credit_for_its_absence() {
    let upstream = slow();
    let service = ConcurrencyLayer::new(1).layer(upstream.clone());
    let calls = |name, count| (0..count).map(move |_| get(name).with(Tenant::new(name)));
    let late = async {
        sleep(secs(10.5)).await;
        send_together(&service, calls("b", 3)).await
    };
    tokio::join!(send_together(&service, calls("a", 20)), late);
    assert_eq!(upstream.names()[11..18], ["a", "b", "a", "b", "a", "b", "a"]);
}

#[tokio::test(start_paused = true)]
async fn a_full_line_refuses_at_once() {
    let layer = ConcurrencyLayer::new(2).line(Line::new(100));
    let mut service = layer.layer(Upstream::replying([status(200).after(secs(1e6))]));
    let mut calls: Vec<_> = (0..10_000).map(|_| Box::pin(service.call(get("a")))).collect();
    let results = calls.iter_mut().filter_map(|call| call.now_or_never());
    assert_eq!(results.filter(|result| reason(result) == Some(Reason::LineFull)).count(), 9_898);
    let state = layer.gate().state();
    assert_eq!((state.in_flight, state.waiting), (2, 100));
}

#[tokio::test(start_paused = true)]
async fn a_full_line_says_how_long_to_stay_away() {
    let service =
        RateLimitLayer::new(Quota::per_second(1)).line(Line::new(3)).layer(Upstream::ok());
    let results = send_together(&service, (0..5).map(|_| get("a"))).await;
    let refusal = results[4].as_ref().unwrap_err().refusal().unwrap();
    assert_eq!((refusal.reason, refusal.wait), (Reason::LineFull, Some(secs(4.0))));
}

#[tokio::test(start_paused = true)]
async fn producers_can_be_made_to_wait_and_then_are_not_refused() {
    let layer = ConcurrencyLayer::new(1).line(Line::new(2).when_full(WhenFull::Wait));
    let upstream = slow();
    let (mut service, mut tasks, mut ready_at) = (layer.layer(upstream.clone()), vec![], vec![]);
    for _ in 0..6 {
        ServiceExt::<http::Request<String>>::ready(&mut service).await.unwrap();
        ready_at.push(upstream.elapsed());
        tasks.push(tokio::spawn(service.call(get("a")).map(|result| result.is_ok())));
        assert!(layer.gate().state().waiting <= 2);
    }
    assert_times(&ready_at, &[0.0, 0.0, 0.0, 1.0, 2.0, 3.0]);
    assert_eq!(reason(&service.call(get("unready")).await), Some(Reason::LineFull));
    assert_eq!(futures_util::future::try_join_all(tasks).await.unwrap(), [true; 6]);
}

#[tokio::test(start_paused = true)]
async fn the_last_of_the_lowest_priority_can_be_evicted() {
    use Priority::{High, Low, Normal};
    let line = Line::new(2).when_full(WhenFull::EvictLowest);
    let service = ConcurrencyLayer::new(1).line(line).layer(slow());
    let calls = [Low, Low, Low, High, Low].map(|priority| get("a").with(priority));
    let reasons: Vec<_> = send_together(&service, calls).await.iter().map(reason).collect();
    assert_eq!(reasons, [None, None, Some(Reason::Evicted), None, Some(Reason::LineFull)]);
    let equals = send_together(&service, (0..4).map(|_| get("a").with(Normal))).await;
    assert_eq!(reason(&equals[3]), Some(Reason::LineFull));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_start_in_time_is_refused_when_that_is_known() {
    let layer =
        RateLimitLayer::new(Quota::per_second(1)).line(Line::default().longest_wait(secs(2.5)));
    let (mut service, started) = (layer.layer(Upstream::ok()), Instant::now());
    let waiting: Vec<_> = (0..2).map(|_| service.call(get("a"))).collect();
    let hurried = get("a").with(Deadline::after(secs(1.5)));
    assert_eq!(reason(&send(&service, hurried).await), Some(Reason::Deadline));
    let third = service.call(get("a"));
    assert_eq!(reason(&send(&service, get("a")).await), Some(Reason::Deadline));
    assert_eq!(started.elapsed(), secs(0.0));
    futures_util::future::try_join_all(waiting.into_iter().chain([third])).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_cannot_be_foreseen_ends_at_the_longest_wait() {
    let layer = ConcurrencyLayer::new(0).line(Line::default().longest_wait(secs(3.0)));
    let started = Instant::now();
    assert_eq!(reason(&layer.gate().acquire(Call::default()).await), Some(Reason::Deadline));
    assert_times(&[started.elapsed().as_secs_f64()], &[3.0]);
}

#[tokio::test(start_paused = true)]
async fn only_the_waiter_that_can_pass_is_woken_and_a_dropped_one_passes_it_on() {
    let layer = ConcurrencyLayer::new(1);
    let held = layer.gate().try_acquire(Call::default()).unwrap();
    let [mut first, mut second] =
        [(); 2].map(|()| task::spawn(layer.gate().acquire(Call::default())));
    assert_pending!(first.poll());
    assert_pending!(second.poll());
    drop(held);
    assert!(first.is_woken() && !second.is_woken());
    drop(first);
    assert!(second.is_woken());
    assert!(assert_ready!(second.poll()).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_has_spent_nothing() {
    let layer = RateLimitLayer::new(Quota::per_second(10));
    drop(layer.gate().try_acquire(Cost::requests(10)));
    let started = Instant::now();
    timeout(secs(0.5), layer.gate().acquire(Cost::requests(10))).await.unwrap_err();
    drop(layer.gate().acquire(Cost::requests(10)).await.unwrap());
    assert_times(&[started.elapsed().as_secs_f64()], &[1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_not_polled_stalls_nobody_and_keeps_its_place() {
    let layer = RateLimitLayer::new(Quota::per_second(1));
    let (gate, started) = (layer.gate(), Instant::now());
    drop(gate.try_acquire(Call::default()));
    let mut forgotten = pin!(gate.acquire(Call::default()));
    assert!(forgotten.as_mut().now_or_never().is_none());
    drop(gate.acquire(Call::default()).await.unwrap());
    assert!(started.elapsed() < secs(1.1));

    let mut later = pin!(gate.acquire(Call::default()));
    tokio::select! {
        biased;
        _ = &mut later => panic!("it overtook an earlier waiter"),
        permit = forgotten => drop(permit.unwrap()),
    }
}

#[test]
fn a_layer_outlives_the_runtime_that_it_waited_on() {
    let layer = RateLimitLayer::new(Quota::per_second(100).burst(1));
    drop(layer.gate().try_acquire(Call::default()));
    let mut waiter = layer.gate().acquire(Call::default());
    paused(async { (&mut waiter).now_or_never() });
    assert!(paused(waiter).is_ok());
    assert!(paused(async { layer.gate().acquire(Call::default()).await }).is_ok());
}

#[tokio::test(start_paused = true)]
async fn closing_refuses_those_who_wait_and_lets_calls_in_flight_end() {
    let layer = ConcurrencyLayer::new(1);
    let service = layer.layer(slow());
    let close = async { layer.gate().close() };
    let (results, ()) = tokio::join!(send_together(&service, [get("a"), get("b")]), close);
    assert_eq!(results.iter().map(reason).collect::<Vec<_>>(), [None, Some(Reason::Closed)]);
    assert_eq!(reason(&send(&service, get("c")).await), Some(Reason::Closed));
}

#[test]
fn threads_that_collide_lose_no_slot_and_no_wake_up() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_time().build();
    let (layer, inside, waits) =
        (ConcurrencyLayer::new(3), Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let worker = |index: usize| {
        let (gate, inside, waits) = (layer.gate().clone(), inside.clone(), waits.clone());
        tokio::spawn(async move {
            for round in 0..2_000 {
                let mut acquire = gate.acquire(Call::default());
                let permit = match (&mut acquire).now_or_never() {
                    Some(permit) => permit,
                    None if (index + round).is_multiple_of(3) => continue,
                    None => {
                        waits.fetch_add(1, SeqCst);
                        acquire.await
                    }
                };
                assert!(inside.fetch_add(1, SeqCst) < 3);
                tokio::task::yield_now().await;
                inside.fetch_sub(1, SeqCst);
                drop(permit.unwrap());
            }
        })
    };
    let all = async { futures_util::future::try_join_all((0..16).map(worker)).await };
    runtime.unwrap().block_on(all).unwrap();
    let state = layer.gate().state();
    assert_eq!((state.in_flight, state.waiting), (0, 0));
    assert!(waits.load(SeqCst) > 100, "the tasks never met");
}
