use tokio::time::sleep;
use tower_leeway::{Deadline, Priority, Quota, Reason};
use tower_leeway_tests::upstream::{Mark, Upstream, get, reason, send, send_together, status};
use tower_leeway_tests::{assert_times, secs};

use super::{a_then_b, channel, chat, over, who};

fn taking(seconds: f64) -> Upstream {
    Upstream::replying([status(200).after(secs(seconds))])
}

#[tokio::test(start_paused = true)]
async fn channels_with_room_share_calls_by_weight_and_the_next_priority_gets_none() {
    let [a, b, c] = [(); 3].map(|()| Upstream::ok());
    let router =
        over([(channel("a").weight(3), &a), (channel("b"), &b), (channel("c").priority(1), &c)]);
    send_together(&router.build().unwrap(), (0..400).map(|_| chat("m"))).await;
    assert!((298..=302).contains(&a.calls()) && c.calls() == 0, "{}", a.calls());
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_takes_whichever_channel_frees_first() {
    let (a, b) = (taking(10.0), taking(1.0));
    let router = over([(channel("a").concurrency(1), &a), (channel("b").concurrency(1), &b)]);
    send_together(&router.build().unwrap(), (0..5).map(|_| chat("m"))).await;
    assert_times(&a.times(), &[0.0]);
    assert_times(&b.times(), &[0.0, 1.0, 2.0, 3.0]);
}

#[tokio::test(start_paused = true)]
async fn a_call_spills_only_when_its_wait_would_pass_the_bound() {
    for (first, spilled_at) in [
        (channel("a").quota(Quota::new(1, secs(4.0))), &[][..]),
        (channel("a").quota(Quota::new(1, secs(6.0))), &[0.0]),
        (channel("a").concurrency(1), &[5.0]),
    ] {
        let (a, b) = (taking(60.0), Upstream::ok());
        let router = over([(first, &a), (channel("b").priority(1), &b)]).spill_after(secs(5.0));
        send_together(&router.build().unwrap(), [chat("m"), chat("m")]).await;
        assert_times(&b.times(), spilled_at);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hot_model_starves_no_other() {
    let (slow, quick) = (taking(100.0), taking(1.0));
    let serving = |name, model| channel(name).models([model]).concurrency(1);
    let router = over([
        (serving("a", "hot"), &slow),
        (serving("b", "hot"), &slow),
        (serving("c", "cool"), &quick),
        (serving("d", "cool"), &quick),
    ]);
    let calls = ["hot"; 50].into_iter().chain(["cool"; 4]).map(chat);
    send_together(&router.build().unwrap(), calls).await;
    assert_times(&quick.times(), &[0.0, 0.0, 1.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_high_priority_call_waits_for_at_most_one_other_and_evicts_a_low_one() {
    let upstream = taking(1.0);
    let slot = |name| (channel(name).concurrency(1), &upstream);
    let router = over([slot("a"), slot("b")]).max_waiting(6).build().unwrap();
    let calls =
        (0..9).map(|_| get("low").with(Priority::Low)).chain([get("high").with(Priority::High)]);
    let results = send_together(&router, calls).await;
    assert_eq!(upstream.names()[3], "high");
    assert_eq!(reason(&results[8]), Some(Reason::Evicted));
    assert!(results[8].as_ref().unwrap_err().refusal().unwrap().wait.is_some());
}

#[tokio::test(start_paused = true)]
async fn calls_that_give_up_or_run_out_of_time_leave_nothing_behind() {
    let upstream = taking(10.0);
    let slot = |name| (channel(name).concurrency(1), &upstream);
    let router = over([slot("a"), slot("b")]).build().unwrap();
    let hurried = (0..9).map(|_| chat("m").with(Deadline::after(secs(1.0))));
    let results = send_together(&router, hurried).await;
    assert_eq!(results.iter().filter(|it| reason(it) == Some(Reason::Deadline)).count(), 7);
    let dropped = send_together(&router, (0..9).map(|_| chat("m")));
    tokio::time::timeout(secs(1.0), dropped).await.unwrap_err();
    let in_lines: usize = router.channels().iter().map(|it| it.gate.state().waiting).sum();
    assert_eq!((router.waiting(), router.in_flight(), in_lines, upstream.open()), (0, 0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn time_in_line_is_no_part_of_an_attempts_timeout() {
    let upstream = taking(1.5);
    let slot = |name| (channel(name).concurrency(1), &upstream);
    let router = over([slot("a"), slot("b")]).retry(|retry| retry.attempt_timeout(secs(2.0)));
    let results = send_together(&router.build().unwrap(), (0..20).map(|_| chat("m"))).await;
    assert!(results.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_model_goes_only_to_channels_that_serve_it() {
    let upstream = Upstream::ok();
    let router =
        over([(channel("a").models(["x"]), &upstream), (channel("b").models(["y"]), &upstream)]);
    let router = router.build().unwrap();
    let results = send_together(&router, ["y", "x", "z"].map(chat)).await;
    assert_eq!([who(&results[0]), who(&results[1])], ["b/y", "a/x"]);
    assert_eq!(reason(&results[2]), Some(Reason::UnknownModel));
    assert_eq!(router.models().join(" "), "x y");
}

#[tokio::test(start_paused = true)]
async fn a_reload_drops_no_call_and_forgets_no_pause() {
    let a = Upstream::replying([status(429).header("retry-after", 60), status(200)]);
    let b = taking(10.0);
    let router =
        over([(channel("a"), &a), (channel("b").priority(1).concurrency(1), &b)]).build().unwrap();
    let reload = async {
        sleep(secs(1.0)).await;
        assert!(router.reload(over([])).is_err());
        router.reload(a_then_b(&a, &b)).unwrap();
        send(&router, chat("m")).await
    };
    let (before, after) = tokio::join!(send_together(&router, [chat("m"), chat("m")]), reload);
    assert_eq!([who(&before[0]), who(&before[1]), who(&after)], ["b/m"; 3]);
    assert_times(&b.times(), &[0.0, 1.0, 1.0]);
}
