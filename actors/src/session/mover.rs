//! Moves a source's slices, on any lane, a turn at a time.

use std::rc::Rc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::{Crew, Stores, Strided};

use super::checksum;
use super::desk::Claim;
use super::driver::Core;
use super::peer_pool::Reach;
use crate::Lane;
use crate::formatter::{Cost, Cursor, Extent, Plan, Side, Slice, SlotTable};
use crate::pool::PoolCore;
use crate::protocol::{ChunkHeader, encode};

/// Bytes in a turn. Each takes some 150 µs, which is the longest that other work waits.
const MAPPED_TURN: usize = 2 << 20;
const PACKED_TURN: usize = 512 << 10;
const PUT_TURN: usize = 1 << 20;
/// With shorter runs, a put for each costs more than packing them.
const SHORTEST_PUT: usize = 4096;
/// Bounds the puts of a turn where the lane is forced on short runs.
const PUTS_A_TURN: usize = 256;

enum Method {
    Mapped(Rc<Plan<2>>),
    /// With the bytes in a turn.
    Put(Rc<Plan<2>>, usize),
    Packed(Rc<Plan<1>>),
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
    method: Method,
    /// The order in which to sum a slice, if the connection uses checksums.
    summing: Option<Rc<Plan<1>>>,
    pub(super) extent: Extent,
    pub(super) cost: Cost,
    cursor: Option<Cursor>,
    /// The slice is all posted, but the link may still be reading it from the pool (S4).
    draining: bool,
}

impl Mover {
    /// Plans for this pair of shards and pools, or finds the plan in the cache.
    pub(super) fn plan(core: &Core, pool: &PoolCore, claim: &Claim) -> Self {
        let sides = [
            Side { shard: &core.settings().shard, layout: &pool.layout },
            Side { shard: &claim.connection.peer.shard, layout: &claim.pool.layout },
        ];
        let (key, model, share) = ((pool.id, claim.request.turn), &pool.model, &claim.share);
        let direct =
            || claim.pool.direct.get_or(key, || Plan::between(model, share, sides).fused());
        let packing = || claim.pool.packing.get_or(key, || Plan::packing(model, share, sides));
        let method = match (&claim.pool.reach, claim.request.lane) {
            (Reach::Mapped(_), Lane::Mapped) => Method::Mapped(direct()),
            (Reach::Put { forced, .. }, Lane::Put) => match direct().typical_run() {
                run if run < SHORTEST_PUT && !forced => Method::Packed(packing()),
                run => Method::Put(direct(), PUT_TURN.min(run * PUTS_A_TURN)),
            },
            _ => Method::Packed(packing()),
        };
        let (wanted, extent) = (&claim.request.table.slots, claim.extent());
        let cost = match &method {
            Method::Mapped(plan) | Method::Put(plan, _) => plan.cost(&extent, wanted),
            Method::Packed(plan) => plan.cost(&extent, wanted),
        };
        let summing = claim.connection.peer.checksums.then(packing);
        Self { method, summing, extent, cost, cursor: None, draining: false }
    }

    pub(super) fn lane(&self) -> Lane {
        match self.method {
            Method::Mapped(_) => Lane::Mapped,
            Method::Put(..) => Lane::Put,
            Method::Packed(_) => Lane::Packed,
        }
    }

    pub(super) fn checksum(
        &self,
        (pool, slots): (&PoolCore, &SlotTable),
        slice: &Slice,
    ) -> Option<u32> {
        checksum::of(self.summing.as_ref()?, &self.extent, (&pool.region, slots), slice)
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
        let (link, extent) = (&claim.connection.link, &self.extent);
        // The target may have been told, on a newer connection, that this one writes no more (S3).
        if !link.is_open() {
            return Err(TransportError::Closed);
        }
        let cursor = self.cursor.get_or_insert_with(|| Cursor::new(slice.clone()));
        let tables = [slots, &claim.request.table.slots];
        let (moved, over) = match (&self.method, &claim.pool.reach) {
            (Method::Mapped(plan), Reach::Mapped(mapped)) => {
                let turn = cursor.advance(plan, extent, tables, MAPPED_TURN, &mut bench.copies);
                let stores = Stores::for_transfer(self.cost.bytes(extent, u32::MAX, true));
                bench.crew.copy([&pool.region, mapped.region()], &bench.copies, stores)?;
                turn
            }
            (Method::Put(..), _) if !claim.connection.can_send() => (0, false),
            (Method::Put(plan, bytes), Reach::Put { region, .. }) => {
                let turn = cursor.advance(plan, extent, tables, *bytes, &mut bench.copies);
                link.put((&pool.region, region), &bench.copies);
                turn
            }
            (Method::Packed(plan), _) => {
                let header = ChunkHeader { session: claim.request.session, slice: slice.clone() };
                encode(&header, &mut bench.header);
                let mut moved = 0;
                while !self.draining && moved < PACKED_TURN && claim.connection.can_send() {
                    let (bytes, posted) = cursor.advance(
                        plan,
                        extent,
                        [slots],
                        link.chunk_bytes(),
                        &mut bench.gathers,
                    );
                    link.send_data(&bench.header, &pool.region, &bench.gathers);
                    (moved, self.draining) = (moved + bytes, posted);
                }
                (moved, self.draining && link.is_drained())
            }
            (Method::Mapped(_) | Method::Put(..), _) => return Err(TransportError::OutOfBounds),
        };
        if over {
            (self.cursor, self.draining) = (None, false);
        }
        Ok((moved, over))
    }
}
