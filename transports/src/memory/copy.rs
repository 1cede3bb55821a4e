//! Checked copies between regions and dense buffers.

use std::ops::Range;

use super::kernel::{Cursor, Stores, copy_row, store_fence};
use super::{AXES, Place, Region, Strided};
use crate::TransportError;

/// Which way a copy goes between a pool and dense bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Out of the pool.
    Gather,
    /// Into the pool.
    Scatter,
}

/// Appends the windows of `boxes` to `dense`.
pub fn gather(
    region: &Region,
    boxes: &[Strided<1>],
    dense: &mut Vec<u8>,
) -> Result<(), TransportError> {
    let len = total_len(boxes);
    dense.reserve(len);
    // SAFETY: `len` bytes are reserved past the end, and a successful gather fills them all.
    unsafe {
        gather_raw(region, boxes, 0..len, dense.as_mut_ptr().add(dense.len()))?;
        dense.set_len(dense.len() + len);
    }
    Ok(())
}

/// Copies the part `wanted` of what [`gather`] would append.
///
/// # Safety
/// `dense` must be valid for writing `wanted.len()` bytes, outside the region.
pub(crate) unsafe fn gather_raw(
    region: &Region,
    boxes: &[Strided<1>],
    wanted: Range<usize>,
    mut dense: *mut u8,
) -> Result<(), TransportError> {
    let mut position = 0;
    for runs in boxes {
        let base = runs.base(0, region)?;
        let len = runs.window.len();
        let clip = |at: usize| runs.window.start + at.saturating_sub(position).min(len);
        runs.for_each_row(clip(wanted.start)..clip(wanted.end), |row| {
            // SAFETY: the row lies in a live span (M1, M2) and is leased (M3). The clipped
            // windows add up to at most `wanted.len()` bytes.
            unsafe {
                let from = Cursor { at: base.add(row.offsets[0]), stride: runs.row_stride(0) };
                let to = Cursor { at: dense, stride: row.run };
                copy_row(from, to, row.run, row.count, Stores::Cached);
                dense = dense.add(row.run * row.count);
            }
        });
        position += len;
    }
    Ok(())
}

/// Spreads `dense` over the windows of `boxes`. The bytes are visible on return (S2).
pub fn scatter(
    dense: &[u8],
    region: &Region,
    boxes: &[Strided<1>],
    stores: Stores,
) -> Result<(), TransportError> {
    if total_len(boxes) != dense.len() {
        return Err(TransportError::OutOfBounds);
    }
    let mut next = dense.as_ptr().cast_mut();
    let result = boxes.iter().try_for_each(|runs| {
        let base = runs.base(0, region)?;
        runs.for_each_row(runs.window.clone(), |row| {
            // SAFETY: the row lies in a live span (M1, M2) and is leased (M3). The windows add
            // up to `dense.len()`, which is only read.
            unsafe {
                let to = Cursor { at: base.add(row.offsets[0]), stride: runs.row_stride(0) };
                copy_row(Cursor { at: next, stride: row.run }, to, row.run, row.count, stores);
                next = next.add(row.run * row.count);
            }
        });
        Ok(())
    });
    store_fence();
    result
}

/// Copies between the windows of `boxes` and the dense bytes at `offset` of another region's first
/// span. The bytes are visible on return.
pub(crate) fn copy_dense(
    direction: Direction,
    (region, boxes): (&Region, &[Strided<1>]),
    (buffer, offset): (&Region, usize),
    stores: Stores,
) -> Result<(), TransportError> {
    let len = total_len(boxes);
    let dense = Strided::new(len, [1; AXES], [Place { offset, ..Place::default() }]);
    let dense = dense.base(0, buffer)?.wrapping_add(offset);
    // SAFETY: the dense bytes lie in a live span (M1, M2), which is this copy's alone (M3).
    unsafe {
        match direction {
            Direction::Gather => gather_raw(region, boxes, 0..len, dense),
            Direction::Scatter => {
                scatter(std::slice::from_raw_parts(dense, len), region, boxes, stores)
            }
        }
    }
}

/// Copies each box from its first place to its second. The caller must fence.
pub(super) fn copy_boxes(
    [source, target]: [&Region; 2],
    boxes: &[Strided<2>],
    stores: Stores,
) -> Result<(), TransportError> {
    for runs in boxes {
        let bases = [runs.base(0, source)?, runs.base(1, target)?];
        runs.for_each_row(runs.window.clone(), |row| {
            // SAFETY: both rows lie in live spans (M1, M2). One slot is leased for reading and
            // the other for writing, so they are different slots (M3).
            unsafe {
                let [from, to] = [0, 1].map(|side| Cursor {
                    at: bases[side].add(row.offsets[side]),
                    stride: runs.row_stride(side),
                });
                copy_row(from, to, row.run, row.count, stores);
            }
        });
    }
    Ok(())
}

/// The addresses and lengths of the runs in `boxes`, neighbours joined, for a vectored send.
/// `None` if that takes more than `most` entries.
pub(crate) fn list_runs(
    region: &Region,
    boxes: &[Strided<1>],
    most: usize,
) -> Result<Option<Vec<(*mut u8, usize)>>, TransportError> {
    let mut list: Vec<(*mut u8, usize)> = Vec::with_capacity(boxes.len().min(most));
    for runs in boxes {
        let base = runs.base(0, region)?;
        if runs.window.len() > most.saturating_mul(runs.run) {
            return Ok(None);
        }
        runs.for_each_run(|[offset], len| match (list.last_mut(), base.wrapping_add(offset)) {
            (Some((last, last_len)), at) if last.wrapping_add(*last_len) == at => *last_len += len,
            (_, at) => list.push((at, len)),
        });
        if list.len() > most {
            return Ok(None);
        }
    }
    Ok(Some(list))
}

pub(crate) fn check_bounds(region: &Region, boxes: &[Strided<1>]) -> Result<(), TransportError> {
    boxes.iter().try_for_each(|runs| runs.base(0, region).map(drop))
}

pub(crate) fn total_len<const N: usize>(boxes: &[Strided<N>]) -> usize {
    boxes.iter().fold(0, |sum, runs| sum.saturating_add(runs.window.len()))
}
