//! The input file. It is read twice: once to check all of it, and once to send it.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use foldhash::HashMap;
use http::header::{CONTENT_TYPE, USER_AGENT};
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, Request};
use serde::Deserialize;
use serde_json::value::RawValue;
use tower_leeway::Repeat;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use crate::text::{self, quoted};

/// Above the largest request that providers take.
const LONGEST_LINE: usize = 64 << 20;
const MOST_PROBLEMS_SHOWN: usize = 20;

/// One call.
pub struct Line {
    pub id: String,
    pub method: Method,
    pub path: PathAndQuery,
    pub body: Bytes,
    /// Ties an answer to the request that it answers. It is stored, so it must never change.
    pub fingerprint: u64,
    /// An earlier run answered lines after this one, so it may well have failed then.
    pub was_passed_over: bool,
    /// An earlier run gave up on its 5xx answers.
    has_errored: bool,
}

#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow)]
    custom_id: Option<&'a RawValue>,
    method: Option<&'a RawValue>,
    url: Option<&'a RawValue>,
    body: Option<&'a RawValue>,
}

impl Line {
    /// Messages name the field at fault and never quote it, since it may be a prompt.
    fn parse(json: &[u8]) -> anyhow::Result<Self> {
        ensure!(
            json.starts_with(b"{"),
            "expected a JSON object with custom_id, method, url and body"
        );
        let fields: Fields<'_> = serde_json::from_slice(json).map_err(|error| {
            let message = error.to_string();
            anyhow::anyhow!(
                "not valid JSON: {} at column {}",
                message.split(" at line ").next().unwrap_or_default(),
                error.column()
            )
        })?;
        let string = |name: &str, field: Option<&RawValue>| -> anyhow::Result<String> {
            let field = field.with_context(|| format!("`{name}` is missing"))?;
            serde_json::from_str(field.get())
                .ok()
                .filter(|text: &String| !text.is_empty())
                .with_context(|| format!("`{name}` must be a string, and not empty"))
        };

        let id = string("custom_id", fields.custom_id)?;
        let method = fields
            .method
            .map_or(Ok("POST".to_owned()), |method| string("method", Some(method)))?
            .to_ascii_uppercase();
        let known = [Method::POST, Method::GET, Method::PUT, Method::PATCH, Method::DELETE];
        let method = known
            .into_iter()
            .find(|known| known == method.as_str())
            .context("`method` must be POST, GET, PUT, PATCH or DELETE")?;
        let url = string("url", fields.url)?;
        let path = format!("/{}", url.trim_start_matches('/')).parse::<PathAndQuery>().ok();
        let path = path
            .filter(|path| !path.path().contains("://"))
            .context("`url` must be a path such as /v1/chat/completions")?;
        let body = fields.body.map_or("", RawValue::get);
        ensure!(
            body.starts_with('{') || (body.is_empty() && method != Method::POST),
            "`body` must be a JSON object"
        );

        let mut hasher = Xxh3Default::new();
        [method.as_str(), " ", path.as_str(), " ", body]
            .iter()
            .for_each(|part| hasher.update(part.as_bytes()));
        Ok(Self {
            id,
            method,
            path,
            body: Bytes::copy_from_slice(body.as_bytes()),
            fingerprint: hasher.digest(),
            was_passed_over: false,
            has_errored: false,
        })
    }

    pub fn request(&self) -> Result<Request<Bytes>, http::Error> {
        let mut request = Request::builder().method(&self.method).uri(self.path.clone());
        request = request.header(
            USER_AGENT,
            HeaderValue::from_static(concat!("leeway/", env!("CARGO_PKG_VERSION"))),
        );
        if !self.body.is_empty() {
            request = request.header(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        if self.has_errored {
            // Several lines that always fail would look like an outage, and be waited out.
            request = request.extension(Repeat::Unsafe);
        }
        request.body(self.body.clone())
    }
}

/// Reads the lines of a file, each up to a limit.
pub struct Lines<R> {
    reader: BufReader<R>,
    longest: usize,
    pub line: Vec<u8>,
    pub number: u64,
}

impl<R: Read> Lines<R> {
    pub fn new(source: R, longest: usize) -> Self {
        Self {
            reader: BufReader::with_capacity(1 << 16, source),
            longest,
            line: Vec::new(),
            number: 0,
        }
    }

    /// Moves to the next line that is not blank, and says whether there is one.
    pub fn advance(&mut self) -> anyhow::Result<bool> {
        loop {
            self.line.clear();
            self.number += 1;
            if self
                .reader
                .by_ref()
                .take(self.longest as u64 + 2)
                .read_until(b'\n', &mut self.line)?
                == 0
            {
                return Ok(false);
            }
            ensure!(
                self.line.len() <= self.longest || self.line.ends_with(b"\n"),
                "line {} is longer than the limit of {} MiB",
                self.number,
                self.longest >> 20
            );
            if !self.text().is_empty() {
                return Ok(true);
            }
        }
    }

    /// The line without the space around it, or the byte-order mark that joining files leaves.
    pub fn text(&self) -> &[u8] {
        self.line.trim_prefix("\u{feff}".as_bytes()).trim_ascii()
    }
}

/// What is kept of each line between the two readings.
pub struct Known {
    pub fingerprint: u64,
    pub number: u32,
    pub is_answered: bool,
    pub has_errored: bool,
}

pub struct Input {
    file: File,
    /// By the hash of the id, so that a line takes the same room however long its id is.
    known: HashMap<u128, Known>,
}

impl Input {
    /// Reads the whole file, and fails if any line is broken or is not `usable`.
    pub fn check(
        path: &Path,
        usable: &dyn Fn(&Line) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        Self::read(path, usable).with_context(|| path.display().to_string())
    }

    fn read(path: &Path, usable: &dyn Fn(&Line) -> anyhow::Result<()>) -> anyhow::Result<Self> {
        let mut file = File::open(path)?;
        if !file.metadata()?.is_file() {
            // A pipe can be read only once.
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut file, &mut copy)?;
            copy.rewind()?;
            file = copy;
        }

        let (mut known, mut problems, mut unshown) =
            (HashMap::<_, Known>::default(), Vec::new(), 0);
        let mut lines = Lines::new(text::decoded(&file), LONGEST_LINE);
        while lines.advance()? {
            let number = lines.number.try_into().context("it has too many lines")?;
            let checked = Line::parse(lines.text()).and_then(|line| {
                usable(&line)?;
                match known.entry(xxh3_128(line.id.as_bytes())) {
                    Entry::Occupied(first) => bail!(
                        "custom_id \"{}\" is already used on line {}",
                        quoted(&line.id),
                        first.get().number
                    ),
                    Entry::Vacant(entry) => {
                        entry.insert(Known {
                            fingerprint: line.fingerprint,
                            number,
                            is_answered: false,
                            has_errored: false,
                        });
                        Ok(())
                    }
                }
            });
            match checked {
                Err(problem) if problems.len() < MOST_PROBLEMS_SHOWN => {
                    problems.push(format!("line {number}: {problem}"))
                }
                Err(_) => unshown += 1,
                Ok(()) => {}
            }
        }
        problems.extend((unshown > 0).then(|| format!("and {unshown} more")));
        ensure!(
            problems.is_empty(),
            "nothing was sent, because of these lines:\n  {}",
            problems.join("\n  ")
        );
        ensure!(!known.is_empty(), "the file is empty");
        drop(lines);
        file.rewind()?;
        Ok(Self { file, known })
    }

    pub fn len(&self) -> u64 {
        self.known.len() as u64
    }

    pub fn find(&mut self, id: &str) -> Option<&mut Known> {
        self.known.get_mut(&xxh3_128(id.as_bytes()))
    }

    pub fn answered(&self) -> u64 {
        self.known.values().filter(|known| known.is_answered).count() as u64
    }

    /// The lines that have no answer yet. Those before the last answer go last, since a run of
    /// lines that fail every time would keep the rest from being sent.
    pub fn unanswered(self) -> impl Iterator<Item = anyhow::Result<Line>> {
        let Self { file, known } = self;
        let answered = known.values().filter(|known| known.is_answered);
        let last_answered = answered.map(|known| known.number).max().unwrap_or(0);
        // The table is the largest thing in memory, and a list in the order of sending will now do.
        let unanswered = known.into_iter().filter(|(_, known)| !known.is_answered);
        let mut order: Vec<_> = unanswered
            .map(|(id, it)| {
                (it.number < last_answered, it.number, it.has_errored, id as u64 ^ it.fingerprint)
            })
            .collect();
        order.sort_unstable();

        let mut reader = None::<Lines<_>>;
        order.into_iter().map(move |(was_passed_over, number, has_errored, digest)| {
            let lines = match &mut reader {
                Some(lines) if lines.number < number.into() => lines,
                other => {
                    (&file).rewind()?;
                    other.insert(Lines::new(text::decoded(file.try_clone()?), LONGEST_LINE))
                }
            };
            while lines.number < number.into() && lines.advance()? {}
            let line = Line::parse(lines.text()).ok();
            let same = line
                .filter(|line| xxh3_128(line.id.as_bytes()) as u64 ^ line.fingerprint == digest);
            let line =
                same.with_context(|| format!("line {number} of the input changed during the run"))?;
            Ok(Line { was_passed_over, has_errored, ..line })
        })
    }
}
