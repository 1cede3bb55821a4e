//! Where each block is stored, and which is evicted next. No I/O, no clock and no lock.
//!
//! A block's *home* is the fastest tier that has it. A copy further down is a *spare*: it saves a
//! write when the block is demoted again, and is the first to go when its tier needs room.
//!
//! The index changes as soon as a move is decided, and marks the block busy until its bytes have
//! followed. So what it decides does not depend on how threads are timed.

mod chains;
mod entry;
mod event_log;
mod eviction;
mod write_behind;

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use slab::Slab;

use crate::Tier;
pub(super) use chains::Link;
pub(crate) use entry::Digest;
pub(super) use entry::{Entry, Id, Key, Kind, Label, Location, Move, Tag, digest};
use event_log::EventLog;
pub use event_log::{StoreChange, StoreEvent, TierEntry};
pub(super) use eviction::{NoRoom, Purpose, Room};
use write_behind::Backlog;
pub(super) use write_behind::RecordChange;

#[derive(Debug, Default)]
struct TierSlots {
    capacity: u32,
    /// Slots from here on have never been used.
    fresh: u32,
    free: Vec<u32>,
    /// The slots that hold pieces of checkpoints.
    pieces: u32,
    /// The unclaimed blocks that are at home here, by stamp and slot.
    homes: BTreeMap<(u64, u32), Id>,
    /// The spares that nothing reads, by whether they are claimed, stamp and slot.
    spares: BTreeMap<(bool, u64, u32), Id>,
}

#[derive(Debug)]
pub(super) struct Index {
    entries: Slab<Entry>,
    ids: HashMap<Digest, Id>,
    tier_slots: [TierSlots; 3],
    clock: u64,
    epoch: u64,
    backlog: Backlog,
    pub(super) events: EventLog,
}

impl Index {
    /// `on_disk` is what the disk tier already holds in this `epoch`, by rising slot.
    pub(super) fn new(
        capacities: [u32; 3],
        writes_behind: bool,
        (epoch, on_disk): (u64, Vec<(u32, Tag)>),
    ) -> Self {
        let mut index = Self {
            entries: Slab::with_capacity(on_disk.len()),
            ids: HashMap::default(),
            tier_slots: capacities.map(|capacity| TierSlots { capacity, ..TierSlots::default() }),
            clock: 0,
            epoch,
            backlog: Backlog::new(capacities, writes_behind),
            events: EventLog::default(),
        };
        for (slot, tag) in on_disk {
            let (slots, location) =
                (&mut index.tier_slots[Tier::Disk as usize], Location { tier: Tier::Disk, slot });
            slots.free.extend(std::mem::replace(&mut slots.fresh, slot + 1)..slot);
            // A block that was stored again may have left its old record behind.
            let known = index.ids.get(&tag.digest).map(|&id| &index.entries[id].tag);
            if known.is_some_and(|it| (it.tokens, it.stamp) >= (tag.tokens, tag.stamp)) {
                index.backlog.erase(slot, tag);
                index.free(location);
                continue;
            }
            index.ids.get(&tag.digest).copied().into_iter().for_each(|id| index.forget(id));
            index.clock = index.clock.max(tag.stamp);
            let id = index.insert(tag);
            index.update(id, |entry| entry.slots[Tier::Disk as usize] = Some(slot));
        }
        index.restore_order();
        index
    }

    pub(super) fn entry(&self, id: Id) -> &Entry {
        &self.entries[id]
    }

    pub(super) fn home_of(&self, digest: &Digest, tokens: u32) -> Option<Location> {
        self.entries[*self.ids.get(digest)?].home_of(tokens)
    }

    pub(super) fn capacity(&self, tier: Tier) -> u32 {
        self.tier_slots[tier as usize].capacity
    }

    pub(super) fn occupancy(&self, tier: Tier) -> u32 {
        let slots = &self.tier_slots[tier as usize];
        slots.fresh - slots.free.len() as u32
    }

    pub(super) fn pieces_in(&self, tier: Tier) -> u32 {
        self.tier_slots[tier as usize].pieces
    }

    /// The tiers that there are, fastest first.
    pub(super) fn tiers(&self) -> impl DoubleEndedIterator<Item = Tier> + use<> {
        let present = Tier::ALL.map(|tier| (self.capacity(tier) > 0).then_some(tier));
        present.into_iter().flatten()
    }

    /// Adds a claim to an entry that has one, without counting as a use.
    pub(super) fn claim_again(&mut self, id: Id) {
        self.entries[id].claims += 1;
    }

    pub(super) fn release(&mut self, id: Id) {
        self.update(id, |entry| entry.claims -= 1);
    }

    pub(super) fn set_loading(&mut self, id: Id, loading: bool) {
        self.entries[id].loading = loading;
    }

    pub(super) fn begin_move(&mut self, id: Id) {
        self.entries[id].busy = true;
    }

    /// The block's bytes are where the index says.
    pub(super) fn end_move(&mut self, id: Id) {
        self.entries[id].busy = false;
        self.queue_for_disk(id);
        self.remove_if_unused(id);
    }

    /// Gives a block a copy in a slot that [`make_room`](Self::make_room) returned.
    pub(super) fn place(&mut self, id: Id, tokens: u32, location: Location) {
        self.update(id, |entry| {
            (entry.slots[location.tier as usize], entry.tag.tokens) = (Some(location.slot), tokens);
        });
    }

    /// Drops a block's copy in one tier, which has no sound record on disk.
    pub(super) fn discard(&mut self, id: Id, tier: Tier) {
        if let Some(location) = self.take_copy(id, tier) {
            self.free(location);
        }
    }

    /// Drops every copy of a block.
    pub(super) fn forget(&mut self, id: Id) {
        let entry = &self.entries[id];
        if let Some(Location { slot, .. }) = entry.copy_in(Tier::Disk) {
            self.backlog.erase(slot, Tag { stamp: self.clock, ..entry.tag.clone() });
        }
        entry.copies().for_each(|copy| self.discard(id, copy.tier));
    }

    /// Makes a key unknown, even if it is in use. Returns its record on disk, for erasing, and
    /// whether it was stored.
    pub(super) fn hide(&mut self, digest: &Digest) -> (Option<RecordChange>, bool) {
        let Some(id) = self.ids.remove(digest) else { return (None, false) };
        let entry = &self.entries[id];
        let tag = Tag { stamp: self.clock, ..entry.tag.clone() };
        let erasure = entry.copy_in(Tier::Disk).map(|it| RecordChange::Erase(it.slot, tag));
        let was_stored = entry.is_stored();
        self.update(id, |entry| entry.hidden = true);
        (erasure, was_stored)
    }

    /// The pieces of the checkpoints at the ends of these blocks. It looks at every entry.
    ///
    /// Those of one checkpoint share all but four bytes of their digests. Any that have lost both the
    /// first and the last are left, until the next deposit [replaces](Self::drop_piece) them.
    pub(super) fn pieces_after(&self, blocks: &HashSet<Digest>) -> Vec<Digest> {
        let pieces = self.ids.values().map(|&id| &self.entries[id].tag);
        let pieces = pieces.filter(|tag| tag.label.kind != Kind::Block);
        let names_a_block = |Tag { label, .. }: &&Tag| {
            label.parent.is_some_and(|it| blocks.contains(&it))
                || (!label.key.is_empty() && blocks.contains(&digest(&label.key)))
        };
        let names: HashSet<_> =
            pieces.clone().filter(names_a_block).map(|it| &it.digest[4..]).collect();
        pieces.map(|tag| tag.digest).filter(|digest| names.contains(&digest[4..])).collect()
    }

    /// Drops what is left of an incomplete checkpoint, so that a new one has none of its bytes. A piece
    /// that is claimed belongs to a deposit that has done this already.
    pub(super) fn drop_piece(&mut self, digest: &Digest) {
        if self.ids.get(digest).is_some_and(|&id| self.entries[id].claims == 0)
            && let (Some(RecordChange::Erase(slot, tag)), _) = self.hide(digest)
        {
            self.backlog.erase(slot, tag);
        }
    }

    /// Hides every block, and begins an epoch in which their records on disk do not count.
    pub(super) fn clear(&mut self, epoch: u64) {
        self.epoch = epoch;
        self.events.push(Some(StoreChange::Cleared));
        self.backlog.clear();
        for slots in &mut self.tier_slots {
            (slots.homes, slots.spares, slots.pieces) = Default::default();
        }
        for id in std::mem::take(&mut self.ids).into_values() {
            self.entries[id].hidden = true;
            self.remove_if_unused(id);
        }
    }

    /// Returns a slot that no block uses to its tier's free list.
    pub(super) fn free(&mut self, location: Location) {
        self.tier_slots[location.tier as usize].free.push(location.slot);
    }

    /// A `Stored` for each copy of each block, after that of the block before it.
    pub(super) fn snapshot(&self) -> Vec<StoreChange> {
        let entries = self.tails_first().into_iter().rev().map(|id| &self.entries[id]);
        let entries = entries.filter(|entry| entry.tag.label.kind != Kind::Piece);
        let stored = |entry| Entry::copies(entry).map(move |it| self.describe(entry, it.tier));
        entries.flat_map(stored).map(StoreChange::Stored).collect()
    }

    fn describe(&self, Entry { tag, .. }: &Entry, tier: Tier) -> TierEntry {
        let parent = tag.label.parent.filter(|_| tag.label.kind == Kind::Block);
        let parent = parent.and_then(|it| self.ids.get(&it)).map(|&id| &self.entries[id].tag);
        TierEntry::new(tier, tag, parent)
    }

    fn announce(&mut self, id: Id, tier: Tier, is_there: bool) {
        let entry = &self.entries[id];
        if entry.tag.label.kind != Kind::Piece {
            let change = if is_there { StoreChange::Stored } else { StoreChange::Removed };
            self.events.push(self.events.has_readers().then(|| change(self.describe(entry, tier))));
        }
    }

    fn insert(&mut self, tag: Tag) -> Id {
        let digest = tag.digest;
        let id = self.entries.insert(Entry { tag, ..Entry::default() });
        self.ids.insert(digest, id);
        id
    }

    fn take_free(&mut self, tier: Tier) -> Location {
        let slots = &mut self.tier_slots[tier as usize];
        let slot = slots.free.pop().unwrap_or_else(|| {
            slots.fresh += 1;
            slots.fresh - 1
        });
        Location { tier, slot }
    }

    fn take_copy(&mut self, id: Id, tier: Tier) -> Option<Location> {
        let copy = self.entries.get(id)?.copy_in(tier)?;
        self.update(id, |entry| entry.slots[tier as usize] = None);
        Some(copy)
    }

    /// Changes an entry, and keeps the eviction lists, the counts and the events in step.
    fn update(&mut self, id: Id, change: impl FnOnce(&mut Entry)) {
        let visible = |entry: &Entry| entry.slots.map(|slot| slot.is_some() && !entry.hidden);
        let before = visible(&self.entries[id]);
        self.set_listed(id, false);
        change(&mut self.entries[id]);
        self.set_listed(id, true);
        let (after, kind) = (visible(&self.entries[id]), self.entries[id].tag.label.kind);
        // A block that moves is never reported as absent.
        for is_there in [true, false].into_iter().filter(|_| before != after) {
            for tier in Tier::ALL {
                if [before, after].map(|it| it[tier as usize]) == [!is_there, is_there] {
                    let pieces = &mut self.tier_slots[tier as usize].pieces;
                    let count = u32::from(kind != Kind::Block);
                    *pieces = if is_there { *pieces + count } else { *pieces - count };
                    self.announce(id, tier, is_there);
                }
            }
        }
        self.remove_if_unused(id);
    }

    fn set_listed(&mut self, id: Id, listed: bool) {
        let entry = &self.entries[id];
        let (is_claimed, stamp) = (entry.claims > 0, entry.tag.stamp);
        for (rank, Location { tier, slot }) in entry.copies().enumerate().filter(|_| !entry.hidden)
        {
            let TierSlots { homes, spares, .. } = &mut self.tier_slots[tier as usize];
            // A session may be sending from a claimed spare in memory, but never from one on disk.
            match (rank, is_claimed, listed) {
                (0, false, true) => homes.insert((stamp, slot), id),
                (0, false, false) => homes.remove(&(stamp, slot)),
                (0, ..) => None,
                _ if is_claimed && tier != Tier::Disk => None,
                (.., true) => spares.insert((is_claimed, stamp, slot), id),
                (.., false) => spares.remove(&(is_claimed, stamp, slot)),
            };
        }
    }

    fn remove_if_unused(&mut self, id: Id) {
        let entry = &self.entries[id];
        if entry.claims > 0 || entry.is_moving() || (entry.is_stored() && !entry.hidden) {
            return;
        }
        let entry = self.entries.remove(id);
        entry.copies().for_each(|copy| self.free(copy));
        if !entry.hidden {
            self.ids.remove(&entry.tag.digest);
        }
    }
}
