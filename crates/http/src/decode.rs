use std::fmt;
use std::io::{self, Write};

use brotli_decompressor::DecompressorWriter;
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

/// Undoes a response's `Content-Encoding` piece by piece, for layers that read along.
/// It knows gzip, deflate and brotli.
pub struct Decoder<W: Write>(Coding<W>);

enum Coding<W: Write> {
    Identity(W),
    Gzip(Box<MultiGzDecoder<W>>),
    Deflate(Box<ZlibDecoder<W>>),
    Brotli(Box<DecompressorWriter<W>>),
}

impl<W: Write> Decoder<W> {
    /// A decoder that writes to `sink`, or `None` if the encoding is unknown.
    pub fn new(headers: &HeaderMap, sink: W) -> Option<Self> {
        let Some(encoding) = headers.get(CONTENT_ENCODING) else {
            return Some(Self(Coding::Identity(sink)));
        };
        Some(Self(match &*encoding.as_bytes().trim_ascii().to_ascii_lowercase() {
            b"identity" | b"" => Coding::Identity(sink),
            b"gzip" | b"x-gzip" => Coding::Gzip(Box::new(MultiGzDecoder::new(sink))),
            b"deflate" => Coding::Deflate(Box::new(ZlibDecoder::new(sink))),
            b"br" => Coding::Brotli(Box::new(DecompressorWriter::new(sink, 4096))),
            _ => return None,
        }))
    }

    /// Decodes the next piece, and passes on all that it yields.
    pub fn feed(&mut self, piece: &[u8]) -> io::Result<()> {
        let writer: &mut dyn Write = match &mut self.0 {
            Coding::Identity(sink) => sink,
            Coding::Gzip(decoder) => decoder,
            Coding::Deflate(decoder) => decoder,
            Coding::Brotli(decoder) => decoder,
        };
        writer.write_all(piece)?;
        writer.flush()
    }

    /// The sink.
    pub fn sink(&mut self) -> &mut W {
        match &mut self.0 {
            Coding::Identity(sink) => sink,
            Coding::Gzip(decoder) => decoder.get_mut(),
            Coding::Deflate(decoder) => decoder.get_mut(),
            Coding::Brotli(decoder) => decoder.get_mut(),
        }
    }
}

impl<W: Write> fmt::Debug for Decoder<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").finish_non_exhaustive()
    }
}

/// As much of a body as `start` decodes to, up to `most` bytes.
pub fn decode_start(headers: &HeaderMap, start: &[u8], most: usize) -> Vec<u8> {
    let mut decoded =
        vec![0; if headers.contains_key(CONTENT_ENCODING) { most } else { start.len() }];
    let unused = Decoder::new(headers, &mut decoded[..]).map(|mut decoder| {
        // What came before an error is all there is to judge by.
        let _ = decoder.feed(start);
        decoder.sink().len()
    });
    decoded.truncate(unused.map_or(0, |unused| decoded.len() - unused));
    decoded
}
