//! The conformance suite.

use std::assert_matches;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_leeway::Priority::{High, Low, Normal};
use tower_leeway::jobs::{JobError, Lease, NewJob, Queue, QueueError};
use tower_leeway_tests::millis;

use crate::{MINUTE, enqueue, job, open, status};

crate::on_both_stores! {
    jobs_go_by_priority_and_then_by_arrival,
    old_jobs_of_lower_priority_get_some_turns,
    no_job_is_given_to_two_takers,
    an_id_again_is_the_same_job_or_a_conflict,
    a_payload_comes_back_as_it_went_in,
    a_full_queue_refuses_until_there_is_room,
    a_retry_waits_and_keeps_its_place,
    a_late_holder_has_lost_its_lease,
    a_job_that_loses_every_lease_becomes_a_dead_letter,
    an_expired_job_becomes_a_dead_letter,
    a_result_is_kept_for_the_set_time,
    dead_letters_are_listed_grouped_sent_again_and_purged,
}

async fn take(queue: &Queue, count: u32) -> Vec<String> {
    queue.take(count, MINUTE).await.unwrap().into_iter().map(|(job, _)| job.id).collect()
}

async fn take_one(queue: &Queue, lease: Duration) -> Lease {
    queue.take(1, lease).await.unwrap().remove(0).1
}

fn error(kind: &str) -> JobError {
    JobError::new(kind, "why")
}

async fn jobs_go_by_priority_and_then_by_arrival(url: &str) {
    let queue = open(url, |_| {}).await;
    let jobs = [("z", Low), ("y", Normal), ("x", High), ("c", Low), ("b", Normal), ("a", High)];
    enqueue(&queue, jobs.map(|(id, priority)| job(id).priority(priority))).await;
    assert_eq!(queue.stats().await.unwrap().ready, [2, 2, 2]);
    assert_eq!([take(&queue, 3).await, take(&queue, 9).await], [["x", "a", "y"], ["b", "z", "c"]]);
    assert_eq!(queue.stats().await.unwrap().processing, 6);
}

async fn old_jobs_of_lower_priority_get_some_turns(url: &str) {
    let queue = open(url, |it| it.ageing = millis(500)).await;
    for (name, priority) in [("h", High), ("n", Normal), ("l", Low)] {
        join_all(
            (0..16).map(|number| queue.enqueue(job(format!("{name}{number}")).priority(priority))),
        )
        .await;
    }
    let initials =
        async |count| String::from_iter(take(&queue, count).await.iter().map(|id| &id[..1]));
    assert_eq!(initials(8).await, "hhhhhhhh");
    sleep(millis(510)).await;
    assert_eq!([initials(4).await, initials(3).await, initials(1).await], ["hhhn", "hhh", "l"]);
}

async fn no_job_is_given_to_two_takers(url: &str) {
    let queues = join_all((0..4).map(|_| open(url, |_| {}))).await;
    join_all((0..200).map(|id| queues[id % 4].enqueue(job(format!("{id:03}"))))).await;
    let mut taken = join_all((0..40).map(|taker| take(&queues[taker % 4], 7))).await.concat();
    taken.sort();
    assert_eq!(taken, Vec::from_iter((0..200).map(|id| format!("{id:03}"))));
}

async fn an_id_again_is_the_same_job_or_a_conflict(url: &str) {
    let queue = open(url, |_| {}).await;
    enqueue(&queue, [job("a")]).await;
    for is_finished in [false, true] {
        assert!(!queue.enqueue(job("a")).await.unwrap().is_new);
        assert_eq!(queue.enqueue(job("other").id("a")).await, Err(QueueError::Conflict));
        if !is_finished {
            take_one(&queue, MINUTE).await.complete(&7).await.unwrap();
        }
    }
    assert_eq!((take(&queue, 9).await.len(), &*status(&queue, "a").await), (0, "completed 7"));
    assert_matches!(queue.enqueue(job("")).await, Err(QueueError::Invalid(_)));
}

async fn a_payload_comes_back_as_it_went_in(url: &str) {
    let (queue, odd) = (open(url, |_| {}).await, "\0\"\\/'; -- é😀\n{a}");
    let payload = serde_json::json!([odd, u64::MAX, 0.1, {}, [], null]);
    enqueue(&queue, [NewJob::new(&payload).unwrap().id(odd)]).await;
    take_one(&queue, MINUTE).await.fail(JobError::new(odd, odd)).await.unwrap();
    let letter = open(url, |_| {}).await.dead_letters(None).next_page().await.unwrap().remove(0);
    assert_eq!((&*letter.job.id, letter.job.payload.get()), (odd, &*payload.to_string()));
    assert_eq!(letter.errors[0].message, odd);
}

async fn a_full_queue_refuses_until_there_is_room(url: &str) {
    let queue = open(url, |it| (it.max_jobs, it.max_bytes, it.max_size) = (2, 10, 9)).await;
    assert_eq!(queue.enqueue(job("12345678")).await, Err(QueueError::TooLarge(9)));
    enqueue(&queue, [job("1234")]).await;
    assert_eq!(queue.enqueue(job("567")).await, Err(QueueError::Full));
    enqueue(&queue, [job("56")]).await;
    let lease = take_one(&queue, MINUTE).await;
    assert_eq!(queue.enqueue(NewJob::new(&0).unwrap()).await, Err(QueueError::Full));
    lease.complete(&()).await.unwrap();
    enqueue(&queue, [job("7890")]).await;
}

async fn a_retry_waits_and_keeps_its_place(url: &str) {
    let queue = open(url, |_| {}).await;
    enqueue(&queue, [job("a")]).await;
    take_one(&queue, MINUTE).await.retry(error("e"), millis(500)).await.unwrap();
    assert_eq!((take(&queue, 1).await.len(), &*status(&queue, "a").await), (0, "queued"));
    enqueue(&queue, [job("b")]).await;
    sleep(millis(510)).await;
    take_one(&queue, MINUTE).await.defer(Duration::ZERO).await.unwrap();
    let (job, _) = queue.take(1, MINUTE).await.unwrap().remove(0);
    assert_eq!((&*job.id, job.attempts), ("a", 1));
}

async fn a_late_holder_has_lost_its_lease(url: &str) {
    let queue = open(url, |_| {}).await;
    enqueue(&queue, [job("a")]).await;
    let late = take_one(&queue, millis(300)).await;
    late.renew(millis(700)).await.unwrap();
    sleep(millis(350)).await;
    assert_eq!((take(&queue, 1).await.len(), &*status(&queue, "a").await), (0, "processing"));
    sleep(millis(400)).await;
    let next = take_one(&queue, MINUTE).await;
    assert_eq!(late.fail(error("late")).await, Err(QueueError::LeaseLost));
    next.complete(&"next").await.unwrap();
    assert_eq!(late.complete(&"late").await, Err(QueueError::LeaseLost));
    assert_eq!(
        (&*status(&queue, "a").await, queue.stats().await.unwrap().dead),
        ("completed \"next\"", 0)
    );
}

async fn a_job_that_loses_every_lease_becomes_a_dead_letter(url: &str) {
    let queue = open(url, |_| {}).await;
    enqueue(&queue, [job("a")]).await;
    let mut runs = 0;
    while status(&queue, "a").await != "failed lease_lost" {
        runs += queue.take(1, Duration::ZERO).await.unwrap().len();
    }
    assert_eq!(runs, 10);
}

async fn an_expired_job_becomes_a_dead_letter(url: &str) {
    let queue = open(url, |_| {}).await;
    enqueue(&queue, ["running", "delayed", "ready"].map(|id| job(id).time_to_live(millis(500))))
        .await;
    let running = take_one(&queue, MINUTE).await;
    take_one(&queue, MINUTE).await.defer(MINUTE).await.unwrap();
    sleep(millis(510)).await;
    running.complete(&1).await.unwrap();
    assert_eq!(
        [status(&queue, "delayed").await, status(&queue, "ready").await],
        ["failed expired"; 2]
    );
    assert!(queue.resend("ready").await.unwrap());
    assert_eq!(take(&queue, 9).await, ["ready"]);
}

async fn a_result_is_kept_for_the_set_time(url: &str) {
    let queue = open(url, |it| it.keep_results = millis(500)).await;
    enqueue(&queue, [job("a")]).await;
    take_one(&queue, MINUTE).await.complete(&1).await.unwrap();
    assert_eq!(status(&queue, "a").await, "completed 1");
    sleep(millis(510)).await;
    assert_eq!(
        (&*status(&queue, "a").await, queue.stats().await.unwrap()),
        ("missing", Default::default())
    );
}

async fn dead_letters_are_listed_grouped_sent_again_and_purged(url: &str) {
    let queue = open(url, |it| it.max_dead = 450).await;
    join_all((0..450).map(|id| queue.enqueue(job(id)))).await;
    let first_tries = queue.take(450, MINUTE).await.unwrap();
    join_all(first_tries.iter().map(|(_, lease)| lease.retry(error("first"), Duration::ZERO)))
        .await;
    let (taken, kinds) = (queue.take(450, MINUTE).await.unwrap(), ["b", "a"].into_iter().cycle());
    join_all(taken.iter().zip(kinds).map(|((_, lease), kind)| lease.fail(error(kind)))).await;

    let stats = queue.stats().await.unwrap();
    assert!(stats.alert);
    assert_eq!(stats.dead_by_kind, [("a".into(), 225), ("b".into(), 225)].into());
    assert_eq!(queue.enqueue(job("new")).await, Err(QueueError::TooManyDead));
    for (kind, count) in [(None, 450), (Some("a"), 225), (Some("b"), 225), (Some("aa"), 0)] {
        let (mut pages, mut letters) = (queue.dead_letters(kind), Vec::new());
        while let page @ [_, ..] = &*pages.next_page().await.unwrap() {
            letters.extend_from_slice(page);
        }
        assert_eq!(letters.len(), count);
        assert!(letters.iter().all(|it| it.job.attempts == 2 && it.errors[0] == error("first")));
    }

    assert_eq!(
        [queue.resend("0").await, queue.resend("0").await, queue.purge("0").await],
        [Ok(true), Ok(false), Ok(false)]
    );
    assert_eq!(queue.take(9, MINUTE).await.unwrap()[0].0.attempts, 0);
    assert_eq!((queue.purge("1").await, &*status(&queue, "1").await), (Ok(true), "missing"));
    enqueue(&queue, [job("new")]).await;
}
