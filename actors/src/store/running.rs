//! A session's handle on a job.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use tokio::sync::oneshot;

use super::Store;
use super::hold::{Block, Hold};
use super::job::{Job, Operation, Report};
use super::state::State;
use crate::Cause;
use crate::ledger::StoreStats;

/// A job. Dropping this cancels it.
///
/// If the job has a pool and has not reported, dropping also waits for its copies (S3, S4). So the
/// engine's loop awaits the report, or calls [`cancel_keeping`](Self::cancel_keeping).
#[derive(Debug)]
pub(crate) struct Running {
    store: Arc<Store>,
    id: u64,
    priority: i8,
    has_pool: bool,
    /// Set once the job has reported or `cancel_keeping` was called. Dropping then does nothing.
    ended: Arc<AtomicBool>,
}

impl Running {
    /// A job that does `operation` on `blocks`, which `hold` has claimed, after [`Self::proceed`].
    pub(crate) fn prepare(
        hold: Hold,
        blocks: Vec<Block>,
        operation: Operation,
        priority: i8,
    ) -> (Self, Pending) {
        let (store, (reply, report)) = (Arc::clone(&hold.store), oneshot::channel());
        let has_pool = operation.pool_copy().is_some();
        let job = Job::new(hold, blocks, operation, reply);
        let (ended, mut state) = (Arc::clone(&job.ended), store.lock());
        state.jobs_started += 1;
        let (id, closed) = (state.jobs_started, state.media.is_none());
        state.jobs.insert(id, job);
        drop(state);
        let running = Self { store, id, priority, has_pool, ended };
        if closed {
            running.cancel(Cause::Shutdown);
        }
        (running, Pending(report))
    }

    /// Queues the job for the workers. Call this once.
    pub(crate) fn proceed(&self) {
        let (id, priority) = (self.id, self.priority);
        self.store.run(move |store| {
            store.lock().enqueue(priority, id);
            store.work.notify_one();
        });
    }

    /// Has a fetch stop waiting for others, and bring what it lacks itself.
    pub(crate) fn stop_waiting(&self) {
        let id = self.id;
        self.store.run(move |store| {
            let mut state = store.lock();
            state.jobs.get_mut(&id).into_iter().for_each(|job| job.is_patient = false);
            store.unlock_and_wake(state);
        });
    }

    /// Cancels the job. Its report follows as soon as no worker is in the job's pool.
    pub(crate) fn cancel(&self, cause: Cause) {
        let id = self.id;
        self.store.run(move |store| store.cancel(id, cause));
    }

    /// Cancels the job without waiting. The store drops `kept` once no worker is in the job's pool,
    /// so the leases on the job's slots belong in it (S3, S4).
    pub(crate) fn cancel_keeping(self, kept: impl Any + Send) {
        let id = self.id;
        self.ended.store(true, Release);
        self.store.run(move |store| {
            let mut state = store.lock();
            if let Some(job) = state.jobs.get_mut(&id) {
                job.kept = Some(Box::new(kept));
            }
            drop(state);
            store.cancel(id, Cause::Cancelled);
        });
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.ended.load(Acquire) {
            return;
        }
        if !self.has_pool {
            return self.cancel(Cause::Cancelled);
        }
        self.store.cancel(self.id, Cause::Cancelled);
        let in_pool =
            |state: &mut State| state.jobs.get(&self.id).is_some_and(|job| job.in_pool > 0);
        drop(self.store.left.wait_while(self.store.lock(), in_pool));
    }
}

/// A job's report, which always comes.
#[derive(Debug)]
pub(crate) struct Pending(oneshot::Receiver<Report>);

impl Pending {
    pub(crate) async fn report(self) -> Report {
        self.0.await.unwrap_or_else(|_| Report {
            done: Vec::new(),
            cause: Some(Cause::Shutdown),
            stats: StoreStats::default(),
            during: Instant::now()..Instant::now(),
            hold: None,
        })
    }
}
