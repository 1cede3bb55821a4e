//! Lets other threads at one leg's slots, until the leg stops.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use crate::memory::Region;

/// The one way in which a worker thread reaches a pool.
#[derive(Debug, Default)]
pub struct Gate {
    state: Mutex<State>,
    closed: Notify,
    emptied: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// It is `None` once the gate has closed.
    region: Option<Arc<Region>>,
    inside: usize,
}

impl Gate {
    /// An open gate.
    pub fn new(region: Arc<Region>) -> Arc<Self> {
        let state = Mutex::new(State { region: Some(region), inside: 0 });
        Arc::new(Self { state, ..Self::default() })
    }

    /// Lets no thread in any more. Returns whether none is inside.
    pub fn close(&self) -> bool {
        let mut state = self.lock();
        let (region, is_empty) = (state.region.take(), state.inside == 0);
        drop((state, region));
        self.closed.notify_waiters();
        is_empty
    }

    /// Closes a source's gate, and waits until no thread is inside. A thread is in there only to copy
    /// or sum one share, and never waits there (S4).
    pub fn close_now(&self) {
        while !self.close() {
            std::thread::yield_now();
        }
    }

    /// Closes the gate, and resolves once no thread is inside.
    pub async fn emptied(self: Arc<Self>) {
        while !self.close() {
            self.emptied.notified().await;
        }
    }

    /// Calls `work`, unless the gate has closed.
    pub(super) fn enter<T>(&self, work: impl FnOnce(&Region) -> T) -> Option<T> {
        self.hold().map(|inside| work(&inside.region))
    }

    /// Stays inside until the result is dropped, unless the gate has closed.
    pub(super) fn hold(&self) -> Option<Inside<'_>> {
        let mut state = self.lock();
        let region = Arc::clone(state.region.as_ref()?);
        state.inside += 1;
        Some(Inside { region, _leave: Leave(self) })
    }

    /// The region of an open gate, if it is on a GPU.
    ///
    /// A kernel that only reads it need not be inside, so a stalled GPU does not hold up a source.
    /// A source confirms nothing that was read after it closed the gate (S4).
    pub(super) fn device_region(&self) -> Option<Arc<Region>> {
        self.lock().region.as_ref().filter(|region| region.device().is_some()).cloned()
    }

    /// Resolves once the gate has closed.
    pub(super) async fn closed(&self) {
        let closed = self.closed.notified();
        if self.is_open() {
            closed.await;
        }
    }

    /// Whether threads are still let in.
    pub(super) fn is_open(&self) -> bool {
        self.lock().region.is_some()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Inside<'a> {
    /// It is dropped first, so that this thread is never the one that frees a pool.
    pub(super) region: Arc<Region>,
    _leave: Leave<'a>,
}

struct Leave<'a>(&'a Gate);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.inside -= 1;
        let is_awaited = state.inside == 0 && state.region.is_none();
        drop(state);
        if is_awaited {
            self.0.emptied.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;
    use crate::memory::RegionPermit;

    #[tokio::test]
    async fn a_closed_gate_waits_for_those_inside_and_admits_no_other() {
        // SAFETY: nothing is copied to or from the region (M3).
        let region = Arc::new(Region::private(1, unsafe { RegionPermit::new() }).unwrap());
        let gate = Gate::new(Arc::clone(&region));
        let ((entered, has_entered), (release, released)) = (mpsc::channel(), mpsc::channel());
        let inside = Arc::clone(&gate);
        thread::spawn(move || inside.enter(|_| (entered.send(()), released.recv())));
        has_entered.recv().unwrap();
        assert!(!gate.close() && gate.enter(|_| ()).is_none());
        release.send(()).unwrap();
        Arc::clone(&gate).emptied().await;
        assert!(gate.close() && Arc::strong_count(&region) == 1);
    }
}
