//! Writes each session's phase times in TensorRT-LLM's CSV format, outside the engine's loop.

use std::borrow::Cow;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock, mpsc};
use std::time::Duration;

use kvferry_actors::errors::output;
use rustix::fs::Access;

use super::background_thread::BackgroundThread;
use super::backlog::Backlog;
use crate::{Error, Outcome, Role};

const COLUMNS: [&str; 6] =
    ["RequestID", "RequestInfo", "Preparation", "Preprocess", "Transmissions", "Postprocess"];
const PEER_COLUMNS: [&str; 3] = ["Delay", "Duration", "Bandwidth(Gbps)"];
/// Rows that may wait for a slow disk. Later ones are dropped and counted, never waited for (S8).
const BACKLOG: usize = 32_768;

pub(super) struct TimingWriter {
    /// Dropping the sender ends the thread.
    rows: RwLock<Option<mpsc::SyncSender<Box<Row>>>>,
    losses: Arc<Backlog>,
    thread: BackgroundThread,
}

#[derive(Debug)]
struct Row {
    role: Role,
    request_id: String,
    phases: [Option<Duration>; 5],
    /// Delay, duration and bytes.
    peers: Vec<(Duration, Duration, u64)>,
}

impl TimingWriter {
    pub(super) fn start(folder: PathBuf, rank: u32, losses: Arc<Backlog>) -> Result<Self, Error> {
        let writable = || Ok(rustix::fs::access(&folder, Access::WRITE_OK)?);
        if let Err(error) = fs::create_dir_all(&folder).and_then(|()| writable()) {
            return Err(output(folder, error));
        }
        let ((rows, queue), counted) =
            (mpsc::sync_channel::<Box<Row>>(BACKLOG), Arc::clone(&losses));
        let write = move || {
            let mut files = [None, None];
            for row in queue {
                let (index, name) =
                    if row.role == Role::Source { (0, "send") } else { (1, "recv") };
                let path = folder.join(format!("rank_{rank}_{name}.csv"));
                if let Err(error) = row.append(&mut files[index], &path) {
                    tracing::warn!(path = %path.display(), %error, "a row of timings was lost");
                    counted.count_dropped(1);
                }
            }
        };
        Ok(Self {
            rows: Some(rows).into(),
            losses,
            thread: BackgroundThread::start("kvferry-csv", write)?,
        })
    }

    pub(super) fn add(&self, outcome: &Outcome) {
        let rows = self.rows.read().unwrap_or_else(PoisonError::into_inner);
        if rows.as_ref().is_none_or(|rows| rows.try_send(Box::new(Row::new(outcome))).is_err()) {
            self.losses.count_dropped(1);
        }
    }

    /// Writes the rows that are still queued.
    pub(super) fn stop(&self) {
        self.rows.write().unwrap_or_else(PoisonError::into_inner).take();
        self.thread.wait(&self.losses);
    }
}

impl Row {
    fn new(outcome: &Outcome) -> Self {
        Self {
            role: outcome.role,
            request_id: outcome.request_id.clone(),
            phases: outcome.phases.intervals(),
            peers: outcome
                .transmissions
                .iter()
                .map(|peer| (peer.delay, peer.duration, peer.bytes))
                .collect(),
        }
    }

    /// A file is truncated at its first row, whose peers also set the header's width.
    fn append(&self, file: &mut Option<csv::Writer<File>>, path: &Path) -> csv::Result<()> {
        let file = match file {
            Some(file) => file,
            None => {
                let file = file.insert(csv::WriterBuilder::new().flexible(true).from_path(path)?);
                let groups = std::iter::repeat_n(PEER_COLUMNS, self.peers.len().max(1));
                file.write_record(COLUMNS.into_iter().chain(groups.flatten()))?;
                file
            }
        };
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        let phases =
            self.phases.map(|time| time.map_or("0.0".into(), |t| six_digits(milliseconds(t))));
        let peers = self.peers.iter().flat_map(|&(delay, duration, bytes)| {
            let gigabits =
                if duration.is_zero() { 0.0 } else { bytes as f64 * 8e-9 / duration.as_secs_f64() };
            [milliseconds(delay), milliseconds(duration), gigabits].map(six_digits)
        });
        file.write_field(as_text(&self.request_id).as_bytes())?;
        file.write_record(phases.into_iter().chain(peers))?;
        Ok(file.flush()?)
    }
}

/// Six significant digits without padding, as a C++ stream prints them, but never an exponent.
fn six_digits(value: f64) -> String {
    format!("{value:.5e}").parse().unwrap_or(value).to_string()
}

/// Spreadsheets run a cell that starts like a formula, unless an apostrophe leads it.
fn as_text(id: &str) -> Cow<'_, str> {
    let formula = id.trim_start().starts_with(['=', '+', '-', '@']) && id.parse::<i128>().is_err();
    if formula || id.starts_with(['\t', '\r']) { format!("'{id}").into() } else { id.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_six_significant_digits() {
        let printed = [0.0, 0.000_012_345_67, 1.5, 123.456_789, 1_234_567.0].map(six_digits);
        assert_eq!(printed, ["0", "0.0000123457", "1.5", "123.457", "1234570"]);
    }

    #[test]
    fn formulas_stay_text_and_other_ids_stay_as_they_are() {
        let cells = ["=1+1", " @SUM(A1)", "-2+3", "\tx", "-7", "req-1"].map(as_text);
        assert_eq!(cells, ["'=1+1", "' @SUM(A1)", "'-2+3", "'\tx", "-7", "req-1"]);
    }
}
