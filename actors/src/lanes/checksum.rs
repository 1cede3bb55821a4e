//! Sums a slice where it lies. Each end reads its own pool, so the whole way between is covered.

use kvferry_transports::memory::{Region, gather};

use crate::formatter::{Cursor, Extent, Plan, Slice, SlotTable};

/// Small enough to stay in a core's cache between gathering and summing.
const STEP_BYTES: usize = 32 << 10;

/// The CRC-32 of the slice's bytes in packed order.
pub(crate) fn checksum(
    plan: &Plan<1>,
    extent: &Extent,
    (region, slots): (&Region, &SlotTable),
    slice: &Slice,
) -> Option<u32> {
    let (mut cursor, mut sum) = (Cursor::new(slice.clone()), crc32fast::Hasher::new());
    let (mut boxes, mut bytes) = (Vec::new(), Vec::new());
    loop {
        let (_, over) = cursor.advance(plan, extent, [slots], STEP_BYTES, &mut boxes);
        bytes.clear();
        gather(region, &boxes, &mut bytes).ok()?;
        sum.update(&bytes);
        if over {
            return Some(sum.finalize());
        }
    }
}
