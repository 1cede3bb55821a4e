//! Moves a source's slices, on any lane, a turn at a time.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::cuda::{Fence, Mark, Repeated, STAGED_BYTES};
use kvferry_transports::memory::{CopyPool, Region, Stores, Strided};

use super::checksum;
use super::gpus::Gpu;
use super::remote_pool::{Reach, unavailable};
use super::staged::Staging;
use crate::engine::event_loop::Core;
use crate::formatter::{Cost, Cursor, Extent, Plan, Side, Slice, SlotTable};
use crate::pool::PoolCore;
use crate::sessions::matching::Claim;
use crate::wire::ChunkHeader;
use crate::{Cause, Lane};

/// Bytes in a turn. Each takes some 150 µs, which is the longest that other work waits.
const MAPPED_TURN: usize = 1 << 20;
const PACKED_TURN: usize = 512 << 10;
const PUT_TURN: usize = 1 << 20;
/// With shorter runs, a put for each costs more than packing them.
const SHORTEST_PUT: usize = 4096;
/// Bounds the puts of a turn where the lane is forced on short runs.
const PUTS_A_TURN: usize = 256;

/// Bytes between two `write_done`s, and so about the most that a source's death forfeits.
const CONFIRM_BYTES: u64 = 16 << 20;
/// The same with checksums, which each end works out in one turn.
const CHECKED_BYTES: u64 = 1 << 20;
/// The same for a kernel, which would copy 16 MiB in less time than confirming them takes.
const KERNEL_BYTES: u64 = 512 << 20;

enum Method {
    Mapped(Rc<Plan<2>>),
    /// A kernel writes into the peer's device memory, mapped here.
    Kernel(Rc<Plan<2>>, Rc<Gpu>, Arc<Region>),
    /// With the bytes in a turn.
    Put(Rc<Plan<2>>, usize),
    Packed(Rc<Plan<1>>),
    Staged(Rc<Plan<1>>, Rc<Gpu>),
}

/// The threads and lists that every leg uses in its turn.
pub(crate) struct Scratch {
    copy_pool: CopyPool,
    copies: Vec<Strided<2>>,
    gathers: Vec<Strided<1>>,
    header: Vec<u8>,
}

impl Scratch {
    pub(crate) fn new(copy_threads: usize) -> Self {
        let (copies, gathers, header) = Default::default();
        Self { copy_pool: CopyPool::new(copy_threads), copies, gathers, header }
    }
}

pub(crate) struct Sender {
    method: Method,
    /// The order in which to sum a slice, if the connection uses checksums.
    summing: Option<Rc<Plan<1>>>,
    pub(crate) extent: Extent,
    pub(crate) cost: Cost,
    cursor: Option<Cursor>,
    /// What is left of the slice for a kernel.
    kernel_args: VecDeque<Repeated>,
    staging: Option<Staging>,
    /// For a pool on a device.
    since: Mark,
    /// The slice is all posted, but may still be being read from the pool (S4).
    draining: bool,
    /// The next turn is of no use before this.
    pub(crate) held_up: Option<Fence>,
}

impl Sender {
    /// What must finish before [`plan`](Self::plan), if our GPU has yet to map the target's pool.
    pub(crate) fn mapping(
        core: &Core,
        pool: &PoolCore,
        claim: &Claim,
    ) -> Option<impl Future + use<>> {
        let Reach::Device(memory) = &claim.pool.reach else { return None };
        let device = core.gpus.of(&pool.region)?.device;
        memory.mapped_by(device).is_none().then(|| Rc::clone(memory).map_for(device))
    }

    /// Plans for this pair of shards and pools, or finds the plan in the cache.
    pub(crate) fn plan(core: &Core, pool: &PoolCore, claim: &Claim) -> Result<Self, Cause> {
        let sides = [
            Side { shard: &core.settings().shard, layout: &pool.layout },
            Side { shard: &claim.connection.peer.shard, layout: &claim.pool.layout },
        ];
        let (key, model, share) = ((pool.id, claim.request.turn), &pool.model, &claim.share);
        let direct =
            || claim.pool.direct.get_or(key, || Plan::between(model, share, sides).fused());
        let packing = || claim.pool.packing.get_or(key, || Plan::packing(model, share, sides));
        let (gpu, forced) = (core.gpus.of(&pool.region), claim.pool.forced);
        let since = gpu.as_ref().map(|gpu| gpu.copy_queue.borrow().mark()).unwrap_or_default();
        let one_sided = match (&claim.pool.reach, claim.request.lane, &gpu) {
            (Reach::Mapped(_), Lane::Mapped, None) => Some(Method::Mapped(direct())),
            (Reach::Device(memory), Lane::Mapped, Some(gpu)) => {
                let mapped = memory.mapped_by(gpu.device).and_then(Result::ok);
                mapped.map(|to| Method::Kernel(direct(), Rc::clone(gpu), to))
            }
            (Reach::Put(region), Lane::Put, _) if region.takes_puts_from(&pool.region) => {
                let run = Some(direct().typical_run())
                    .filter(|&run| run >= SHORTEST_PUT || forced.is_some());
                run.map(|run| Method::Put(direct(), PUT_TURN.min(run * PUTS_A_TURN)))
            }
            _ => None,
        };
        if one_sided.is_none() && forced.is_some_and(|lane| lane != Lane::Packed) {
            return Err(unavailable(forced));
        }
        let checksums = claim.connection.peer.checksums;
        if checksums && (gpu.is_some() || claim.pool.on_device) {
            return Err(Cause::Refused(
                "checksums need host memory; turn them off at both ends".into(),
            ));
        }
        let method = one_sided.unwrap_or_else(|| match gpu {
            Some(gpu) => Method::Staged(packing(), gpu),
            None => Method::Packed(packing()),
        });
        let (wanted, extent) = (&claim.request.table.slots, claim.extent());
        let cost = match &method {
            Method::Mapped(plan) | Method::Kernel(plan, ..) | Method::Put(plan, _) => {
                plan.cost(&extent, wanted)
            }
            Method::Packed(plan) | Method::Staged(plan, _) => plan.cost(&extent, wanted),
        };
        let (summing, (cursor, kernel_args, staging, draining, held_up)) =
            (checksums.then(packing), Default::default());
        Ok(Self {
            method,
            summing,
            extent,
            cost,
            cursor,
            kernel_args,
            staging,
            since,
            draining,
            held_up,
        })
    }

    pub(crate) fn lane(&self) -> Lane {
        match self.method {
            Method::Mapped(_) | Method::Kernel(..) => Lane::Mapped,
            Method::Put(..) => Lane::Put,
            Method::Packed(_) | Method::Staged(..) => Lane::Packed,
        }
    }

    /// The lane whose rules apply. A kernel's writes land after it is launched, as puts do (S2, S3).
    pub(crate) fn discipline(&self) -> Lane {
        if let Method::Kernel(..) = self.method { Lane::Put } else { self.lane() }
    }

    /// All that the target has asked for.
    pub(crate) fn bytes(&self) -> u64 {
        self.cost.bytes(&self.extent, u32::MAX, true)
    }

    pub(crate) fn blocks_per_slice(&self) -> u32 {
        let bytes = match self.method {
            _ if self.summing.is_some() => CHECKED_BYTES,
            Method::Kernel(..) => KERNEL_BYTES,
            _ => CONFIRM_BYTES,
        };
        bytes.div_ceil(self.cost.bytes(&self.extent, 1, false).max(1)) as u32
    }

    /// Resolves once every write so far has landed (S2).
    pub(crate) fn flush(&self, claim: &Claim) -> impl Future<Output = Result<(), Cause>> + use<> {
        let connection = Rc::clone(&claim.connection);
        let waiting = match &self.method {
            Method::Kernel(_, gpu, _) => Ok(gpu.copy_queue.borrow().fence(self.since)),
            _ => Err(connection.flush()),
        };
        async move {
            match waiting {
                Ok(kernels) => Ok(kernels.passed().await?),
                Err(puts) => puts.await.then_some(()).ok_or_else(|| connection.closed()),
            }
        }
    }

    /// Keeps what is still being gathered from following the leg's last `write_done`.
    pub(crate) fn stop(&mut self) {
        self.staging = None;
    }

    pub(crate) fn checksum(
        &self,
        (pool, slots): (&PoolCore, &SlotTable),
        slice: &Slice,
    ) -> Option<u32> {
        checksum::of(self.summing.as_ref()?, &self.extent, (&pool.region, slots), slice)
    }

    /// Moves some of `slice` out of the source's `slots`. Returns the bytes, and whether the slice
    /// is over.
    pub(crate) fn take_turn(
        &mut self,
        scratch: &mut Scratch,
        (pool, slots): (&PoolCore, &SlotTable),
        claim: &Claim,
        slice: &Slice,
    ) -> Result<(usize, bool), TransportError> {
        let (link, extent) = (&claim.connection.link, &self.extent);
        // The target may have been told, on a newer connection, that this one writes no more (S3).
        if !link.is_open() {
            return Err(TransportError::Closed);
        }
        let tables = [slots, &claim.request.table.slots];
        if self.cursor.is_none()
            && let Method::Kernel(plan, ..) = &self.method
        {
            self.kernel_args = plan.kernel_args(extent, tables, slice);
        }
        if self.lane() == Lane::Packed {
            ChunkHeader { session: claim.request.session, slice: slice.clone() }
                .encode(&mut scratch.header);
        }
        let cursor = self.cursor.get_or_insert_with(|| Cursor::new(slice.clone()));
        let mut moved = 0;
        let over = match (&self.method, &claim.pool.reach) {
            (Method::Mapped(plan), Reach::Mapped(mapped)) => {
                (moved, self.draining) =
                    cursor.advance(plan, extent, tables, MAPPED_TURN, &mut scratch.copies);
                let stores = Stores::for_transfer(self.cost.bytes(extent, u32::MAX, true));
                scratch.copy_pool.copy([&pool.region, mapped], &scratch.copies, stores)?;
                self.draining
            }
            (Method::Kernel(_, gpu, mapped), _) => {
                let mut copy_queue = gpu.copy_queue.borrow_mut();
                while !self.kernel_args.is_empty() && copy_queue.has_room() {
                    moved += copy_queue.copy(
                        [&pool.region, mapped],
                        &mut self.kernel_args,
                        self.since,
                    )?;
                }
                self.held_up =
                    (!self.kernel_args.is_empty()).then(|| copy_queue.next_landing(self.since));
                self.kernel_args.is_empty()
            }
            (Method::Put(..), _) if !claim.connection.can_send() => false,
            (Method::Put(plan, bytes), Reach::Put(region)) => {
                (moved, self.draining) =
                    cursor.advance(plan, extent, tables, *bytes, &mut scratch.copies);
                link.put((&pool.region, region), &scratch.copies);
                self.draining
            }
            (Method::Packed(plan), _) => {
                while !self.draining && moved < PACKED_TURN && claim.connection.can_send() {
                    let (bytes, posted) = cursor.advance(
                        plan,
                        extent,
                        [slots],
                        link.chunk_bytes(),
                        &mut scratch.gathers,
                    );
                    link.send_data(&scratch.header, &pool.region, &scratch.gathers);
                    (moved, self.draining) = (moved + bytes, posted);
                }
                self.draining && link.is_drained()
            }
            (Method::Staged(plan, gpu), _) => {
                let (mut copy_queue, staging) =
                    (gpu.copy_queue.borrow_mut(), self.staging.get_or_insert_default());
                if !self.draining && copy_queue.has_room() && claim.connection.can_send() {
                    (moved, self.draining) =
                        cursor.advance(plan, extent, [slots], STAGED_BYTES, &mut scratch.gathers);
                    staging.send(
                        (&mut copy_queue, self.since),
                        (link, &scratch.header),
                        (&pool.region, &scratch.gathers),
                    )?;
                }
                let over = self.draining && staging.all_sent();
                self.held_up = (!over && (self.draining || !copy_queue.has_room()))
                    .then(|| copy_queue.next_landing(self.since));
                over
            }
            (Method::Mapped(_) | Method::Put(..), _) => return Err(TransportError::OutOfBounds),
        };
        if over {
            (self.cursor, self.draining) = (None, false);
        }
        Ok((moved, over))
    }
}
