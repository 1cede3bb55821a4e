//! A slot's state orders every access to its bytes. loom fails a model in which two of them race.

use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;

use crate::slot_state::Access::{self, Deliver, Read, Write, WriteUnderPin};
use crate::slot_state::SlotState;

#[derive(Default)]
struct Slot {
    state: SlotState,
    bytes: Cell<u32>,
}

impl Slot {
    /// Reads or writes the bytes, unless the slot is busy. Returns what they were.
    fn try_use(&self, access: Access) -> Option<u32> {
        self.state.enter(access).ok()?;
        let found = self.bytes.get();
        if access != Read {
            self.bytes.set(found + 1);
        }
        self.state.leave(access);
        Some(found)
    }

    fn spawn(self: &Arc<Self>, access: Access) -> thread::JoinHandle<Option<u32>> {
        let slot = Arc::clone(self);
        thread::spawn(move || slot.try_use(access))
    }
}

#[test]
fn no_two_uses_race_and_the_slot_ends_free() {
    let all = [Read, Write, Deliver];
    for [first, second] in all.into_iter().flat_map(|first| all.map(|second| [first, second])) {
        loom::model(move || {
            let slot = Arc::<Slot>::default();
            let other = slot.spawn(first);
            let used = [slot.try_use(second), other.join().unwrap()].map(|it| it.is_some());
            assert_ne!(used, [false; 2]);
            assert!(used == [true; 2] || [first, second] != [Read; 2], "readers share a slot");
            assert!(slot.try_use(Write).is_some());
        });
    }
}

#[test]
fn a_write_under_a_pin_excludes_other_readers_and_keeps_the_pin() {
    loom::model(|| {
        let slot = Arc::<Slot>::default();
        slot.state.enter(Read).unwrap();
        let reader = slot.spawn(Read);
        slot.try_use(WriteUnderPin);
        reader.join().unwrap();
        assert_eq!(slot.try_use(Write), None);
        slot.state.leave(Read);
        assert!(slot.try_use(Write).is_some());
    });
}

/// S3.
#[test]
fn nobody_enters_a_quarantined_slot_before_its_late_write() {
    for access in [Read, Write, WriteUnderPin, Deliver] {
        loom::model(move || {
            let slot = Arc::<Slot>::default();
            slot.state.enter(Deliver).unwrap();
            let other = slot.spawn(access);
            slot.state.quarantine();
            thread::yield_now();
            slot.bytes.set(7);
            slot.state.leave(Deliver);
            assert!(matches!(other.join().unwrap(), None | Some(7)));
        });
    }
}

#[test]
fn no_two_uses_of_slots_that_share_their_bytes_race() {
    for accesses in [[Read, Deliver], [Write, Deliver], [Read, Write]] {
        loom::model(move || {
            let shared = Arc::<(Slot, SlotState)>::default();
            let try_use = move |(slot, alias): &(Slot, SlotState), side: usize| {
                let states = [&slot.state, alias];
                let (own, other, access) = (states[side], states[1 - side], accesses[side]);
                own.enter(access).unwrap();
                match other.admits_alias(access) {
                    Ok(()) if access == Read => _ = slot.bytes.get(),
                    Ok(()) => slot.bytes.set(1),
                    Err(_) => {}
                }
                own.leave(access);
            };
            let theirs = Arc::clone(&shared);
            let other = thread::spawn(move || try_use(&theirs, 1));
            try_use(&shared, 0);
            other.join().unwrap();
        });
    }
}
