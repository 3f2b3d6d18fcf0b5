//! Opens the output file, and takes up what an earlier run left in it.

use std::fs::{self, File, TryLockError};
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use foldhash::HashSet;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tempfile::NamedTempFile;

use super::call::LARGEST_ANSWER;
use super::input::{Input, Lines};
use super::output::{ID_PREFIX, Output, line_id};
use super::upstream::{EMBEDDED, Upstream};
use crate::text::{self, quoted};

/// Escaping can make an answer up to six times as long.
const LONGEST_LINE: usize = 7 * LARGEST_ANSWER;

#[derive(Deserialize)]
struct Saved {
    id: Option<String>,
    custom_id: String,
    simulated: Option<String>,
    response: Option<Status>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Status {
    status_code: u16,
}

#[derive(Default)]
struct Found {
    answered: u64,
    is_simulated: Option<bool>,
    /// Lines to leave out: failures, repeats and a torn last one.
    stale: HashSet<u64>,
    /// The bytes of the lines to keep, as we would write them.
    kept_bytes: u64,
}

/// Marks the answered lines in `input`, and returns the file.
pub fn open(path: &Path, input: &mut Input, upstream: &Upstream) -> anyhow::Result<Output> {
    take_up(path, input, upstream)
        .with_context(|| format!("cannot use {} as the output", path.display()))
}

fn take_up(path: &Path, input: &mut Input, upstream: &Upstream) -> anyhow::Result<Output> {
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Ok(Output::new(File::options().append(true).open(path)?, None));
    }
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    lock(&file)?;
    let found = survey(&file, input, upstream)
        .map_err(|error| anyhow::anyhow!("{error:#}; it was left as it is"))?;
    if found.kept_bytes != file.metadata()?.len() || !found.stale.is_empty() {
        file = rewrite(&fs::canonicalize(path)?, file, &found.stale)?;
    }
    Ok(Output::new(file, found.is_simulated))
}

/// Two runs on one file would each pay for every line.
fn lock(file: &File) -> anyhow::Result<()> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another run is writing to it"),
        // Some network file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(()),
    }
}

fn survey(file: &File, input: &mut Input, upstream: &Upstream) -> anyhow::Result<Found> {
    let (mut found, mut lines) = (Found::default(), Lines::new(text::decoded(file), LONGEST_LINE));
    while lines.advance()? {
        let number = lines.number;
        let saved = match serde_json::from_slice::<Saved>(lines.text()) {
            Ok(saved) if saved.response.is_some() || saved.error.is_some() => saved,
            Err(_) if is_torn(&lines, found.answered > 0 || !found.stale.is_empty()) => {
                found.stale.insert(number);
                continue;
            }
            _ => bail!("line {number} is not a batch answer"),
        };
        let id = quoted(&saved.custom_id);
        let known = input.find(&saved.custom_id).with_context(|| {
            format!("line {number} answers \"{id}\", which is not in the input")
        })?;
        let status = saved.response.map_or(0, |response| response.status_code);
        let succeeded = saved.error.is_none() && (200..300).contains(&status);
        known.has_errored = status >= 500;
        if !succeeded || known.is_answered {
            found.stale.insert(number);
            continue;
        }

        let is_ours = |line_id: &String| line_id.starts_with(ID_PREFIX);
        let is_same_request =
            saved.id.filter(is_ours).is_none_or(|saved| saved == line_id(known.fingerprint));
        ensure!(
            is_same_request,
            "line {number} answers another request than line {} of the input, with the same id \"{id}\"",
            known.number
        );
        match &saved.simulated {
            Some(provider) => ensure!(
                upstream.names(None).any(|name| name == provider),
                "line {number} is a simulated answer, from another provider"
            ),
            None => ensure!(
                upstream.names(None).all(|name| name != EMBEDDED),
                "line {number} is a real answer, and simulated ones must not join it"
            ),
        }
        known.is_answered = true;
        found.answered += 1;
        found.is_simulated = Some(saved.simulated.is_some());
        found.kept_bytes += lines.text().len() as u64 + 1;
    }
    Ok(found)
}

/// Whether this is a last line that a crash cut short, and not some other file's only line.
fn is_torn(lines: &Lines<impl std::io::Read>, follows_answers: bool) -> bool {
    let (text, ours) = (lines.text(), format!("{{\"id\":\"{ID_PREFIX}"));
    let is_cut = serde_json::from_slice::<IgnoredAny>(text).is_err();
    let starts_as_ours = text.starts_with(ours.as_bytes()) || ours.as_bytes().starts_with(text);
    is_cut && !lines.line.ends_with(b"\n") && (starts_as_ours || follows_answers)
}

/// Replaces the file in one step, so that a crash leaves the old one or the new.
fn rewrite(path: &Path, mut old: File, stale: &HashSet<u64>) -> anyhow::Result<File> {
    let new = NamedTempFile::new_in(path.parent().context("it has no folder")?)?;
    new.as_file().set_permissions(old.metadata()?.permissions())?;
    lock(new.as_file())?;
    old.rewind()?;
    let (mut lines, mut writer) =
        (Lines::new(text::decoded(&old), LONGEST_LINE), BufWriter::new(new.as_file()));
    while lines.advance()? {
        if !stale.contains(&lines.number) {
            writer.write_all(lines.text())?;
            writer.write_all(b"\n")?;
        }
    }
    writer.into_inner().map_err(|error| error.into_error())?.sync_all()?;
    Ok(new.persist(path)?)
}
