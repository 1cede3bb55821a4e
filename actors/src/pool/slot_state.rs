//! A reader-writer lock on one slot, which never waits: a conflict is an error.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::SlotUse;
use crate::sync::atomic::AtomicU32;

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

/// Who is using a slot. It starts free.
#[derive(Default)]
pub(super) struct SlotState(AtomicU32);

impl SlotState {
    pub(super) fn enter(&self, access: Access) -> Result<(), SlotUse> {
        let entered = self.0.fetch_update(AcqRel, Acquire, |now| match access {
            Access::Read => (now < MAX_READERS).then_some(now + 1),
            Access::Write => (now == 0).then_some(WRITTEN),
            Access::WriteUnderPin => (now == 1).then_some(WRITTEN | 1),
            Access::Deliver => (now == 0).then_some(DELIVERED),
        });
        entered.map(drop).map_err(use_of)
    }

    /// Whether a slot that shares this one's memory may be used. Call it after entering that slot.
    pub(super) fn admits_alias(&self, access: Access) -> Result<(), SlotUse> {
        // A plain load could miss a thread that is entering here at the same time.
        match self.0.fetch_add(0, AcqRel) {
            0 => Ok(()),
            ..=MAX_READERS if access == Access::Read => Ok(()),
            now => Err(use_of(now)),
        }
    }

    /// Only the delivery that has the slot may call this. It must still `leave`.
    pub(super) fn quarantine(&self) {
        self.0.store(QUARANTINED, Relaxed);
    }

    pub(super) fn leave(&self, access: Access) {
        match access {
            Access::Read => self.0.fetch_sub(1, Release),
            Access::Write | Access::WriteUnderPin => self.0.fetch_sub(WRITTEN, Release),
            Access::Deliver => self.0.swap(0, Release),
        };
    }
}

fn use_of(state: u32) -> SlotUse {
    match state {
        WRITTEN.. => SlotUse::Written,
        DELIVERED.. => SlotUse::Delivered,
        QUARANTINED.. => SlotUse::Quarantined,
        _ => SlotUse::Read,
    }
}
