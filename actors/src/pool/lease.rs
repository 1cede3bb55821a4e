//! Reader-writer locks on slots, which never wait: a conflict is an error.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::PoolCore;
use crate::formatter::{Retention, SlotTable};
use crate::{Error, SlotUse};

// A slot's state is a count of readers, under these flags.
const WRITTEN: u32 = 1 << 31;
const DELIVERED: u32 = 1 << 30;
const QUARANTINED: u32 = 1 << 29;
const MAX_READERS: u32 = QUARANTINED - 1;

/// What a lease is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// A pin or a read guard. Any number may share a slot.
    Read,
    /// A write guard.
    Write,
    /// A write guard on a slot that has exactly one pin, which the caller must hold.
    WriteUnderPin,
    /// A delivery.
    Deliver,
}

pub(super) struct SlotStates(Vec<Box<[AtomicU32]>>);

impl SlotStates {
    pub(super) fn new(counts: impl Iterator<Item = u32>) -> Self {
        Self(counts.map(|slots| (0..slots).map(|_| AtomicU32::new(0)).collect()).collect())
    }
}

/// Slots held until this is dropped.
#[derive(Debug)]
pub struct Lease {
    pool: Arc<PoolCore>,
    slots: SlotTable,
    access: Access,
}

impl Lease {
    pub(super) fn take(
        pool: &Arc<PoolCore>,
        slots: SlotTable,
        access: Access,
    ) -> Result<Self, Error> {
        let mut lease = Self { pool: Arc::clone(pool), slots, access };
        for index in 0..lease.slots.len() {
            let states = &pool.states.0[index];
            let component = || pool.model.components()[index].name().to_owned();
            let take = |slot: u32| {
                let Some(state) = states.get(slot as usize) else {
                    let slots = states.len() as u32;
                    return Err(Error::SlotOutOfRange { component: component(), slot, slots });
                };
                let busy = |used| Error::SlotBusy { component: component(), slot, used };
                access.enter(state).map_err(busy)
            };
            let list = lease.slots[index].get_or_insert_default();
            let refusal =
                list.iter().enumerate().find_map(|(at, &slot)| Some((at, take(slot).err()?)));
            if let Some((taken, error)) = refusal {
                list.truncate(taken);
                lease.slots.truncate(index + 1);
                return Err(error);
            }
        }
        Ok(lease)
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.iter().flatten().map(Vec::len).sum()
    }

    /// The pool that the slots belong to.
    pub fn pool(&self) -> &Arc<PoolCore> {
        &self.pool
    }

    /// Gives back the first `blocks` paged slots of a delivery, and quarantines the others.
    pub(crate) fn quarantine_after(&mut self, blocks: usize) {
        for (index, list) in self.slots.iter_mut().enumerate() {
            let paged = self.pool.model.components()[index].retention() == Retention::Paged;
            let (list, states) = (list.get_or_insert_default(), &self.pool.states.0[index]);
            let returned = if paged { blocks.min(list.len()) } else { 0 };
            list.drain(..returned).for_each(|slot| self.access.leave(&states[slot as usize]));
            list.iter().for_each(|&slot| states[slot as usize].store(QUARANTINED, Relaxed));
        }
    }

    /// The slots held, by the name of their component.
    pub(crate) fn named_slots(&self) -> Vec<(String, Vec<u32>)> {
        let named = self.pool.model.components().iter().zip(&self.slots);
        named.map(|(c, slots)| (c.name().to_owned(), slots.clone().unwrap_or_default())).collect()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        for (states, slots) in self.pool.states.0.iter().zip(&self.slots) {
            slots.iter().flatten().for_each(|&slot| self.access.leave(&states[slot as usize]));
        }
    }
}

impl Access {
    fn enter(self, state: &AtomicU32) -> Result<(), SlotUse> {
        let entered = state.fetch_update(AcqRel, Acquire, |now| match self {
            Self::Read => (now < MAX_READERS).then_some(now + 1),
            Self::Write => (now == 0).then_some(WRITTEN),
            Self::WriteUnderPin => (now == 1).then_some(WRITTEN | 1),
            Self::Deliver => (now == 0).then_some(DELIVERED),
        });
        entered.map(drop).map_err(|now| match now {
            WRITTEN.. => SlotUse::Written,
            DELIVERED.. => SlotUse::Delivered,
            QUARANTINED.. => SlotUse::Quarantined,
            _ => SlotUse::Read,
        })
    }

    fn leave(self, state: &AtomicU32) {
        match self {
            Self::Read => state.fetch_sub(1, Release),
            Self::Write | Self::WriteUnderPin => state.fetch_sub(WRITTEN, Release),
            Self::Deliver => state.swap(0, Release),
        };
    }
}
