//! The order of use, in which a block is newer than those after it in its chain.
//!
//! A request may leave out a chain's first blocks, and still uses them. Stamping them all would make
//! it quadratic to deposit a chain block by block. So only the block before the request is told of
//! the stamp that it is *owed*. It takes that stamp when it would otherwise be evicted, and passes
//! the next one on.

use super::{Digest, Id, Index, Kind, Label, Tag};
use crate::Tier;

/// The stamps that a request reserves for the blocks before it start at a multiple of this.
const RESERVED_STAMPS: u64 = 1 << 20;

/// One block of a request.
#[derive(Debug, Clone, Copy)]
pub(in crate::store) struct Link<'a> {
    pub(in crate::store) digest: Digest,
    pub(in crate::store) key: &'a [u8],
    pub(in crate::store) kind: Kind,
}

impl Index {
    /// Claims blocks, present or to come, and uses them. Their stamps fall, so that a chain's tail is
    /// evicted before its head. If they are a chain, each becomes the parent of the next.
    pub(in crate::store) fn claim(&mut self, links: &[Link<'_>], is_chain: bool) -> Vec<Id> {
        self.clock += links.len() as u64;
        let (newest, first_reserved) =
            (self.clock, (self.clock + 1).next_multiple_of(RESERVED_STAMPS));
        let mut previous = None;
        let claim = |(age, link): (u64, &Link<'_>)| {
            let before = previous.replace(link.digest);
            let id = self.claim_one(link, before.filter(|_| is_chain), newest - age);
            if self.entries[id].tag.label.parent != before
                && let Some(left_out) = self.parent_of(id)
            {
                self.entries[left_out].owed = first_reserved;
                self.clock = first_reserved + RESERVED_STAMPS - 1;
            }
            id
        };
        (0..).zip(links).map(claim).collect()
    }

    fn claim_one(&mut self, link: &Link<'_>, parent: Option<Digest>, stamp: u64) -> Id {
        let &Link { digest, key, kind } = link;
        let id = self.ids.get(&digest).copied().unwrap_or_else(|| {
            let label = Label { kind, ..Label::default() };
            self.insert(Tag { digest, epoch: self.epoch, label, ..Tag::default() })
        });
        let mut learns_key = false;
        self.update(id, |entry| {
            (entry.claims, entry.tag.stamp) = (entry.claims + 1, stamp);
            let label = &mut entry.tag.label;
            learns_key = label.key.is_empty() && !key.is_empty();
            if learns_key {
                label.key = key.into();
            }
            entry.stale_label |= learns_key || parent.is_some_and(|it| label.parent != Some(it));
            label.parent = parent.or(label.parent);
        });
        let entry = &mut self.entries[id];
        if !entry.is_stored() {
            entry.stale_label = false;
            return id;
        }
        entry.reused = true;
        entry.copies().filter(|_| learns_key).for_each(|copy| self.announce(id, copy.tier, true));
        self.queue_for_disk(id);
        self.queue_record(id);
        id
    }

    /// Gives the oldest blocks of `tiers` the stamps that they are owed, until the oldest are owed
    /// none. That may walk a whole chain, so it is left until one of them has to be evicted.
    pub(super) fn raise_oldest(&mut self, tiers: &[Tier]) {
        let is_owed = |index: &Self, tier: Tier| {
            let (_, &id) = index.tier_slots[tier as usize].homes.first_key_value()?;
            index.stamp_owed(id).map(|stamp| (id, stamp))
        };
        while let Some((id, stamp)) = tiers.iter().find_map(|&tier| is_owed(self, tier)) {
            self.restamp(id, stamp);
            if let Some(parent) = self.parent_of(id) {
                self.entries[parent].owed = self.entries[parent].owed.max(stamp + 1);
            }
        }
    }

    /// Keys are opaque, so requests can link them in a circle. A block therefore takes only one of
    /// the stamps that a request has reserved.
    fn stamp_owed(&self, id: Id) -> Option<u64> {
        let entry = &self.entries[id];
        let first_reserved = entry.owed - entry.owed % RESERVED_STAMPS;
        (first_reserved > entry.tag.stamp && entry.owed <= self.clock).then_some(entry.owed)
    }

    /// Gives every block a stamp above those of the blocks after it.
    pub(super) fn settle_order(&mut self) {
        let order = self.tails_first();
        let mut least = vec![0; self.entries.capacity()];
        for id in order {
            let own = self.stamp_owed(id).unwrap_or(self.entries[id].tag.stamp);
            let stamp = own.max(least[id]);
            self.restamp(id, stamp);
            self.clock = self.clock.max(stamp);
            self.parent_of(id).into_iter().for_each(|it| least[it] = least[it].max(stamp + 1));
        }
    }

    /// After a crash, records may have old stamps, and chains may have lost blocks. The blocks after
    /// a lost one are of no use to a lookup, so they become the oldest.
    pub(super) fn restore_order(&mut self) {
        self.settle_order();
        let mut is_orphan = vec![false; self.entries.capacity()];
        for id in self.tails_first().into_iter().rev() {
            let has_parent = self.entries[id].tag.label.parent.is_some();
            is_orphan[id] = self.parent_of(id).map_or(has_parent, |parent| is_orphan[parent]);
            if is_orphan[id] {
                self.update(id, |entry| entry.tag.stamp = 0);
            }
        }
    }

    /// Every entry that has a key, each before its parent, unless they form a circle.
    pub(super) fn tails_first(&self) -> Vec<Id> {
        let visible = || self.entries.iter().filter(|(_, entry)| !entry.hidden).map(|(id, _)| id);
        let (mut parents, mut children) =
            (vec![None; self.entries.capacity()], vec![0_u32; self.entries.capacity()]);
        for id in visible() {
            parents[id] = self.parent_of(id).inspect(|&parent| children[parent] += 1);
        }
        let mut order: Vec<_> = visible().filter(|&id| children[id] == 0).collect();
        let mut next = 0;
        while let Some(&id) = order.get(next) {
            if let Some(parent) = parents[id] {
                children[parent] -= 1;
                order.extend((children[parent] == 0).then_some(parent));
            }
            next += 1;
        }
        order.extend(visible().filter(|&id| children[id] > 0));
        order
    }

    pub(super) fn parent_of(&self, id: Id) -> Option<Id> {
        self.ids.get(self.entries[id].tag.label.parent.as_ref()?).copied()
    }

    fn restamp(&mut self, id: Id, stamp: u64) {
        if self.entries[id].tag.stamp != stamp {
            self.update(id, |entry| entry.tag.stamp = stamp);
            self.queue_record(id);
        }
    }
}
