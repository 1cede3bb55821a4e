//! Claims on a store's blocks.

use std::mem::take;
use std::sync::{Arc, Mutex, PoisonError};

use sha2::{Digest as _, Sha256};

use super::Store;
use super::index::{Digest, Location};
use crate::Tier;
use crate::formatter::BlockTable;
use crate::ledger::{Path, StoreStats, Traffic};

/// One key of a request, as a store knows it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Block {
    /// Its place among the request's keys.
    pub(crate) key: u32,
    pub(super) digest: Digest,
    /// How many of its tokens must be valid.
    pub(super) tokens: u32,
}

impl Block {
    pub(crate) fn all_of(table: &BlockTable) -> Vec<Self> {
        let extent = table.extent(table.key_tokens);
        let block = |(key, bytes)| Self {
            key,
            digest: digest(bytes),
            tokens: (extent.tokens_of_key(key).end - 1) % table.key_tokens + 1,
        };
        (0..).zip(table.keys.iter()).map(block).collect()
    }
}

pub(super) fn digest(key: &[u8]) -> Digest {
    Sha256::digest(key).into()
}

/// Keeps keys claimed, and reserves host slots that belong to no block, until it is dropped.
/// The engine's loop may use and drop it, since that never waits for the store's lock.
#[derive(Debug)]
pub(crate) struct Hold {
    pub(super) store: Arc<Store>,
    pub(super) blocks: Vec<Block>,
    pub(super) slots: Vec<u32>,
}

impl Hold {
    /// Releases every key after the first `keys`.
    pub(crate) fn keep_first(&mut self, keys: usize) {
        let blocks = self.blocks.split_off(keys);
        drop(Self { store: Arc::clone(&self.store), blocks, slots: Vec::new() });
    }

    /// Indexes the blocks that a peer has written into this hold's first slots. It stops at one
    /// that another session has begun to store differently.
    pub(crate) fn enter_fetched(
        &mut self,
        keys: &[u32],
    ) -> impl Future<Output = Option<Entered>> + use<> {
        let blocks: Vec<_> = keys.iter().map(|&key| self.blocks[key as usize]).collect();
        let slots: Vec<_> = self.slots.drain(..blocks.len()).collect();
        self.store.call(move |store| {
            let (mut state, mut entered, mut unused) = (store.lock(), 0, Vec::new());
            for (&Block { digest, tokens, .. }, &slot) in blocks.iter().zip(&slots) {
                let entry = state.index.entry(&digest);
                match entry.home_of(tokens).map(|home| home.tier) {
                    _ if entry.busy => break,
                    Some(Tier::Device | Tier::Host) => unused.push(slot),
                    _ if entry.copies().next().is_some() && entry.tokens != tokens => break,
                    _ => state.index.place(&digest, tokens, Location { tier: Tier::Host, slot }),
                }
                entered += 1;
            }
            unused.extend(&slots[entered..]);
            let mut stats = StoreStats::default();
            state.book(&mut stats);
            let unused = Self { store: Arc::clone(store), blocks: Vec::new(), slots: unused };
            Entered { blocks: entered as u32, unused, stats }
        })
    }

    /// Takes over the slots of `other`.
    pub(crate) fn take_slots(&mut self, mut other: Self) {
        self.slots.append(&mut other.slots);
    }

    /// Records what a fetch has `moved`, and gives the claims on its first `kept` keys a hold of
    /// their own.
    pub(crate) fn commit_fetch(
        &mut self,
        kept: u32,
        moved: Traffic,
        stats: &mut StoreStats,
    ) -> Self {
        self.store.book(stats, Path::Fetch, moved);
        let blocks = self.blocks.drain(..kept as usize).collect();
        Self { store: Arc::clone(&self.store), blocks, slots: Vec::new() }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.store.queue(Update::Release(take(&mut self.blocks), take(&mut self.slots)));
    }
}

/// A change that needs no answer and lets no waiting job go on, so it can wait for the next holder
/// of the lock. The queue stays short, since each update follows a claim, which takes the lock.
#[derive(Debug)]
pub(super) enum Update {
    /// Releases a hold's claims and host slots.
    Release(Vec<Block>, Vec<u32>),
    Book(Path, Traffic),
}

/// What [`Hold::enter_fetched`] did.
pub(crate) struct Entered {
    /// How many of the blocks are in memory now.
    pub(crate) blocks: u32,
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
