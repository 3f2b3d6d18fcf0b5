//! Reloading and stopping.

use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Gateway, channel, status, tenant};
use crate::rig::{Provider, signal};

#[tokio::test]
async fn a_reload_drops_no_call_and_forgets_no_budget_and_a_bad_file_changes_nothing() {
    let provider = Provider::healthy().await;
    provider.hold_from.send_replace(0);
    let first =
        channel("a", &provider.url) + "concurrency = 1\n" + &tenant("ann", "quotas = ['2/h']");
    let mut gateway = Gateway::with_settings(&[&first], &[]).await;
    let mut said = BufReader::new(gateway.process.stderr.take().unwrap()).lines();
    let call = |key| status(gateway.chat("a").bearer_auth(key));
    let calls = [tokio::spawn(call("key-of-ann")), tokio::spawn(call("key-of-ann"))];
    gateway.has(1, 1).await;

    for (more, expected) in [(&*tenant("bob", ""), "reloaded"), ("oops", "old settings stay")] {
        gateway.folder.write("in", gateway.folder.read("in") + more);
        signal(&gateway.process, Signal::HUP);
        while !said.next_line().await.unwrap().unwrap().contains(expected) {}
    }
    provider.hold_from.send_replace(usize::MAX);
    for call in calls {
        assert_eq!(call.await.unwrap(), 200);
    }
    assert_eq!([call("key-of-ann").await, call("key-of-bob").await], [429, 200]);
}

#[tokio::test]
async fn sigterm_lets_running_calls_end_and_refuses_those_that_cannot_start() {
    let provider = Provider::healthy().await;
    provider.hold_from.send_replace(0);
    let arguments = ["--upstream", &provider.url, "--concurrency", "1", "--grace", "3s"];
    let mut gateway = Gateway::start(&arguments).await;
    let running = tokio::spawn(status(gateway.chat("running")));
    provider.has_seen(1).await;
    let waiting = tokio::spawn(status(gateway.chat("waiting")));
    gateway.has(1, 1).await;

    signal(&gateway.process, Signal::TERM);
    assert_eq!(waiting.await.unwrap(), 503);
    provider.hold_from.send_replace(usize::MAX);
    assert_eq!(running.await.unwrap(), 200);
    assert!(gateway.process.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_call_that_outlasts_the_grace_is_cut_off_and_logged() {
    let provider = Provider::healthy().await;
    provider.hold_from.send_replace(0);
    let arguments = ["--upstream", &provider.url, "--grace", "100ms", "--usage-log", "out"];
    let mut gateway = Gateway::start(&arguments).await;
    let running = tokio::spawn(gateway.chat("running").send());
    provider.has_seen(1).await;
    signal(&gateway.process, Signal::TERM);
    assert!(gateway.process.wait().await.unwrap().success());
    assert!(running.await.unwrap().is_err());
    assert_eq!(gateway.folder.records()[0]["attempts"], 1);
}
