//! Reads and writes jobs within one transaction, and keeps the counts in step.

use rusqlite::types::Type;
use rusqlite::{Connection, Error, OptionalExtension, Params, Result, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::op::{Rules, Stored};
use crate::{JobError, QueueStats};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Ready,
    Delayed,
    Leased,
    Completed,
    Dead,
}

#[derive(Default)]
pub(super) struct Row {
    pub(super) number: i64,
    pub(super) id: String,
    pub(super) hash: String,
    pub(super) size: i64,
    pub(super) priority: u8,
    pub(super) enqueued: i64,
    pub(super) expires: Option<i64>,
    pub(super) state: State,
    pub(super) token: i64,
    pub(super) attempts: u32,
    pub(super) lost_leases: u32,
    pub(super) errors: Vec<JobError>,
    /// The kind that it is counted under, if it is dead.
    pub(super) kind: Option<String>,
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Counts {
    pub(super) stats: QueueStats,
    /// In the payloads of unfinished jobs.
    pub(super) bytes: u64,
    /// The last number or token that was given out.
    serial: i64,
}

pub(super) struct Rows<'a> {
    connection: &'a Connection,
    pub(super) rules: &'a Rules,
    pub(super) now: i64,
    pub(super) counts: Counts,
    stored_counts: Counts,
}

fn from_json<T: DeserializeOwned>(row: &rusqlite::Row<'_>, column: usize) -> Result<T> {
    let unreadable = |error: serde_json::Error| {
        Error::FromSqlConversionFailure(column, Type::Text, error.into())
    };
    serde_json::from_str(row.get_ref(column)?.as_str()?).map_err(unreadable)
}

fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::ToSqlConversionFailure(error.into()))
}

fn read(row: &rusqlite::Row<'_>) -> Result<Row> {
    let states = [State::Ready, State::Delayed, State::Leased, State::Completed, State::Dead];
    let state: u8 = row.get(7)?;
    Ok(Row {
        number: row.get(0)?,
        id: row.get(1)?,
        hash: row.get(2)?,
        size: row.get(3)?,
        priority: row.get::<_, u8>(4)?.clamp(1, 3),
        enqueued: row.get(5)?,
        expires: row.get(6)?,
        state: *states
            .get(usize::from(state))
            .ok_or(Error::IntegralValueOutOfRange(7, state.into()))?,
        token: row.get(9)?,
        attempts: row.get(10)?,
        lost_leases: row.get(11)?,
        errors: from_json(row, 12)?,
        kind: row.get(13)?,
    })
}

impl<'a> Rows<'a> {
    pub(super) fn new(connection: &'a Connection, rules: &'a Rules, now: i64) -> Result<Self> {
        let counts: Counts = connection
            .prepare_cached("SELECT * FROM counts")?
            .query_row([], |row| from_json(row, 0))?;
        Ok(Self { connection, rules, now, stored_counts: counts.clone(), counts })
    }

    /// With no change, nothing is written and so nothing is synced.
    pub(super) fn finish(self) -> Result<()> {
        if self.counts == self.stored_counts {
            return Ok(());
        }
        self.run("UPDATE counts SET counts = ?", [to_json(&self.counts)?])
    }

    fn run(&self, statement: &str, parameters: impl Params) -> Result<()> {
        self.connection.prepare_cached(statement)?.execute(parameters).map(drop)
    }

    pub(super) fn select(
        &self,
        query: &str,
        parameters: impl Params,
        most: u32,
    ) -> Result<Vec<Row>> {
        self.connection
            .prepare_cached(query)?
            .query_map(parameters, read)?
            .take(most as usize)
            .collect()
    }

    pub(super) fn find(&self, id: &str) -> Result<Option<Row>> {
        Ok(self.select("SELECT * FROM jobs WHERE id = ?", [id], 1)?.pop())
    }

    pub(super) fn next_due(&self) -> Result<Option<i64>> {
        let mut query = self
            .connection
            .prepare_cached("SELECT due FROM jobs WHERE due IS NOT NULL ORDER BY due LIMIT 1")?;
        query.query_row([], |row| row.get(0)).optional()
    }

    pub(super) fn serial(&mut self) -> i64 {
        self.counts.serial += 1;
        self.counts.serial
    }

    pub(super) fn text(&self, row: &Row) -> Result<String> {
        self.connection
            .prepare_cached("SELECT text FROM texts WHERE number = ?")?
            .query_row([row.number], |row| row.get(0))
    }

    pub(super) fn set_text(&self, row: &Row, text: &str) -> Result<()> {
        self.run("REPLACE INTO texts VALUES (?, ?)", params![row.number, text])
    }

    pub(super) fn stored(&self, row: Row) -> Result<Stored> {
        let (payload, Row { id, number, token, priority, attempts, errors, expires, .. }) =
            (self.text(&row)?, row);
        Ok(Stored {
            id,
            number,
            token,
            priority,
            attempts,
            payload,
            errors,
            expires_in: expires.map(|it| it - self.now),
        })
    }

    fn count(&mut self, row: &Row, change: i64) {
        let Counts { stats, bytes, .. } = &mut self.counts;
        let add = |count: &mut u64, change| *count = count.saturating_add_signed(change);
        let count = match row.state {
            State::Ready => &mut stats.ready[usize::from(row.priority - 1)],
            State::Delayed => &mut stats.delayed,
            State::Leased => &mut stats.processing,
            State::Completed => &mut stats.completed,
            State::Dead => &mut stats.dead,
        };
        add(count, change);
        if let Some(kind) = &row.kind {
            add(stats.dead_by_kind.entry(kind.clone()).or_default(), change);
            stats.dead_by_kind.retain(|_, count| *count > 0);
        } else if row.state != State::Completed {
            add(bytes, change * row.size);
        }
    }

    pub(super) fn insert(&mut self, row: &Row) -> Result<()> {
        self.count(row, 1);
        self.run(
            "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, 0, ?7, 0, 0, 0, '[]', NULL)",
            params![
                row.number,
                row.id,
                row.hash,
                row.size,
                row.priority,
                row.enqueued,
                row.expires
            ],
        )
    }

    /// Moves a job to a state, and saves it.
    pub(super) fn put(&mut self, row: &mut Row, state: State, due: Option<i64>) -> Result<()> {
        self.count(row, -1);
        row.state = state;
        row.kind =
            row.errors.last().filter(|_| state == State::Dead).map(|error| error.kind.clone());
        self.count(row, 1);
        self.run(
            "UPDATE jobs SET (expires, state, due, token, attempts, lost_leases, errors, kind)
                = (?, ?, ?, ?, ?, ?, ?, ?) WHERE number = ?",
            params![
                row.expires,
                state as u8,
                due,
                row.token,
                row.attempts,
                row.lost_leases,
                to_json(&row.errors)?,
                row.kind,
                row.number
            ],
        )
    }

    pub(super) fn delete(&mut self, row: &Row) -> Result<()> {
        self.count(row, -1);
        self.run("DELETE FROM jobs WHERE number = ?", [row.number])?;
        self.run("DELETE FROM texts WHERE number = ?", [row.number])
    }
}
