//! The engine thread's copies on one GPU. They are launched and polled, and never waited for.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::watch;

use super::deferred_free::Reaped;
use super::staging_buffer::{Lent, StagingBuffer};
use super::{CudaError, Device, Repeated};
use crate::TransportError;
use crate::memory::{Region, Strided, total_len};

/// Launches that may be in flight: enough to fill one bay while others are copied and emptied.
const BAYS: usize = 4;

/// A conveyor's streams and buffers, made on a thread that may wait for the device.
pub struct CopyBuffers(Vec<Lent>);

impl CopyBuffers {
    /// It takes some 6 MiB of pinned memory, and 2 MiB on the device.
    pub fn new(device: &'static Device) -> Result<Self, CudaError> {
        (0..BAYS).map(|_| StagingBuffer::take(device)).collect::<Result<_, _>>().map(Self)
    }
}

/// Runs launches side by side, and reports them in the order in which they started.
pub struct CopyQueue {
    pub(super) free: Vec<Lent>,
    flying: VecDeque<Flight>,
    /// Loads so far. A launch carries one or more.
    pub(super) loads: u64,
    progress: watch::Sender<Progress>,
}

struct Flight {
    /// It comes first, since dropping it waits for the kernel that needs the regions (C3).
    cargo: (Lent, Vec<Arc<Region>>),
    last_load: u64,
    /// A gather's length, and who takes its bytes unless something fails after the mark.
    unload: Option<(usize, Mark, Unload)>,
}

type Unload = Box<dyn FnOnce(&[u8])>;

#[derive(Debug, Default)]
struct Progress {
    loads_done: u64,
    /// The latest load that may have failed, and why.
    failure: Option<(u64, CudaError)>,
}

impl Progress {
    fn since(&self, Mark(mark): Mark) -> Result<(), CudaError> {
        let failure = self.failure.as_ref().filter(|(load, _)| *load > mark);
        failure.map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

/// Where a session's use of a conveyor began. It trusts nothing once any later load has failed, and
/// earlier failures are not its own: a launch can be refused and leave the device working.
#[derive(Debug, Clone, Copy, Default)]
pub struct Mark(u64);

/// A point in a conveyor's work.
#[derive(Debug)]
#[must_use]
pub struct Fence(watch::Receiver<Progress>, u64, Mark);

impl Fence {
    /// Resolves once no kernel from before the fence is running. After `Ok`, the bytes of those
    /// since its mark are visible to the host and to any stream (S2). If the conveyor goes first,
    /// it never resolves.
    pub async fn passed(mut self) -> Result<(), CudaError> {
        let passed =
            self.0.wait_for(|now| now.loads_done >= self.1).await.map(|now| now.since(self.2));
        match passed {
            Ok(result) => result,
            Err(_) => std::future::pending().await,
        }
    }
}

impl CopyQueue {
    /// One that has done nothing yet.
    pub fn new(CopyBuffers(free): CopyBuffers) -> Self {
        Self { free, flying: VecDeque::new(), loads: 0, progress: watch::Sender::default() }
    }

    /// For a session that starts now.
    pub fn mark(&self) -> Mark {
        Mark(self.loads)
    }

    /// After everything so far.
    pub fn fence(&self, since: Mark) -> Fence {
        Fence(self.progress.subscribe(), self.loads, since)
    }

    /// After the oldest launch, whose bay is then free.
    pub fn next_landing(&self, since: Mark) -> Fence {
        Fence(
            self.progress.subscribe(),
            self.flying.front().map_or(0, |flight| flight.last_load),
            since,
        )
    }

    /// Whether another launch would fit.
    pub fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    /// Whether a launch is in flight.
    pub fn is_busy(&self) -> bool {
        !self.flying.is_empty()
    }

    /// Starts to gather at most [`STAGED_BYTES`](super::STAGED_BYTES) into pinned memory. Unless
    /// that fails, a later [`poll`](Self::poll) hands them to `unload`. There must be room.
    pub fn gather(
        &mut self,
        region: &Arc<Region>,
        boxes: &[Strided<1>],
        since: Mark,
        unload: impl FnOnce(&[u8]) + 'static,
    ) -> Result<(), TransportError> {
        let len = total_len(boxes);
        let bay = self.fill(since, |bay| {
            let (device, buffer) = (bay.device(), bay.on_device(0..len));
            bay.table.push_dense((device, region), boxes, buffer, false)
        })?;
        self.launch(
            bay,
            vec![Arc::clone(region)],
            self.loads,
            Some((len, since, Box::new(unload))),
        );
        Ok(())
    }

    /// Starts as many of `work` as one launch takes, and returns their bytes. There must be room.
    pub fn copy(
        &mut self,
        regions: [&Arc<Region>; 2],
        work: &mut VecDeque<Repeated>,
        since: Mark,
    ) -> Result<usize, TransportError> {
        let mut bytes = 0;
        let bay = self.fill(since, |bay| {
            while let Some(next) = work.pop_front_if(|next| {
                bytes == 0 || bay.table.has_room(next.boxes.len(), next.slots.len())
            }) {
                let device = bay.device();
                bay.table.push_repeated(device, regions.map(Arc::as_ref), &next)?;
                bytes += next.bytes();
            }
            Ok(())
        })?;
        self.launch(bay, regions.map(Arc::clone).into(), self.loads, None);
        Ok(bytes)
    }

    /// Returns whether any launch has finished.
    pub fn poll(&mut self) -> bool {
        let mut landed = false;
        while let Some(flight) = self.flying.front_mut() {
            let idle = flight.cargo.0.is_idle();
            let Some(Flight { cargo: (mut bay, _), last_load, unload }) =
                self.flying.pop_front_if(|_| idle != Ok(false))
            else {
                break;
            };
            self.note(last_load, idle.map(drop));
            if let Some((len, since, unload)) = unload
                && self.progress.borrow().since(since).is_ok()
            {
                unload(&bay.buffer()[..len]);
            }
            self.progress.send_modify(|now| now.loads_done = last_load);
            self.free.push(bay);
            landed = true;
        }
        landed
    }

    fn fill(
        &mut self,
        since: Mark,
        fill: impl FnOnce(&mut Lent) -> Result<(), TransportError>,
    ) -> Result<Lent, TransportError> {
        self.progress.borrow().since(since)?;
        let mut bay = self.free.pop().ok_or(TransportError::OutOfBounds)?;
        if let Err(error) = fill(&mut bay) {
            bay.table.clear();
            self.free.push(bay);
            return Err(error);
        }
        self.loads += 1;
        Ok(bay)
    }

    /// `regions` must be all that the bay's table names.
    pub(super) fn launch(
        &mut self,
        mut bay: Lent,
        regions: Vec<Arc<Region>>,
        last_load: u64,
        unload: Option<(usize, Mark, Unload)>,
    ) {
        // SAFETY: a bay is idle from `poll` until here (C4), and its flight keeps the regions (C3).
        self.note(last_load, unsafe { bay.launch() });
        self.flying.push_back(Flight { cargo: (bay, regions), last_load, unload });
    }

    pub(super) fn note(&self, load: u64, result: Result<(), CudaError>) {
        if let Err(error) = result {
            self.progress.send_modify(|now| {
                now.failure.take_if(|(known, _)| *known < load);
                now.failure.get_or_insert((load, error));
            });
        }
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        self.flying.drain(..).for_each(|flight| drop(Reaped::new(flight.cargo)));
    }
}
