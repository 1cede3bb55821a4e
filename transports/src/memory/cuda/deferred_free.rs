//! Frees GPU resources away from the engine's loop, since freeing waits for the whole device.

use std::thread;

use crate::background;

/// A value that an engine's thread drops on a new thread. A shared queue would be blocked
/// permanently by a stalled device.
pub(super) struct DeferredFree<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DeferredFree<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send + 'static> Drop for DeferredFree<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take().filter(|_| background::is_an_engines_thread()) {
            // Without a thread the closure, and so the value, is dropped here.
            let _ = thread::Builder::new().name("kvferry-free".into()).spawn(move || drop(value));
        }
    }
}
