//! Threads that make the calls which the engine's thread must not wait for.
//!
//! Each kind of work has a queue and a thread of its own, started on first use, so that a call
//! which hangs holds up only its own kind. On any other thread, the work is done in place.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

/// How long an engine that stops waits for its queues, which may be running the caller's code.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// Log events past this many are dropped, since a blocked subscriber must not cost memory (S8).
const MAX_QUEUED_EVENTS: usize = 1024;

type Job = Box<dyn FnOnce() + Send>;

/// A kind of work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    /// Creating and destroying UCX workers, which opens devices and takes UCX's locks.
    Connect,
    /// Mapping a peer's memory, which may wait for that process or for a GPU.
    Map,
    /// Freeing memory, which takes long for a large pool and runs its owner's code.
    Free,
    /// Calling the `tracing` subscriber, which may write to a disk or a full pipe.
    Log,
}

struct Queue {
    jobs: mpsc::Sender<Job>,
    len: Arc<AtomicUsize>,
}

thread_local! {
    static QUEUES: RefCell<Option<[Option<Queue>; 4]>> = const { RefCell::new(None) };
    static SERVES_A_QUEUE: Cell<bool> = const { Cell::new(false) };
}

/// Makes the current thread an engine's. Dropping it waits for the queued work.
#[derive(Debug)]
pub struct EngineThread(());

impl EngineThread {
    /// From now on, this thread's slow calls go to the queues.
    pub fn enter() -> Self {
        QUEUES.set(Some(Default::default()));
        Self(())
    }
}

impl Drop for EngineThread {
    /// The process may exit next, and UCX's destructors must not run beside a call into it.
    fn drop(&mut self) {
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        for queue in QUEUES.take().into_iter().flatten().flatten() {
            let (done, emptied) = mpsc::channel::<()>();
            queue.push(Box::new(|| drop(done)));
            let _ = emptied.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

/// Whether this is an engine's thread, or one that serves its queues.
pub fn is_an_engines_thread() -> bool {
    let has_queues = QUEUES.try_with(|queues| queues.borrow().is_some());
    has_queues.unwrap_or(false) || serves_a_queue()
}

/// Whether this thread serves a queue, for which its engine waits as it stops.
pub fn serves_a_queue() -> bool {
    SERVES_A_QUEUE.get()
}

/// Queues `job`. It runs in place off an engine's thread, and if the system has no thread to give.
pub fn defer(work: Work, job: impl FnOnce() + Send + 'static) {
    let mut job = Some(job);
    let mut dropped = None;
    let _ = QUEUES.try_with(|queues| {
        let mut queues = queues.borrow_mut();
        let slot = &mut queues.as_mut()?[work as usize];
        if slot.is_none() {
            *slot = Queue::start(work);
        }
        let queue = slot.as_ref()?;
        if work == Work::Log && queue.len.load(Relaxed) >= MAX_QUEUED_EVENTS {
            dropped = job.take();
        }
        job.take().map(|job| queue.push(Box::new(job)))
    });
    job.into_iter().for_each(|job| job());
}

/// Queues `call`, and resolves to its result, or to `None` if it panicked. Dropping the future
/// skips a call that has not begun.
pub fn run<T: Send + 'static>(
    work: Work,
    call: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Option<T>> {
    let (reply, result) = oneshot::channel();
    defer(work, move || {
        if !reply.is_closed() {
            let _ = reply.send(call());
        }
    });
    async { result.await.ok() }
}

/// Logs from the engine's thread. `event` is a call of one of `tracing`'s macros.
pub fn log(event: impl FnOnce() + Send + 'static) {
    defer(Work::Log, event);
}

impl Queue {
    fn start(work: Work) -> Option<Self> {
        let ((jobs, queued), len) = (mpsc::channel::<Job>(), Arc::<AtomicUsize>::default());
        let left = Arc::clone(&len);
        let serve = move || {
            SERVES_A_QUEUE.set(true);
            for job in queued {
                let _ = catch_unwind(AssertUnwindSafe(job));
                left.fetch_sub(1, Relaxed);
            }
        };
        let name = format!("kvferry-{work:?}").to_lowercase();
        thread::Builder::new().name(name).spawn(serve).ok().map(|_| Self { jobs, len })
    }

    fn push(&self, job: Job) {
        self.len.fetch_add(1, Relaxed);
        // The thread ends only once this sender is gone, so the send cannot fail.
        let _ = self.jobs.send(job);
    }
}

/// A value that an engine's thread leaves to a queue to drop.
#[derive(Debug)]
pub(crate) struct DeferredDrop<T: Send + 'static>(Option<T>, Work);

impl<T: Send + 'static> DeferredDrop<T> {
    pub(crate) fn new(work: Work, value: T) -> Self {
        Self(Some(value), work)
    }

    /// Drops the value on this thread.
    pub(crate) fn drop_now(&mut self) {
        self.0 = None;
    }
}

impl<T: Send + 'static> Deref for DeferredDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the owner's `drop` takes the value")
    }
}

impl<T: Send + 'static> Drop for DeferredDrop<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            defer(self.1, move || drop(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hung_call_holds_up_only_its_own_kind_and_stopping_waits_for_it() {
        let engine = EngineThread::enter();
        let ((release, hung), (report, ran)) = (mpsc::channel::<()>(), mpsc::channel());
        let (first, second) = (report.clone(), report.clone());
        defer(Work::Free, move || _ = hung.recv());
        defer(Work::Free, move || first.send(Work::Free).unwrap());
        defer(Work::Map, || panic!("this fails one job"));
        defer(Work::Map, move || second.send(Work::Map).unwrap());
        assert_eq!(ran.recv(), Ok(Work::Map));
        drop((release, engine));
        assert_eq!(ran.try_recv(), Ok(Work::Free));

        defer(Work::Log, move || report.send(Work::Log).unwrap());
        assert_eq!(ran.try_recv(), Ok(Work::Log));
    }

    #[test]
    fn events_behind_a_blocked_subscriber_are_bounded() {
        let engine = EngineThread::enter();
        let ((release, hung), logged) = (mpsc::channel::<()>(), Arc::<AtomicUsize>::default());
        log(move || _ = hung.recv());
        for logged in std::iter::repeat_n(Arc::clone(&logged), 2 * MAX_QUEUED_EVENTS) {
            log(move || _ = logged.fetch_add(1, Relaxed));
        }
        drop((release, engine));
        assert_eq!(logged.load(Relaxed), MAX_QUEUED_EVENTS - 1);
    }
}
