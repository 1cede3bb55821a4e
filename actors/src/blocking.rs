//! Marks the threads that must not wait for a store's lock.

use std::cell::Cell;

thread_local! {
    static MAY_BLOCK: Cell<bool> = const { Cell::new(true) };
}

/// A guard that allows or forbids this thread to wait for a store's lock, until it is dropped.
#[must_use]
pub(crate) struct Blocking {
    was_allowed: bool,
}

impl Blocking {
    pub(crate) fn forbid() -> Self {
        Self { was_allowed: MAY_BLOCK.replace(false) }
    }

    pub(crate) fn allow() -> Self {
        Self { was_allowed: MAY_BLOCK.replace(true) }
    }

    pub(crate) fn is_allowed() -> bool {
        MAY_BLOCK.get()
    }
}

impl Drop for Blocking {
    fn drop(&mut self) {
        MAY_BLOCK.set(self.was_allowed);
    }
}
