//! The flag that keeps the engine's loop from sleeping while there is work.

use std::cell::Cell;

use tokio::sync::Notify;

/// Tells the engine thread's loop that something happened outside its own polling.
#[derive(Debug, Default)]
pub struct Activity {
    pub(crate) noted: Cell<bool>,
    pub(crate) sleeping: Cell<bool>,
    pub(crate) wake: Notify,
}

impl Activity {
    /// Keeps the loop awake, or wakes it.
    pub fn note(&self) {
        self.noted.set(true);
        if self.sleeping.take() {
            self.wake.notify_one();
        }
    }
}
