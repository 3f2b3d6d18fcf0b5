//! Text in and out.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads UTF-8 with or without a byte-order mark, and UTF-16 with one.
pub fn decoded(source: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)
}

/// Writes a line to standard error. A closed pipe there is no reason to stop paid work.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Someone else's text, made short and safe for a terminal.
pub fn quoted(text: &str) -> String {
    const LONGEST: usize = 300;
    let shown = text.chars().take(LONGEST).map(|char| if char.is_control() { ' ' } else { char });
    shown.chain(text.chars().nth(LONGEST).map(|_| '…')).collect()
}

/// An error with its causes.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<_> = std::iter::successors(Some(error), |&error| error.source())
        .map(ToString::to_string)
        .collect();
    parts.dedup();
    parts.join(": ")
}

/// Parses an argument such as `300ms`, `30s` or `1h30m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed =
        text.parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    parsed
        .or((text == "0").then_some(Duration::ZERO))
        .ok_or_else(|| "expected a duration such as 300ms, 30s or 1h30m".to_owned())
}

/// Parses an address to listen on. A port alone is on loopback.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.trim_prefix("localhost:").trim_start_matches(':').parse();
    let on_loopback = port.map(|port: u16| SocketAddr::from(([127, 0, 0, 1], port)));
    on_loopback.or_else(|_| text.parse()).map_err(|_| "expected an address such as 127.0.0.1:8080")
}

/// A duration for people: `850ms`, `12.3s`, `4m05s` or `2h10m`.
pub fn brief(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ 60..3_600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3_600, seconds / 60 % 60),
    }
}
