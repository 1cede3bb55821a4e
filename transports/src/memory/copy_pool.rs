//! Threads that share a large copy with the engine's loop.

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::copy::{copy_boxes, total_len};
use super::kernel::store_fence;
use super::{Checksum, Region, Stores, Strided, add_to_checksum};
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
    /// One for each share, or none if no checksum is wanted.
    sums: Vec<OnceLock<Checksum>>,
    failed: AtomicBool,
}

impl CopyPool {
    /// A pool of `threads`, the caller included. Helpers start with the first large copy.
    pub fn new(threads: usize) -> Self {
        Self { unstarted: threads.saturating_sub(1), helpers: Vec::new(), shared: Arc::default() }
    }

    /// Copies each box from the first region to the second, and fences (S2). Each thread adds what it
    /// has read to `sum`, if there is one, while that is in its cache.
    pub fn copy(
        &mut self,
        regions: [&Region; 2],
        boxes: &[Strided<2>],
        stores: Stores,
        sum: Option<&mut Checksum>,
    ) -> Result<(), TransportError> {
        let bytes = total_len(boxes);
        let boxes_per_share = (boxes.len() * SHARE_BYTES / bytes.max(1)).max(1);
        let (next_share, failed) = Default::default();
        let summed = if sum.is_some() { boxes.len().div_ceil(boxes_per_share) } else { 0 };
        let sums = vec![OnceLock::new(); summed];
        let job = Job { regions, boxes, stores, boxes_per_share, next_share, sums, failed };
        if bytes >= MIN_SHARED_BYTES {
            self.start_helpers();
            let _posted = Posted::new(&self.shared, &job);
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
            job.work();
        } else {
            job.work();
        }
        if let Some(sum) = sum {
            job.sums.iter().filter_map(OnceLock::get).for_each(|share| sum.combine(share));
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
                // Between two jobs, giving the core to a small request holds up nobody.
                thread::yield_now();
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
        let next = || {
            let index = self.next_share.fetch_add(1, Relaxed);
            shares.clone().nth(index).map(|share| (share, self.sums.get(index)))
        };
        for (share, place) in std::iter::from_fn(next) {
            let (mut copied, mut sum) = (copy_boxes(self.regions, share, self.stores), None);
            if place.is_some() {
                copied = copied.and(add_to_checksum(
                    sum.insert(Checksum::new()),
                    self.regions[0],
                    share,
                ));
            }
            place.zip(sum).map(|(place, sum)| place.set(sum));
            if copied.is_err() {
                self.failed.store(true, Relaxed);
            }
        }
        store_fence();
    }
}
