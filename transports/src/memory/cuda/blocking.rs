//! Copies that wait for their own stream, for callers' threads and the store's.

use super::staging_buffer::{PooledBuffer, StagingBuffer};
use super::{Repeated, STAGED_BYTES};
use crate::TransportError;
use crate::memory::{self, Region, Stores, Strided, total_len};

/// Copies each box from the first region to the second, of which at least one is on a device.
pub fn copy(regions: [&Region; 2], boxes: &[Strided<2>]) -> Result<(), TransportError> {
    let device =
        regions.iter().find_map(|region| region.device()).ok_or(TransportError::OutOfReach)?;
    if regions.iter().any(|region| device.address_of(region, 0).is_none()) {
        return copy_through_host(regions, boxes);
    }
    let mut staging = StagingBuffer::take(device)?;
    boxes.chunks(Repeated::LIMITS.0).try_for_each(|boxes| {
        boxes.iter().try_for_each(|runs| staging.table.push_copy(device, regions, runs))?;
        run(&mut staging)
    })
}

/// Copies between two regions that one device can reach.
pub fn copy_repeated(regions: [&Region; 2], repeated: &Repeated) -> Result<(), TransportError> {
    let device =
        regions.iter().find_map(|region| region.device()).ok_or(TransportError::OutOfReach)?;
    let mut staging = StagingBuffer::take(device)?;
    staging.table.push_repeated(device, regions, repeated)?;
    run(&mut staging)
}

/// As [`gather`](memory::gather), from a region anywhere.
pub fn download(
    region: &Region,
    boxes: &[Strided<1>],
    dense: &mut Vec<u8>,
) -> Result<(), TransportError> {
    let Some(device) = region.device() else { return memory::gather(region, boxes, dense) };
    let mut staging = StagingBuffer::take(device)?;
    for_each_batch(boxes, |batch, len| {
        let buffer = staging.on_device(0..len);
        staging.table.push_dense((device, region), batch, buffer, false)?;
        run(&mut staging).map(|()| dense.extend_from_slice(&staging.buffer()[..len]))
    })
}

/// As [`scatter`](memory::scatter), into a region anywhere.
pub fn upload(
    mut dense: &[u8],
    region: &Region,
    boxes: &[Strided<1>],
) -> Result<(), TransportError> {
    let Some(device) = region.device() else {
        return memory::scatter(dense, region, boxes, Stores::Cached);
    };
    (total_len(boxes) == dense.len()).then_some(()).ok_or(TransportError::OutOfBounds)?;
    let mut staging = StagingBuffer::take(device)?;
    for_each_batch(boxes, |batch, len| {
        let buffer = staging.on_device(0..len);
        staging.buffer()[..len].copy_from_slice(dense.split_off(..len).unwrap_or_default());
        staging.table.push_dense((device, region), batch, buffer, true)?;
        run(&mut staging)
    })
}

fn copy_through_host([from, to]: [&Region; 2], boxes: &[Strided<2>]) -> Result<(), TransportError> {
    let mut dense = Vec::new();
    for_each_batch(boxes, |batch, _| {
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

/// Cuts `boxes` into batches that fit a staging buffer, and passes each to `take` with its length.
fn for_each_batch<const N: usize>(
    boxes: &[Strided<N>],
    mut take: impl FnMut(&[Strided<N>], usize) -> Result<(), TransportError>,
) -> Result<(), TransportError> {
    let (mut batch, mut len) = (Vec::new(), 0);
    for runs in boxes {
        let mut start = runs.window.start;
        while start < runs.window.end {
            let end = runs.window.end.min(start + STAGED_BYTES - len);
            batch.push(Strided { window: start..end, ..*runs });
            (len, start) = (len + end - start, end);
            if len == STAGED_BYTES || batch.len() == Repeated::LIMITS.0 {
                take(&batch, std::mem::take(&mut len))?;
                batch.clear();
            }
        }
    }
    if batch.is_empty() { Ok(()) } else { take(&batch, len) }
}
