//! What the commands take from outside: the settings file, variables and the HTTP client.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http_body_util::Full;
use tower_leeway::router::Settings;

const LARGEST_FILE: usize = 4 << 20;

pub fn read(path: &Path) -> anyhow::Result<Settings> {
    let read = || {
        let mut text = String::new();
        let file = crate::text::decoded(File::open(path)?);
        file.take(LARGEST_FILE as u64 + 1).read_to_string(&mut text)?;
        ensure!(text.len() <= LARGEST_FILE, "it is larger than the limit of 4 MiB");
        Ok(Settings::parse(&text)?)
    };
    read().with_context(|| path.display().to_string())
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

pub fn client() -> anyhow::Result<tower_leeway::hyper::Client<Full<Bytes>>> {
    tower_leeway::hyper::client().context("cannot load the system's TLS certificates")
}
