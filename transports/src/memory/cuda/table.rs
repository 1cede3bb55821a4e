//! The list of boxes that one launch copies, checked and in the kernel's form.

use std::ops::Range;

use super::Device;
use super::transfers::{Transfers, dense_strides};
use crate::TransportError;
use crate::memory::{AXES, Direction, Region, Strided, total_len};

const MAX_BOXES: usize = 2048;
const MAX_PAIRS: usize = 32 << 10;
/// The size of a full table.
pub(super) const TABLE_BYTES: usize = MAX_BOXES * (size_of::<KernelBox>() + size_of::<u32>())
    + (MAX_PAIRS + 1) * size_of::<[u32; 2]>();
/// These three are as in `copy.cu`.
pub(super) const THREADS: u32 = 128;
pub(super) const TEAMS: u32 = 4;
const NO_SUM: u32 = u32::MAX;
/// The units that a team moves at a time.
const TEAM_UNITS: u32 = 4 * THREADS;
/// With this many parts each, the teams finish at about the same time.
const PARTS_A_TEAM: u32 = 8;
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
    sum: u32,
    bytes_after: u32,
}

#[derive(Debug)]
pub(super) struct Table {
    pub(super) boxes: Vec<KernelBox>,
    /// The first pair serves every box that is copied once.
    pub(super) slots: Vec<[u32; 2]>,
    /// The bytes that each checksum covers.
    pub(super) sums: Vec<usize>,
    pub(super) transfers: Transfers,
    /// Whether the kernel itself reads or writes the host's memory.
    pub(super) crosses_pcie: bool,
}

/// One side of a box.
#[derive(Clone, Copy)]
struct End {
    /// Its first byte, for kernels and, if it is the host's memory, for the host.
    base: u64,
    host: Option<u64>,
    strides: [usize; AXES],
    slot_stride: usize,
}

/// Contiguous bytes that kernels can reach.
pub(super) struct Dense {
    pub(super) addresses: Range<u64>,
    /// Where the host finds the first, if they are in its memory.
    pub(super) host: Option<u64>,
}

impl Dense {
    /// Some bytes of a region's first span.
    pub(super) fn of(
        device: &Device,
        region: &Region,
        bytes: Range<usize>,
    ) -> Result<Self, TransportError> {
        let span = region.spans().first().filter(|span| bytes.end <= span.len);
        span.ok_or(TransportError::OutOfBounds)?;
        let (start, host) = start_of(device, region, 0)?;
        let addresses = start + bytes.start as u64..start + bytes.end as u64;
        Ok(Self { addresses, host: host.map(|host| host + bytes.start as u64) })
    }
}

impl Table {
    /// `buffer` is device memory for the copy engines, and may be empty.
    pub(super) fn new(buffer: Range<u64>) -> Self {
        let (boxes, sums, crosses_pcie) = Default::default();
        Self { boxes, slots: vec![[0; 2]], sums, transfers: Transfers::new(buffer), crosses_pcie }
    }

    pub(super) fn clear(&mut self) {
        self.boxes.clear();
        self.slots.truncate(1);
        self.sums.clear();
        self.transfers.clear();
        self.crosses_pcie = false;
    }

    /// There is then room for a checksum too.
    pub(super) fn has_room(&self, boxes: usize, pairs: usize) -> bool {
        self.boxes.len() + boxes <= MAX_BOXES
            && self.slots.len() + pairs <= MAX_PAIRS + 1
            && self.sums.len() < MAX_BOXES
    }

    /// Adds a copy between two regions.
    pub(super) fn push_copy(
        &mut self,
        device: &Device,
        regions: [&Region; 2],
        runs: &Strided<2>,
    ) -> Result<(), TransportError> {
        let [from, to] = [0, 1].map(|side| end(device, regions[side], runs, side, (0, 0)));
        self.push(runs, [from?, to?], 0..1, None)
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
            self.push(runs, [from?, to?], first..self.slots.len() as u32, None)
        })
    }

    /// Adds copies between a region and `dense`, which they must fit. If they are to be `summed`,
    /// that adds one checksum.
    pub(super) fn push_dense(
        &mut self,
        direction: Direction,
        (device, region): (&Device, &Region),
        boxes: &[Strided<1>],
        Dense { addresses, host }: Dense,
        summed: bool,
    ) -> Result<(), TransportError> {
        let (len, sum, mut done) = (total_len(boxes), self.sums.len() as u32, 0);
        if len as u64 > addresses.end - addresses.start || !self.has_room(boxes.len(), 0) {
            return Err(TransportError::OutOfBounds);
        }
        self.sums.extend(summed.then_some(len));
        boxes.iter().try_for_each(|runs| {
            // The window starts where the last one ended, so the box's first byte lies before that.
            let base = |start: u64| (start + done as u64).wrapping_sub(runs.window.start as u64);
            let (base, host, strides) =
                (base(addresses.start), host.map(base), dense_strides(runs));
            let mut ends = [
                end(device, region, runs, 0, (0, 0))?,
                End { base, host, strides, slot_stride: 0 },
            ];
            if direction == Direction::Scatter {
                ends.reverse();
            }
            done += runs.window.len();
            self.push(runs, ends, 0..1, summed.then_some([sum, (len - done) as u32]))
        })
    }

    /// `sum` is the number of a checksum, and the bytes of it that follow this box.
    fn push<const N: usize>(
        &mut self,
        runs: &Strided<N>,
        mut ends: [End; 2],
        pairs: Range<u32>,
        sum: Option<[u32; 2]>,
    ) -> Result<(), TransportError> {
        if runs.window.is_empty() {
            return Ok(());
        }
        if self.boxes.len() == MAX_BOXES
            || runs.run * runs.counts.iter().product::<usize>() > MAX_BOX_BYTES
        {
            return Err(TransportError::OutOfBounds);
        }
        for (side, end) in ends.iter_mut().enumerate() {
            let host = end.host.filter(|_| pairs == (0..1));
            match host.and_then(|host| self.transfers.add(side, runs, (host, end.strides))) {
                Some(on_device) => end.base = on_device,
                None => self.crosses_pcie |= end.host.is_some(),
            }
        }
        let [sum, bytes_after] = sum.unwrap_or([NO_SUM, 0]);
        let steps = (ends.iter())
            .flat_map(|end| end.strides.into_iter().chain([end.base as usize, end.slot_stride]));
        let misalignment =
            steps.fold(runs.run | runs.window.start | runs.window.end, |all, step| all | step);
        let width =
            [16, 4, 2].into_iter().find(|width| misalignment.is_multiple_of(*width)).unwrap_or(1);
        let units = |bytes: usize| (bytes / width) as u32;
        self.boxes.push(KernelBox {
            bases: ends.map(|end| end.base),
            strides: ends.map(|end| end.strides.map(|stride| stride as u64)),
            slot_strides: ends.map(|end| end.slot_stride as u64),
            counts: runs.counts.map(|count| count as u32),
            run: units(runs.run),
            width: width as u32,
            window_start: units(runs.window.start),
            window_len: units(runs.window.len()),
            first_pair: pairs.start,
            pairs: pairs.len() as u32,
            sum,
            bytes_after,
        });
        Ok(())
    }

    /// The blocks to launch, which are at most `blocks`, and the kernel's `Cuts`.
    pub(super) fn grid(&self, blocks: u32) -> (u32, [u32; 2]) {
        let most = |of: fn(&KernelBox) -> u32| self.boxes.iter().map(of).fold(1, u32::max);
        let (boxes, wanted) = (self.boxes.len() as u32, blocks * TEAMS * PARTS_A_TEAM);
        let pairs = most(|it| it.pairs).min(wanted.div_ceil(boxes));
        let along =
            most(|it| it.window_len.div_ceil(TEAM_UNITS)).min(wanted.div_ceil(boxes * pairs));
        (blocks.min((along * boxes * pairs).div_ceil(TEAMS)), [along, pairs])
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
    let ((start, host), offset) = (start_of(device, region, place.span)?, place.offset as u64);
    let (base, host) = (start + offset, host.map(|host| host + offset));
    Ok(End { base, host, strides: place.strides, slot_stride })
}

/// Where kernels find a span, and where the host does if it is in the host's memory.
fn start_of(
    device: &Device,
    region: &Region,
    span: usize,
) -> Result<(u64, Option<u64>), TransportError> {
    let host = region.spans().get(span).filter(|_| region.device().is_none());
    let start = device.address_of(region, span).ok_or(TransportError::OutOfReach)?;
    Ok((start, host.map(|span| span.start.expose_provenance().get() as u64)))
}
