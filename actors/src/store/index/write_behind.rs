//! Which blocks in memory are copied to the disk ahead of need, and which records there are stale.
//!
//! While the disk has free slots, every block is copied. A store that has begun to delete blocks keeps
//! a small *reserve* of the disk for copies of *hot* blocks: those that a request has used again.

use std::collections::VecDeque;

use super::{Id, Index, Location, Move, Tag};
use crate::Tier;

/// The reserve is at most one slot of the disk in this many.
const SLOTS_FOR_ONE_RESERVED: u32 = 16;

/// What is to be done to a slot's record, if that is still the tag's.
#[derive(Debug)]
pub(in crate::store) enum RecordChange {
    /// A record with a higher stamp is that of the same key, stored again since.
    Erase(u32, Tag),
    /// With `true`, the label has changed as well as the stamp.
    Refresh(u32, Tag, bool),
}

/// The ids in these lists may have gone, or passed to other blocks, so each is checked when taken.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// The most that each queue holds, which is 0 if nothing is written behind.
    limit: usize,
    reserve: usize,
    pub(super) has_overflowed: bool,
    /// The newest block of each queue is its last.
    hot: VecDeque<Id>,
    others: VecDeque<Id>,
    /// The chain that is being written, with its head last, and whether it is hot.
    chain: (Vec<Id>, bool),
    /// The store is closing, so any older block on disk gives way.
    is_closing: bool,
    pub(super) writes_out: usize,
    stale_records: Vec<Id>,
    erasures: Vec<RecordChange>,
}

impl Backlog {
    pub(super) fn new([device, host, disk]: [u32; 3], writes_behind: bool) -> Self {
        let in_memory = if writes_behind && disk > 0 { device + host } else { 0 };
        let reserve = in_memory.min(disk / SLOTS_FOR_ONE_RESERVED) as usize;
        Self { limit: 2 * in_memory as usize, reserve, ..Self::default() }
    }

    pub(super) fn clear(&mut self) {
        let Self { limit, reserve, writes_out, .. } = *self;
        *self = Self { limit, reserve, writes_out, ..Self::default() };
    }

    pub(super) fn erase(&mut self, slot: u32, tag: Tag) {
        self.erasures.push(RecordChange::Erase(slot, tag));
    }

    /// Whether this many slots without a last copy are no more than the reserve.
    pub(super) fn is_reserved(&self, slack: usize) -> bool {
        self.has_overflowed && self.reserve > 0 && slack <= self.reserve
    }

    pub(super) fn wants_reserve(&self, slack: usize) -> bool {
        slack < self.reserve && !(self.hot.is_empty() && self.chain.0.is_empty())
    }
}

impl Index {
    /// Notes that a block may be only in memory.
    pub(super) fn queue_for_disk(&mut self, id: Id) {
        if self.backlog.limit == 0 || !self.lacks_disk_copy(id) {
            return;
        }
        let (entry, backlog) = (&mut self.entries[id], &mut self.backlog);
        if std::mem::replace(&mut entry.queued_as_hot, entry.reused) {
            return;
        }
        let queue = if entry.reused { &mut backlog.hot } else { &mut backlog.others };
        queue.push_back(id);
        let dropped = (queue.len() > backlog.limit).then(|| queue.pop_front()).flatten();
        if let Some(dropped) = dropped.and_then(|it| self.entries.get_mut(it)) {
            dropped.queued_as_hot = false;
        }
    }

    /// Notes that a block's stamp or label has changed.
    pub(super) fn queue_record(&mut self, id: Id) {
        let has_room = self.backlog.stale_records.len() < 2 * self.capacity(Tier::Disk) as usize;
        let entry = &mut self.entries[id];
        if has_room && entry.copy_in(Tier::Disk).is_some() && !entry.stale_record {
            entry.stale_record = true;
            self.backlog.stale_records.push(id);
        }
    }

    pub(in crate::store) fn has_record_changes(&self) -> bool {
        !(self.backlog.stale_records.is_empty() && self.backlog.erasures.is_empty())
    }

    /// Every erasure, and at most `most` other changes.
    pub(in crate::store) fn take_record_changes(&mut self, most: usize) -> Vec<RecordChange> {
        let Backlog { stale_records, erasures, .. } = &mut self.backlog;
        let refresh = |id| {
            let entry = self.entries.get_mut(id).filter(|entry| entry.stale_record)?;
            entry.stale_record = false;
            let (slot, label) =
                (entry.copy_in(Tier::Disk)?.slot, std::mem::take(&mut entry.stale_label));
            (!entry.hidden).then(|| RecordChange::Refresh(slot, entry.tag.clone(), label))
        };
        let refreshes = stale_records.drain(stale_records.len().saturating_sub(most)..);
        erasures.drain(..).chain(refreshes.filter_map(refresh)).collect()
    }

    /// Whether [`next_write`](Self::next_write) may have something.
    pub(in crate::store) fn may_write_behind(&self) -> bool {
        let Backlog { hot, others, chain, .. } = &self.backlog;
        let has_free_slot = self.occupancy(Tier::Disk) < self.capacity(Tier::Disk);
        let is_urgent = !(hot.is_empty() && chain.0.is_empty());
        (is_urgent && (self.disk_slack() > 0 || self.backlog.is_closing))
            || (!others.is_empty() && has_free_slot && !self.backlog.is_reserved(self.disk_slack()))
    }

    /// Queues every block that is only in memory, so that the newest, and so the heads, go first.
    pub(in crate::store) fn begin_write_down(&mut self) {
        self.settle_order();
        let mut ids: Vec<_> = self.ids.values().copied().collect();
        ids.retain(|&id| self.lacks_disk_copy(id));
        ids.iter().for_each(|&id| self.entries[id].queued_as_hot = true);
        ids.sort_unstable_by_key(|&id| self.entries[id].tag.stamp);
        let backlog = &mut self.backlog;
        (backlog.hot, backlog.others, backlog.chain) =
            (ids.into(), VecDeque::new(), (Vec::new(), true));
        backlog.is_closing = true;
    }

    /// The next copy to make: hot blocks first, then the newest, each after the blocks before it.
    pub(in crate::store) fn next_write(&mut self) -> Option<Move> {
        while self.may_write_behind() {
            let Some(id) = self.backlog.chain.0.pop() else {
                self.take_chain();
                continue;
            };
            // A busy block is queued again when its move ends.
            if !self.lacks_disk_copy(id) || self.entries[id].busy {
                continue;
            }
            let Some(to) = self.room_on_disk(self.entries[id].tag.stamp) else {
                self.backlog.chain.0.clear();
                // The blocks of a store that is closing are in order, so the others are older still.
                if self.backlog.is_closing {
                    self.backlog.hot.clear();
                }
                continue;
            };
            let entry = &mut self.entries[id];
            (entry.writing, entry.stale_label) = (true, false);
            self.backlog.writes_out += 1;
            let from = entry.copies().last()?;
            return Some(Move { id, tag: entry.tag.clone(), from, to });
        }
        None
    }

    pub(in crate::store) fn end_write(&mut self, Move { id, tag, to, .. }: Move, succeeded: bool) {
        self.backlog.writes_out -= 1;
        let entry = &self.entries[id];
        let (is_kept, is_stale) = (succeeded && entry.home_of(1).is_some(), entry.tag != tag);
        if is_kept {
            self.place(id, tag.tokens, to);
        } else {
            self.backlog.erasures.extend(succeeded.then(|| RecordChange::Erase(to.slot, tag)));
            self.free(to);
        }
        if is_stale {
            self.queue_record(id);
        }
        self.entries[id].writing = false;
        self.remove_if_unused(id);
    }

    fn take_chain(&mut self) {
        let is_hot = !self.backlog.hot.is_empty();
        let queue = if is_hot { &mut self.backlog.hot } else { &mut self.backlog.others };
        let mut next = queue.pop_back();
        // A hot block that has been in an earlier chain has had its turn.
        let entry = next.and_then(|id| self.entries.get_mut(id));
        if is_hot && !entry.is_some_and(|it| std::mem::take(&mut it.queued_as_hot)) {
            next = None;
        }
        let mut chain = Vec::new();
        // Keys may form a circle.
        while let Some(id) =
            next.filter(|&id| self.lacks_disk_copy(id) && chain.len() < self.ids.len())
        {
            chain.push(id);
            self.entries[id].queued_as_hot &= !is_hot;
            next = self.parent_of(id);
        }
        self.backlog.chain = (chain, is_hot);
    }

    /// A slot for a block with this `stamp`.
    fn room_on_disk(&mut self, stamp: u64) -> Option<Location> {
        let Backlog { chain: (_, is_hot), is_closing, .. } = self.backlog;
        if self.occupancy(Tier::Disk) < self.capacity(Tier::Disk) {
            let may_take = is_hot || !self.backlog.is_reserved(self.disk_slack());
            return may_take.then(|| self.take_free(Tier::Disk));
        }
        let slots = &self.tier_slots[Tier::Disk as usize];
        let spare = slots.spares.first_key_value().map(|(&(_, stamp, _), &id)| (stamp, id));
        let home = slots.homes.first_key_value().map(|(&(stamp, _), &id)| (stamp, id));
        let (oldest, id) = spare.into_iter().chain(home.filter(|_| is_closing)).min()?;
        let gives_way = is_hot && oldest < stamp && !self.entries[id].is_moving();
        gives_way.then(|| self.take_copy(id, Tier::Disk))?
    }

    fn lacks_disk_copy(&self, id: Id) -> bool {
        self.entries.get(id).is_some_and(|entry| {
            entry.home_of(1).is_some() && entry.copy_in(Tier::Disk).is_none() && !entry.writing
        })
    }
}
