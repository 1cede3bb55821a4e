//! A leg at its target: places the source's chunks or reads them, and checks their sums.
//!
//! A chunk names only its slice. Where its bytes go follows from the target's own request, so no
//! peer can make one land anywhere else (S6).

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_transports::memory::cuda::KernelSum;
use kvferry_transports::memory::{Region, Stores, Strided, add_to_checksum, scatter};
use kvferry_transports::reads::{Chunk, Gate};
use kvferry_transports::{Link, TransportError};

use super::checksum::{RunningSum, SliceSums, TurnSum};
use super::gpus::Gpu;
use crate::formatter::{Cursor, Extent, Plan, Slice, SlotTable};
use crate::protocol::Watermarks;

const MISFIT: TransportError = TransportError::Malformed("a chunk that does not fit its request");

/// A delivery's slots, as one source's bytes lie in them.
pub(crate) struct Destination<'a> {
    pub(crate) plan: &'a Plan<1>,
    pub(crate) extent: &'a Extent,
    pub(crate) slots: &'a SlotTable,
    pub(crate) region: &'a Arc<Region>,
    pub(crate) stores: Stores,
    /// With the pool on a GPU, a chunk that counts as placed has only been queued there.
    pub(crate) gpu: Option<&'a Rc<Gpu>>,
    pub(crate) boxes: &'a mut Vec<Strided<1>>,
}

pub(crate) struct Receiver {
    placed: Watermarks,
    cursor: Option<Cursor>,
    burst: Option<Burst>,
    /// It is present if the connection uses checksums.
    sums: Option<Box<Sums>>,
    /// It is present from the first chunk that is read.
    reads: Option<Box<Reads>>,
}

/// The chunks since the source's last pause.
struct Burst {
    first_arrived: Instant,
    first_bytes: usize,
    later_bytes: usize,
}

struct Sums {
    /// The slices that have been summed as they arrived, and whose source has yet to send its sum.
    placed: VecDeque<Slice>,
    of_placed: SliceSums,
    checked: Watermarks,
}

struct Reads {
    gate: Arc<Gate>,
    begun: Watermarks,
    /// Each chunk has the slice that it ends, if any.
    unfinished: VecDeque<(Arc<Chunk>, Option<Slice>)>,
    finished: u64,
}

impl Receiver {
    pub(crate) fn new(layers: &Range<u32>, blocks: u32, has_checksums: bool) -> Self {
        let placed = Watermarks::new(layers, blocks);
        let sums = || Sums {
            placed: VecDeque::new(),
            of_placed: SliceSums::default(),
            checked: placed.clone(),
        };
        let sums = has_checksums.then(sums).map(Box::new);
        Self { placed, cursor: None, burst: None, sums, reads: None }
    }

    /// What this end knows to be in the slots. `None` means that only the source can know (S2).
    pub(crate) fn seen(&self, source_writes: bool) -> Option<&Watermarks> {
        self.sums.as_ref().map(|sums| &sums.checked).or((!source_writes).then_some(&self.placed))
    }

    /// Ends the current burst, and returns how long it took to arrive. A chunk is seen only once it
    /// is whole, so the first is taken to have come at the rate of the others.
    pub(crate) fn end_burst(&mut self, now: Instant) -> Option<Duration> {
        let Burst { first_arrived, first_bytes, later_bytes } = self.burst.take()?;
        let share = first_bytes as f64 / later_bytes.max(first_bytes).max(1) as f64;
        Some((now - first_arrived).mul_f64(1.0 + share))
    }

    /// Places a chunk of the packed lane.
    pub(crate) fn place(
        &mut self,
        to: Destination<'_>,
        link: &Rc<Link>,
        slice: Slice,
        mut body: &[u8],
    ) -> Result<(), TransportError> {
        match &mut self.burst {
            Some(burst) => burst.later_bytes += body.len(),
            none => {
                let (first_arrived, first_bytes) = (Instant::now(), body.len());
                *none = Some(Burst { first_arrived, first_bytes, later_bytes: 0 });
            }
        }
        let cursor = continued(&mut self.cursor, slice, &self.placed);
        let cursor = cursor.filter(|_| self.reads.is_none()).ok_or(MISFIT)?;
        // Bytes that are to be summed must stay in the cache.
        let stores = if self.sums.is_some() { Stores::Cached } else { to.stores };
        loop {
            let (len, over) = cursor.advance(to.plan, to.extent, [to.slots], body.len(), to.boxes);
            let (now, later) = body.split_at(len);
            let mut sums = self.sums.as_mut().map(|sums| &mut sums.of_placed);
            if let Some(gpu) = to.gpu {
                let sum = sums.is_some().then(KernelSum::default);
                sums.iter_mut()
                    .for_each(|sums| sums.push(sum.clone().map(TurnSum::OfKernel), false));
                gpu.scatter(link, now, (to.region, to.boxes), sum)?;
            } else {
                scatter(now, to.region, to.boxes, stores)?;
                sums.map(|it| it.update(|sum| add_to_checksum(sum, to.region, to.boxes)))
                    .transpose()?;
            }
            match (over, later.is_empty()) {
                (true, false) => return Err(MISFIT),
                (true, true) => break,
                (false, true) => return Ok(()),
                (false, false) => body = later,
            }
        }
        self.cursor.take().into_iter().for_each(|cursor| self.record(cursor.slice().clone()));
        Ok(())
    }

    /// Has `start` begin to read a chunk into some boxes, with or without a checksum. Call
    /// [`finish_reads`](Self::finish_reads) once it has finished.
    pub(crate) fn read(
        &mut self,
        to: Destination<'_>,
        (slice, bytes): (Slice, usize),
        start: impl FnOnce((&Arc<Gate>, &[Strided<1>]), bool) -> Result<Arc<Chunk>, TransportError>,
    ) -> Result<Arc<Chunk>, TransportError> {
        let reads = self.reads.get_or_insert_with(|| {
            let (gate, begun) = (Gate::new(Arc::clone(to.region)), self.placed.clone());
            Box::new(Reads { gate, begun, unfinished: VecDeque::new(), finished: 0 })
        });
        let cursor = continued(&mut self.cursor, slice, &reads.begun).ok_or(MISFIT)?;
        let (len, over) = cursor.advance(to.plan, to.extent, [to.slots], bytes, to.boxes);
        if len != bytes || (len == 0 && !over) {
            return Err(MISFIT);
        }
        let chunk = start((&reads.gate, to.boxes), self.sums.is_some())?;
        let ended = self.cursor.take_if(|_| over).map(|cursor| cursor.slice().clone());
        ended.iter().for_each(|slice| reads.begun.record(slice));
        reads.unfinished.push_back((Arc::clone(&chunk), ended));
        Ok(chunk)
    }

    /// Counts the chunks that have been read, in order. Returns how many there are in all, if that
    /// has grown.
    pub(crate) fn finish_reads(&mut self) -> Result<Option<u64>, TransportError> {
        let mut finished = None;
        while let Some(reads) = &mut self.reads
            && let Some((chunk, _)) = reads.unfinished.front().filter(|(it, _)| it.is_finished())
        {
            // A chunk that has failed stays in front, so no later one ever counts.
            let sum = chunk.checksum()?;
            reads.finished += 1;
            finished = Some(reads.finished);
            let ended = reads.unfinished.pop_front().and_then(|(_, ended)| ended);
            self.sums.iter_mut().for_each(|sums| sums.of_placed.update(|all| all.combine(&sum)));
            ended.into_iter().for_each(|slice| self.record(slice));
        }
        Ok(finished)
    }

    /// The way by which this process's threads write to the slots, if they have.
    pub(crate) fn gate(&self) -> Option<&Arc<Gate>> {
        self.reads.as_ref().map(|reads| &reads.gate)
    }

    /// Whether [`check`](Self::check) has to wait for the chunks that are queued on the GPU.
    pub(crate) fn is_summing(&self) -> bool {
        self.sums.as_ref().is_some_and(|sums| sums.of_placed.awaits_a_kernel())
    }

    /// Compares the source's sum of a slice with that of our own pool. A slice that fails is never
    /// recorded, so no `write_done` can commit it or what follows.
    pub(crate) fn check(&mut self, to: Destination<'_>, slice: &Slice, expected: u32) -> bool {
        let Some(sums) = &mut self.sums else { return true };
        let found = match sums.placed.pop_front().map(|placed| (placed, sums.of_placed.pop())) {
            _ if !sums.checked.admits(slice) => None,
            Some((placed, sum)) => sum.filter(|_| placed == *slice),
            // Our own threads may be writing to a slice that has not been summed (M3).
            None if self.reads.is_some() => None,
            None => {
                let mut sum = RunningSum::new(slice.clone());
                let added =
                    sum.add(to.plan, to.extent, (to.region, to.slots), usize::MAX, to.boxes);
                added.ok().map(|()| sum.finish().finalize())
            }
        };
        (found == Some(expected)).then(|| sums.checked.record(slice)).is_some()
    }

    fn record(&mut self, slice: Slice) {
        self.placed.record(&slice);
        if let Some(Sums { placed, of_placed, .. }) = self.sums.as_deref_mut() {
            placed.push_back(slice);
            of_placed.push(None, true);
        }
    }
}

/// The cursor of `slice`, if that is the current one or may come next.
fn continued<'a>(
    cursor: &'a mut Option<Cursor>,
    slice: Slice,
    done: &Watermarks,
) -> Option<&'a mut Cursor> {
    match cursor {
        Some(cursor) => (*cursor.slice() == slice).then_some(cursor),
        None => done.admits(&slice).then(|| cursor.insert(Cursor::new(slice))),
    }
}
