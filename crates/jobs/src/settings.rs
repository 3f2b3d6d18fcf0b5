use std::time::Duration;

/// The limits of a [`Queue`](crate::Queue). Give each process of one queue the same.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueSettings {
    /// Keeps it apart from other queues on the same Redis. The default is `default`.
    pub name: String,
    /// The most unfinished jobs. The default is 5,000,000.
    pub max_jobs: u64,
    /// The most bytes in the payloads of unfinished jobs. The default is 16 GiB.
    pub max_bytes: u64,
    /// The largest payload or result, as JSON. The default is 16 MiB.
    pub max_size: usize,
    /// With more dead letters than this, the statistics raise an alert. The default is 100.
    pub dead_alert: u64,
    /// With this many dead letters, new jobs are refused. The default is 100,000.
    pub max_dead: u64,
    /// How long a result is kept, and its id stays taken. The default is a day.
    pub keep_results: Duration,
    /// Once its first job is this old, a lower priority gets an eighth of all turns. The default
    /// is 30 s.
    pub ageing: Duration,
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            name: "default".to_owned(),
            max_jobs: 5_000_000,
            max_bytes: 16 << 30,
            max_size: 16 << 20,
            dead_alert: 100,
            max_dead: 100_000,
            keep_results: Duration::from_secs(86_400),
            ageing: Duration::from_secs(30),
        }
    }
}
