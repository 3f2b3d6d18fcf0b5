//! Stopping a batch, and running the same command again.

use serde_json::json;

use crate::rig::{Ended, Folder, Provider, answer, failure, line, run};

#[tokio::test]
async fn only_lines_with_no_successful_answer_are_sent_again() {
    let provider = Provider::start(|number, call| match number {
        2 | 5 => failure(400, json!({"message": "no"})),
        _ => answer(call),
    });
    let (folder, provider) = (Folder::with_lines(10), provider.await);
    let mut command = folder.batch(&["--url", &provider.url]);
    run(&mut command).await.expect(1, "8 succeeded, 2 failed");
    run(&mut command).await.expect(0, "2 succeeded");
    run(&mut command).await.expect(0, "nothing to send");
    folder.expect_all_answered(10);
    assert_eq!(provider.seen().len(), 12);
}

#[cfg(unix)]
#[tokio::test]
async fn a_first_ctrl_c_waits_for_the_calls_in_flight() {
    use tokio::io::{AsyncBufReadExt, BufReader};

    let (folder, provider) = (Folder::with_lines(50), Provider::healthy().await);
    provider.hold_from.send_replace(10);
    let mut command = folder.batch(&["--url", &provider.url, "--concurrency", "4"]);
    let mut child = command.spawn().unwrap();
    provider.has_seen(14).await;
    crate::rig::signal(&child, rustix::process::Signal::INT);
    let mut said = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    while !said.next_line().await.unwrap().unwrap().contains("waiting for 4 calls in flight") {}
    provider.hold_from.send_replace(usize::MAX);
    Ended::of(child).await.expect(130, "14 succeeded");

    run(&mut command).await.expect(0, "36 succeeded");
    folder.expect_all_answered(50);
    assert_eq!(provider.seen().len(), 50);
}

#[tokio::test]
async fn a_kill_costs_only_the_calls_in_flight_and_a_second_run_at_once_is_refused() {
    let (folder, provider) = (Folder::with_lines(50), Provider::healthy().await);
    provider.hold_from.send_replace(10);
    let mut command = folder.batch(&["--url", &provider.url, "--concurrency", "4"]);
    let mut child = command.spawn().unwrap();
    provider.has_seen(14).await;
    run(&mut command).await.expect(2, "another run is writing to it");
    child.kill().await.unwrap();
    provider.hold_from.send_replace(usize::MAX);

    run(&mut command).await.expect(0, "40 succeeded");
    folder.expect_all_answered(50);
}

#[tokio::test]
async fn a_last_line_torn_at_any_point_is_sent_again() {
    let (folder, provider) = (Folder::with_lines(2), Provider::healthy().await);
    let mut command = folder.batch(&["--url", &provider.url]);
    run(&mut command).await.expect(0, "");
    let whole = folder.read("out");
    for cut in (1..whole.len()).step_by(23).chain([whole.len() - 1]) {
        folder.write("out", &whole[..cut]);
        let (before, intact) = (provider.seen().len(), whole[..=cut].matches('\n').count());
        run(&mut command).await.expect(0, "");
        folder.expect_all_answered(2);
        assert_eq!(provider.seen().len() - before, 2 - intact, "cut at {cut}");
    }
}

#[tokio::test]
async fn an_unrelated_file_is_left_as_it_is() {
    let (folder, provider) = (Folder::with_lines(2), Provider::healthy().await);
    let mut command = folder.batch(&["--url", &provider.url]);
    run(&mut command).await.expect(0, "");
    let answers = folder.read("out");
    for (input, output) in [
        (line(0), "my notes".to_owned()),
        (line(0), "{\"name\": \"a torn file of another kind".to_owned()),
        (line(0), line(0)),
        (line(7), answers.clone()),
        (line(0) + &line(1).replace("\"m\"", "\"another model\""), answers),
    ] {
        folder.write("in", input);
        folder.write("out", &output);
        run(&mut command).await.expect(2, "it was left as it is");
        assert_eq!((folder.read("out"), provider.seen().len()), (output, 2));
    }
}

#[tokio::test]
async fn simulated_answers_are_marked_and_never_mixed_with_real_ones() {
    let (folder, provider) = (Folder::with_lines(2), Provider::healthy().await);
    let (mut simulated, mut real) =
        (folder.batch(&["--simulate"]), folder.batch(&["--url", &provider.url]));
    run(&mut simulated).await.expect(0, "are simulated");
    run(&mut simulated).await.expect(0, "has a simulated answer for each");
    assert!(folder.records().iter().all(|record| record["simulated"] == "embedded"));
    run(&mut real).await.expect(2, "is a simulated answer");

    folder.write("out", "");
    run(&mut real).await.expect(0, "2 succeeded");
    run(&mut simulated).await.expect(2, "is a real answer");
}

#[tokio::test]
async fn answers_from_leeway_simulate_are_marked_too() {
    use tokio::io::{AsyncBufReadExt, BufReader};

    let mut server =
        crate::rig::leeway().args(["simulate", "--listen", "127.0.0.1:0"]).spawn().unwrap();
    let said = BufReader::new(server.stdout.take().unwrap()).lines().next_line().await;
    let said = said.unwrap().unwrap();
    let (folder, provider) = (Folder::with_lines(2), Provider::healthy().await);
    run(&mut folder.batch(&["--url", said.rsplit(' ').next().unwrap()]))
        .await
        .expect(0, "are simulated");
    run(&mut folder.batch(&["--url", &provider.url])).await.expect(2, "is a simulated answer");
}

#[tokio::test]
async fn lines_that_always_fail_do_not_keep_the_rest_from_being_sent() {
    for status in [403, 500] {
        let provider = Provider::start(move |_, call| match call.prompt().parse() {
            Ok(..6) => failure(status, json!({})),
            _ => answer(call),
        });
        let (folder, provider) = (Folder::with_lines(20), provider.await);
        let earlier = |id: usize| {
            let status = if id < 6 { status } else { 200 };
            format!(
                "{}\n",
                json!({"custom_id": id.to_string(), "response": {"status_code": status}})
            )
        };
        folder.write("out", (0..7).map(earlier).collect::<String>());
        run(&mut folder.batch(&["--url", &provider.url])).await.expect(1, "13 succeeded, 6 failed");
        assert_eq!((provider.seen()[0].prompt(), provider.seen().len()), ("7", 19));
    }
}
