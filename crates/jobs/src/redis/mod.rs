//! The store for many machines.

use std::time::Duration;

use serde::Serialize;
use tower_leeway_redis::{Connection, Script};

use crate::op::{Op, Reply, Rules, Store};
use crate::{QueueError, QueueSettings};

const TIMEOUT: Duration = Duration::from_secs(5);
const KEYS: [&str; 11] = [
    "counts", "jobs", "texts", "due", "dead", "kinds", "news", "probe", "ready:1", "ready:2",
    "ready:3",
];

pub(crate) struct Redis {
    connection: Connection,
    script: Script,
    rules: Rules,
}

#[derive(Serialize)]
struct Batch<'a> {
    rules: &'a Rules,
    is_news: bool,
    ops: Vec<Op>,
}

impl Redis {
    pub(crate) async fn open(url: &str, settings: &QueueSettings) -> Result<Self, QueueError> {
        let unusable =
            |error: tower_leeway_redis::RedisError| QueueError::Invalid(error.to_string());
        let mut connection = Connection::new(url, &settings.name, "jobs").map_err(unusable)?;
        if connection.is_volatile().await {
            tracing::warn!(target: "leeway", "this Redis would lose jobs in a crash; set `appendonly yes` and `appendfsync always`");
        }
        Ok(Self {
            connection,
            script: Script::new(include_str!("jobs.lua")),
            rules: settings.into(),
        })
    }
}

impl Store for Redis {
    async fn apply(&mut self, ops: Vec<Op>) -> Result<Vec<Reply>, QueueError> {
        let batch = Batch { rules: &self.rules, is_news: ops.iter().any(Op::is_news), ops };
        self.connection.run(&self.script, KEYS, &batch, TIMEOUT).await.map_err(QueueError::store)
    }

    fn listen(
        &self,
        heard: impl Fn() + Send + 'static,
    ) -> impl Future<Output = ()> + Send + 'static {
        self.connection.another().listen(heard)
    }
}
