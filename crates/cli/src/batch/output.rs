//! The lines that we write: OpenAI's Batch output format.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;
use serde_json::value::RawValue;

/// Begins each line's `id`, which goes on with the request's fingerprint.
pub const ID_PREFIX: &str = "leeway_req_";

pub fn line_id(fingerprint: u64) -> String {
    format!("{ID_PREFIX}{fingerprint:016x}")
}

#[derive(Serialize)]
pub struct Record {
    pub id: String,
    pub custom_id: String,
    /// Names the simulated provider that answered, if one did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub simulated: Option<String>,
    #[serde(flatten)]
    pub routing: Option<Routing>,
    pub response: Option<Response>,
    pub error: Option<Problem>,
    #[serde(skip)]
    pub was_passed_over: bool,
}

#[derive(Serialize)]
pub struct Routing {
    pub channel: String,
    pub model: Option<String>,
    pub degraded: bool,
}

#[derive(Serialize)]
pub struct Response {
    pub status_code: u16,
    pub request_id: Option<String>,
    pub body: Box<RawValue>,
}

#[derive(Serialize)]
pub struct Problem {
    pub code: &'static str,
    pub message: String,
    #[serde(skip)]
    pub verdict: tower_leeway::Verdict,
}

/// A body as one line of JSON: as it came if it is JSON, and otherwise as a string.
pub fn embeddable(body: &str) -> serde_json::Result<Box<RawValue>> {
    match serde_json::from_str::<&RawValue>(body) {
        // In valid JSON a line break is only ever space between tokens.
        Ok(json) if json.get().contains(['\n', '\r']) => {
            RawValue::from_string(json.get().split(['\n', '\r']).map(str::trim_ascii).collect())
        }
        Ok(json) => Ok(json.to_owned()),
        Err(_) => serde_json::value::to_raw_value(body),
    }
}

/// The output file, open for appending and locked against other runs.
pub struct Output {
    file: File,
    /// Whether the answers in it are simulated, once it has any.
    pub is_simulated: Option<bool>,
    /// Where answers go that were paid for and cannot go in the file.
    rescue: Option<(File, PathBuf)>,
}

impl Output {
    pub fn new(file: File, is_simulated: Option<bool>) -> Self {
        Self { file, is_simulated, rescue: None }
    }

    /// Writes a line with one call, so that a crash can tear only the last.
    pub fn append(&mut self, record: &Record) -> io::Result<()> {
        self.file.write_all(&to_line(record)?)
    }

    pub fn rescue(&mut self, record: &Record) -> io::Result<()> {
        let (file, _) = match &mut self.rescue {
            Some(rescue) => rescue,
            none => none.insert(
                tempfile::Builder::new()
                    .prefix("leeway-rescued-")
                    .suffix(".jsonl")
                    .tempfile()?
                    .keep()?,
            ),
        };
        file.write_all(&to_line(record)?)
    }

    pub fn rescue_path(&self) -> Option<&PathBuf> {
        self.rescue.as_ref().map(|(_, path)| path)
    }

    /// A job that makes what has been written outlast a power cut.
    pub fn sync(&self) -> impl FnOnce() -> io::Result<()> + use<> {
        let file = self.file.try_clone();
        || file.and_then(|file| if file.metadata()?.is_file() { file.sync_data() } else { Ok(()) })
    }
}

/// The last resort for an answer, when no file can be written.
pub fn print(record: &Record) -> io::Result<()> {
    io::stdout().write_all(&to_line(record)?)
}

fn to_line(record: &Record) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(record)?;
    line.push(b'\n');
    Ok(line)
}
