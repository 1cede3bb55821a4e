//! The loop's copies on one GPU. They are launched and polled, and never waited for.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;

use super::deferred_free::DeferredFree;
use super::staging_buffer::{PooledBuffer, StagingBuffer};
use super::table::Dense;
use super::{CopyOptions, CudaError, Device, Repeated};
use crate::TransportError;
use crate::memory::{Checksum, Direction, Region, Strided, total_len};

/// Launches that may be in flight: enough to fill one staging buffer while others are copied and
/// emptied.
const STAGING_BUFFERS: usize = 4;

/// A checksum that a kernel computes. It is set once that has finished, unless it failed.
pub type KernelSum = Rc<OnceCell<Checksum>>;

/// A copy queue's streams and buffers, made on a thread that may wait for the device.
pub struct CopyBuffers(Vec<PooledBuffer>);

impl CopyBuffers {
    /// It takes some 10 MiB of pinned memory, and 2 MiB on the device, or 18 with copy engines.
    pub fn new(device: &'static Device, options: CopyOptions) -> Result<Self, CudaError> {
        (0..STAGING_BUFFERS)
            .map(|_| StagingBuffer::take(device, options))
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

/// Runs launches side by side, and reports them in the order in which they started.
pub struct CopyQueue {
    pub(super) free: Vec<PooledBuffer>,
    in_flight: VecDeque<Launch>,
    /// How many copies have been submitted. A launch carries one or more.
    pub(super) copies: u64,
    progress: watch::Sender<Progress>,
}

struct Launch {
    /// The buffer comes first, since dropping it waits for the kernel that needs the regions (C3).
    resources: (PooledBuffer, Vec<Arc<Region>>),
    last_copy: u64,
    /// One for each checksum of its table. It is empty if the launch was refused.
    sums: Vec<KernelSum>,
    /// For a gather: its length, its mark, and the callback that gets its bytes unless a copy after
    /// the mark fails.
    on_gathered: Option<(usize, Mark, OnGathered)>,
}

type OnGathered = Box<dyn FnOnce(&[u8])>;

#[derive(Debug, Default)]
struct Progress {
    copies_done: u64,
    /// The latest copy that may have failed, and why.
    failure: Option<(u64, CudaError)>,
}

impl Progress {
    fn since(&self, Mark(mark): Mark) -> Result<(), CudaError> {
        let failure = self.failure.as_ref().filter(|(copy, _)| *copy > mark);
        failure.map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

/// The position in a queue at which a session began. Any later copy that fails also fails the
/// session. Earlier failures do not, since a launch can be refused and leave the device working.
#[derive(Debug, Clone, Copy, Default)]
pub struct Mark(u64);

/// A position in a queue's work, which can be awaited.
#[derive(Debug)]
#[must_use]
pub struct Fence(watch::Receiver<Progress>, u64, Mark);

impl Fence {
    /// Resolves once no kernel from before the fence is running. After `Ok`, the bytes of those
    /// since its mark are visible to the host and to any stream (S2). If the queue is dropped
    /// first, this never resolves.
    pub async fn passed(mut self) -> Result<(), CudaError> {
        let passed =
            self.0.wait_for(|now| now.copies_done >= self.1).await.map(|now| now.since(self.2));
        match passed {
            Ok(result) => result,
            Err(_) => std::future::pending().await,
        }
    }
}

impl CopyQueue {
    /// An empty queue.
    pub fn new(CopyBuffers(free): CopyBuffers) -> Self {
        Self { free, in_flight: VecDeque::new(), copies: 0, progress: watch::Sender::default() }
    }

    /// The mark for a session that starts now.
    pub fn mark(&self) -> Mark {
        Mark(self.copies)
    }

    /// A fence after every copy submitted so far.
    pub fn fence(&self, since: Mark) -> Fence {
        Fence(self.progress.subscribe(), self.copies, since)
    }

    /// A fence after the oldest launch, whose staging buffer is then free.
    pub fn next_landing(&self, since: Mark) -> Fence {
        Fence(
            self.progress.subscribe(),
            self.in_flight.front().map_or(0, |launch| launch.last_copy),
            since,
        )
    }

    /// Whether another launch would fit.
    pub fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    /// Whether a launch is in flight.
    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Starts to gather at most [`STAGED_BYTES`](super::STAGED_BYTES) into pinned memory. Unless
    /// that fails, a later [`poll`](Self::poll) hands them to `on_gathered`.
    /// [`has_room`](Self::has_room) must be true.
    pub fn gather(
        &mut self,
        (region, boxes): (&Arc<Region>, &[Strided<1>]),
        since: Mark,
        sum: Option<KernelSum>,
        on_gathered: impl FnOnce(&[u8]) + 'static,
    ) -> Result<(), TransportError> {
        let len = total_len(boxes);
        let staging = self.fill(since, |staging| {
            let (pool, dense) = ((staging.device(), &**region), staging.dense(0..len));
            staging.table.push_dense(Direction::Gather, pool, boxes, dense, sum.is_some())
        })?;
        let on_gathered = Some((len, since, Box::new(on_gathered) as _));
        self.launch(
            staging,
            vec![Arc::clone(region)],
            (self.copies, Vec::from_iter(sum)),
            on_gathered,
        );
        Ok(())
    }

    /// Starts to copy between `boxes` and the dense bytes at `offset` of `ring`, which the device
    /// must reach. [`has_room`](Self::has_room) must be true.
    pub fn copy_dense(
        &mut self,
        direction: Direction,
        (region, boxes): (&Arc<Region>, &[Strided<1>]),
        (ring, offset): (&Arc<Region>, usize),
        sum: Option<KernelSum>,
    ) -> Result<Fence, TransportError> {
        let since = self.mark();
        let staging = self.fill(since, |staging| {
            let device = staging.device();
            let dense = Dense::of(device, ring, offset..offset.saturating_add(total_len(boxes)))?;
            staging.table.push_dense(direction, (device, region), boxes, dense, sum.is_some())
        })?;
        let regions = [region, ring].map(Arc::clone).into();
        self.launch(staging, regions, (self.copies, Vec::from_iter(sum)), None);
        Ok(self.fence(since))
    }

    /// Starts as many of `work` as one launch takes, and returns their bytes.
    /// [`has_room`](Self::has_room) must be true.
    pub fn copy(
        &mut self,
        regions: [&Arc<Region>; 2],
        work: &mut VecDeque<Repeated>,
        since: Mark,
    ) -> Result<usize, TransportError> {
        let mut bytes = 0;
        let staging = self.fill(since, |staging| {
            while let Some(next) = work.pop_front_if(|next| {
                bytes == 0 || staging.table.has_room(next.boxes.len(), next.slots.len())
            }) {
                let device = staging.device();
                staging.table.push_repeated(device, regions.map(Arc::as_ref), &next)?;
                bytes += next.bytes();
            }
            Ok(())
        })?;
        self.launch(staging, regions.map(Arc::clone).into(), (self.copies, Vec::new()), None);
        Ok(bytes)
    }

    /// Returns whether any launch has finished.
    pub fn poll(&mut self) -> bool {
        let mut finished = false;
        while let Some(launch) = self.in_flight.front_mut() {
            let idle = launch.resources.0.is_idle();
            let Some(Launch { resources: (mut staging, _), last_copy, sums, on_gathered }) =
                self.in_flight.pop_front_if(|_| idle != Ok(false))
            else {
                break;
            };
            let results = if idle.is_ok() { staging.take_sums() } else { Vec::new() };
            sums.iter().zip(results).for_each(|(sum, result)| _ = sum.set(result));
            self.record_failure(last_copy, idle.map(drop));
            if let Some((len, since, on_gathered)) = on_gathered
                && self.progress.borrow().since(since).is_ok()
            {
                on_gathered(&staging.buffer()[..len]);
            }
            self.progress.send_modify(|now| now.copies_done = last_copy);
            self.free.push(staging);
            finished = true;
        }
        finished
    }

    fn fill(
        &mut self,
        since: Mark,
        fill: impl FnOnce(&mut PooledBuffer) -> Result<(), TransportError>,
    ) -> Result<PooledBuffer, TransportError> {
        self.progress.borrow().since(since)?;
        let mut staging = self.free.pop().ok_or(TransportError::OutOfBounds)?;
        if let Err(error) = fill(&mut staging) {
            staging.table.clear();
            self.free.push(staging);
            return Err(error);
        }
        self.copies += 1;
        Ok(staging)
    }

    /// `regions` must be all that the staging buffer's table names.
    pub(super) fn launch(
        &mut self,
        mut staging: PooledBuffer,
        regions: Vec<Arc<Region>>,
        (last_copy, mut sums): (u64, Vec<KernelSum>),
        on_gathered: Option<(usize, Mark, OnGathered)>,
    ) {
        // SAFETY: a staging buffer is idle from `poll` until here (C4), and its `Launch` keeps the
        // regions (C3).
        self.record_failure(last_copy, unsafe { staging.launch() }.inspect_err(|_| sums.clear()));
        let resources = (staging, regions);
        self.in_flight.push_back(Launch { resources, last_copy, sums, on_gathered });
    }

    pub(super) fn record_failure(&self, copy: u64, result: Result<(), CudaError>) {
        if let Err(error) = result {
            self.progress.send_modify(|now| {
                now.failure.take_if(|(known, _)| *known < copy);
                now.failure.get_or_insert((copy, error));
            });
        }
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        self.in_flight.drain(..).for_each(|launch| drop(DeferredFree::new(launch.resources)));
    }
}
