//! Copies that wait for their own stream, for callers' threads, the store's and a link's.

use super::staging_buffer::{PooledBuffer, StagingBuffer};
use super::transfers::TRANSFER_BYTES;
use super::{Repeated, STAGED_BYTES};
use crate::TransportError;
use crate::memory::{self, Checksum, Direction, Region, Stores, Strided, total_len};

/// Copies each box from the first region to the second, of which at least one is on a device.
pub fn copy(regions: [&Region; 2], boxes: &[Strided<2>]) -> Result<(), TransportError> {
    let mut staging = staging_for(&regions)?;
    let device = staging.device();
    if regions.iter().any(|region| device.address_of(region, 0).is_none()) {
        drop(staging);
        return copy_through_host(regions, boxes);
    }
    let most = if staging.options.copy_engines { TRANSFER_BYTES } else { usize::MAX };
    for_each_batch(boxes, most, |batch| {
        batch.iter().try_for_each(|runs| staging.table.push_copy(device, regions, runs))?;
        run(&mut staging)
    })
}

/// Copies between two regions that one device can reach.
pub fn copy_repeated(regions: [&Region; 2], repeated: &Repeated) -> Result<(), TransportError> {
    let mut staging = staging_for(&regions)?;
    let device = staging.device();
    staging.table.push_repeated(device, regions, repeated)?;
    run(&mut staging)
}

/// As [`gather`](memory::gather), from a region anywhere.
pub fn download(
    region: &Region,
    boxes: &[Strided<1>],
    dense: &mut Vec<u8>,
) -> Result<(), TransportError> {
    if region.device().is_none() {
        return memory::gather(region, boxes, dense);
    }
    let mut pinned = PinnedBuffer::for_region(region)?;
    for_each_batch(boxes, STAGED_BYTES, |batch| {
        pinned.copy(Direction::Gather, region, [batch], false)?;
        dense.extend_from_slice(&pinned.bytes()[..total_len(batch)]);
        Ok(())
    })
}

/// As [`scatter`](memory::scatter), into a region anywhere.
pub fn upload(
    mut dense: &[u8],
    region: &Region,
    boxes: &[Strided<1>],
) -> Result<(), TransportError> {
    if region.device().is_none() {
        return memory::scatter(dense, region, boxes, Stores::Cached);
    }
    (total_len(boxes) == dense.len()).then_some(()).ok_or(TransportError::OutOfBounds)?;
    let mut pinned = PinnedBuffer::for_region(region)?;
    for_each_batch(boxes, STAGED_BYTES, |batch| {
        let len = total_len(batch);
        pinned.bytes()[..len].copy_from_slice(dense.split_off(..len).unwrap_or_default());
        pinned.copy(Direction::Scatter, region, [batch], false).map(drop)
    })
}

/// [`STAGED_BYTES`] of host memory that a device's kernels reach, and that a socket can use as it is.
pub struct PinnedBuffer(PooledBuffer);

impl PinnedBuffer {
    /// A buffer for the device that has `region`.
    pub fn for_region(region: &Region) -> Result<Self, TransportError> {
        staging_for(&[region]).map(Self)
    }

    /// All of it.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.0.buffer()
    }

    /// Copies between a region and the start of this buffer, where `parts` lie end to end. If they
    /// are to be `summed`, returns the checksum of each.
    pub fn copy<'a>(
        &mut self,
        direction: Direction,
        region: &Region,
        parts: impl IntoIterator<Item = &'a [Strided<1>]>,
        summed: bool,
    ) -> Result<Vec<Checksum>, TransportError> {
        let (Self(staging), mut at, mut sums) = (self, 0, Vec::new());
        for boxes in parts {
            if !staging.table.has_room(boxes.len(), 0) {
                run(staging)?;
                sums.extend(staging.take_sums());
            }
            let (device, dense) = (staging.device(), staging.dense(at..at + total_len(boxes)));
            let listed =
                staging.table.push_dense(direction, (device, region), boxes, dense, summed);
            listed.inspect_err(|_| staging.table.clear())?;
            at += total_len(boxes);
        }
        run(staging)?;
        sums.extend(staging.take_sums());
        Ok(sums)
    }
}

/// A staging buffer for the first of `regions` that is on a device.
fn staging_for(regions: &[&Region]) -> Result<PooledBuffer, TransportError> {
    let found = regions.iter().find_map(|region| Some((region.device()?, region.copy_options)));
    let (device, options) = found.ok_or(TransportError::OutOfReach)?;
    Ok(StagingBuffer::take(device, options)?)
}

fn copy_through_host([from, to]: [&Region; 2], boxes: &[Strided<2>]) -> Result<(), TransportError> {
    let mut dense = Vec::new();
    for_each_batch(boxes, STAGED_BYTES, |batch| {
        let side = |side: usize| {
            let one = |runs: &Strided<2>| Strided {
                run: runs.run,
                counts: runs.counts,
                places: [runs.places[side]],
                window: runs.window.clone(),
            };
            batch.iter().map(one).collect::<Vec<_>>()
        };
        dense.clear();
        download(from, &side(0), &mut dense).and_then(|()| upload(&dense, to, &side(1)))
    })
}

fn run(staging: &mut PooledBuffer) -> Result<(), TransportError> {
    // SAFETY: the staging buffer has been waited for (C4), and is again before the regions' borrows
    // end (C3).
    let launched = unsafe { staging.launch() };
    Ok(staging.wait().and(launched)?)
}

/// Cuts `boxes` into batches of at most `bytes` that fit one launch, and passes each to `take`.
fn for_each_batch<const N: usize>(
    boxes: &[Strided<N>],
    bytes: usize,
    take: impl FnMut(&[Strided<N>]) -> Result<(), TransportError>,
) -> Result<(), TransportError> {
    let batches = memory::split(boxes, bytes);
    batches.iter().flat_map(|batch| batch.chunks(Repeated::LIMITS.0)).try_for_each(take)
}
