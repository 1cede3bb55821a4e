//! What a rank holds, by its store's events, and what the server has yet to be told of that.

use std::collections::HashMap;

use super::schema::{Field, field};
use crate::{EventBatch, StoreChange};

#[derive(Debug, Default)]
pub(super) struct Holdings {
    /// A bit for each tier that has it.
    held: HashMap<Field, u8>,
    /// The fields that the server has wrong, each with whether it is held.
    unsent: HashMap<Field, bool>,
}

impl Holdings {
    /// Returns whether the store has been cleared, so that none of the rank's entries may count.
    pub(super) fn apply(&mut self, batch: EventBatch) -> bool {
        let before = batch.is_snapshot.then(|| std::mem::take(&mut self.held));
        let mut was_cleared = false;
        for event in batch.events {
            let (entry, is_stored) = match event.change {
                StoreChange::Stored(entry) => (entry, true),
                StoreChange::Removed(entry) => (entry, false),
                StoreChange::Cleared if before.is_none() => {
                    (*self, was_cleared) = (Self::default(), true);
                    continue;
                }
                _ => continue,
            };
            let (field, bit) =
                (field(&entry.digest(), entry.checkpoint().is_some()), 1 << entry.tier() as u8);
            let had = self.held.remove(&field).unwrap_or(0);
            let has = if is_stored { had | bit } else { had & !bit };
            self.held.extend((has != 0).then_some((field, has)));
            if before.is_none() && (had == 0) != (has == 0) {
                self.note_change(field, is_stored);
            }
        }
        if let Some(before) = before {
            let gone =
                before.keys().filter(|it| !self.held.contains_key(*it)).map(|&it| (it, false));
            let new = self.held.keys().filter(|it| !before.contains_key(*it)).map(|&it| (it, true));
            let changes: Vec<_> = gone.chain(new).collect();
            changes.into_iter().for_each(|(field, is_held)| self.note_change(field, is_held));
        }
        was_cleared
    }

    /// The server has nothing of this rank's.
    pub(super) fn resend_all(&mut self) {
        self.unsent = self.held.keys().map(|&field| (field, true)).collect();
    }

    pub(super) fn len(&self) -> usize {
        self.held.len()
    }

    /// The fields to add and those to remove, end to end, in batches of at most `most`.
    pub(super) fn take_unsent(&mut self, most: usize) -> Vec<[Vec<u8>; 2]> {
        let unsent = Vec::from_iter(std::mem::take(&mut self.unsent));
        let joined = |changes: &[(Field, bool)], is_held| {
            changes.iter().filter(|it| it.1 == is_held).flat_map(|it| it.0).collect()
        };
        unsent.chunks(most).map(|changes| [true, false].map(|it| joined(changes, it))).collect()
    }

    /// A change undoes the one before it, if that was never sent.
    fn note_change(&mut self, field: Field, is_held: bool) {
        if self.unsent.remove(&field).is_none() {
            self.unsent.insert(field, is_held);
        }
    }
}
