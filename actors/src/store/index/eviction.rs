//! Which blocks leave a full tier, and where they go.

use super::{Id, Index, Location, Move};
use crate::Tier;

/// Why a slot is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Purpose {
    /// For a block that is new to the store. The oldest may be deleted for it.
    Write,
    /// For a hit that moves up. Nothing is deleted for it.
    Read,
}

/// A free slot, once the `demotions` have been carried out in order.
#[derive(Debug)]
pub(in crate::store) struct Room {
    pub(in crate::store) location: Location,
    pub(in crate::store) demotions: Vec<Move>,
    /// The home tier of each block that was evicted without a copy being made.
    pub(in crate::store) dropped_from: Vec<Tier>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum NoRoom {
    /// Ask again when a move has finished.
    Busy,
    /// Every block of the tier is claimed, or one would have to be deleted for a read.
    Full,
}

/// A block that leaves a tier. It has a stamp if that is its last copy.
type Leaving = (Tier, Id, Option<u64>);

impl Index {
    /// Frees a slot of `tier`. Each full tier from there down passes its oldest block to the next.
    /// If all are full, the oldest of those blocks is deleted, wherever it is, so that a chain's
    /// head never goes before its tail.
    pub(in crate::store) fn make_room(
        &mut self,
        tier: Tier,
        purpose: Purpose,
    ) -> Result<Room, NoRoom> {
        let (mut leaving, mut free) = self.cascade(tier, purpose)?;
        let mut raised = 0;
        while let Some(&(last, ..)) = leaving.last().filter(|it| it.0 as usize >= raised) {
            raised = last as usize + 1;
            self.raise_oldest(&Tier::ALL[..raised]);
            (leaving, free) = self.cascade(tier, purpose)?;
        }
        let (mut dropped_from, mut deletes) = (Vec::new(), false);
        let mut location = match free {
            Some(tier) => self.take_free(tier),
            None => {
                // A block with another copy costs nothing to drop, so it counts as the oldest.
                let oldest =
                    (0..leaving.len()).min_by_key(|&at| leaving[at].2).ok_or(NoRoom::Full)?;
                let (last, id, deleted) = leaving[oldest];
                deletes = deleted.is_some();
                if deletes {
                    self.permit_deleting(purpose)?;
                }
                leaving.truncate(oldest);
                let home = self.entries[id].copies().next().map(|home| home.tier);
                dropped_from.extend(home.filter(|&home| home == last));
                let location = self.take_copy(id, last).ok_or(NoRoom::Full)?;
                dropped_from.extend(self.delete_older(deleted.unwrap_or(0), tier));
                location
            }
        };
        let mut demotions = Vec::new();
        for (tier, id, _) in leaving.into_iter().rev() {
            let demotion = self.demote(id, tier, location).ok_or(NoRoom::Full)?;
            location = demotion.from;
            demotions.push(demotion);
        }
        if deletes && self.backlog.wants_reserve(self.disk_slack()) {
            dropped_from.extend(self.delete_oldest_on_disk());
        }
        Ok(Room { location, demotions, dropped_from })
    }

    /// Trades the places of a block and the oldest one of `tier`, where [`make_room`] has found no
    /// room for a read. The block must leave its slot before the demotion is carried out.
    ///
    /// [`make_room`]: Self::make_room
    pub(in crate::store) fn swap(&mut self, id: Id, from: Location, tier: Tier) -> Option<Room> {
        let entry = &self.entries[id];
        // Other sessions may be reading a slot in memory.
        let is_shared = from.tier != Tier::Disk && (entry.claims > 1 || entry.writing);
        let (_, &oldest) = self.tier_slots[tier as usize].homes.first_key_value()?;
        if is_shared || self.entries[oldest].copies().count() > 1 {
            return None;
        }
        let location = self.entries[oldest].copy_in(tier)?;
        self.update(id, |entry| {
            entry.slots[from.tier as usize] = None;
            entry.slots[tier as usize] = Some(location.slot);
        });
        let demotion = self.demote(oldest, tier, from)?;
        Some(Room { location, demotions: vec![demotion], dropped_from: Vec::new() })
    }

    /// The block that would leave each tier from `tier` down, and the first tier with a free slot.
    fn cascade(
        &self,
        tier: Tier,
        purpose: Purpose,
    ) -> Result<(Vec<Leaving>, Option<Tier>), NoRoom> {
        if self.capacity(tier) == 0 {
            return Err(NoRoom::Full);
        }
        let mut leaving = Vec::new();
        for here in self.tiers().filter(|&here| here >= tier) {
            let slots = &self.tier_slots[here as usize];
            let is_reserved =
                (here, purpose) == (Tier::Disk, Purpose::Write) && self.keeps_reserve();
            if self.occupancy(here) < slots.capacity && !is_reserved {
                return Ok((leaving, Some(here)));
            }
            // A read would have to wait for a claimed spare, which is often the one before its own.
            let spare = slots.spares.first_key_value().filter(|&(&(is_claimed, ..), _)| {
                !is_reserved && (purpose == Purpose::Write || !is_claimed)
            });
            match spare.map(|(_, id)| id).or(slots.homes.values().next()) {
                Some(&id) => {
                    let entry = &self.entries[id];
                    if entry.is_moving() {
                        return Err(NoRoom::Busy);
                    }
                    let is_last_copy = entry.copies().count() == 1;
                    leaving.push((here, id, is_last_copy.then_some(entry.tag.stamp)));
                    if !is_last_copy {
                        break;
                    }
                }
                None if here == tier && self.backlog.writes_out > 0 && here == Tier::Disk => {
                    return Err(NoRoom::Busy);
                }
                None if here == tier => return Err(NoRoom::Full),
                None => {}
            }
        }
        Ok((leaving, None))
    }

    fn permit_deleting(&mut self, purpose: Purpose) -> Result<(), NoRoom> {
        match purpose {
            Purpose::Read => Err(NoRoom::Full),
            // A slot that is being written behind is about to be a spare.
            Purpose::Write if self.backlog.writes_out > 0 && !self.keeps_reserve() => {
                Err(NoRoom::Busy)
            }
            Purpose::Write => {
                self.backlog.has_overflowed = true;
                Ok(())
            }
        }
    }

    fn demote(&mut self, id: Id, tier: Tier, to: Location) -> Option<Move> {
        let from = self.entries[id].copy_in(tier)?;
        self.update(id, |entry| {
            (entry.slots[tier as usize], entry.slots[to.tier as usize]) = (None, Some(to.slot));
            entry.busy = true;
        });
        Some(Move { id, tag: self.entries[id].tag.clone(), from, to })
    }

    /// Deletes what is older than `stamp` in the tiers faster than `tier`, and returns its homes.
    /// That makes no room in `tier`, but the tail of a block that was just deleted may be there.
    fn delete_older(&mut self, stamp: u64, tier: Tier) -> Vec<Tier> {
        let mut homes = Vec::new();
        for faster in self.tiers().filter(|&faster| faster < tier) {
            let older =
                self.tier_slots[faster as usize].homes.range(..(stamp, 0)).map(|(_, &it)| it);
            for id in older.filter(|&it| !self.entries[it].is_moving()).collect::<Vec<_>>() {
                self.forget(id);
                homes.push(faster);
            }
        }
        homes
    }

    /// Does nothing unless the oldest block of the whole store is on disk.
    fn delete_oldest_on_disk(&mut self) -> Option<Tier> {
        self.raise_oldest(&Tier::ALL);
        let oldest =
            |tier: Tier| Some((self.tier_slots[tier as usize].homes.first_key_value()?, tier));
        let ((_, &id), tier) = self.tiers().filter_map(oldest).min()?;
        (tier == Tier::Disk && !self.entries[id].is_moving()).then(|| {
            self.forget(id);
            tier
        })
    }

    /// The disk's slots that hold no block's last copy.
    pub(super) fn disk_slack(&self) -> usize {
        let slots = &self.tier_slots[Tier::Disk as usize];
        let free = slots.capacity - self.occupancy(Tier::Disk);
        free as usize + slots.spares.len() + self.backlog.writes_out
    }

    /// Whether the disk's slack is all kept for hot blocks, so that a new block deletes an old one.
    fn keeps_reserve(&self) -> bool {
        self.backlog.is_reserved(self.disk_slack())
            && !self.tier_slots[Tier::Disk as usize].homes.is_empty()
    }
}
