//! Threads that take jobs from one queue, in order.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;

use crate::TransportError;
use crate::background::spawn_thread;

/// An honest peer's window is far below this many shares (S8).
const MAX_QUEUED: usize = 16_384;

type Job = Box<dyn FnOnce(&mut Vec<u8>) + Send>;

/// The threads start with the first job, and end once this is dropped and the queue is empty.
pub(super) struct Workers {
    name: &'static str,
    threads: usize,
    jobs: OnceCell<mpsc::Sender<Job>>,
    queued: Arc<AtomicUsize>,
}

impl Workers {
    pub(super) fn new(name: &'static str, threads: usize) -> Self {
        Self { name, threads: threads.max(1), jobs: OnceCell::new(), queued: Arc::default() }
    }

    /// The jobs that have not finished.
    pub(super) fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    /// The job is given a buffer that its thread keeps.
    pub(super) fn push(
        &self,
        job: impl FnOnce(&mut Vec<u8>) + Send + 'static,
    ) -> Result<(), TransportError> {
        if self.queued.fetch_add(1, Relaxed) >= MAX_QUEUED {
            return Err(TransportError::Malformed("far more chunks than its window allows"));
        }
        let jobs = self.jobs.get_or_init(|| self.start());
        jobs.send(Box::new(job)).map_err(|_| {
            TransportError::system("start a thread")("this process has reached its limit")
        })
    }

    fn start(&self) -> mpsc::Sender<Job> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..self.threads {
            let (queue, queued) = (Arc::clone(&queue), Arc::clone(&self.queued));
            // One thread is enough. With none, the queue is dropped and every send fails.
            let _ = spawn_thread(self.name, move || {
                let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
                let mut buffer = Vec::new();
                for job in std::iter::from_fn(next) {
                    let _ = catch_unwind(AssertUnwindSafe(|| job(&mut buffer)));
                    queued.fetch_sub(1, Relaxed);
                    // A thread with a small request would otherwise wait out this one's time slice.
                    thread::yield_now();
                }
            });
        }
        jobs
    }
}
