//! Checked copies between regions and dense buffers.

use std::ops::Range;

use super::kernel::{Cursor, copy_row, store_fence};
use super::{Region, Strided};
use crate::TransportError;

/// How a copy writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache, for bytes that fit there.
    Cached,
    /// Past the cache, which saves reading each line before overwriting it, on CPUs where that is
    /// faster.
    Streaming,
}

impl Stores {
    /// The faster choice for a transfer of `bytes` in all.
    pub fn for_transfer(bytes: u64) -> Self {
        if bytes >= 1 << 20 { Self::Streaming } else { Self::Cached }
    }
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::{AXES, CopyPool, Place, RegionPermit};
    use super::*;

    fn whole(len: usize) -> [Strided<1>; 1] {
        [Strided::new(len, [1; AXES], [Place::default()])]
    }

    fn zeroed(len: usize) -> Region {
        // SAFETY: each test makes one copy at a time, and never within one region (M3).
        Region::private(len, unsafe { RegionPermit::new() }).unwrap()
    }

    fn region_of(bytes: &[u8]) -> Region {
        let region = zeroed(bytes.len());
        scatter(bytes, &region, &whole(bytes.len()), Stores::Cached).unwrap();
        region
    }

    fn contents(region: &Region) -> Vec<u8> {
        let mut bytes = Vec::new();
        gather(region, &whole(region.spans()[0].len), &mut bytes).unwrap();
        bytes
    }

    /// A place with `gaps` after each axis, and every byte's offset in dense order.
    fn nested(run: usize, counts: [usize; AXES], gaps: [usize; AXES]) -> (Place, Vec<usize>) {
        let mut place = Place { span: 0, offset: gaps[0] * 7, strides: [0; AXES] };
        let mut offsets: Vec<_> = (place.offset..place.offset + run).collect();
        let mut extent = run;
        for axis in (0..AXES).rev() {
            let stride = extent + gaps[axis];
            let shifted = |index| offsets.iter().map(move |offset| offset + index * stride);
            offsets = (0..counts[axis]).flat_map(shifted).collect();
            (place.strides[axis], extent) = (stride, stride * counts[axis]);
        }
        (place, offsets)
    }

    proptest! {
        #[test]
        fn copies_move_exactly_the_window(
            run in prop_oneof![1..18_usize, 120..700_usize],
            counts in prop::array::uniform4(1..4_usize),
            gaps in prop::array::uniform2(prop::array::uniform4(0..3_usize)),
            cuts in any::<[prop::sample::Index; 2]>(),
            stores in prop_oneof![Just(Stores::Cached), Just(Stores::Streaming)],
        ) {
            let [(from, reads), (to, writes)] = gaps.map(|gaps| nested(run, counts, gaps));
            let [a, b] = cuts.map(|cut| cut.index(reads.len() + 1));
            let window = a.min(b)..a.max(b);
            let before: Vec<_> = (0..=reads[reads.len() - 1]).map(|at| (at % 251) as u8).collect();
            let blank = vec![255; writes[writes.len() - 1] + 9];
            let mut expected = blank.clone();
            window.clone().for_each(|at| expected[writes[at]] = before[reads[at]]);
            let (source, copied, scattered) = (region_of(&before), region_of(&blank), region_of(&blank));

            let pair = Strided { window: window.clone(), ..Strided::new(run, counts, [from, to]) };
            CopyPool::new(1).copy([&source, &copied], &[pair], stores).unwrap();
            prop_assert_eq!(&contents(&copied), &expected);

            let side = |place| [Strided { window: window.clone(), ..Strided::new(run, counts, [place]) }];
            let mut dense = Vec::new();
            gather(&source, &side(from), &mut dense).unwrap();
            scatter(&dense, &scattered, &side(to), stores).unwrap();
            prop_assert_eq!(&contents(&scattered), &expected);
        }
    }

    #[test]
    fn a_box_that_leaves_its_span_is_refused() {
        let region = zeroed(100);
        let strides = [0, 0, 0, 30];
        let fitting = Strided::new(10, [1, 1, 1, 4], [Place { span: 0, offset: 0, strides }]);
        let changes: [fn(&mut Strided<1>); 5] = [
            |runs| runs.places[0].offset = 1,
            |runs| runs.places[0].span = 1,
            |runs| runs.places[0].strides[3] = usize::MAX,
            |runs| runs.counts[0] = 0,
            |runs| runs.window.end += 1,
        ];
        assert!(gather(&region, std::slice::from_ref(&fitting), &mut Vec::new()).is_ok());
        for change in changes {
            let mut runs = fitting.clone();
            change(&mut runs);
            assert!(gather(&region, &[runs], &mut Vec::new()).is_err());
        }
    }

    #[test]
    fn helpers_share_a_large_copy() {
        let before: Vec<_> = (0..4_usize << 20).map(|at| (at % 251) as u8).collect();
        let (source, mut copy_pool) = (region_of(&before), CopyPool::new(3));
        let pages: Vec<_> = (0..1024)
            .map(|page| Place { offset: page * 4096, ..Place::default() })
            .map(|place| Strided::new(4096, [1; AXES], [place; 2]))
            .collect();
        for _ in 0..20 {
            let target = zeroed(before.len());
            copy_pool.copy([&source, &target], &pages, Stores::Streaming).unwrap();
            assert!(contents(&target) == before);
        }
    }
}
