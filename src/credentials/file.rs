//! Reads a small file of secrets or certificates. No error repeats its contents.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::Error;

/// A system's whole bundle of authorities takes a fifth of this.
const MAX_BYTES: u64 = 1 << 20;

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let unreadable = |error| unusable(path, format!("{error}; check the path and its permissions"));
    // Opening a FIFO would wait for a writer.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > MAX_BYTES {
        return Err(unusable(path, "it is not a regular file of at most 1 MiB; check the path"));
    }
    let (file, mut bytes) = (File::open(path).map_err(unreadable)?.take(MAX_BYTES), Vec::new());
    let mut decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(file);
    decoder.read_to_end(&mut bytes).map_err(unreadable)?;
    let text = String::from_utf8(bytes).map_err(|_| {
        unusable(path, "it is not text; give a secret in hex, and a certificate in PEM")
    })?;
    // A rotation joins files, each of which may have a byte-order mark, or lack its last newline.
    Ok(text.replace('\u{feff}', "\n").replace("----------BEGIN", "-----\n-----BEGIN"))
}

pub(super) fn unusable(path: &Path, reason: impl Display) -> Error {
    Error::Config(format!("cannot use {}: {reason}", path.display()))
}
