//! `leeway serve`.

mod access;
mod fleet;
mod jobs;
#[cfg(target_os = "linux")]
mod load;
mod outside;
mod pages;
mod proxy;
mod refusals;
#[cfg(unix)]
mod signals;
#[cfg(target_os = "linux")]
mod soak;

use std::net::SocketAddr;

use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tower_leeway_sim::Scenario;

use crate::rig::{Folder, leeway};

pub const KEYS: [(&str, &str); 4] = [
    ("PROVIDER_KEY", "key-of-the-provider"),
    ("ANN_KEY", "key-of-ann"),
    ("BOB_KEY", "key-of-bob"),
    ("ADMIN_KEY", "key-of-the-admin"),
];

pub fn serve(arguments: &[&str]) -> Command {
    let mut command = leeway();
    command.envs(KEYS).arg("serve").args(arguments);
    if !arguments.contains(&"--listen") {
        command.args(["--listen", "127.0.0.1:0"]);
    }
    command
}

pub fn channel(name: &str, url: &str) -> String {
    format!("[[channel]]\nname = '{name}'\nurl = '{url}'\napi_key_env = 'PROVIDER_KEY'\n")
}

pub fn tenant(name: &str, more: &str) -> String {
    format!("[[tenant]]\nname = '{name}'\nkey_env = '{}_KEY'\n{more}\n", name.to_uppercase())
}

pub async fn simulate(scenario: Scenario) -> (String, tower_leeway_sim::Provider) {
    let (listener, provider) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), scenario.start());
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(provider.clone().serve(listener));
    (url, provider)
}

pub struct Gateway {
    pub process: Child,
    pub folder: Folder,
    pub address: SocketAddr,
    pub url: String,
    pub client: reqwest::Client,
}

impl Gateway {
    pub async fn start(arguments: &[&str]) -> Self {
        Self::start_in(Folder::with_input(""), arguments).await
    }

    pub async fn with_settings(settings: &[&str], arguments: &[&str]) -> Self {
        let folder = Folder::with_input(settings.concat());
        Self::start_in(folder, &[&["--config", "in"], arguments].concat()).await
    }

    pub async fn start_in(folder: Folder, arguments: &[&str]) -> Self {
        Self::spawn(serve(arguments), folder).await
    }

    pub async fn spawn(mut command: Command, folder: Folder) -> Self {
        let mut process = command.current_dir(folder.path("")).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let Some(line) = lines.next_line().await.unwrap() else {
            panic!("{}", crate::rig::Ended::of(process).await.stderr);
        };
        let url = line.strip_prefix("gateway at ").unwrap().to_owned();
        let address = url.strip_prefix("http://").unwrap().parse().unwrap();
        Self { process, folder, address, url, client: reqwest::Client::new() }
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.url))
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    pub fn chat(&self, prompt: &str) -> RequestBuilder {
        let body = json!({"model": "m", "messages": [{"role": "user", "content": prompt}]});
        self.post("/v1/chat/completions").json(&body)
    }

    /// Sends a request's head as it is written, and gives the whole response.
    pub async fn raw(&self, head: &str) -> String {
        let (mut stream, mut text) = (TcpStream::connect(self.address).await.unwrap(), Vec::new());
        stream.write_all(format!("{head}\r\nconnection: close\r\n\r\n").as_bytes()).await.unwrap();
        // A refusal can be followed by a reset.
        let _ = stream.read_to_end(&mut text).await;
        String::from_utf8(text).unwrap()
    }

    #[cfg(target_os = "linux")]
    pub fn resident_megabytes(&self) -> f64 {
        let path = format!("/proc/{}/status", self.process.id().unwrap());
        let figures = std::fs::read_to_string(path).unwrap();
        let mut words = figures.split_once("VmRSS:").unwrap().1.split_whitespace();
        words.next().unwrap().parse::<f64>().unwrap() / 1e3
    }

    pub async fn first_logged(&self) -> Value {
        while !self.folder.read("out").ends_with('\n') {
            self.has(0, 0).await;
        }
        self.folder.records().remove(0)
    }

    /// Asks for its health until the first channel has so many calls in flight and waiting.
    pub async fn has(&self, in_flight: u64, waiting: u64) {
        loop {
            let channel = body(self.get("/_leeway/health")).await["channels"][0].take();
            if channel["in_flight"] == in_flight && channel["waiting"] == waiting {
                return;
            }
        }
    }
}

pub async fn send(request: RequestBuilder) -> Response {
    request.send().await.unwrap()
}

pub async fn status(request: RequestBuilder) -> u16 {
    let response = send(request).await;
    let status = response.status().as_u16();
    response.bytes().await.map(|_| status).unwrap()
}

pub async fn body(request: RequestBuilder) -> Value {
    send(request).await.json().await.unwrap()
}
