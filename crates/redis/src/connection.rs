//! A connection to one server or to a cluster, which is made again whenever it is lost.

use std::fmt;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, ConnectionAddr, FromRedisValue, Value, cmd};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

const CONNECTING: Duration = Duration::from_secs(2);
const LONGEST_BLOCK: Duration = Duration::from_secs(1);
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// What went wrong with Redis. It never holds the password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RedisError(String);

impl fmt::Display for RedisError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for RedisError {}

/// A Lua script that answers in JSON.
#[derive(Debug)]
pub struct Script {
    code: &'static str,
    hash: String,
}

impl Script {
    /// Works out its hash.
    pub fn new(code: &'static str) -> Self {
        Self { code, hash: redis::Script::new(code).get_hash().to_owned() }
    }
}

enum Link {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// For this crate and the job queue. Each operation has a timeout.
pub struct Connection {
    client: Client,
    /// Its keys share one hash slot, so that a script can reach them all.
    prefix: String,
    link: Option<Link>,
}

impl Connection {
    /// Checks the URL and the name. It connects when it is first used.
    pub fn new(url: &str, name: &str, purpose: &str) -> Result<Self, RedisError> {
        // Neither the URL nor the parser's message is quoted, since either may hold the password.
        let unusable = |_| {
            RedisError("expected a URL such as redis://:PASSWORD@HOST:6379 or rediss://HOST".into())
        };
        let client = Client::open(url.trim()).map_err(unusable)?;
        if name.is_empty() || name.contains(['{', '}']) {
            return Err(RedisError("a name in Redis must not be empty or hold braces".into()));
        }
        if matches!(client.get_connection_info().addr(), ConnectionAddr::TcpTls { .. }) {
            // The redis crate panics without a default. One that is set already stays.
            #[allow(
                deprecated,
                reason = "ring has no post-quantum key exchange, but builds in seconds"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        Ok(Self { client, prefix: format!("leeway:{{{name}}}:{purpose}:"), link: None })
    }

    /// Another connection to the same place.
    pub fn another(&self) -> Self {
        Self { client: self.client.clone(), prefix: self.prefix.clone(), link: None }
    }

    fn fault(&self, cause: impl fmt::Display) -> RedisError {
        RedisError(format!("Redis at {}: {cause}", self.client.get_connection_info().addr()))
    }

    async fn connect(&self) -> redis::RedisResult<Link> {
        let untimed =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut single = self.client.get_multiplexed_async_connection_with_config(&untimed).await?;
        // A user who may not run INFO is taken to be on a single server.
        let info = cmd("INFO").arg("cluster").query_async::<String>(&mut single).await;
        if !info.is_ok_and(|info| info.contains("cluster_enabled:1")) {
            return Ok(Link::Single(single));
        }
        let cluster = ClusterClient::builder([self.client.get_connection_info().clone()]);
        let cluster = cluster.response_timeout(Duration::from_secs(10)).build()?;
        cluster.get_async_connection().await.map(Link::Cluster)
    }

    /// The outer error is the connection's, and the inner one the server's.
    async fn query<T: FromRedisValue>(
        &mut self,
        command: &Cmd,
        limit: Duration,
    ) -> Result<redis::RedisResult<T>, RedisError> {
        let mut link = match self.link.take() {
            Some(link) => link,
            None => {
                let connected = timeout(CONNECTING, self.connect()).await;
                connected
                    .map_err(|_| self.fault("connecting timed out"))?
                    .map_err(|it| self.fault(it))?
            }
        };
        let result = match &mut link {
            Link::Single(link) => timeout(limit, command.query_async(link)).await,
            Link::Cluster(link) => timeout(limit, command.query_async(link)).await,
        };
        // After any other error, as from a server that has become a replica, the name is looked up
        // again. A cluster's link finds its own way to the nodes that are left.
        let is_sound =
            result.as_ref().is_ok_and(|it| !it.as_ref().is_err_and(|it| !is_unknown_script(it)));
        self.link = (is_sound || matches!(link, Link::Cluster(_))).then_some(link);
        result.map_err(|_| self.fault("timed out"))
    }

    /// Runs a script on keys under this connection's prefix.
    pub async fn run<T: DeserializeOwned>(
        &mut self,
        script: &Script,
        keys: impl IntoIterator<Item: fmt::Display>,
        argument: &impl serde::Serialize,
        limit: Duration,
    ) -> Result<T, RedisError> {
        let keys: Vec<_> = keys.into_iter().map(|key| format!("{}{key}", self.prefix)).collect();
        let argument = serde_json::to_vec(argument).map_err(|error| self.fault(error))?;
        let command = |name, code: &str| {
            let mut command = cmd(name);
            command.arg(code).arg(keys.len()).arg(&keys).arg(&argument);
            command
        };
        let mut reply = self.query::<Vec<u8>>(&command("EVALSHA", &script.hash), limit).await?;
        if reply.as_ref().is_err_and(is_unknown_script) {
            reply = self.query(&command("EVAL", script.code), limit).await?;
        }
        let reply = reply.map_err(|error| self.fault(error))?;
        serde_json::from_slice(&reply)
            .map_err(|_| self.fault("the script's answer is not in our format"))
    }

    /// Calls `heard` whenever a script has added to the stream `news`, or may have.
    pub async fn listen(mut self, heard: impl Fn()) {
        type Entries = Option<Vec<(String, Vec<(String, Value)>)>>;
        // The stream keeps one entry, so starting from zero is how none is missed.
        let (key, mut last) = (format!("{}news", self.prefix), "0".to_owned());
        loop {
            let mut read = cmd("XREAD");
            read.arg("BLOCK")
                .arg(LONGEST_BLOCK.as_millis() as u64)
                .arg("STREAMS")
                .arg(&key)
                .arg(&last);
            match self.query::<Entries>(&read, 3 * LONGEST_BLOCK).await {
                Ok(Ok(streams)) => {
                    let entries = streams.into_iter().flatten().flat_map(|(_, entries)| entries);
                    if let Some((id, _)) = entries.last() {
                        last = id;
                        heard();
                    }
                }
                _ => {
                    last = "0".to_owned();
                    sleep(BETWEEN_TRIES).await;
                }
            }
        }
    }

    /// Whether the server is known to keep no log of its writes.
    pub async fn is_volatile(&mut self) -> bool {
        let info = self.query::<Value>(cmd("INFO").arg("persistence"), CONNECTING).await;
        // A cluster gives one text for each node.
        format!("{info:?}").contains("aof_enabled:0")
    }
}

fn is_unknown_script(error: &redis::RedisError) -> bool {
    error.code() == Some("NOSCRIPT")
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
