//! The flag that keeps the engine's loop from sleeping while there is work.

use std::cell::Cell;

/// Tells the engine's loop that something happened outside its own polling.
#[derive(Debug, Default)]
pub struct Activity {
    pub(crate) noted: Cell<bool>,
    carried_data: Cell<bool>,
}

impl Activity {
    /// Keeps the loop awake.
    pub fn note(&self) {
        self.noted.set(true);
    }

    /// Says that the loop itself is handling a transfer's bytes, so that more will follow soon.
    pub fn note_data(&self) {
        self.carried_data.set(true);
    }

    /// Whether [`note_data`](Self::note_data) has been called since this last was.
    pub fn take_data(&self) -> bool {
        self.carried_data.take()
    }
}

/// Makes tokio forget that a descriptor was ready, so that only a later event wakes the loop.
pub(crate) fn would_block() -> std::io::Result<()> {
    Err(std::io::ErrorKind::WouldBlock.into())
}
