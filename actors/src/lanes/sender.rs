//! What every lane does at the source, and what it is given to do that.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::memory::cuda::Fence;
use kvferry_transports::memory::{CopyPool, Region, Strided};
use kvferry_transports::{Link, TransportError};
use tokio::sync::oneshot;

use super::checksum::TurnSum;
use super::gpus::Gpu;
use super::link_calls::flush_puts;
use super::read_channel::ReadChannel;
use super::remote_pool::RemotePool;
use super::ring_outbox::RingOutbox;
use crate::formatter::{Cost, Cursor, Extent, Plan, Share, Side, SlotTable};
use crate::pool::PoolCore;
use crate::wire::{RequestInfo, SessionId};
use crate::{Cause, Lane, Shard};

/// Bytes between two `write_done`s, and so about the most that a source's death forfeits.
const CONFIRM_BYTES: u64 = 16 << 20;
/// Bytes in a slice with checksums, which stay in a cache until the target has summed them.
const CHECKED_BYTES: u64 = 1 << 20;

pub(super) type Flush = Pin<Box<dyn Future<Output = Result<(), TransportError>>>>;

/// Moves one leg's slices, a turn at a time. A turn should take about 150 µs, since other work
/// waits for it.
pub(super) trait Sender {
    /// The lane that outcomes and the target are told of.
    fn lane(&self) -> Lane;

    /// The lane whose safety rules the writes follow (S2, S3).
    fn rules(&self) -> Lane {
        self.lane()
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost;

    /// The most that a turn moves. A leg that `is_alone` holds up no other.
    fn turn_bytes(&self, is_alone: bool) -> usize;

    /// Bytes between two `write_done`s.
    fn confirm_bytes(&self) -> u64 {
        CONFIRM_BYTES
    }

    /// Bytes in a slice with checksums.
    fn checked_bytes(&self) -> u64 {
        CHECKED_BYTES
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError>;

    /// Resolves once every write so far has landed (S2). Only the put lane's rules call for it.
    fn flush(&self, link: &Rc<Link>) -> Flush {
        Box::pin(flush_puts(link))
    }

    /// Takes the count and the bytes of the leg's chunks that its target has yet to read.
    fn set_unread(&mut self, _: (usize, u64)) {}

    /// Keeps work that is still under way from following the leg's last `write_done`.
    fn stop(&mut self) {}
}

/// The two ends of a leg, from which a lane is chosen.
pub(crate) struct Pairing<'a> {
    /// The source's and the target's.
    pub(crate) shards: [&'a Shard; 2],
    pub(crate) source: &'a PoolCore,
    /// The device that the source's pool is on.
    pub(crate) gpu: Option<Rc<Gpu>>,
    pub(crate) target: &'a RemotePool,
    pub(crate) share: &'a Share,
    pub(crate) request: &'a RequestInfo,
    pub(crate) channel: &'a Rc<ReadChannel>,
    pub(crate) outbox: &'a Rc<RingOutbox>,
    pub(crate) has_checksums: bool,
}

impl Pairing<'_> {
    /// All that the target has asked for.
    pub(super) fn bytes(&self) -> u64 {
        let table = &self.request.table;
        let extent = table.extent(self.target.layout.block_tokens);
        self.packing_plan().cost(&extent, &table.slots).bytes(&extent, u32::MAX, true)
    }

    /// Only a kernel that gathers or scatters can sum a GPU's bytes, so none may go from pool to pool.
    pub(super) fn sums_on_a_device(&self) -> bool {
        self.has_checksums && (self.gpu.is_some() || self.target.on_device)
    }

    /// The plan that copies straight from pool to pool. With checksums it keeps the packed order.
    pub(super) fn direct_plan(&self) -> Rc<Plan<2>> {
        let make = || {
            let plan = Plan::between(&self.source.model, self.share, self.sides());
            if self.has_checksums { plan } else { plan.fused() }
        };
        self.target.direct.get_or((self.source.id, self.request.turn), make)
    }

    /// The plan that gathers the source's bytes in packed order.
    pub(super) fn packing_plan(&self) -> Rc<Plan<1>> {
        let make = || Plan::packing(&self.source.model, self.share, self.sides());
        self.target.packing.get_or((self.source.id, self.request.turn), make)
    }

    fn sides(&self) -> [Side<'_>; 2] {
        let [source, target] = self.shards;
        [
            Side { shard: source, layout: &self.source.layout },
            Side { shard: target, layout: &self.target.layout },
        ]
    }
}

pub(super) struct Turn<'a> {
    pub(super) link: &'a Rc<Link>,
    pub(super) session: SessionId,
    pub(super) source: &'a Arc<Region>,
    /// The source's slots and the target's.
    pub(super) slots: [&'a SlotTable; 2],
    pub(super) extent: &'a Extent,
    /// All that the target has asked for.
    pub(super) request_bytes: u64,
    pub(super) is_alone: bool,
    /// How far the current slice has been posted.
    pub(super) cursor: &'a mut Cursor,
    /// The slice is all posted, but may still be being read from the pool (S4).
    pub(super) posted: &'a mut bool,
    pub(super) scratch: &'a mut Scratch,
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) bytes: usize,
    /// See `SourceMachine::transmitted` for what this promises.
    pub(super) slice_over: bool,
    /// The next turn is of no use before this has passed.
    pub(super) blocked_until: Option<Fence>,
    /// A lane that has not summed its bytes itself leaves that to its caller.
    pub(super) sum: Option<TurnSum>,
    /// It tells why the turn's chunk could not be sent, if that happens later.
    pub(super) failure: Option<oneshot::Receiver<Cause>>,
}

/// The threads and lists that every leg uses in its turn.
pub(crate) struct Scratch {
    pub(super) copy_pool: CopyPool,
    pub(super) copies: Vec<Strided<2>>,
    pub(super) gathers: Vec<Strided<1>>,
    pub(super) header: Vec<u8>,
}

impl Scratch {
    pub(crate) fn new(copy_threads: usize) -> Self {
        let (copies, gathers, header) = Default::default();
        Self { copy_pool: CopyPool::new(copy_threads), copies, gathers, header }
    }
}
