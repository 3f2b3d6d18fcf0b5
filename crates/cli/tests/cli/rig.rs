//! A scratch folder, a scripted provider, and the binary between them.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use axum::Router;
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tokio::sync::watch;

pub fn leeway() -> Command {
    piped(env!("CARGO_BIN_EXE_leeway"))
}

pub fn piped(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().kill_on_drop(true).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    pub async fn of(child: Child) -> Self {
        let output = child.wait_with_output().await.unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn expect(&self, code: i32, said: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(said),
            "{:?}\n{}",
            self.code,
            self.stderr
        );
    }
}

pub async fn run(command: &mut Command) -> Ended {
    Ended::of(command.spawn().unwrap()).await
}

#[cfg(unix)]
pub fn signal(child: &Child, signal: rustix::process::Signal) {
    let pid = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
}

/// A call as the provider saw it.
#[derive(Clone)]
pub struct Seen {
    pub parts: Parts,
    pub text: String,
    pub body: Value,
}

impl Seen {
    pub fn prompt(&self) -> &str {
        self.body["messages"][0]["content"].as_str().unwrap_or_default()
    }
}

pub fn answer(call: &Seen) -> Response {
    let usage = json!({"prompt_tokens": 3, "completion_tokens": 4});
    let body = json!({"echo": call.prompt(), "usage": usage});
    ([("content-type", "application/json")], format!("{body:#}")).into_response()
}

pub fn failure(status: u16, error: Value) -> Response {
    (http::StatusCode::from_u16(status).unwrap(), json!({"error": error}).to_string())
        .into_response()
}

pub struct Provider {
    pub url: String,
    seen: watch::Sender<Vec<Seen>>,
    /// Calls from this number on are held until it is raised.
    pub hold_from: watch::Sender<usize>,
}

impl Provider {
    /// Answers by the number of calls that came before, and the call.
    pub async fn start(script: impl Fn(usize, &Seen) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (seen, hold_from) = (watch::Sender::new(Vec::new()), watch::Sender::new(usize::MAX));
        let state = Arc::new((script, seen.clone(), hold_from.clone()));
        let handler = async move |parts: Parts, text: String| {
            let (script, seen, hold_from) = &*state;
            let (call, mut number) =
                (Seen { parts, body: text.parse().unwrap_or_default(), text }, 0);
            seen.send_modify(|seen| {
                number = seen.len();
                seen.push(call.clone());
            });
            hold_from.subscribe().wait_for(|from| number < *from).await.map(drop).unwrap();
            script(number, &call)
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(handler)).into_future());
        Self { url, seen, hold_from }
    }

    pub async fn healthy() -> Self {
        Self::start(|_, call| answer(call)).await
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.borrow().clone()
    }

    pub async fn has_seen(&self, calls: usize) {
        self.seen.subscribe().wait_for(|seen| seen.len() >= calls).await.unwrap();
    }
}

pub fn line(id: impl ToString) -> String {
    let id = id.to_string();
    let body = json!({"model": "m", "messages": [{"role": "user", "content": id}]});
    json!({"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body})
        .to_string()
        + "\n"
}

pub struct Folder(TempDir);

impl Folder {
    pub fn with_input(input: impl AsRef<[u8]>) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("in", input);
        folder
    }

    pub fn with_lines(count: usize) -> Self {
        Self::with_input((0..count).map(line).collect::<String>())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn batch(&self, arguments: &[&str]) -> Command {
        let mut command = leeway();
        command.current_dir(self.0.path()).args(["batch", "in", "--output", "out"]).args(arguments);
        command
    }

    pub fn records(&self) -> Vec<Value> {
        self.read("out").lines().map(|line| line.parse().unwrap()).collect()
    }

    /// Checks that the output answers each of `count` lines, once and rightly.
    #[track_caller]
    pub fn expect_all_answered(&self, count: usize) {
        let mut ids = Vec::new();
        for record in self.records() {
            assert!(record["error"].is_null() && record["response"]["status_code"] == 200);
            assert_eq!(record["response"]["body"]["echo"], record["custom_id"]);
            ids.push(record["custom_id"].as_str().unwrap().parse::<usize>().unwrap());
        }
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..count));
    }
}
