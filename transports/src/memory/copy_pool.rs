//! Threads that share a large copy with the engine thread.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::copy::{copy_boxes, total_len};
use super::kernel::store_fence;
use super::{Region, Stores, Strided};
use crate::TransportError;
use crate::background::spawn_thread;

/// For a copy smaller than this, waking a helper costs more than it saves.
const MIN_SHARED_BYTES: usize = 512 << 10;
/// The bytes that a thread copies at a time. This also bounds how long one thread waits for
/// another.
const SHARE_BYTES: usize = 64 << 10;
/// How long an idle helper spins. This covers the gap between two slices of a transfer.
const HELPER_SPIN: Duration = Duration::from_micros(100);

/// Copies on the calling thread and some helpers at once.
///
/// A copy is over when the call returns, so between calls nothing is reading or writing a pool.
/// That is what lets a source say `quiesced` at any moment (S3, S4).
#[derive(Debug)]
pub struct CopyPool {
    unstarted: usize,
    helpers: Vec<JoinHandle<()>>,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    job: AtomicPtr<Job<'static>>,
    jobs_posted: AtomicUsize,
    active_helpers: AtomicUsize,
    shutting_down: AtomicBool,
}

struct Job<'a> {
    regions: [&'a Region; 2],
    boxes: &'a [Strided<2>],
    stores: Stores,
    boxes_per_share: usize,
    next_share: AtomicUsize,
    failed: AtomicBool,
}

impl CopyPool {
    /// A pool of `threads`, the caller included. Helpers start with the first large copy.
    pub fn new(threads: usize) -> Self {
        Self { unstarted: threads.saturating_sub(1), helpers: Vec::new(), shared: Arc::default() }
    }

    /// Copies each box from the first region to the second, and fences (S2).
    pub fn copy(
        &mut self,
        regions: [&Region; 2],
        boxes: &[Strided<2>],
        stores: Stores,
    ) -> Result<(), TransportError> {
        let bytes = total_len(boxes);
        let boxes_per_share = (boxes.len() * SHARE_BYTES / bytes.max(1)).max(1);
        let (next_share, failed) = Default::default();
        let job = Job { regions, boxes, stores, boxes_per_share, next_share, failed };
        if bytes >= MIN_SHARED_BYTES {
            self.start_helpers();
            let _posted = Posted::new(&self.shared, &job);
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
            job.work();
        } else {
            job.work();
        }
        if job.failed.load(Relaxed) { Err(TransportError::OutOfBounds) } else { Ok(()) }
    }

    fn start_helpers(&mut self) {
        for _ in 0..std::mem::take(&mut self.unstarted) {
            let shared = Arc::clone(&self.shared);
            // Without a helper the copy is only slower.
            self.helpers.extend(spawn_thread("copy", move || shared.serve()));
        }
    }
}

impl Drop for CopyPool {
    fn drop(&mut self) {
        self.shared.shutting_down.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

/// Publishes a job to the helpers. Dropping it waits until no helper can still see it (M4).
struct Posted<'a>(&'a Shared);

impl<'a> Posted<'a> {
    fn new(shared: &'a Shared, job: &'a Job<'a>) -> Self {
        shared.job.store(ptr::from_ref(job).cast_mut().cast(), SeqCst);
        shared.jobs_posted.fetch_add(1, SeqCst);
        Self(shared)
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        self.0.job.store(ptr::null_mut(), SeqCst);
        while self.0.active_helpers.load(SeqCst) > 0 {
            thread::yield_now();
        }
    }
}

impl Shared {
    fn serve(&self) {
        let (mut seen, mut idle_since) = (0, Instant::now());
        while !self.shutting_down.load(SeqCst) {
            let posted = self.jobs_posted.load(SeqCst);
            if posted != seen {
                seen = posted;
                self.active_helpers.fetch_add(1, SeqCst);
                // SAFETY: we incremented `active_helpers` before loading the pointer, so `Posted`
                // keeps the job alive until we decrement it (M4).
                if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                    job.work();
                }
                self.active_helpers.fetch_sub(1, SeqCst);
                idle_since = Instant::now();
            } else if idle_since.elapsed() < HELPER_SPIN {
                thread::yield_now();
            } else {
                thread::park();
            }
        }
    }
}

impl Job<'_> {
    fn work(&self) {
        let shares = self.boxes.chunks(self.boxes_per_share);
        while let Some(share) = shares.clone().nth(self.next_share.fetch_add(1, Relaxed)) {
            if copy_boxes(self.regions, share, self.stores).is_err() {
                self.failed.store(true, Relaxed);
            }
        }
        store_fence();
    }
}
