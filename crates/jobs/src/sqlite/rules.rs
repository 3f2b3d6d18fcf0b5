//! How jobs move between states. `redis/jobs.lua` does the same.

use rusqlite::{Result, params};

use super::rows::{Row, Rows, State};
use crate::JobError;
use crate::op::{Op, Reply, Settlement, Stored};

impl Rows<'_> {
    fn bury(&mut self, row: &mut Row, error: JobError) -> Result<()> {
        row.errors.push(error);
        self.put(row, State::Dead, None)
    }

    fn requeue(&mut self, row: &mut Row, delay: i64) -> Result<()> {
        match row.expires {
            Some(expires) if expires <= self.now => self.bury(row, self.rules.expired.clone()),
            expires if delay == 0 => self.put(row, State::Ready, expires),
            expires => {
                self.put(row, State::Delayed, expires.into_iter().chain([self.now + delay]).min())
            }
        }
    }

    /// No lease is lost before `grace` has passed.
    pub(super) fn sweep(&mut self, grace: i64) -> Result<()> {
        let query = "SELECT * FROM jobs WHERE due <= ? ORDER BY due";
        for mut row in self.select(query, [self.now], self.rules.most_swept)? {
            if row.state == State::Leased && self.now < grace {
                self.put(&mut row, State::Leased, Some(grace))?;
                continue;
            }
            row.lost_leases += u32::from(row.state == State::Leased);
            match row.state {
                State::Completed => self.delete(&row)?,
                State::Leased if row.lost_leases >= self.rules.most_lost_leases => {
                    self.bury(&mut row, self.rules.lease_lost.clone())?
                }
                _ => self.requeue(&mut row, 0)?,
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, row: Row, payload: &str) -> Result<Reply> {
        let (stats, rules) = (&self.counts.stats, self.rules);
        Ok(match self.find(&row.id)? {
            Some(known) if known.hash == row.hash => Reply::Exists,
            Some(_) => Reply::Conflict,
            None if stats.dead >= rules.max_dead => Reply::TooManyDead,
            None if stats.queued() + stats.processing >= rules.max_jobs => Reply::Full,
            None if self.counts.bytes + payload.len() as u64 > rules.max_bytes => Reply::Full,
            None => {
                let row = Row {
                    number: self.serial(),
                    size: payload.len() as i64,
                    enqueued: self.now,
                    ..row
                };
                self.insert(&row)?;
                self.set_text(&row, payload).map(|()| Reply::Done)?
            }
        })
    }

    fn take(&mut self, count: u32, [normal, low]: [u32; 2], lease: i64) -> Result<Vec<Stored>> {
        let (old, any) = (self.now - self.rules.ageing, i64::MAX);
        let (mut jobs, mut bytes) = (Vec::new(), 0);
        for (priority, most, newest) in
            [(2, normal, old), (3, low, old), (1, count, any), (2, count, any), (3, count, any)]
        {
            let query = "SELECT * FROM jobs WHERE state = 0 AND priority = ? ORDER BY number";
            for mut row in self.select(query, [priority], most.min(count - jobs.len() as u32))? {
                if row.enqueued > newest || bytes > self.rules.most_listed_bytes {
                    break;
                }
                if row.expires.is_some_and(|expires| expires <= self.now) {
                    self.requeue(&mut row, 0)?;
                    continue;
                }
                row.token = self.serial();
                self.put(&mut row, State::Leased, Some(self.now + lease))?;
                bytes += jobs.push_mut(self.stored(row)?).payload.len();
            }
        }
        Ok(jobs)
    }

    fn settle(&mut self, row: &mut Row, how: Settlement) -> Result<()> {
        match how {
            Settlement::Renew { lease } => self.put(row, State::Leased, Some(self.now + lease)),
            Settlement::Complete { result } => {
                row.errors.clear();
                self.set_text(row, &result)?;
                self.put(row, State::Completed, Some(self.now + self.rules.keep_results))
            }
            Settlement::Defer { delay } => self.requeue(row, delay),
            Settlement::Retry { delay, attempts, error } => {
                row.attempts = attempts;
                row.errors.push(error);
                self.requeue(row, delay)
            }
            Settlement::Bury { attempts, error } => {
                row.attempts = attempts;
                self.bury(row, error)
            }
        }
    }

    fn status(&self, mut row: Row) -> Result<Reply> {
        Ok(match row.state {
            State::Ready | State::Delayed => Reply::Queued,
            State::Leased => Reply::Processing,
            State::Completed => Reply::Completed(self.text(&row)?),
            State::Dead => row.errors.pop().map_or(Reply::Missing, Reply::Failed),
        })
    }

    fn dead_letters(&self, after: (&str, i64), count: u32) -> Result<Vec<Stored>> {
        let query = "SELECT * FROM jobs WHERE state = 4 AND kind = ?1 AND number > ?2
            UNION ALL SELECT * FROM jobs WHERE state = 4 AND kind > ?1 ORDER BY kind, number";
        let (mut jobs, mut bytes) = (Vec::new(), 0);
        for row in self.select(query, params![after.0, after.1], count)? {
            if bytes <= self.rules.most_listed_bytes {
                bytes += jobs.push_mut(self.stored(row)?).payload.len();
            }
        }
        Ok(jobs)
    }

    fn change(
        &mut self,
        id: &str,
        fits: impl FnOnce(&Row) -> bool,
        change: impl FnOnce(&mut Self, &mut Row) -> Result<()>,
    ) -> Result<Reply> {
        let Some(mut row) = self.find(id)?.filter(fits) else { return Ok(Reply::Missing) };
        change(self, &mut row).map(|()| Reply::Done)
    }

    pub(super) fn apply(&mut self, op: Op) -> Result<Reply> {
        let is_dead = |row: &Row| row.state == State::Dead;
        match op {
            Op::Enqueue { id, payload, hash, priority, time_to_live } => {
                let expires = (time_to_live > 0).then_some(self.now + time_to_live);
                self.enqueue(Row { id, hash, priority, expires, ..Row::default() }, &payload)
            }
            Op::Take { count, aged, lease } => {
                let jobs = self.take(count, aged, lease)?;
                Ok(Reply::Jobs { jobs, next_due: self.next_due()?.map(|due| due - self.now) })
            }
            Op::Settle { id, token, how } => {
                // A late result is still good while nobody else has taken the job.
                let is_result = matches!(how, Settlement::Complete { .. });
                let is_open = |row: &Row| {
                    row.state == State::Leased || (row.state == State::Ready && is_result)
                };
                self.change(
                    &id,
                    |row| row.token == token && is_open(row),
                    |rows, row| rows.settle(row, how),
                )
            }
            Op::Status { id } => self.find(&id)?.map_or(Ok(Reply::Missing), |row| self.status(row)),
            Op::Stats => Ok(Reply::Stats(self.counts.stats.clone())),
            Op::DeadLetters { after_kind, after_number, count } => Ok(Reply::Jobs {
                jobs: self.dead_letters((&after_kind, after_number), count)?,
                next_due: None,
            }),
            Op::Resend { id } => self.change(&id, is_dead, |rows, row| {
                (row.attempts, row.lost_leases, row.expires, row.errors) = Default::default();
                rows.requeue(row, 0)
            }),
            Op::Purge { id } => self.change(&id, is_dead, |rows, row| rows.delete(row)),
        }
    }
}
