//! Threads that make the calls which the engine's thread must not wait for.
//!
//! Each kind of work has a queue and a thread of its own, started on first use, so that a call
//! which hangs holds up only its own kind. On any other thread, the work is done in place.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::sync::oneshot;

/// How long an engine that stops waits for its queues, which may be running the caller's code.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// Log events past this many are dropped, since a blocked subscriber must not cost memory (S8).
const MAX_QUEUED_EVENTS: usize = 1024;

type Job = Box<dyn FnOnce() + Send>;

/// A kind of work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    /// Creating UCX workers, which opens devices and takes UCX's locks.
    Connect,
    /// Destroying them, which may free what a creation is waiting for.
    Disconnect,
    /// Freeing and unmapping memory, which takes long for a large pool.
    Free,
    /// Dropping what a caller gave as an owner, which runs the caller's code.
    Release,
    /// Calling the `tracing` subscriber, which may write to a disk or a full pipe.
    Log,
    /// The steps of TLS handshakes, which sign and verify.
    Tls,
}

/// Jobs that run in order on a thread, which starts with the first and ends after the last.
#[derive(Debug)]
pub struct Queue {
    name: &'static str,
    jobs: OnceLock<mpsc::Sender<Job>>,
    len: OnceLock<Arc<AtomicUsize>>,
}

struct Queues {
    by_work: [Queue; 6],
    /// Each of the engine's jobs holds a clone until it has run.
    unfinished: mpsc::Sender<()>,
    /// Where the engine's own thread may run.
    cpus: Option<CpuSet>,
}

thread_local! {
    static QUEUES: RefCell<Option<Arc<Queues>>> = const { RefCell::new(None) };
    static SERVES_A_QUEUE: Cell<bool> = const { Cell::new(false) };
}

/// Makes the current thread an engine's. Dropping it waits for the queued work.
#[derive(Debug)]
pub struct EngineThread {
    finished: mpsc::Receiver<()>,
}

impl EngineThread {
    /// From now on, this thread's slow calls go to the queues.
    pub fn enter() -> Self {
        let (unfinished, finished) = mpsc::channel();
        let by_work = ["connect", "close", "free", "release", "log", "tls"].map(Queue::new);
        let cpus = sched_getaffinity(None).ok();
        QUEUES.set(Some(Arc::new(Queues { by_work, unfinished, cpus })));
        Self { finished }
    }
}

impl Drop for EngineThread {
    /// The process may exit next, and UCX's destructors must not run beside a call into it.
    fn drop(&mut self) {
        QUEUES.take();
        let _ = self.finished.recv_timeout(SHUTDOWN_TIMEOUT);
    }
}

/// An engine's queues, for a caller's thread to use while it runs the engine's loop.
#[derive(Default)]
pub(crate) struct Borrowed(Option<Arc<Queues>>);

impl Borrowed {
    pub(crate) fn has_a_place() -> bool {
        QUEUES.try_with(|_| ()).is_ok()
    }

    pub(crate) fn from_thread() -> Self {
        Self(QUEUES.with_borrow(Clone::clone))
    }

    pub(crate) fn swap_with_thread(&mut self) {
        QUEUES.with_borrow_mut(|queues| std::mem::swap(queues, &mut self.0));
    }
}

/// Starts a thread on the engine's CPUs, which may not be those of a caller that runs its loop.
pub(crate) fn spawn_thread(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    let cpus = QUEUES.try_with(|queues| queues.borrow().as_ref()?.cpus).ok().flatten();
    thread::Builder::new().name(format!("kvferry-{name}")).spawn(move || {
        // The process may have lost those CPUs since, and any others will do.
        let _ = cpus.map(|cpus| sched_setaffinity(None, &cpus));
        body();
    })
}

/// Whether this thread has an engine's loop, or serves an engine's queues.
pub fn is_an_engines_thread() -> bool {
    let has_queues = QUEUES.try_with(|queues| queues.borrow().is_some());
    has_queues.unwrap_or(false) || serves_a_queue()
}

/// Whether this thread serves a queue, for which its engine waits as it stops.
pub fn serves_a_queue() -> bool {
    SERVES_A_QUEUE.get()
}

/// Queues `job`. It runs in place off an engine's thread, and if no thread can be spawned.
pub fn defer(work: Work, job: impl FnOnce() + Send + 'static) {
    let mut job = Some(Box::new(job) as Job);
    let _ = QUEUES.try_with(|queues| {
        let queues = queues.borrow();
        let queue = &queues.as_ref()?.by_work[work as usize];
        if work != Work::Log || queue.accepts_log_event() {
            job = queue.push(job.take()?).err();
        } else {
            job = None;
        }
        Some(())
    });
    job.into_iter().for_each(|job| job());
}

/// Queues `call`, and resolves to its result, or to `None` if it panicked. Dropping the future
/// skips a call that has not begun.
pub fn run<T: Send + 'static>(
    work: Work,
    call: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Option<T>> {
    let (job, result) = with_result(call);
    defer(work, job);
    result
}

fn with_result<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> (Job, impl Future<Output = Option<T>>) {
    let (reply, result) = oneshot::channel();
    let job = move || {
        if !reply.is_closed() {
            let _ = reply.send(call());
        }
    };
    (Box::new(job), async { result.await.ok() })
}

/// Logs from the engine's thread. `event` is a call of one of `tracing`'s macros.
pub fn log(event: impl FnOnce() + Send + 'static) {
    defer(Work::Log, event);
}

/// Logs from any thread, which may hold a lock that an engine needs.
pub(crate) fn log_without_waiting(event: impl FnOnce() + Send + 'static) {
    static EVENTS: Queue = Queue::new("log");
    if EVENTS.accepts_log_event() {
        drop(EVENTS.push(Box::new(event)));
    }
}

impl Queue {
    /// `name` is its thread's, after `kvferry-`.
    pub const fn new(name: &'static str) -> Self {
        Self { name, jobs: OnceLock::new(), len: OnceLock::new() }
    }

    /// As the function [`run`], for calls that may wait for one peer and must hold up no other.
    pub fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = Option<T>> {
        let (job, result) = with_result(call);
        self.push(job).unwrap_or_else(|job| job());
        result
    }

    fn accepts_log_event(&self) -> bool {
        self.len.get().is_none_or(|len| len.load(Relaxed) < MAX_QUEUED_EVENTS)
    }

    /// Gives the job back if no thread can be spawned.
    fn push(&self, job: Job) -> Result<(), Job> {
        let Some(jobs) = self.jobs.get().or_else(|| self.start()) else { return Err(job) };
        let len = Arc::clone(self.len.get_or_init(Arc::default));
        let unfinished = QUEUES.try_with(|all| Some(all.borrow().as_ref()?.unfinished.clone()));
        len.fetch_add(1, Relaxed);
        // The thread ends only once this sender is gone, so the send cannot fail.
        let _ = jobs.send(Box::new(move || {
            let _ = catch_unwind(AssertUnwindSafe(job));
            len.fetch_sub(1, Relaxed);
            drop(unfinished);
        }));
        Ok(())
    }

    fn start(&self) -> Option<&mpsc::Sender<Job>> {
        let (jobs, queued) = mpsc::channel::<Job>();
        let serve = move || {
            SERVES_A_QUEUE.set(true);
            queued.into_iter().for_each(|job| job());
        };
        spawn_thread(self.name, serve).ok()?;
        Some(self.jobs.get_or_init(|| jobs))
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
        defer(Work::Connect, || panic!("this fails one job"));
        defer(Work::Connect, move || second.send(Work::Connect).unwrap());
        assert_eq!(ran.recv(), Ok(Work::Connect));
        drop((release, engine));
        assert_eq!(ran.try_recv(), Ok(Work::Free));

        defer(Work::Log, move || report.send(Work::Log).unwrap());
        assert_eq!(ran.try_recv(), Ok(Work::Log));
    }

    #[tokio::test]
    async fn a_call_that_waits_for_one_peer_holds_up_no_other() {
        let ((release, hung), [stuck, healthy]) = (mpsc::channel(), ["peer"; 2].map(Queue::new));
        let late = stuck.run(move || hung.recv());
        assert_eq!(healthy.run(|| 1).await, Some(1));
        release.send(2).unwrap();
        assert_eq!(late.await, Some(Ok(2)));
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
