//! The packed lane at the target: places one source's chunks in a delivery's slots.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_transports::Link;
use kvferry_transports::memory::{Region, Stores, Strided, scatter};

use super::gpus::Gpu;
use crate::formatter::{BlockTable, Cursor, Extent, Plan, Slice};
use crate::pool::PoolCore;
use crate::protocol::Watermarks;

/// A chunk names only its slice. Where its bytes go follows from the target's own request, so no
/// peer can make one land anywhere else (S6).
pub(crate) struct PackedReceiver {
    plan: Rc<Plan<1>>,
    extent: Extent,
    table: Arc<BlockTable>,
    region: Arc<Region>,
    stores: Stores,
    /// With the pool on a GPU, a chunk that counts as placed has only been queued there.
    gpu: Option<Rc<Gpu>>,
    pub(crate) placed: Watermarks,
    cursor: Option<Cursor>,
    burst: Option<Burst>,
}

/// The chunks since the source's last pause.
struct Burst {
    first_arrived: Instant,
    first_bytes: usize,
    later_bytes: usize,
}

impl PackedReceiver {
    pub(crate) fn new(
        (plan, layers): (Rc<Plan<1>>, &Range<u32>),
        (pool, table): (&PoolCore, Arc<BlockTable>),
        stores: Stores,
        gpu: Option<Rc<Gpu>>,
    ) -> Self {
        let (extent, region) = (table.extent(pool.block_tokens()), Arc::clone(&pool.region));
        let placed = Watermarks::new(layers, extent.blocks());
        Self { plan, extent, table, region, stores, gpu, placed, cursor: None, burst: None }
    }

    /// Ends the current burst, and returns how long it took to arrive. A chunk is seen only once it
    /// is whole, so the first is taken to have come at the rate of the others.
    pub(crate) fn end_burst(&mut self, now: Instant) -> Option<Duration> {
        let Burst { first_arrived, first_bytes, later_bytes } = self.burst.take()?;
        let share = first_bytes as f64 / later_bytes.max(first_bytes).max(1) as f64;
        Some((now - first_arrived).mul_f64(1.0 + share))
    }

    /// Returns false if the chunk is not the one that comes next.
    pub(crate) fn place(
        &mut self,
        link: &Rc<Link>,
        slice: Slice,
        mut body: &[u8],
        boxes: &mut Vec<Strided<1>>,
    ) -> bool {
        match &mut self.burst {
            Some(burst) => burst.later_bytes += body.len(),
            none => {
                *none = Some(Burst {
                    first_arrived: Instant::now(),
                    first_bytes: body.len(),
                    later_bytes: 0,
                })
            }
        }
        let cursor = match &mut self.cursor {
            Some(cursor) if *cursor.slice() == slice => cursor,
            None if self.placed.admits(&slice) => self.cursor.insert(Cursor::new(slice)),
            _ => return false,
        };
        loop {
            let (len, over) =
                cursor.advance(&self.plan, &self.extent, [&self.table.slots], body.len(), boxes);
            let (now, later) = body.split_at(len);
            let placed = match &self.gpu {
                None => scatter(now, &self.region, boxes, self.stores),
                Some(gpu) => gpu.scatter(link, now, (&self.region, boxes)),
            };
            if placed.is_err() || (over && !later.is_empty()) {
                return false;
            }
            if over {
                self.placed.record(cursor.slice());
                self.cursor = None;
                return true;
            }
            if later.is_empty() {
                return true;
            }
            body = later;
        }
    }
}
