//! Many transfers, whose outcomes are taken in batches: by polling, blocking, awaiting or `epoll`.

use std::collections::HashMap;
use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use kvferry_actors::engine::{Driver, wake_task};
use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Outcome, Transfer};

/// Transfers with a tag each, for a scheduler that takes those that have ended in batches.
///
/// A scheduler can [`poll`](Self::poll) the set once a step, block in [`wait`](Self::wait), await
/// [`wait_async`](Self::wait_async), or watch its [`descriptor`](Self::descriptor). None of these
/// costs anything for transfers that are still running. Dropping the set cancels those.
#[derive(Debug)]
pub struct TransferSet<T> {
    running: HashMap<u64, (T, Transfer)>,
    next_key: u64,
    /// The engine of the latest transfer, whose work a thread that waits here may do.
    engine: Option<Arc<Driver>>,
    ended: Arc<EndedQueue>,
    descriptor: OnceLock<Descriptor>,
}

impl<T> Default for TransferSet<T> {
    fn default() -> Self {
        let (running, ended, descriptor) = Default::default();
        Self { running, next_key: 0, engine: None, ended, descriptor }
    }
}

impl<T> TransferSet<T> {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a transfer. `tag` comes back with its outcome.
    pub fn insert(&mut self, tag: T, transfer: Transfer) {
        self.next_key += 1;
        let waker = TransferWaker { ended: Arc::clone(&self.ended), key: self.next_key };
        transfer.submitted().completion.outcome.wake_when_set(Arc::new(waker).into());
        let engine = &transfer.submitted().engine;
        if self.engine.as_ref().is_none_or(|known| !Arc::ptr_eq(known, engine)) {
            self.engine = Some(Arc::clone(engine));
        }
        self.running.insert(self.next_key, (tag, transfer));
    }

    /// Removes and returns the transfers that have ended, in the order in which they did.
    pub fn poll(&mut self) -> Vec<(T, Outcome)> {
        let ended = self.ended.take().into_iter().filter_map(|key| self.running.remove(&key));
        ended.filter_map(|(tag, mut transfer)| Some((tag, transfer.take()?))).collect()
    }

    /// As [`poll`](Self::poll), but first blocks until one has ended or `timeout` passes. An empty
    /// set returns at once.
    pub fn wait(&mut self, timeout: Duration) -> Vec<(T, Outcome)> {
        if let Some(engine) = self.engine.as_ref().filter(|_| !self.is_empty()) {
            let timeout = engine.help(timeout, || !self.ended.lock().keys.is_empty());
            let is_empty = |state: &mut State| state.keys.is_empty();
            drop(self.ended.not_empty.wait_timeout_while(self.ended.lock(), timeout, is_empty));
        }
        self.poll()
    }

    /// As [`poll`](Self::poll), but first waits until a transfer has ended. It works on any async
    /// runtime. An empty set resolves at once, with no outcomes.
    ///
    /// # Cancellation
    /// Dropping the future loses no outcome and cancels no transfer, so it can be used in `select!`
    /// or under a timeout.
    pub async fn wait_async(&mut self) -> Vec<(T, Outcome)> {
        if !self.is_empty() {
            let ended = &self.ended;
            poll_fn(|context| ended.poll_not_empty(context)).await;
        }
        self.poll()
    }

    /// A descriptor for `epoll`, `poll` or `select`. It is readable exactly while
    /// [`poll`](Self::poll) would return an outcome, even one from before this call.
    ///
    /// Taking the outcomes resets it, so do not read or write it. Level-triggered and
    /// edge-triggered use both work. The first call creates the descriptor, later calls return the
    /// same one, and dropping the set closes it.
    ///
    /// # Errors
    /// [`Error::System`] if the descriptor cannot be created. The set still works, and a later call
    /// tries again.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>, Error> {
        let descriptor = match self.descriptor.get() {
            Some(descriptor) => descriptor,
            None => {
                let created = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                    .map_err(|error| Error::System(error.into()))?;
                self.descriptor.get_or_init(|| Descriptor::attach(created, &self.ended))
            }
        };
        Ok(descriptor.eventfd.as_fd())
    }

    /// Cancels the transfers whose tags `unwanted` picks. Their outcomes still come.
    pub fn cancel(&self, mut unwanted: impl FnMut(&T) -> bool) {
        let picked = self.running.values().filter(|(tag, _)| unwanted(tag));
        picked.for_each(|(_, transfer)| transfer.cancel());
    }

    /// Transfers whose outcomes have not been returned yet.
    pub fn len(&self) -> usize {
        self.running.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }
}

/// The keys of the transfers that have ended. The engine's loop adds them, and the set takes them.
#[derive(Debug, Default)]
struct EndedQueue {
    state: Mutex<State>,
    not_empty: Condvar,
}

#[derive(Debug, Default)]
struct State {
    keys: Vec<u64>,
    /// The task that last polled `wait_async`.
    task: Option<Waker>,
    /// Readable exactly while `keys` is not empty, since both change under one lock.
    eventfd: Option<Arc<OwnedFd>>,
}

impl EndedQueue {
    fn push(&self, key: u64) {
        let mut state = self.lock();
        state.keys.push(key);
        if state.keys.len() > 1 {
            return;
        }
        if let Some(eventfd) = &state.eventfd {
            set_readable(eventfd);
        }
        let task = state.task.take();
        // A waker is the caller's code, so it runs outside the lock.
        drop(state);
        self.not_empty.notify_one();
        task.into_iter().for_each(wake_task);
    }

    fn take(&self) -> Vec<u64> {
        let mut state = self.lock();
        if let Some(eventfd) = state.eventfd.as_ref().filter(|_| !state.keys.is_empty()) {
            // Reading resets the counter. It fails only if the caller has already read it.
            let _ = rustix::io::read(eventfd, &mut [0; 8]);
        }
        std::mem::take(&mut state.keys)
    }

    fn poll_not_empty(&self, context: &Context<'_>) -> Poll<()> {
        let task = context.waker().clone();
        let mut state = self.lock();
        if !state.keys.is_empty() {
            return Poll::Ready(());
        }
        let previous = state.task.replace(task);
        drop((state, previous));
        Poll::Pending
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The waker of one transfer. It adds the transfer's key to the queue.
struct TransferWaker {
    ended: Arc<EndedQueue>,
    key: u64,
}

impl Wake for TransferWaker {
    fn wake(self: Arc<Self>) {
        self.ended.push(self.key);
    }
}

/// A set's eventfd. Dropping this closes it, even though running transfers keep the queue alive.
#[derive(Debug)]
struct Descriptor {
    eventfd: Arc<OwnedFd>,
    ended: Arc<EndedQueue>,
}

impl Descriptor {
    fn attach(eventfd: OwnedFd, ended: &Arc<EndedQueue>) -> Self {
        let (eventfd, mut state) = (Arc::new(eventfd), ended.lock());
        if !state.keys.is_empty() {
            set_readable(&eventfd);
        }
        state.eventfd = Some(Arc::clone(&eventfd));
        Self { eventfd, ended: Arc::clone(ended) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.ended.lock().eventfd = None;
    }
}

fn set_readable(eventfd: &OwnedFd) {
    // The write fails only if the counter is full, and then the descriptor is readable already.
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}
