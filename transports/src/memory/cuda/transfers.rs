//! The parts of a launch that cross PCIe by the copy engines, and so take no SM meanwhile.
//!
//! A copy engine moves only dense bytes. So they stop in a buffer on the device, which the kernel
//! reads or writes in place of the host's memory.

use std::ops::Range;

use crate::memory::{AXES, Strided};

/// The most that one launch's transfers move.
pub(super) const TRANSFER_BYTES: usize = 4 << 20;
/// The buffer on the device also has room to align them.
pub(super) const DEVICE_BUFFER_BYTES: usize = TRANSFER_BYTES + (64 << 10);
/// Bytes keep their address modulo this, so that the kernel's accesses stay as wide.
const ALIGNMENT: u64 = 16;

/// One call to the driver.
#[derive(Debug, PartialEq)]
pub(super) struct Transfer {
    /// Its provenance is exposed.
    pub(super) host: u64,
    pub(super) device: u64,
    pub(super) len: u64,
}

#[derive(Debug)]
pub(super) struct Transfers {
    /// It is empty where copy engines are not to be used.
    pub(super) buffer: Range<u64>,
    used: u64,
    /// Those before the kernel, and those after it.
    pub(super) lists: [Vec<Transfer>; 2],
}

impl Transfers {
    pub(super) fn new(buffer: Range<u64>) -> Self {
        Self { buffer, used: 0, lists: Default::default() }
    }

    pub(super) fn clear(&mut self) {
        self.used = 0;
        self.lists.iter_mut().for_each(Vec::clear);
    }

    /// Takes the box that starts at `host`, as the kernel's source or target, and returns where it
    /// then starts on the device. `None` if its window is not dense there, or there is no room.
    pub(super) fn add<const N: usize>(
        &mut self,
        side: usize,
        runs: &Strided<N>,
        (host, strides): (u64, [usize; AXES]),
    ) -> Option<u64> {
        (!self.buffer.is_empty()).then_some(())?;
        let (offset, len) = (dense_start(runs, strides)? as u64, runs.window.len() as u64);
        let (host, next, list) =
            (host.wrapping_add(offset), self.buffer.start + self.used, &mut self.lists[side]);
        let adjoins =
            |last: &&mut Transfer| (last.host + last.len, last.device + last.len) == (host, next);
        let last = list.last_mut().filter(adjoins);
        let aligned = next.next_multiple_of(ALIGNMENT) + host % ALIGNMENT;
        let device = Some(if last.is_some() { next } else { aligned });
        let device = device.filter(|device| device + len <= self.buffer.end)?;
        match last {
            Some(last) => last.len += len,
            None => list.push(Transfer { host, device, len }),
        }
        self.used = device + len - self.buffer.start;
        Some(device.wrapping_sub(offset))
    }
}

/// The strides of a box whose runs lie end to end, in order.
pub(super) fn dense_strides<const N: usize>(runs: &Strided<N>) -> [usize; AXES] {
    let (mut strides, mut step) = ([0; AXES], runs.run);
    for axis in (0..AXES).rev() {
        (strides[axis], step) = (step, step * runs.counts[axis]);
    }
    strides
}

/// The offset of the window's lowest byte, if its bytes leave no gap.
fn dense_start<const N: usize>(runs: &Strided<N>, strides: [usize; AXES]) -> Option<usize> {
    let (in_order, axes) = (dense_strides(runs), (0..AXES).filter(|&axis| runs.counts[axis] > 1));
    if axes.clone().all(|axis| strides[axis] == in_order[axis]) {
        return Some(runs.window.start);
    }
    let extent = runs.run + axes.map(|axis| (runs.counts[axis] - 1) * strides[axis]).sum::<usize>();
    let whole = runs.run * runs.counts.iter().product::<usize>();
    (runs.window == (0..whole) && extent == whole).then_some(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Place;

    #[test]
    fn only_windows_without_gaps_are_taken_and_neighbours_are_joined() {
        let (in_order, transposed, spread) = ([0, 0, 48, 16], [0, 0, 16, 32], [0, 0, 64, 16]);
        let runs =
            |window| Strided { run: 16, counts: [1, 1, 2, 3], places: [Place::default()], window };
        let mut transfers = Transfers::new(1024..1224);
        assert_eq!(transfers.add(1, &runs(20..96), (5000, in_order)), Some(1036 - 20));
        assert_eq!(transfers.add(1, &runs(0..96), (5096, transposed)), Some(1112));
        assert_eq!(transfers.lists[1], [Transfer { host: 5020, device: 1036, len: 172 }]);
        assert_eq!(transfers.add(1, &runs(0..96), (5192, in_order)), None, "there is no room");
        transfers.clear();
        assert_eq!(transfers.add(1, &runs(0..96), (0, spread)), None);
        assert_eq!(transfers.add(1, &runs(0..80), (0, transposed)), None);
    }
}
