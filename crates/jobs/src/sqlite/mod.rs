//! The embedded store.

mod rows;
mod rules;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, TransactionBehavior};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use self::rows::Rows;
use crate::op::{Op, Reply, Rules, Store, millis};
use crate::{QueueError, QueueSettings};

/// `leew`, which tells our files from other programs'.
const APPLICATION: i32 = 0x6C65_6577;
const LONGEST_LOCK: Duration = Duration::from_secs(5);
/// SQLite cannot tell us of another process's commit, but asking costs no read of the file.
const WATCHING: Duration = Duration::from_millis(25);

/// After so many milliseconds without the file, workers get so many to renew their leases.
const OUTAGE: i64 = 250;
const GRACE: i64 = 1_000;

pub(crate) struct Sqlite(Arc<Shared>);

struct Shared {
    connection: Mutex<Connection>,
    rules: Rules,
    path: PathBuf,
    /// When the first try began that has not yet succeeded, and until when no lease is lost.
    trouble: Mutex<(Option<i64>, i64)>,
}

/// The wall clock, moved as far as a test has moved tokio's.
fn now() -> i64 {
    let (ours, real) = (tokio::time::Instant::now().into_std(), std::time::Instant::now());
    let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    millis(
        (wall + ours.saturating_duration_since(real))
            .saturating_sub(real.saturating_duration_since(ours)),
    )
}

fn fault(path: &Path, cause: impl std::fmt::Display) -> QueueError {
    QueueError::store(format_args!("{}: {cause}", path.display()))
}

/// Gives the connection, or why the file is not one that we can use.
fn connect(path: &Path, format: u32) -> rusqlite::Result<Result<Connection, String>> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(LONGEST_LOCK)?;
    connection.set_prepared_statement_cache_capacity(32);
    let setup = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
        FROM pragma_application_id, pragma_user_version";
    match setup.query_row(query, [], |row| <(i32, u32, u32)>::try_from(row))? {
        (0, 0, 0) => {
            setup.execute_batch(include_str!("schema.sql"))?;
            setup.pragma_update(None, "application_id", APPLICATION)?;
            setup.pragma_update(None, "user_version", format)?;
        }
        (APPLICATION, found, _) if found == format => {}
        (APPLICATION, found, _) => {
            return Ok(Err(format!("it is in format {found}, and this version reads {format}")));
        }
        _ => return Ok(Err("it is another program's database".to_owned())),
    }
    setup.commit()?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
         PRAGMA cache_size = -16000; PRAGMA wal_autocheckpoint = 8000; PRAGMA journal_size_limit = 67108864;",
    )?;
    Ok(Ok(connection))
}

impl Sqlite {
    pub(crate) async fn open(path: &str, settings: &QueueSettings) -> Result<Self, QueueError> {
        // SQLite takes these for a database that is gone when it is closed.
        if path.is_empty() || path.starts_with(':') || path.starts_with("file:") {
            return Err(QueueError::Invalid(
                "expected the path of a file, as in sqlite:jobs.db".into(),
            ));
        }
        let (path, rules) = (PathBuf::from(path), Rules::from(settings));
        let open = move || {
            // It will hold prompts. SQLite gives its other files the same mode, and reports any fault.
            #[cfg(unix)]
            let _ = std::os::unix::fs::OpenOptionsExt::mode(
                std::fs::File::options().write(true).create_new(true),
                0o600,
            )
            .open(&path);
            // Changing the journal's mode does not wait for others who are opening the file too.
            let is_busy = |error: &rusqlite::Error| {
                error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
            };
            let started = std::time::Instant::now();
            let mut connected = connect(&path, rules.format);
            while connected.as_ref().is_err_and(is_busy) && started.elapsed() < LONGEST_LOCK {
                std::thread::sleep(WATCHING);
                connected = connect(&path, rules.format);
            }
            let connection =
                connected.map_err(|it| fault(&path, it))?.map_err(|it| fault(&path, it))?;
            Ok(Self(Arc::new(Shared {
                connection: Mutex::new(connection),
                rules,
                path,
                trouble: Mutex::default(),
            })))
        };
        spawn_blocking(open).await.map_err(QueueError::store)?
    }
}

impl Shared {
    fn apply(&self, ops: Vec<Op>) -> rusqlite::Result<Vec<Reply>> {
        let (mut connection, (asked, grace)) = (self.connection.lock(), &mut *self.trouble.lock());
        let first_asked = *asked.get_or_insert_with(now);
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut rows = Rows::new(&transaction, &self.rules, now())?;
        if rows.now - first_asked > OUTAGE {
            *grace = rows.now + GRACE;
        }
        rows.sweep(*grace)?;
        let replies = ops.into_iter().map(|op| rows.apply(op)).collect::<Result<_, _>>()?;
        rows.finish()?;
        transaction.commit()?;
        *asked = None;
        Ok(replies)
    }
}

impl Store for Sqlite {
    async fn apply(&mut self, ops: Vec<Op>) -> Result<Vec<Reply>, QueueError> {
        let shared = self.0.clone();
        let applied = spawn_blocking(move || shared.apply(ops)).await.map_err(QueueError::store)?;
        applied.map_err(|error| fault(&self.0.path, error))
    }

    fn listen(
        &self,
        heard: impl Fn() + Send + 'static,
    ) -> impl Future<Output = ()> + Send + 'static {
        let (shared, mut last) = (self.0.clone(), None);
        async move {
            loop {
                sleep(WATCHING).await;
                let read = |it: &Connection| {
                    it.pragma_query_value(None, "data_version", |row| row.get::<_, i64>(0)).ok()
                };
                let version = shared.connection.try_lock().and_then(|connection| read(&connection));
                if version.is_some() && std::mem::replace(&mut last, version) != version {
                    heard();
                }
            }
        }
    }
}
