//! The numbered changes to what a store holds.

use std::collections::VecDeque;

use super::{Digest, Key, Kind, Tag, digest};
use crate::{Tier, limits};

/// One change to what a store holds.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreEvent {
    /// Counts the engine's events from 1. A snapshot's all have that of the last that it includes.
    pub sequence: u64,
    /// What happened.
    pub change: StoreChange,
}

/// What has happened in a store. A block that moves is stored in one tier before it is removed
/// from the other.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreChange {
    /// A tier has the block or the checkpoint.
    Stored(TierEntry),
    /// A tier no longer has it. Another may.
    Removed(TierEntry),
    /// No tier has anything.
    Cleared,
}

/// A block, or the checkpoint at its end, in one tier.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TierEntry {
    tier: Tier,
    digest: Digest,
    key: Key,
    parent: Key,
    tokens: u32,
    kind: Kind,
}

impl TierEntry {
    pub(super) fn new(tier: Tier, tag: &Tag, parent: Option<&Tag>) -> Self {
        let (key, kind) = (tag.label.key.clone(), tag.label.kind);
        let parent = parent.map(|it| it.label.key.clone()).unwrap_or_default();
        Self { tier, digest: tag.digest, key, parent, tokens: tag.tokens, kind }
    }

    /// The tier.
    pub fn tier(&self) -> Tier {
        self.tier
    }

    /// The block's key. A disk tier of format 1 kept only digests, so its blocks have none until a
    /// request names them. They are then announced again.
    pub fn key(&self) -> Option<&[u8]> {
        (!self.key.is_empty()).then_some(&self.key)
    }

    /// The SHA-256 of the block's key.
    pub fn digest(&self) -> [u8; 32] {
        if self.kind == Kind::Block { self.digest } else { digest(&self.key) }
    }

    /// The key of the block before this one, if the store has that. A checkpoint has none.
    pub fn parent(&self) -> Option<&[u8]> {
        (!self.parent.is_empty()).then_some(&self.parent)
    }

    /// How many of the block's tokens are valid.
    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    /// For a checkpoint, the length of the prompt whose windows and state it holds.
    pub fn checkpoint(&self) -> Option<u32> {
        if let Kind::Checkpoint(end) = self.kind { Some(end) } else { None }
    }
}

/// Keeps the latest events, but only while there is a reader.
#[derive(Debug, Default)]
pub(in crate::store) struct EventLog {
    latest: VecDeque<StoreEvent>,
    sequence: u64,
    readers: usize,
}

impl EventLog {
    pub(super) fn has_readers(&self) -> bool {
        self.readers > 0
    }

    pub(super) fn push(&mut self, change: Option<StoreChange>) {
        self.sequence += 1;
        if let Some(change) = change.filter(|_| self.has_readers()) {
            if self.latest.len() == limits::STORE_EVENTS {
                self.latest.pop_front();
            }
            self.latest.push_back(StoreEvent { sequence: self.sequence, change });
        }
    }

    pub(in crate::store) fn add_reader(&mut self) {
        self.readers += 1;
    }

    pub(in crate::store) fn remove_reader(&mut self) {
        self.readers -= 1;
        if self.readers == 0 {
            self.latest = VecDeque::new();
        }
    }

    pub(in crate::store) fn sequence(&self) -> u64 {
        self.sequence
    }

    /// The events after the one numbered `seen`, unless some of those have been dropped.
    pub(in crate::store) fn after(&self, seen: u64) -> Option<Vec<StoreEvent>> {
        let first = self.latest.len().checked_sub((self.sequence - seen) as usize)?;
        Some(self.latest.range(first..).cloned().collect())
    }
}
