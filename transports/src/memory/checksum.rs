//! The CRC-32 of bytes where they lie in a pool.

pub use crc32fast::Hasher as Checksum;

use super::copy::gather_raw;
use super::{Region, Strided};
use crate::TransportError;

/// Shorter runs are gathered first, since each call to sum some bytes has a fixed cost.
const SHORTEST_RUN: usize = 2048;
/// This many gathered bytes stay in a core's first cache.
const STEP_BYTES: usize = 16 << 10;

/// Adds the dense bytes of `boxes`, as they lie in their first place.
pub fn add_to_checksum<const N: usize>(
    sum: &mut Checksum,
    region: &Region,
    boxes: &[Strided<N>],
) -> Result<(), TransportError> {
    let mut dense = Vec::new();
    for Strided { run, counts, places, window } in boxes {
        let runs =
            [Strided { run: *run, counts: *counts, places: [places[0]], window: window.clone() }];
        let base = runs[0].base(0, region)?;
        if *run >= SHORTEST_RUN {
            runs[0].for_each_run(|[offset], len| {
                // SAFETY: the run lies in a live span (M1, M2), and nothing is writing to it (M3).
                sum.update(unsafe { std::slice::from_raw_parts(base.add(offset), len) });
            });
            continue;
        }
        for start in (0..window.len()).step_by(STEP_BYTES) {
            let wanted = start..window.len().min(start + STEP_BYTES);
            dense.resize(wanted.len(), 0);
            // SAFETY: `dense` has the wanted length, and is no part of the region.
            unsafe { gather_raw(region, &runs, wanted, dense.as_mut_ptr()) }?;
            sum.update(&dense);
        }
    }
    Ok(())
}
