//! Chooses a leg's lane, and keeps the state that is the same on every lane.

use std::rc::Rc;

use kvferry_transports::memory::cuda::Fence;
use kvferry_transports::{Link, TransportError, background};
use tokio::sync::oneshot;

use super::checksum::{RunningSum, SliceSums, TurnSum};
use super::remote_pool::unavailable;
use super::sender::{Flush, Pairing, Scratch, Sender, Turn};
use super::{kernel, mapped, packed, packed_device, put, read, staged};
use crate::formatter::{Cost, Cursor, Extent, Plan, Slice, SlotTable};
use crate::pool::PoolCore;
use crate::wire::RequestInfo;
use crate::{Cause, Lane};

type Open = fn(&Pairing<'_>) -> Option<Box<dyn Sender>>;

/// A leg takes the first lane that works for its two pools.
const LANES: &[Open] = &[
    mapped::open,
    kernel::open,
    put::open,
    staged::open,
    read::open,
    packed::open,
    packed_device::open,
];

/// The sending end of one leg.
pub(crate) struct Outbound {
    sender: Box<dyn Sender>,
    /// It is present if the connection uses checksums.
    summing: Option<Box<Summing>>,
    pub(crate) extent: Extent,
    pub(crate) cost: Cost,
    /// The current slice's cursor, and whether all of it is posted.
    position: Option<(Cursor, bool)>,
    /// The next turn is of no use before this has passed.
    pub(crate) blocked_until: Option<Fence>,
    /// It tells why the last turn's chunk could not be sent, if that happens later.
    pub(crate) failure: Option<oneshot::Receiver<Cause>>,
}

struct Summing {
    /// The order in which to sum a slice.
    plan: Rc<Plan<1>>,
    running: Option<RunningSum>,
    slices: SliceSums,
}

impl Outbound {
    /// What must finish before [`open`](Self::open), if our GPU has yet to map the target's pool or ring.
    pub(crate) fn mapping(leg: &Pairing<'_>) -> Option<impl Future + use<>> {
        let (device, memory) = (leg.gpu.as_ref()?.device, leg.target.device_memory()?);
        memory.mapped_by(device).is_none().then_some(async move {
            let is_first = !memory.is_tried_by(device);
            if let (Err(reason), true) = (memory.map_for(device).await, is_first) {
                let what =
                    "a GPU cannot map a peer's memory on this host, so it takes a slower lane";
                background::log(
                    move || tracing::warn!(device = device.ordinal(), %reason, "{what}"),
                );
            }
        })
    }

    pub(crate) fn open(leg: &Pairing<'_>) -> Result<Self, Cause> {
        let forced = leg.target.forced;
        let sender = LANES.iter().find_map(|open| open(leg));
        let sender = sender.filter(|sender| forced.is_none_or(|lane| lane == sender.lane()));
        let sender = sender.ok_or_else(|| unavailable(forced))?;
        let extent = leg.request.table.extent(leg.target.layout.block_tokens);
        let cost = sender.cost(&extent, &leg.request.table.slots);
        let summing =
            || Summing { plan: leg.packing_plan(), running: None, slices: SliceSums::default() };
        let summing = leg.has_checksums.then(summing).map(Box::new);
        Ok(Self {
            sender,
            summing,
            extent,
            cost,
            position: None,
            blocked_until: None,
            failure: None,
        })
    }

    pub(crate) fn lane(&self) -> Lane {
        self.sender.lane()
    }

    pub(crate) fn rules(&self) -> Lane {
        self.sender.rules()
    }

    /// About the most that a turn of `slice` moves, in a share with this many `layers`.
    pub(crate) fn turn_bytes(&self, slice: Option<&Slice>, layers: usize, is_alone: bool) -> u64 {
        let most = self.sender.turn_bytes(is_alone) as u64;
        let Some(Slice::Paged { layers: its_layers, blocks }) = slice else { return most };
        let block_bytes = self.cost.block_bytes(&self.extent);
        most.min(block_bytes / layers.max(1) as u64 * (its_layers.len() * blocks.len()) as u64)
    }

    /// Whether the current slice has had a turn.
    pub(crate) fn has_begun(&self) -> bool {
        self.position.is_some()
    }

    /// All that the target has asked for.
    pub(crate) fn bytes(&self) -> u64 {
        self.cost.bytes(&self.extent, u32::MAX, true)
    }

    /// The most blocks in a slice of a share with this many `layers`, and the most layers.
    pub(crate) fn largest_slice(&self, layers: usize) -> [u32; 2] {
        let block_bytes = self.cost.block_bytes(&self.extent).max(1);
        if self.summing.is_none() {
            return [self.sender.confirm_bytes().div_ceil(block_bytes) as u32, u32::MAX];
        }
        let bytes = self.sender.checked_bytes();
        [1, layers as u64]
            .map(|parts| (bytes * parts).div_ceil(block_bytes).min(u32::MAX.into()) as u32)
    }

    pub(crate) fn set_unread(&mut self, unread: (usize, u64)) {
        self.sender.set_unread(unread);
    }

    pub(crate) fn flush(&self, link: &Rc<Link>) -> Flush {
        self.sender.flush(link)
    }

    pub(crate) fn stop(&mut self) {
        self.sender.stop();
    }

    /// The sum of the oldest slice for which this has not been called, if there are checksums.
    pub(crate) fn take_checksum(&mut self) -> Option<u32> {
        self.summing.as_mut()?.slices.pop()
    }

    /// Moves some of `slice` out of the source's `slots`. Returns the bytes, and whether the slice
    /// is over.
    pub(crate) fn take_turn(
        &mut self,
        scratch: &mut Scratch,
        (pool, slots): (&PoolCore, &SlotTable),
        (link, request): (&Rc<Link>, &RequestInfo),
        (slice, is_alone): (&Slice, bool),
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
            is_alone,
            cursor,
            posted,
            scratch,
        })?;
        if let Some(Summing { plan, running, slices }) = self.summing.as_deref_mut() {
            let mut sum = progress.sum;
            if sum.is_none() {
                // The turn has just read these bytes, so they are in the cache.
                let own = running.get_or_insert_with(|| RunningSum::new(slice.clone()));
                let (source, boxes) = ((&*pool.region, slots), &mut scratch.gathers);
                own.add(plan, &self.extent, source, progress.bytes, boxes)?;
                sum =
                    running.take_if(|_| progress.slice_over).map(|it| TurnSum::Known(it.finish()));
            }
            slices.push(sum, progress.slice_over);
        }
        self.position.take_if(|_| progress.slice_over);
        (self.blocked_until, self.failure) = (progress.blocked_until, progress.failure);
        Ok((progress.bytes, progress.slice_over))
    }
}
