//! A `redis-server` of a test's own, on loopback.

use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

pub struct Redis {
    pub port: u16,
    pub url: String,
    folder: TempDir,
    arguments: Vec<String>,
    process: Option<Child>,
}

/// Below the range that the system picks from, so that it stays free while a server is stopped.
fn free_port() -> u16 {
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut ports = std::iter::repeat_with(|| rand::random_range(10_000..20_000));
    ports.find(|port| is_free(*port) && is_free(port + 10_000)).unwrap()
}

impl Redis {
    /// One that loses nothing when it is killed.
    pub async fn start() -> Self {
        Self::start_with("--appendonly yes --appendfsync always").await
    }

    /// `PORT` in the arguments stands for its port.
    pub async fn start_with(arguments: &str) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let arguments =
            format!("--bind 127.0.0.1 --port PORT {arguments}").replace("PORT", &port.to_string());
        let (url, arguments) =
            (format!("redis://127.0.0.1:{port}"), arguments.split_whitespace().map(str::to_owned));
        let mut redis = Self { port, url, folder, arguments: arguments.collect(), process: None };
        redis.start_again().await;
        redis
    }

    /// Three nodes.
    pub async fn cluster() -> [Self; 3] {
        let node = || Self::start_with("--cluster-enabled yes --appendonly yes");
        let nodes = [node().await, node().await, node().await];
        let addresses = nodes.each_ref().map(|node| format!("127.0.0.1:{}", node.port)).join(" ");
        nodes[0].cli(&format!("--cluster create {addresses} --cluster-yes")).await;
        for node in &nodes {
            while !node.cli("cluster info").await.contains("cluster_state:ok") {}
        }
        nodes
    }

    pub async fn start_again(&mut self) {
        let mut command = Command::new("redis-server");
        command
            .args(["--save", ""])
            .args(&self.arguments)
            .current_dir(self.folder())
            .stdout(Stdio::piped());
        let mut process =
            command.kill_on_drop(true).spawn().expect("redis-server is not on the PATH");
        let mut log = BufReader::new(process.stdout.take().unwrap()).lines();
        while !log
            .next_line()
            .await
            .unwrap()
            .expect("redis-server did not start")
            .contains("Ready to accept")
        {}
        tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
        self.process = Some(process);
    }

    pub async fn kill(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub async fn cli(&self, command: &str) -> String {
        let mut cli = Command::new("redis-cli");
        let output =
            cli.args(["-p", &self.port.to_string()]).args(command.split(' ')).output().await;
        String::from_utf8_lossy_owned(output.unwrap().stdout)
    }

    /// How many times a script has been run by its hash.
    pub async fn script_calls(&self) -> u64 {
        let figures = self.cli("info commandstats").await;
        let calls =
            figures.split_once("evalsha:calls=").and_then(|(_, rest)| rest.split(',').next());
        calls.map_or(0, |calls| calls.parse().unwrap())
    }
}
