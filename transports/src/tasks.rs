//! An engine's tasks. Unlike tokio's local ones, they run on whichever thread has the engine's loop.

use std::cell::RefCell;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, Wake, Waker};

pub use futures_util::future::AbortHandle;
use futures_util::future::{Abortable, FutureExt};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::task::coop::unconstrained;

type Task = Pin<Box<dyn Future<Output = ()>>>;

thread_local! {
    /// The tasks that have been spawned since the last poll, while this thread has a loop.
    static SPAWNED: RefCell<Option<Vec<Task>>> = const { RefCell::new(None) };
}

/// Starts a task, whose panic ends only itself. Its handle counts as aborted once it has ended.
///
/// # Panics
/// Outside [`Confined::with`](crate::Confined::with).
pub fn spawn(future: impl Future + 'static) -> AbortHandle {
    let (handle, registration) = AbortHandle::new_pair();
    let own = handle.clone();
    let task = Box::pin(async move {
        let _ = AssertUnwindSafe(Abortable::new(future, registration)).catch_unwind().await;
        own.abort();
    });
    SPAWNED.with_borrow_mut(|spawned| spawned.as_mut().expect("only the loop spawns").push(task));
    handle
}

/// Lets the rest of the loop run before this task goes on.
pub async fn yield_now() {
    let mut queued = false;
    poll_fn(|context| {
        if std::mem::replace(&mut queued, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// The tasks of one engine.
pub struct Tasks {
    running: FuturesUnordered<Task>,
    woken: Arc<Woken>,
}

struct Woken {
    any: AtomicBool,
    notify: Waker,
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.any.swap(true, SeqCst) {
            self.notify.wake_by_ref();
        }
    }
}

impl Tasks {
    /// `notify` is woken, from any thread, when a task becomes ready.
    pub fn new(notify: Waker) -> Self {
        let woken = Arc::new(Woken { any: AtomicBool::new(false), notify });
        Self { running: FuturesUnordered::new(), woken }
    }

    /// Whether [`poll`](Self::poll) would run a task.
    pub fn are_ready(&self) -> bool {
        self.woken.any.load(Relaxed) || SPAWNED.with_borrow(|new| new.iter().flatten().count() > 0)
    }

    /// Runs each task that is ready.
    pub fn poll(&mut self) {
        if !self.are_ready() {
            return;
        }
        self.woken.any.swap(false, SeqCst);
        SPAWNED
            .with_borrow_mut(|new| self.running.extend(new.iter_mut().flat_map(|it| it.drain(..))));
        // A caller's own tokio task may have used up its budget, which would put ours off for good.
        let all = pin!(unconstrained(async { while self.running.next().await.is_some() {} }));
        let _ = all.poll(&mut Context::from_waker(&Waker::from(Arc::clone(&self.woken))));
    }
}

/// Holds a loop's new tasks while no thread has that loop.
pub(crate) struct Spawned(Option<Vec<Task>>);

impl Spawned {
    pub(crate) fn has_a_place() -> bool {
        SPAWNED.try_with(|_| ()).is_ok()
    }

    pub(crate) fn new() -> Self {
        Self(Some(Vec::new()))
    }

    /// The first call makes this thread's spawns go here, and the second undoes that.
    pub(crate) fn swap_with_thread(&mut self) {
        SPAWNED.with_borrow_mut(|spawned| std::mem::swap(spawned, &mut self.0));
    }

    /// Drops this thread's new tasks, and those that their destructors spawn.
    pub(crate) fn discard() {
        while let Some(_task) = SPAWNED.with_borrow_mut(|spawned| spawned.as_mut()?.pop()) {}
    }
}
