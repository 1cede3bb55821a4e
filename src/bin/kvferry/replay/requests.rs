//! Reads a trace's file into requests, in the order in which they are played.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::Args;
use super::block::{Key, Naming};
use super::line::{Line, LineError};
use super::timestamps::{Timestamp, UnitError, units_a_second};

const MAX_LINE_MIB: u64 = 16;
/// The limit on requests and ids together, since each process holds them all in memory.
const MAX_ITEMS: usize = 1 << 26;
/// The longest trace. A longer one must have a wrong unit or speed.
const MAX_SPAN: Duration = Duration::from_secs(7 * 24 * 3600);
/// The bytes read to recognise a file of another format.
const SIGNATURE_BYTES: u64 = 32;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct TracedRequest {
    /// Its line in the file, which is also its request id.
    pub(super) line: u64,
    pub(super) keys: Vec<Key>,
    /// In an open loop, how long after the first request it arrives.
    pub(super) arrival: Duration,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum TraceError {
    #[error("{0}; check its path and permissions")]
    Io(#[from] io::Error),
    #[error("it is not a regular file, which every rank must read; save the trace, and name that")]
    NotAFile,
    #[error("it is compressed; unpack it first, as with `{0}`")]
    Compressed(&'static str),
    #[error("it is a Git LFS pointer; fetch the trace itself with `git lfs pull`")]
    LfsPointer,
    #[error("it is binary, or UTF-16 without a byte-order mark; save it as JSON lines in UTF-8")]
    Binary,
    #[error("it holds no requests; write one JSON object a line, each with `hash_ids`")]
    Empty,
    #[error("--skip leaves none of its requests; skip fewer")]
    AllSkipped,
    #[error("line {0}: {1}")]
    Line(u64, LineError),
    #[error("line {0}: it is over the limit of {MAX_LINE_MIB} MiB; write one request a line")]
    LongLine(u64),
    #[error("line {0}: over the limit of {MAX_ITEMS} requests and ids; play fewer with --requests")]
    TooLarge(u64),
    #[error(
        "line {0}: it would arrive over a week after the first request; check --time-unit, or \
         raise --speed"
    )]
    TooLate(u64),
    #[error(transparent)]
    Unit(#[from] UnitError),
}

/// The requests to play: in the file's order, or with a speed in that of their timestamps. It may
/// also have a warning.
pub(super) fn read(
    args: &Args,
    mut naming: Naming,
) -> Result<(Vec<TracedRequest>, Option<&'static str>), TraceError> {
    let (mut skipped, limit) = (args.skip, args.requests);
    let (mut reader, skips) = (open(&args.trace)?, skipped > 0);
    let (mut requests, mut timestamps) = (Vec::new(), Vec::new());
    let (mut bytes, mut line, mut items) = (Vec::new(), 0, 0);
    while limit != Some(requests.len() as u64) {
        bytes.clear();
        line += 1;
        match reader.by_ref().take((MAX_LINE_MIB << 20) + 1).read_until(b'\n', &mut bytes)? {
            0 => break,
            read if read as u64 > MAX_LINE_MIB << 20 => return Err(TraceError::LongLine(line)),
            _ => {}
        }
        // Concatenated files have a byte order mark at the start of each part.
        let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).trim_ascii();
        if text.is_empty() {
            continue;
        }
        if let Some(left) = skipped.checked_sub(1) {
            skipped = left;
            continue;
        }
        let on_this_line = |error| TraceError::Line(line, error);
        let Line { ids: mut keys, timestamp } =
            Line::parse(text, args.block_tokens).map_err(on_this_line)?;
        if args.speed.is_some() {
            timestamps.push(timestamp.map_err(on_this_line)?);
        }
        items += 1 + keys.len();
        if items > MAX_ITEMS {
            return Err(TraceError::TooLarge(line));
        }
        naming.name(&mut keys);
        requests.push(TracedRequest { line, keys, arrival: Duration::ZERO });
    }
    let (units, warning) = units_a_second(&timestamps, args.time_unit)?;
    if let Some(speed) = args.speed {
        time(&mut requests, &timestamps, units * speed)?;
    }
    match requests.is_empty() {
        true if skips => Err(TraceError::AllSkipped),
        true => Err(TraceError::Empty),
        false => Ok((requests, warning)),
    }
}

fn open(path: &Path) -> Result<impl BufRead, TraceError> {
    // Opening a named pipe would block.
    if !fs::metadata(path)?.is_file() {
        return Err(TraceError::NotAFile);
    }
    let mut decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(File::open(path)?);
    let mut start = Vec::new();
    decoded.by_ref().take(SIGNATURE_BYTES).read_to_end(&mut start)?;
    match start.as_slice() {
        [0x1F, 0x8B, ..] => Err(TraceError::Compressed("gunzip")),
        [0x28, 0xB5, 0x2F, ..] => Err(TraceError::Compressed("unzstd")),
        [b'P', b'K', 3, ..] => Err(TraceError::Compressed("unzip")),
        start if start.starts_with(b"version https://git-lfs") => Err(TraceError::LfsPointer),
        start if start.contains(&0) => Err(TraceError::Binary),
        _ => Ok(BufReader::new(Cursor::new(start).chain(decoded))),
    }
}

/// `pace` is how many of the timestamps' units are played in a second.
fn time(
    requests: &mut [TracedRequest],
    timestamps: &[Timestamp],
    pace: f64,
) -> Result<(), TraceError> {
    let first = timestamps.iter().map(|it| it.value).fold(f64::INFINITY, f64::min);
    for (request, timestamp) in requests.iter_mut().zip(timestamps) {
        let arrival = Duration::try_from_secs_f64((timestamp.value - first) / pace).ok();
        let arrival = arrival.filter(|arrival| *arrival <= MAX_SPAN);
        request.arrival = arrival.ok_or(TraceError::TooLate(request.line))?;
    }
    requests.sort_by_key(|request| request.arrival);
    Ok(())
}
