//! Chooses a leg's lane, and keeps the state that is the same on every lane.

use std::rc::Rc;

use kvferry_transports::memory::cuda::Fence;
use kvferry_transports::{Link, TransportError};

use super::checksum::checksum;
use super::remote_pool::{Reach, unavailable};
use super::sender::{Flush, Pairing, Scratch, Sender, Turn};
use super::{kernel, mapped, packed, put, staged};
use crate::formatter::{Cost, Cursor, Extent, Plan, Slice, SlotTable};
use crate::pool::PoolCore;
use crate::wire::RequestInfo;
use crate::{Cause, Lane};

type Open = fn(&Pairing<'_>) -> Option<Box<dyn Sender>>;

/// A leg takes the first lane that works for its two pools.
const LANES: &[Open] = &[mapped::open, kernel::open, put::open, packed::open, staged::open];

/// Bytes between two `write_done`s with checksums, which each end works out in one turn.
const CHECKED_BYTES: u64 = 1 << 20;

/// The sending end of one leg.
pub(crate) struct Outbound {
    sender: Box<dyn Sender>,
    /// The order in which to sum a slice, if the connection uses checksums.
    summing: Option<Rc<Plan<1>>>,
    pub(crate) extent: Extent,
    pub(crate) cost: Cost,
    /// The current slice's cursor, and whether all of it is posted.
    position: Option<(Cursor, bool)>,
    /// The next turn is of no use before this has passed.
    pub(crate) blocked_until: Option<Fence>,
}

impl Outbound {
    /// What must finish before [`open`](Self::open), if our GPU has yet to map the target's pool.
    pub(crate) fn mapping(leg: &Pairing<'_>) -> Option<impl Future + use<>> {
        let (Reach::Device(memory), Some(gpu)) = (&leg.target.reach, &leg.gpu) else { return None };
        memory.mapped_by(gpu.device).is_none().then(|| Rc::clone(memory).map_for(gpu.device))
    }

    pub(crate) fn open(leg: &Pairing<'_>, checksums: bool) -> Result<Self, Cause> {
        let forced = leg.target.forced;
        let sender = LANES.iter().find_map(|open| open(leg));
        let sender = sender.filter(|sender| forced.is_none_or(|lane| lane == sender.lane()));
        let sender = sender.ok_or_else(|| unavailable(forced))?;
        if checksums && (leg.gpu.is_some() || leg.target.on_device) {
            let reason = "checksums need host memory; turn them off at both ends";
            return Err(Cause::Refused(reason.into()));
        }
        let extent = leg.request.table.extent(leg.target.layout.block_tokens);
        let cost = sender.cost(&extent, &leg.request.table.slots);
        let summing = checksums.then(|| leg.packing_plan());
        Ok(Self { sender, summing, extent, cost, position: None, blocked_until: None })
    }

    pub(crate) fn lane(&self) -> Lane {
        self.sender.lane()
    }

    pub(crate) fn rules(&self) -> Lane {
        self.sender.rules()
    }

    pub(crate) fn turn_bytes(&self) -> u64 {
        self.sender.turn_bytes() as u64
    }

    /// All that the target has asked for.
    pub(crate) fn bytes(&self) -> u64 {
        self.cost.bytes(&self.extent, u32::MAX, true)
    }

    pub(crate) fn blocks_per_slice(&self) -> u32 {
        let bytes =
            if self.summing.is_some() { CHECKED_BYTES } else { self.sender.confirm_bytes() };
        bytes.div_ceil(self.cost.bytes(&self.extent, 1, false).max(1)) as u32
    }

    pub(crate) fn flush(&self, link: &Rc<Link>) -> Flush {
        self.sender.flush(link)
    }

    pub(crate) fn stop(&mut self) {
        self.sender.stop();
    }

    pub(crate) fn checksum(
        &self,
        pool: &PoolCore,
        slots: &SlotTable,
        slice: &Slice,
    ) -> Option<u32> {
        checksum(self.summing.as_ref()?, &self.extent, (&pool.region, slots), slice)
    }

    /// Moves some of `slice` out of the source's `slots`. Returns the bytes, and whether the slice
    /// is over.
    pub(crate) fn take_turn(
        &mut self,
        scratch: &mut Scratch,
        (pool, slots): (&PoolCore, &SlotTable),
        (link, request): (&Rc<Link>, &RequestInfo),
        slice: &Slice,
    ) -> Result<(usize, bool), TransportError> {
        // The target may have been told, on a newer connection, that this one writes no more (S3).
        if !link.is_open() {
            return Err(TransportError::Closed);
        }
        let request_bytes = self.bytes();
        let (cursor, posted) =
            self.position.get_or_insert_with(|| (Cursor::new(slice.clone()), false));
        let progress = self.sender.take_turn(Turn {
            link,
            session: request.session,
            source: &pool.region,
            slots: [slots, &request.table.slots],
            extent: &self.extent,
            request_bytes,
            cursor,
            posted,
            scratch,
        })?;
        self.position.take_if(|_| progress.slice_over);
        self.blocked_until = progress.blocked_until;
        Ok((progress.bytes, progress.slice_over))
    }
}
