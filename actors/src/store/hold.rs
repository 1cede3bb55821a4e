//! Claims on a store's blocks.

use std::mem::take;
use std::sync::{Arc, Mutex, PoisonError};

use super::Store;
use super::checkpoint::Piece;
use super::index::{Id, Index, Location};
use crate::formatter::{Extent, SlotTable};
use crate::ledger::{Path, StoreStats, Traffic};
use crate::{Cause, Tier};

/// One block of a request, which a [`Hold`] has claimed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Block {
    pub(super) part: Part,
    pub(super) id: Id,
    /// How many of its tokens must be valid.
    pub(super) tokens: u32,
    /// Whether other fetches wait for this hold's to bring it.
    pub(super) is_loading: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    /// The block of the request's key with this index.
    Key(u32),
    Piece(Piece),
}

/// Keeps keys claimed, and reserves host memory that belongs to no block, until it is dropped.
/// The engine's loop may use and drop it, since that never waits for the store's lock.
#[derive(Debug)]
pub(crate) struct Hold {
    pub(super) store: Arc<Store>,
    pub(super) held: Held,
    /// The store's count of clearings when the blocks were claimed.
    clearings: u64,
}

#[derive(Debug, Default)]
pub(super) struct Held {
    /// The request's keys, and then the pieces of its checkpoint.
    pub(super) blocks: Vec<Block>,
    pub(super) slots: Vec<u32>,
    /// The buffer in which a checkpoint is whole.
    pub(super) buffer: Option<u32>,
}

impl Hold {
    pub(super) fn new(store: &Arc<Store>, blocks: Vec<Block>, clearings: u64) -> Self {
        Self { store: Arc::clone(store), held: Held { blocks, ..Held::default() }, clearings }
    }

    pub(crate) fn blocks(&self) -> &[Block] {
        &self.held.blocks
    }

    /// Whether the store has been cleared since this claim.
    pub(crate) fn is_cleared(&self) -> bool {
        self.store.clearings() != self.clearings
    }

    /// Tells the same after the hold has gone to a job.
    pub(crate) fn watch_clearing(&self) -> Clearing {
        Clearing(Arc::clone(&self.store), self.clearings)
    }

    /// A second claim on the blocks at these positions.
    pub(crate) fn share(&self, positions: impl Iterator<Item = usize>) -> Self {
        let shared = |at: usize| Block { is_loading: false, ..self.held.blocks[at] };
        let blocks: Vec<_> = positions.map(shared).collect();
        self.store.queue(Update::Claim(blocks.iter().map(|block| block.id).collect()));
        Self::new(&self.store, blocks, self.clearings)
    }

    /// Releases every block after the first `blocks`.
    pub(crate) fn keep_first(&mut self, blocks: usize) {
        drop(Self::new(&self.store, self.held.blocks.split_off(blocks), self.clearings));
    }

    /// The slots of the store's host pool in which this hold's buffer has the windows and state.
    pub(crate) fn state_slots(&self, extent: &Extent) -> Option<SlotTable> {
        Some(self.store.checkpoints.as_ref()?.slots(self.held.buffer?, extent))
    }

    /// Indexes the blocks that a peer has written into this hold's first slots. It stops at one
    /// that has been removed, or that another session has begun to store differently.
    pub(crate) fn enter_fetched(
        &mut self,
        keys: &[u32],
    ) -> impl Future<Output = Option<Entered>> + use<> {
        let mut fetched = self.share(keys.iter().map(|&key| key as usize));
        for (&key, block) in keys.iter().zip(&mut fetched.held.blocks) {
            block.is_loading = take(&mut self.held.blocks[key as usize].is_loading);
        }
        fetched.held.slots = self.held.slots.drain(..keys.len()).collect();
        self.store.call(move |store| {
            let (mut state, mut stats) = (store.lock(), StoreStats::default());
            let (blocks, cause) = fetched.held.enter(&mut state.index);
            state.book(&mut stats);
            store.unlock_and_wake(state);
            fetched.keep_first(0);
            Entered { blocks, cause, unused: fetched, stats }
        })
    }

    /// Takes over the slots of `other`.
    pub(crate) fn take_slots(&mut self, mut other: Self) {
        self.held.slots.append(&mut other.held.slots);
    }

    /// Records what a fetch has `moved`, and gives the claims on its first `kept` keys a hold of
    /// their own. With the last key goes the checkpoint.
    pub(crate) fn commit_fetch(
        &mut self,
        kept: u32,
        moved: Traffic,
        stats: &mut StoreStats,
    ) -> Self {
        self.store.book(stats, Path::Fetch, moved);
        let (blocks, kept) = (&mut self.held.blocks, kept as usize);
        let is_whole = blocks.get(kept).is_none_or(|next| matches!(next.part, Part::Piece(_)));
        let blocks = blocks.drain(..if is_whole { blocks.len() } else { kept }).collect();
        Self::new(&self.store, blocks, self.clearings)
    }
}

impl Held {
    /// Gives each block its slot, and keeps the slots that none took. Returns how many of the
    /// blocks are in memory now, and why not all.
    fn enter(&mut self, index: &mut Index) -> (u32, Option<Cause>) {
        let (mut entered, mut unused, mut cause) = (0, Vec::new(), None);
        for (&Block { id, tokens, .. }, &slot) in self.blocks.iter().zip(&self.slots) {
            let entry = index.entry(id);
            let in_memory = entry.home_of(tokens).is_some_and(|home| home.tier < Tier::Disk);
            if entry.hidden {
                cause = Some(Cause::NotFound);
            } else if entry.busy || (!in_memory && entry.is_stored() && entry.tag.tokens != tokens)
            {
                let reason = "another session was storing the next key; fetch again";
                cause = Some(Cause::Refused(reason.into()));
            } else if in_memory {
                unused.push(slot);
            } else {
                index.place(id, tokens, Location { tier: Tier::Host, slot });
                index.end_move(id);
            }
            if cause.is_some() {
                break;
            }
            entered += 1;
        }
        unused.extend(&self.slots[entered..]);
        self.slots = unused;
        (entered as u32, cause)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let held = take(&mut self.held);
        let is_awaited = held.buffer.is_some() || held.blocks.iter().any(|block| block.is_loading);
        self.store.queue(Update::Release(held));
        if is_awaited {
            self.store.wake();
        }
    }
}

/// See [`Hold::watch_clearing`].
pub(crate) struct Clearing(Arc<Store>, u64);

impl Clearing {
    pub(crate) fn has_happened(&self) -> bool {
        self.0.clearings() != self.1
    }
}

/// A change that needs no answer, so it can wait for the next holder of the lock. The queue stays
/// short, since each update follows a claim or a job, which takes the lock.
#[derive(Debug)]
pub(super) enum Update {
    /// Adds a claim to blocks that have one.
    Claim(Vec<Id>),
    Release(Held),
    Book(Path, Traffic),
}

/// What [`Hold::enter_fetched`] did.
pub(crate) struct Entered {
    /// How many of the blocks are in memory now, and why not all.
    pub(crate) blocks: u32,
    pub(crate) cause: Option<Cause>,
    /// The slots that no block took. They must stay held while the fetch has them leased, or
    /// another fetch could be given one and fail to lease it.
    pub(crate) unused: Hold,
    /// The tiers' occupancy.
    pub(crate) stats: StoreStats,
}

/// Keeps the blocks that a fetch committed in memory. Dropping it releases them.
#[derive(Debug)]
#[must_use = "dropping a claim lets its blocks be evicted"]
pub struct Claim(Arc<Mutex<Option<Hold>>>);

impl Claim {
    /// Two handles on one claim: the caller's, and the one that the fetch fills.
    pub(crate) fn pair() -> [Self; 2] {
        let shared = Arc::default();
        [Self(Arc::clone(&shared)), Self(shared)]
    }

    pub(crate) fn fill(self, hold: Hold) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(hold);
    }

    /// Lets the blocks be evicted again. A fetch that is still running goes on, and claims nothing.
    pub fn release(self) {}
}
