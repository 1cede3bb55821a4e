//! What idle workers do for the disk tier: they write blocks behind, and keep its records current.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::index::{Index, Move};

/// Writing starts this long after a block has come, so that a worker wakes once for many.
const WRITE_DELAY: Duration = Duration::from_millis(20);
/// A budget that is not used lasts this long.
const BURST: Duration = Duration::from_millis(100);
/// A block's record is rewritten at most this often.
const RECORD_INTERVAL: Duration = Duration::from_secs(1);
/// How much a worker writes at once. A demotion may have to wait for that.
const BATCH_BYTES: u64 = 512 << 10;
const BATCH_BLOCKS: u64 = 32;
pub(super) const BATCH_RECORDS: usize = 4096;

pub(super) enum Chore {
    Write(Vec<Move>),
    Records,
}

/// When each chore is next due.
#[derive(Debug)]
pub(super) struct Upkeep {
    bytes_per_second: u64,
    block_bytes: u64,
    /// Each is `None` while there is nothing of its kind to do.
    writes_due: Option<Instant>,
    records_due: Option<Instant>,
    /// When the budget will have paid for the writes so far.
    paid_at: Instant,
    /// While the store closes, every worker writes, with no budget, until this time.
    pub(super) closing_until: Option<Instant>,
    pub(super) chores_out: usize,
    /// When an idle worker will next wake by itself.
    pub(super) timer: Option<Instant>,
}

/// The batches and chores that are reading or writing the disk, each by a rising number.
#[derive(Debug, Default)]
pub(super) struct DiskWork {
    under_way: BTreeSet<u64>,
    begun: u64,
}

impl DiskWork {
    pub(super) fn begin(&mut self) -> u64 {
        self.begun += 1;
        self.under_way.insert(self.begun);
        self.begun
    }

    pub(super) fn end(&mut self, number: u64) {
        self.under_way.remove(&number);
    }

    pub(super) fn latest(&self) -> u64 {
        self.begun
    }

    pub(super) fn has_any_up_to(&self, number: u64) -> bool {
        self.under_way.first().is_some_and(|&first| first <= number)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.under_way.is_empty()
    }
}

impl Upkeep {
    pub(super) fn new(bytes_per_second: u64, block_bytes: u64) -> Self {
        let (writes_due, records_due, closing_until, chores_out, timer) = Default::default();
        let paid_at = Instant::now();
        Self {
            bytes_per_second,
            block_bytes,
            writes_due,
            records_due,
            paid_at,
            closing_until,
            chores_out,
            timer,
        }
    }

    /// A chore that is due, or else when to ask again. With `None`, the end of other work is the
    /// time for that.
    pub(super) fn next(
        &mut self,
        index: &mut Index,
        is_disk_idle: bool,
    ) -> Result<Chore, Option<Instant>> {
        let (has_writes, has_records) = (index.may_write_behind(), index.has_record_changes());
        if !(has_writes || has_records) {
            (self.writes_due, self.records_due) = (None, None);
            return Err(None);
        }
        let now = Instant::now();
        if let Some(until) = self.closing_until {
            let writes = (now < until).then(|| self.take_writes(index)).flatten();
            return writes
                .or((has_records && self.chores_out == 0).then_some(Chore::Records))
                .ok_or(None);
        }
        let first_write = || self.paid_at.max(now + WRITE_DELAY);
        self.writes_due = has_writes.then(|| self.writes_due.unwrap_or_else(first_write));
        self.records_due = has_records.then(|| self.records_due.unwrap_or(now + RECORD_INTERVAL));
        if self.chores_out > 0 {
            return Err(None);
        }
        // Records go through the page cache, so they need not wait for the disk.
        if self.records_due.is_some_and(|due| due <= now) {
            return Ok(Chore::Records);
        }
        if is_disk_idle && self.writes_due.is_some_and(|due| due <= now) {
            self.writes_due = None;
            if let Some(Chore::Write(moves)) = self.take_writes(index) {
                let bytes = (moves.len() as u64 * self.block_bytes) as f64;
                let cost = Duration::from_secs_f64(bytes / self.bytes_per_second.max(1) as f64);
                self.paid_at = self.paid_at.max(now.checked_sub(BURST).unwrap_or(now)) + cost;
                self.writes_due = Some(self.paid_at);
                return Ok(Chore::Write(moves));
            }
        }
        Err(self.writes_due.filter(|_| is_disk_idle).into_iter().chain(self.records_due).min())
    }

    /// A batch of records has been written. If it was not the last, the next is due at once.
    pub(super) fn records_written(&mut self, has_more: bool) {
        self.records_due.take_if(|_| !has_more);
    }

    fn take_writes(&self, index: &mut Index) -> Option<Chore> {
        let most = (BATCH_BYTES / self.block_bytes).clamp(1, BATCH_BLOCKS) as usize;
        let moves: Vec<_> = std::iter::from_fn(|| index.next_write()).take(most).collect();
        (!moves.is_empty()).then_some(Chore::Write(moves))
    }
}
