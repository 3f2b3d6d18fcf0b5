//! The default limits, each tried just past it by a process whose memory or disk is capped.

use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::stream;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::rig::{Folder, Provider, line, piped, run};
use crate::serve::{Gateway, body, send, status};

const MIB: usize = 1 << 20;

/// Runs it after these commands of the shell.
fn leeway_after(setup: &str, folder: &Folder, arguments: &str) -> Command {
    let mut command = piped("/bin/sh");
    command.arg("-c").arg(format!("{setup}; exec \"$0\" {arguments}"));
    command.arg(env!("CARGO_BIN_EXE_leeway")).current_dir(folder.path(""));
    // Threads' stacks count as memory.
    command.env("TOKIO_WORKER_THREADS", "2");
    command
}

fn within(mebibytes: usize, folder: &Folder, arguments: &str) -> Command {
    leeway_after(&format!("ulimit -d {}", mebibytes * 1024), folder, arguments)
}

async fn gateway_within(mebibytes: usize, provider: &Provider) -> Gateway {
    let folder = Folder::with_input("");
    Gateway::spawn(within(mebibytes, &folder, &serve(provider)), folder).await
}

fn serve(provider: &Provider) -> String {
    format!("serve --listen 127.0.0.1:0 --upstream {} --jobs sqlite:jobs", provider.url)
}

#[tokio::test]
async fn a_file_or_line_past_its_limit_is_refused() {
    let folder = Folder::with_input(line(0) + &"x".repeat(64 * MIB + 1));
    let mut batch = within(400, &folder, "batch in --simulate -o out");
    run(&mut batch).await.expect(2, "line 2");
    folder.write("settings", "#".repeat(4 * MIB + 1));
    for file in ["settings", "/dev/zero"] {
        run(&mut within(150, &folder, &format!("check {file}"))).await.expect(2, "limit of 4 MiB");
    }
    run(&mut within(200, &folder, "inspect </dev/zero")).await.expect(2, "error: ");
}

#[tokio::test]
async fn an_answer_without_end_fails_its_line_and_is_not_sent_again() {
    let provider = Provider::start(|_, _| {
        let frames = stream::repeat(Ok::<_, !>(Bytes::from(vec![b' '; MIB])));
        Body::from_stream(frames).into_response()
    });
    let (provider, folder) = (provider.await, Folder::with_lines(1));
    let arguments = format!("batch in --url {} -o out", provider.url);
    run(&mut within(900, &folder, &arguments)).await.expect(1, "0 succeeded, 1 failed");
    assert!(folder.read("out").contains("limit of 256 MiB") && provider.seen().len() == 1);
}

#[tokio::test]
async fn a_call_or_job_past_its_limit_is_refused_and_the_gateway_goes_on() {
    let provider = Provider::healthy().await;
    let gateway = gateway_within(400, &provider).await;
    let head = format!("POST / HTTP/1.1\r\ncontent-length: {}", 64 * MIB + 1);
    assert!(gateway.raw(&head).await.contains("limit of 67108864 bytes"));
    let head = format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(64 << 10));
    assert!(gateway.raw(&head).await.starts_with("HTTP/1.1 431"));

    let enqueue = |id: usize, prompt: usize| {
        let job = json!({"request_id": "i".repeat(id), "prompt": "x".repeat(prompt), "model": "m"});
        gateway.post("/enqueue").json(&job)
    };
    assert_eq!(status(enqueue(1, 16 * MIB)).await, 413);
    assert_eq!([status(enqueue(257, 1)).await, status(enqueue(256, 1)).await], [400, 202]);
    assert_eq!(status(gateway.chat("hello")).await, 200);
}

#[tokio::test]
async fn bodies_are_held_up_to_a_gibibyte_in_little_more_memory() {
    let gateway = gateway_within(1_700, &Provider::healthy().await).await;
    let (mut senders, nearly_all) = (Vec::new(), vec![b'x'; 64 * MIB - 1]);
    let head = format!("POST / HTTP/1.1\r\ncontent-length: {}\r\n\r\n", 64 * MIB);
    for size in [nearly_all.len(); 16].into_iter().chain([17]) {
        let mut sender = TcpStream::connect(gateway.address).await.unwrap();
        sender.write_all(head.as_bytes()).await.unwrap();
        sender.write_all(&nearly_all[..size]).await.unwrap();
        senders.push(sender);
    }
    let answers = senders.iter_mut().map(|sender| {
        Box::pin(async {
            let mut start = [0; 12];
            sender.read_exact(&mut start).await.map(|_| start).unwrap()
        })
    });
    assert_eq!(&futures_util::future::select_all(answers).await.0, b"HTTP/1.1 503");
    assert_eq!(status(gateway.get("/_leeway/health")).await, 200);
}

#[tokio::test]
async fn a_full_disk_refuses_new_jobs_stops_the_spending_and_loses_none_that_was_accepted() {
    let (provider, folder) = (Provider::healthy().await, Folder::with_input(""));
    let arguments = serve(&provider) + " --workers 2 --lease 1s";
    // Writing past a cap on the size of files fails as it does on a full disk.
    let command = leeway_after("trap '' XFSZ; ulimit -f 4000", &folder, &arguments);
    let mut gateway = Gateway::spawn(command, folder).await;
    provider.hold_from.send_replace(0);
    let mut accepted = 0;
    let refusal = loop {
        let response = send(gateway.post("/enqueue").body(line(accepted))).await;
        if response.status() != 202 {
            break response;
        }
        accepted += 1;
    };
    assert!(refusal.status() == 503 && accepted > 10, "{accepted}");

    provider.hold_from.send_replace(usize::MAX);
    let last = body(gateway.get(&format!("/status/{}?wait=2s", accepted - 1))).await;
    assert!(last["status"] != "completed" && provider.seen().len() <= 4, "{last}");

    gateway.process.kill().await.unwrap();
    let command = leeway_after("true", &gateway.folder, &arguments);
    let gateway = Gateway::spawn(command, gateway.folder).await;
    for id in 0..accepted {
        let job = body(gateway.get(&format!("/status/{id}?wait=30s"))).await;
        assert_eq!(job["response"]["echo"], id.to_string());
    }
    assert!(provider.seen().len() <= accepted + 4);
}
