//! Moves a source's slices, on either lane, a turn at a time.

use std::rc::Rc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::{Crew, Stores, Strided};

use super::desk::Claim;
use super::driver::Core;
use crate::formatter::{Cost, Cursor, Extent, Plan, Side, Slice, SlotTable};
use crate::pool::PoolCore;
use crate::protocol::{ChunkHeader, encode};

/// Bytes in a turn. Each takes some 150 µs, which is the longest that other work waits.
const MAPPED_TURN: usize = 2 << 20;
const PACKED_TURN: usize = 512 << 10;

pub(super) enum SourcePlan {
    Mapped(Plan<2>),
    Packed(Plan<1>),
}

/// The threads and lists that every leg uses in its turn.
pub(super) struct Workbench {
    crew: Crew,
    copies: Vec<Strided<2>>,
    gathers: Vec<Strided<1>>,
    header: Vec<u8>,
}

impl Workbench {
    pub(super) fn new(copy_threads: usize) -> Self {
        let (copies, gathers, header) = Default::default();
        Self { crew: Crew::new(copy_threads), copies, gathers, header }
    }
}

pub(super) struct Mover {
    plan: Rc<SourcePlan>,
    pub(super) extent: Extent,
    pub(super) cost: Cost,
    cursor: Option<Cursor>,
    /// The slice is all posted, but the link may still be reading it from the pool (S4).
    draining: bool,
}

impl Mover {
    /// Plans for this pair of shards and pools, or finds the plan in the cache.
    pub(super) fn plan(core: &Core, pool: &PoolCore, claim: &Claim) -> Self {
        let plan = claim.pool.plans.get_or((pool.id, claim.request.turn), || {
            let source = Side { shard: &core.settings().shard, layout: &pool.layout };
            let target = Side { shard: &claim.connection.peer.shard, layout: &claim.pool.layout };
            match claim.pool.mapped {
                Some(_) => {
                    SourcePlan::Mapped(Plan::between(&pool.model, &claim.share, [source, target]))
                }
                None => {
                    SourcePlan::Packed(Plan::packing(&pool.model, &claim.share, [source, target]))
                }
            }
        });
        let (table, extent) = (&claim.request.table, claim.extent());
        let cost = match &*plan {
            SourcePlan::Mapped(plan) => plan.cost(&extent, &table.slots),
            SourcePlan::Packed(plan) => plan.cost(&extent, &table.slots),
        };
        Self { plan, extent, cost, cursor: None, draining: false }
    }

    /// Moves some of `slice` out of the source's `slots`. Returns the bytes, and whether the slice
    /// is over.
    pub(super) fn take_turn(
        &mut self,
        bench: &mut Workbench,
        (pool, slots): (&PoolCore, &SlotTable),
        claim: &Claim,
        slice: &Slice,
    ) -> Result<(usize, bool), TransportError> {
        let link = &claim.connection.link;
        // The target may have been told, on a newer connection, that this one writes no more (S3).
        if !link.is_open() {
            return Err(TransportError::Closed);
        }
        let cursor = self.cursor.get_or_insert_with(|| Cursor::new(slice.clone()));
        let (moved, over) = match (&*self.plan, &claim.pool.mapped) {
            (SourcePlan::Mapped(plan), Some(mapped)) => {
                let tables = [slots, &claim.request.table.slots];
                let turn =
                    cursor.advance(plan, &self.extent, tables, MAPPED_TURN, &mut bench.copies);
                let stores = Stores::for_transfer(self.cost.bytes(&self.extent, u32::MAX, true));
                bench.crew.copy([&pool.region, mapped.region()], &bench.copies, stores)?;
                turn
            }
            (SourcePlan::Packed(plan), _) => {
                let header = ChunkHeader { session: claim.request.session, slice: slice.clone() };
                encode(&header, &mut bench.header);
                let mut moved = 0;
                while !self.draining && moved < PACKED_TURN && claim.connection.can_send() {
                    let (bytes, posted) = cursor.advance(
                        plan,
                        &self.extent,
                        [slots],
                        link.chunk_bytes(),
                        &mut bench.gathers,
                    );
                    link.send_data(&bench.header, &pool.region, &bench.gathers);
                    (moved, self.draining) = (moved + bytes, posted);
                }
                (moved, self.draining && link.is_drained())
            }
            (SourcePlan::Mapped(_), None) => return Err(TransportError::OutOfBounds),
        };
        if over {
            (self.cursor, self.draining) = (None, false);
        }
        Ok((moved, over))
    }
}
