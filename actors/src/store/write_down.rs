//! Brings the disk tier up to date with the index: its records, and at a shutdown its blocks too.

use std::io;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use super::Store;
use super::disk::Disk;
use super::index::RecordChange;

/// Even a shutdown with no time left takes up to this long to save the order of use.
const RECORDS_TIMEOUT: Duration = Duration::from_secs(1);
/// The deadline is looked at this often, since whoever moves it must not wait for the store's lock.
const DEADLINE_INTERVAL: Duration = Duration::from_millis(50);

impl Store {
    /// Copies the blocks that are only in memory to the disk until `deadline`, which may move
    /// forward meanwhile, and saves the order of use. Call it when no session is left, and then close
    /// the store.
    pub(crate) fn write_down(&self, deadline: impl Fn() -> Instant) {
        let (mut state, started) = (self.lock(), Instant::now());
        if state.media.as_ref().is_none_or(|media| media.disk.is_none()) {
            return;
        }
        state.index.begin_write_down();
        self.work.notify_all();
        loop {
            let (until, now) = (deadline().max(started), Instant::now());
            state.upkeep.closing_until = Some(until);
            let may_write = state.index.may_write_behind() && now < until;
            let has_more =
                may_write || state.index.has_record_changes() || state.upkeep.chores_out > 0;
            if !has_more || now >= until + RECORDS_TIMEOUT {
                return;
            }
            let waited = self.left.wait_timeout(state, DEADLINE_INTERVAL);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Makes `changes`, every erasure that is due, and up to `most` other changes that are.
    pub(super) fn change_records(
        &self,
        disk: &Disk,
        mut changes: Vec<RecordChange>,
        most: usize,
    ) -> io::Result<()> {
        // Whoever returns from here knows that no erasure is left in another thread's hands.
        let mut failed = self.failed_erasures.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = self.lock();
        changes.extend(failed.drain(..).chain(state.index.take_record_changes(most)));
        if most > 0 {
            let has_more = state.index.has_record_changes();
            state.upkeep.records_written(has_more);
        }
        drop(state);
        let mut changes = changes.into_iter();
        let failure = changes.find_map(|change| Some((disk.change_record(&change).err()?, change)));
        let Some((error, change)) = failure else { return Ok(()) };
        let erasures = changes.chain([change]).filter(|it| matches!(it, RecordChange::Erase(..)));
        failed.extend(erasures.take(self.capacity as usize));
        Err(error)
    }
}
