//! What the index knows of one block.

use sha2::{Digest as _, Sha256};
use smallvec::SmallVec;

use crate::Tier;

/// The SHA-256 of a key.
pub(crate) type Digest = [u8; 32];
/// Names an entry for as long as it is claimed or busy, even if its key is removed meanwhile.
pub(in crate::store) type Id = usize;
/// A hash of the usual length needs no allocation.
pub(in crate::store) type Key = SmallVec<[u8; 32]>;

pub(in crate::store) fn digest(key: &[u8]) -> Digest {
    Sha256::digest(key).into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::store) struct Location {
    pub(in crate::store) tier: Tier,
    pub(in crate::store) slot: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::store) enum Kind {
    #[default]
    Block,
    /// A slot's worth of a checkpoint.
    Piece,
    /// The last piece of the checkpoint at this token. It is stored last and evicted first, so it
    /// stands for the whole.
    Checkpoint(u32),
}

/// A block's key, and its place in a chain.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(in crate::store) struct Label {
    /// It is empty for a block from a disk tier of format 1, until a request names it.
    pub(in crate::store) key: Key,
    /// The block before it, in the last request that named both.
    pub(in crate::store) parent: Option<Digest>,
    pub(in crate::store) kind: Kind,
}

/// What the disk keeps of a block, besides its bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(in crate::store) struct Tag {
    pub(in crate::store) digest: Digest,
    /// How many of the block's tokens are valid.
    pub(in crate::store) tokens: u32,
    /// When the block was last used. A higher stamp is later.
    pub(in crate::store) stamp: u64,
    /// Each clearing of the store begins a new epoch, in which older records do not count.
    pub(in crate::store) epoch: u64,
    pub(in crate::store) label: Label,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::store) struct Move {
    pub(in crate::store) id: Id,
    pub(in crate::store) tag: Tag,
    pub(in crate::store) from: Location,
    pub(in crate::store) to: Location,
}

/// An entry with no copy is a claim on a block yet to be stored.
#[derive(Debug, Default)]
pub(in crate::store) struct Entry {
    pub(in crate::store) tag: Tag,
    pub(super) slots: [Option<u32>; 3],
    /// The stamp that a use of a later block has earned this one. See [`chains`](super::chains).
    pub(super) owed: u64,
    pub(in crate::store) claims: u32,
    /// Its bytes have yet to follow the index, so nothing else may read or move it.
    pub(in crate::store) busy: bool,
    /// It is being written behind, so it may be read but not moved.
    pub(in crate::store) writing: bool,
    /// A fetch is bringing it from a peer, and other fetches wait for that.
    pub(in crate::store) loading: bool,
    /// It was removed while in use. No key finds it, and it goes when that use ends.
    pub(in crate::store) hidden: bool,
    /// A request has used it since it was stored.
    pub(super) reused: bool,
    /// It waits among the blocks that are written behind first.
    pub(super) queued_as_hot: bool,
    /// Its record on disk has an older stamp, and perhaps an older label.
    pub(super) stale_record: bool,
    pub(super) stale_label: bool,
}

impl Entry {
    pub(in crate::store) fn copies(&self) -> impl Iterator<Item = Location> + use<> {
        let slots = Tier::ALL.into_iter().zip(self.slots);
        slots.filter_map(|(tier, slot)| Some(Location { tier, slot: slot? }))
    }

    pub(in crate::store) fn copy_in(&self, tier: Tier) -> Option<Location> {
        self.slots[tier as usize].map(|slot| Location { tier, slot })
    }

    pub(in crate::store) fn is_stored(&self) -> bool {
        self.slots != [None; 3]
    }

    /// The block's home, if the block has at least `tokens` valid tokens.
    pub(in crate::store) fn home_of(&self, tokens: u32) -> Option<Location> {
        self.copies().next().filter(|_| self.tag.tokens >= tokens && !self.hidden)
    }

    pub(super) fn is_moving(&self) -> bool {
        self.busy || self.writing
    }
}
