//! Places one source's packed chunks in a delivery's slots.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_transports::Link;
use kvferry_transports::memory::{Region, Stores, Strided, scatter};

use super::gpus::Gpu;
use crate::formatter::{BlockTable, Cursor, Extent, Plan, Slice};
use crate::protocol::Watermarks;

/// A chunk names only its slice. Where its bytes go follows from the target's own request, so no
/// peer can make one land anywhere else (S6).
pub(crate) struct PackedReceiver {
    pub(crate) plan: Rc<Plan<1>>,
    pub(crate) extent: Extent,
    pub(crate) table: Arc<BlockTable>,
    pub(crate) region: Arc<Region>,
    pub(crate) stores: Stores,
    /// Where the pool is on one, a chunk that is placed has only been handed to it.
    pub(crate) gpu: Option<Rc<Gpu>>,
    pub(crate) placed: Watermarks,
    pub(crate) cursor: Option<Cursor>,
    pub(crate) burst: Option<Burst>,
}

/// The chunks since the source's last pause.
pub(crate) struct Burst {
    first_arrived: Instant,
    first_bytes: usize,
    later_bytes: usize,
}

impl Burst {
    /// A chunk is seen only once it is whole, so the first is taken to have come at the others' rate.
    pub(crate) fn duration(&self, now: Instant) -> Duration {
        let share = self.first_bytes as f64 / self.later_bytes.max(self.first_bytes).max(1) as f64;
        (now - self.first_arrived).mul_f64(1.0 + share)
    }
}

impl PackedReceiver {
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
