//! A promise wakes everyone who waits for it, however the waits and the `set` interleave.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use loom::thread;

use crate::promise::{Promise, Wakeups};

/// The ways in which a thread sets a promise: at once, and in a pass of the engine's loop.
const SETTERS: [fn(&Arc<Promise<u32>>); 2] = [
    |promise| promise.set(7),
    |promise| {
        let (wakeups, mut of_callers) = (Wakeups::gather(), Vec::new());
        promise.set(7);
        wakeups.finish(&mut of_callers);
        of_callers.into_iter().for_each(Waker::wake);
    },
];

/// Counts its wake-ups, and checks that each finds the value.
struct Counter(Arc<Promise<u32>>, AtomicUsize);

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        self.1.fetch_add(if self.0.is_set() { 1 } else { 100 }, Relaxed);
    }
}

fn spawn<T: 'static>(
    promise: &Arc<Promise<u32>>,
    body: fn(&Arc<Promise<u32>>) -> T,
) -> thread::JoinHandle<T> {
    let promise = Arc::clone(promise);
    thread::spawn(move || body(&promise))
}

#[test]
fn every_blocked_thread_is_woken() {
    for set in SETTERS {
        loom::model(move || {
            let promise = Arc::default();
            let waiters = [(); 2].map(|()| spawn(&promise, |promise| promise.wait(None)));
            set(&promise);
            assert!(waiters.into_iter().all(|waiter| waiter.join().unwrap()));
            assert_eq!(promise.take(), Some(7));
        });
    }
}

#[test]
fn a_waker_is_woken_once_and_finds_the_value() {
    for set in SETTERS {
        loom::model(move || {
            let promise = Arc::default();
            let counter = Arc::new(Counter(Arc::clone(&promise), AtomicUsize::new(0)));
            let setter = spawn(&promise, set);
            promise.wake_when_set(Waker::from(Arc::clone(&counter)));
            setter.join().unwrap();
            assert_eq!(counter.1.load(Relaxed), 1);
        });
    }
}
