//! Clearing a store and removing keys from it, so that not even a crash brings them back.

use std::io;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::HashSet;

use super::Store;
use super::index::digest;
use super::state::State;
use crate::Error;

impl Store {
    /// Counts the clearings, so that a session can tell without the lock that one has come since.
    pub(crate) fn clearings(&self) -> u64 {
        self.clearings.load(SeqCst)
    }

    pub(crate) fn clear(&self) -> Result<(), Error> {
        // A count could repeat after a crash that kept a record and lost the index's header.
        let epoch =
            getrandom::u64().map_err(|it| Error::System(io::Error::other(it.to_string())))?;
        let _only_one = self.clearing.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = self.lock();
        let media = state.media.clone().ok_or(Error::Shutdown)?;
        state.index.clear(epoch);
        self.clearings.fetch_add(1, SeqCst);
        self.unlock_and_wake(state);
        media.disk.iter().try_for_each(|disk| disk.begin_epoch(epoch))
    }

    /// Also removes the checkpoints at the keys' ends. Returns how many of the keys were stored.
    pub(crate) fn remove<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> Result<usize, Error> {
        let blocks: HashSet<_> = keys.map(digest).collect();
        let mut state = self.lock();
        let media = state.media.clone().ok_or(Error::Shutdown)?;
        let pieces = self.checkpoints.is_some().then(|| state.index.pieces_after(&blocks));
        let pieces = pieces.unwrap_or_default();
        let hidden: Vec<_> = blocks.iter().chain(&pieces).map(|it| state.index.hide(it)).collect();
        let removed = hidden[..blocks.len()].iter().filter(|(_, was_stored)| *was_stored).count();
        let latest = state.disk_work.latest();
        self.unlock_and_wake(state);
        let Some(disk) = &media.disk else { return Ok(removed) };
        // Work that is under way may write a record of these keys, or be about to replace one.
        let is_under_way = |state: &mut State| state.disk_work.has_any_up_to(latest);
        drop(self.left.wait_while(self.lock(), is_under_way));
        let erasures = hidden.into_iter().filter_map(|(erasure, _)| erasure).collect();
        let changed = self.change_records(disk, erasures, 0).and_then(|()| disk.sync_records());
        changed.map(|()| removed).map_err(|error| disk.error(error))
    }
}
