//! The list of boxes that one launch copies, checked and in the kernel's form.

use super::Device;
use crate::TransportError;
use crate::memory::{AXES, Region, Strided};

const MAX_BOXES: usize = 2048;
const MAX_PAIRS: usize = 32 << 10;
/// The size of a full table.
pub(super) const TABLE_BYTES: usize =
    MAX_BOXES * size_of::<KernelBox>() + (MAX_PAIRS + 1) * size_of::<[u32; 2]>();
/// `THREADS` in `copy.cu`, and the units that a block moves at a time.
pub(super) const THREADS: u32 = 128;
const BLOCK_UNITS: u32 = 4 * THREADS;
/// A few times as many blocks as a large GPU runs at once. Beyond this, blocks loop.
const WANTED_BLOCKS: u32 = 8192;
/// The kernel counts a box's units in 32 bits, and steps past its end.
const MAX_BOX_BYTES: usize = 1 << 31;

/// Boxes in slot 0 of two regions, each to be copied for every pair of slots.
///
/// Its size is the sum of the planes and the blocks and not their product, which the host could not
/// list as fast as a GPU copies.
#[derive(Debug, Clone, Default)]
pub struct Repeated {
    /// Each with the bytes from one slot to the next, on both sides.
    pub boxes: Vec<(Strided<2>, [usize; 2])>,
    /// The source's slot and the target's.
    pub slots: Vec<[u32; 2]>,
}

impl Repeated {
    /// The most boxes, and the most pairs of slots, that one may have.
    pub const LIMITS: (usize, usize) = (MAX_BOXES, MAX_PAIRS);

    /// All that it copies.
    pub fn bytes(&self) -> usize {
        self.boxes.iter().map(|(runs, _)| runs.window.len()).sum::<usize>() * self.slots.len()
    }
}

/// `Box` in `copy.cu`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub(super) struct KernelBox {
    bases: [u64; 2],
    strides: [[u64; AXES]; 2],
    slot_strides: [u64; 2],
    counts: [u32; AXES],
    run: u32,
    width: u32,
    window_start: u32,
    window_len: u32,
    first_pair: u32,
    pairs: u32,
}

#[derive(Debug)]
pub(super) struct Table {
    pub(super) boxes: Vec<KernelBox>,
    /// The first pair serves every box that is copied once.
    pub(super) slots: Vec<[u32; 2]>,
}

/// One side of a box: its first byte, its strides, and the bytes between slots.
type End = (u64, [usize; AXES], usize);

impl Table {
    pub(super) fn new() -> Self {
        Self { boxes: Vec::new(), slots: vec![[0; 2]] }
    }

    pub(super) fn clear(&mut self) {
        self.boxes.clear();
        self.slots.truncate(1);
    }

    pub(super) fn has_room(&self, boxes: usize, pairs: usize) -> bool {
        self.boxes.len() + boxes <= MAX_BOXES && self.slots.len() + pairs <= MAX_PAIRS + 1
    }

    /// Adds a copy between two regions.
    pub(super) fn push_copy(
        &mut self,
        device: &Device,
        regions: [&Region; 2],
        runs: &Strided<2>,
    ) -> Result<(), TransportError> {
        let [from, to] = [0, 1].map(|side| end(device, regions[side], runs, side, (0, 0)));
        self.push(runs, [from?, to?], 0..1)
    }

    pub(super) fn push_repeated(
        &mut self,
        device: &Device,
        regions: [&Region; 2],
        repeated: &Repeated,
    ) -> Result<(), TransportError> {
        let highest =
            [0, 1].map(|side| repeated.slots.iter().map(|pair| pair[side]).max().unwrap_or(0));
        let first = self.slots.len() as u32;
        self.has_room(0, repeated.slots.len()).then_some(()).ok_or(TransportError::OutOfBounds)?;
        self.slots.extend(&repeated.slots);
        repeated.boxes.iter().try_for_each(|(runs, slot_strides)| {
            let [from, to] = [0, 1].map(|side| {
                end(device, regions[side], runs, side, (highest[side], slot_strides[side]))
            });
            self.push(runs, [from?, to?], first..self.slots.len() as u32)
        })
    }

    /// Adds copies between a region and the dense bytes in `buffer`, which they must fit.
    pub(super) fn push_dense(
        &mut self,
        (device, region): (&Device, &Region),
        boxes: &[Strided<1>],
        mut buffer: std::ops::Range<u64>,
        scatter: bool,
    ) -> Result<(), TransportError> {
        boxes.iter().try_for_each(|runs| {
            let (spread, mut strides, mut step) =
                (end(device, region, runs, 0, (0, 0))?, [0; AXES], runs.run);
            for axis in (0..AXES).rev() {
                (strides[axis], step) = (step, step * runs.counts[axis]);
            }
            // The window starts at the buffer, so the box's first byte would lie before it.
            let dense = (buffer.start.wrapping_sub(runs.window.start as u64), strides, 0);
            buffer.start += runs.window.len() as u64;
            (buffer.start <= buffer.end).then_some(()).ok_or(TransportError::OutOfBounds)?;
            self.push(runs, if scatter { [dense, spread] } else { [spread, dense] }, 0..1)
        })
    }

    fn push<const N: usize>(
        &mut self,
        runs: &Strided<N>,
        ends: [End; 2],
        pairs: std::ops::Range<u32>,
    ) -> Result<(), TransportError> {
        if runs.window.is_empty() {
            return Ok(());
        }
        if !self.has_room(1, 0) || runs.run * runs.counts.iter().product::<usize>() > MAX_BOX_BYTES
        {
            return Err(TransportError::OutOfBounds);
        }
        let steps = ends
            .iter()
            .flat_map(|&(base, strides, slot)| strides.into_iter().chain([base as usize, slot]));
        let misalignment =
            steps.fold(runs.run | runs.window.start | runs.window.end, |all, step| all | step);
        let width =
            [16, 4, 2].into_iter().find(|width| misalignment.is_multiple_of(*width)).unwrap_or(1);
        let units = |bytes: usize| (bytes / width) as u32;
        self.boxes.push(KernelBox {
            bases: ends.map(|end| end.0),
            strides: ends.map(|end| end.1.map(|stride| stride as u64)),
            slot_strides: ends.map(|end| end.2 as u64),
            counts: runs.counts.map(|count| count as u32),
            run: units(runs.run),
            width: width as u32,
            window_start: units(runs.window.start),
            window_len: units(runs.window.len()),
            first_pair: pairs.start,
            pairs: pairs.len() as u32,
        });
        Ok(())
    }

    pub(super) fn grid(&self) -> [u32; 3] {
        let most = |of: fn(&KernelBox) -> u32| self.boxes.iter().map(of).fold(1, u32::max);
        let boxes = self.boxes.len() as u32;
        let pairs = most(|it| it.pairs).min(WANTED_BLOCKS.div_ceil(boxes));
        let along = most(|it| it.window_len.div_ceil(BLOCK_UNITS))
            .min(WANTED_BLOCKS.div_ceil(boxes * pairs));
        [along, boxes, pairs]
    }
}

/// Checks that the box fits its span on `side`, even in the highest slot (M2).
fn end<const N: usize>(
    device: &Device,
    region: &Region,
    runs: &Strided<N>,
    side: usize,
    (highest_slot, slot_stride): (u32, usize),
) -> Result<End, TransportError> {
    let place = runs.places[side];
    let usable_len = || {
        region
            .spans()
            .get(place.span)?
            .len
            .checked_sub(slot_stride.checked_mul(highest_slot as usize)?)
    };
    runs.check(side, usable_len())?;
    let start = device.address_of(region, place.span).ok_or(TransportError::OutOfReach)?;
    Ok((start + place.offset as u64, place.strides, slot_stride))
}
