//! Passes a rank's output on, a labelled line at a time.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::thread::{self, JoinHandle};

/// Longer lines are cut, so that a rank that never ends one cannot fill the memory.
const MAX_LINE_BYTES: u64 = 1 << 20;

pub(super) fn relay(
    rank: u32,
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (mut from, mut line) = (BufReader::new(from), format!("[{rank}] ").into_bytes());
    let label = line.len();
    thread::Builder::new().spawn(move || {
        while let Ok(1..) = from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            // Closing the pipe then tells the rank, as a shell's pipeline would.
            if to.write_all(&line).is_err() {
                return;
            }
            line.truncate(label);
        }
    })
}
