//! Claims on a store's blocks.

use std::sync::{Arc, Mutex, PoisonError};

use sha2::{Digest as _, Sha256};

use super::Store;
use super::index::{Digest, Spot};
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

/// Claimed keys, and host slots that are in no block's name, until this is dropped.
/// Dropping it takes the store's lock.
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

    /// Enters the blocks that a peer has written into this hold's first slots. Returns how many
    /// are in memory now: it stops at one that another session has begun to store differently.
    pub(crate) fn enter_fetched(&mut self, fetched: &[u32]) -> usize {
        let mut state = self.store.lock();
        let mut enter = |(&key, &slot): (&u32, &u32)| {
            let (Block { digest, tokens, .. }, spot) =
                (self.blocks[key as usize], Spot { tier: Tier::Host, slot });
            let entry = state.index.entry(&digest);
            match entry.home_of(tokens).map(|home| home.tier) {
                _ if entry.busy => return false,
                Some(Tier::Device | Tier::Host) => state.index.free(spot),
                _ if entry.copies().next().is_some() && entry.tokens != tokens => return false,
                _ => state.index.place(&digest, tokens, spot),
            }
            true
        };
        let entered = fetched.iter().zip(&self.slots).take_while(|&pair| enter(pair)).count();
        self.slots.drain(..entered);
        entered
    }

    /// Books what a fetch has `moved`, and gives the claims on its first `kept` keys a hold of
    /// their own.
    pub(crate) fn commit_fetch(&mut self, kept: u32, moved: Traffic) -> (Self, StoreStats) {
        let mut state = self.store.lock();
        let mut stats = StoreStats::default();
        stats.record(Path::Fetch, moved);
        state.book(&mut stats);
        let blocks = self.blocks.drain(..kept as usize).collect();
        (Self { store: Arc::clone(&self.store), blocks, slots: Vec::new() }, stats)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.store.lock();
        self.blocks.iter().for_each(|block| state.index.release(&block.digest));
        self.slots.iter().for_each(|&slot| state.free_host_slot(slot));
    }
}

/// Keeps the blocks that a fetch committed in memory. Dropping it releases them.
#[derive(Debug)]
#[must_use = "dropping a claim lets its blocks be evicted"]
pub struct Claim(Arc<Mutex<Option<Hold>>>);

impl Claim {
    /// The caller's half, and the fetch's.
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
