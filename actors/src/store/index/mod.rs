//! Where each block is stored, and which is evicted next. No I/O, no clock and no lock.
//!
//! A block's *home* is the fastest tier that has it. A copy further down is a *spare*: it saves a
//! write when the block is demoted again, and is the first to go when its tier needs room.
//!
//! The index changes as soon as a move is decided, and marks the block busy until its bytes have
//! followed. So what it decides does not depend on how threads are timed.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry as MapEntry;

use foldhash::HashMap;

use crate::Tier;

/// The SHA-256 of a key.
pub(crate) type Digest = [u8; 32];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Location {
    pub(super) tier: Tier,
    pub(super) slot: u32,
}

/// What the disk keeps of a block, besides its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Tag {
    pub(super) digest: Digest,
    /// How many of the block's tokens are valid.
    pub(super) tokens: u32,
    /// When the block was last used. A higher stamp is later.
    pub(super) stamp: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Move {
    pub(super) tag: Tag,
    pub(super) from: Location,
    pub(super) to: Location,
}

/// A free slot, once the `demotions` have been carried out in order.
#[derive(Debug)]
pub(super) struct Room {
    pub(super) location: Location,
    pub(super) demotions: Vec<Move>,
    /// The home tier of each block that was evicted without a copy being made.
    pub(super) dropped_from: Vec<Tier>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum NoRoom {
    /// Ask again when a move has finished.
    Busy,
    /// Every block of the tier is claimed.
    Full,
}

/// What the index knows of a key. An entry with no copy is a claim on a block yet to be stored.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Entry {
    slots: [Option<u32>; 3],
    pub(super) tokens: u32,
    pub(super) stamp: u64,
    pub(super) claims: u32,
    pub(super) busy: bool,
    /// The key before it, in the last request that named both.
    parent: Option<Digest>,
}

#[derive(Debug, Default)]
struct TierSlots {
    capacity: u32,
    /// Slots from here on have never been used.
    fresh: u32,
    free: Vec<u32>,
    /// Unclaimed blocks by stamp and slot: those at home here, and the spares.
    homes: BTreeMap<(u64, u32), Digest>,
    spares: BTreeMap<(u64, u32), Digest>,
}

#[derive(Debug)]
pub(super) struct Index {
    entries: HashMap<Digest, Entry>,
    tier_slots: [TierSlots; 3],
    clock: u64,
}

impl Entry {
    pub(super) fn copies(&self) -> impl Iterator<Item = Location> + use<> {
        let slots = Tier::ALL.into_iter().zip(self.slots);
        slots.filter_map(|(tier, slot)| Some(Location { tier, slot: slot? }))
    }

    /// The block's home, if the block has at least `tokens` valid tokens.
    pub(super) fn home_of(&self, tokens: u32) -> Option<Location> {
        self.copies().next().filter(|_| self.tokens >= tokens)
    }
}

impl Index {
    /// `on_disk` is what the disk tier already holds, by rising slot.
    pub(super) fn new(capacities: [u32; 3], on_disk: impl IntoIterator<Item = (u32, Tag)>) -> Self {
        let tier_slots = capacities.map(|capacity| TierSlots { capacity, ..TierSlots::default() });
        let mut index = Self { entries: HashMap::default(), tier_slots, clock: 0 };
        for (slot, tag) in on_disk {
            let slots = &mut index.tier_slots[Tier::Disk as usize];
            slots.free.extend(std::mem::replace(&mut slots.fresh, slot + 1)..slot);
            // A block that was stored again, with more tokens, has left its old record behind.
            if index.entry(&tag.digest).home_of(tag.tokens).is_some() {
                index.free(Location { tier: Tier::Disk, slot });
                continue;
            }
            index.forget(&tag.digest);
            index.clock = index.clock.max(tag.stamp);
            index.update(&tag.digest, |entry| {
                entry.slots[Tier::Disk as usize] = Some(slot);
                (entry.tokens, entry.stamp) = (tag.tokens, tag.stamp);
            });
        }
        index
    }

    pub(super) fn entry(&self, digest: &Digest) -> Entry {
        self.entries.get(digest).copied().unwrap_or_default()
    }

    pub(super) fn capacity(&self, tier: Tier) -> u32 {
        self.tier_slots[tier as usize].capacity
    }

    pub(super) fn occupancy(&self, tier: Tier) -> u32 {
        let slots = &self.tier_slots[tier as usize];
        slots.fresh - slots.free.len() as u32
    }

    /// The tiers that there are, fastest first.
    pub(super) fn tiers(&self) -> impl DoubleEndedIterator<Item = Tier> + use<> {
        let present = Tier::ALL.map(|tier| (self.capacity(tier) > 0).then_some(tier));
        present.into_iter().flatten()
    }

    /// Stamps for a chain that is used now. They fall, so that its tail leaves before its head.
    pub(super) fn stamps(&mut self, keys: usize) -> impl Iterator<Item = u64> + use<> {
        let before = self.clock;
        self.clock += keys as u64;
        (before + 1..=self.clock).rev()
    }

    /// Keeps the key's block, present or to come, from being evicted.
    pub(super) fn claim(&mut self, digest: &Digest, stamp: u64) -> Entry {
        self.update(digest, |entry| {
            (entry.claims, entry.stamp) = (entry.claims + 1, entry.stamp.max(stamp));
        })
    }

    /// Notes that a claimed key follows `parent` in its chain.
    pub(super) fn link(&mut self, parent: &Digest, digest: &Digest) {
        self.entries.get_mut(digest).into_iter().for_each(|entry| entry.parent = Some(*parent));
    }

    /// Keeps the keys before `first` newer than it, although the request left them out.
    pub(super) fn use_ancestors(&mut self, first: &Digest) {
        let (before, mut next) = (self.clock, self.entry(first).parent);
        // Keys are opaque, so requests can link them in a circle.
        while let Some(digest) = next.filter(|digest| self.entry(digest).stamp <= before) {
            self.clock += 1;
            let stamp = self.clock;
            next = self.update(&digest, |entry| entry.stamp = stamp).parent;
        }
    }

    pub(super) fn release(&mut self, digest: &Digest) {
        self.update(digest, |entry| entry.claims -= 1);
    }

    pub(super) fn set_busy(&mut self, digest: &Digest, busy: bool) {
        self.entries.get_mut(digest).into_iter().for_each(|entry| entry.busy = busy);
    }

    /// Gives a block a copy in a slot that [`make_room`](Self::make_room) returned.
    pub(super) fn place(&mut self, digest: &Digest, tokens: u32, location: Location) {
        self.update(digest, |entry| {
            (entry.slots[location.tier as usize], entry.tokens) = (Some(location.slot), tokens);
        });
    }

    /// Drops a block's copy in one tier.
    pub(super) fn discard(&mut self, digest: &Digest, tier: Tier) {
        if let Some(location) = self.take_copy(digest, tier) {
            self.free(location);
        }
    }

    pub(super) fn forget(&mut self, digest: &Digest) {
        self.entry(digest).copies().for_each(|copy| self.discard(digest, copy.tier));
    }

    /// Returns a slot that no block uses to its tier's free list.
    pub(super) fn free(&mut self, location: Location) {
        self.tier_slots[location.tier as usize].free.push(location.slot);
    }

    /// Frees a slot of `tier`. Each full tier from there down passes its oldest block to the next.
    /// If all are full, the oldest of those blocks is deleted, wherever it is, so that a chain's
    /// head never goes before its tail.
    pub(super) fn make_room(&mut self, tier: Tier) -> Result<Room, NoRoom> {
        if self.capacity(tier) == 0 {
            return Err(NoRoom::Full);
        }
        let (mut leaving, mut free) = (Vec::new(), None);
        for here in self.tiers().filter(|&here| here >= tier) {
            let slots = &self.tier_slots[here as usize];
            if self.occupancy(here) < slots.capacity {
                free = Some(here);
                break;
            }
            let spare = slots.spares.first_key_value();
            match spare.or(slots.homes.first_key_value()) {
                Some((_, &digest)) => {
                    let entry = self.entry(&digest);
                    if entry.busy {
                        return Err(NoRoom::Busy);
                    }
                    // A block with another copy costs nothing to drop, so it counts as the oldest.
                    let is_last_copy = entry.copies().count() == 1;
                    leaving.push((here, digest, is_last_copy.then_some(entry.stamp)));
                    if !is_last_copy {
                        break;
                    }
                }
                None if here == tier => return Err(NoRoom::Full),
                None => {}
            }
        }
        let mut dropped_from = Vec::new();
        let mut location = match free {
            Some(tier) => self.take_free(tier),
            None => {
                let oldest =
                    (0..leaving.len()).min_by_key(|&at| leaving[at].2).ok_or(NoRoom::Full)?;
                let (last, digest, deleted) = leaving[oldest];
                leaving.truncate(oldest);
                let home = self.entry(&digest).copies().next().map(|home| home.tier);
                dropped_from.extend(home.filter(|&home| home == last));
                let location = self.take_copy(&digest, last).ok_or(NoRoom::Full)?;
                dropped_from.extend(self.delete_older(deleted.unwrap_or(0), tier));
                location
            }
        };
        let mut demotions = Vec::new();
        for (tier, digest, _) in leaving.into_iter().rev() {
            let mut from = location;
            let Entry { tokens, stamp, .. } = self.update(&digest, |entry| {
                from =
                    Location { tier, slot: entry.slots[tier as usize].take().unwrap_or_default() };
                (entry.slots[location.tier as usize], entry.busy) = (Some(location.slot), true);
            });
            let to = std::mem::replace(&mut location, from);
            demotions.push(Move { tag: Tag { digest, tokens, stamp }, from, to });
        }
        Ok(Room { location, demotions, dropped_from })
    }

    /// Deletes what is older than `stamp` in the tiers faster than `tier`, and returns its homes.
    /// That makes no room in `tier`, but the tail of a block that was just deleted may be there.
    fn delete_older(&mut self, stamp: u64, tier: Tier) -> Vec<Tier> {
        let mut homes = Vec::new();
        for faster in self.tiers().filter(|&faster| faster < tier) {
            let older =
                self.tier_slots[faster as usize].homes.range(..(stamp, 0)).map(|(_, &it)| it);
            for digest in older.filter(|it| !self.entry(it).busy).collect::<Vec<_>>() {
                self.forget(&digest);
                homes.push(faster);
            }
        }
        homes
    }

    fn take_free(&mut self, tier: Tier) -> Location {
        let slots = &mut self.tier_slots[tier as usize];
        let slot = slots.free.pop().unwrap_or_else(|| {
            slots.fresh += 1;
            slots.fresh - 1
        });
        Location { tier, slot }
    }

    fn take_copy(&mut self, digest: &Digest, tier: Tier) -> Option<Location> {
        let mut slot = None;
        self.update(digest, |entry| slot = entry.slots[tier as usize].take());
        slot.map(|slot| Location { tier, slot })
    }

    /// Changes an entry, and keeps the tiers' eviction lists in step. Returns the changed entry.
    fn update(&mut self, digest: &Digest, change: impl FnOnce(&mut Entry)) -> Entry {
        let mut found = match self.entries.entry(*digest) {
            MapEntry::Occupied(found) => found,
            MapEntry::Vacant(vacant) => vacant.insert_entry(Entry::default()),
        };
        let mut set_listed = |entry: &Entry, listed: bool| {
            for (rank, copy) in entry.copies().enumerate().filter(|_| entry.claims == 0) {
                let slots = &mut self.tier_slots[copy.tier as usize];
                let list = if rank == 0 { &mut slots.homes } else { &mut slots.spares };
                match listed {
                    true => list.insert((entry.stamp, copy.slot), *digest),
                    false => list.remove(&(entry.stamp, copy.slot)),
                };
            }
        };
        let entry = found.get_mut();
        set_listed(entry, false);
        change(entry);
        set_listed(entry, true);
        if entry.claims == 0 && entry.slots == [None; 3] { found.remove() } else { *entry }
    }
}
