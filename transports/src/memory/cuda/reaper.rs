//! Frees GPU resources away from the engine thread, since freeing waits for the whole device.

use std::cell::Cell;
use std::thread;

thread_local! {
    static SPARED: Cell<bool> = const { Cell::new(false) };
}

/// From now on, GPU memory that is dropped on this thread is freed on another.
pub fn spare_this_thread() {
    SPARED.set(true);
}

pub(super) struct Reaped<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Reaped<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send + 'static> Drop for Reaped<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take().filter(|_| SPARED.get()) {
            // Without a thread the closure, and so the value, is dropped here.
            let _ = thread::Builder::new().name("kvferry-free".into()).spawn(move || drop(value));
        }
    }
}
