//! The staged lane: each chunk is gathered, moved into the target's ring by one put, and scattered.
//!
//! Only the target writes its slots, so the read lane's rules hold: the source announces each chunk,
//! and counts it once the target says that it is in place (S4).

use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::Direction;
use kvferry_transports::reads::{Gate, RingChunk};

use super::checksum::TurnSum;
use super::gpus::Gpu;
use super::link_calls::send_message;
use super::read_channel::WindowShare;
use super::remote_pool::RingPath;
use super::ring_outbox::{Outgoing, RingOutbox};
use super::rings::Ring;
use super::sender::{Pairing, Progress, Sender, Turn};
use crate::formatter::{Cost, Extent, Plan, SlotTable};
use crate::wire::{Message, Readable};
use crate::{Lane, limits};

/// Between host pools, a smaller leg has arrived by messages before a buffer has been lent.
const FEWEST_BYTES: u64 = 1 << 20;
/// A leg is cut into about four chunks, so that their steps overlap, but into none shorter than this.
const SHORTEST_CHUNK: u64 = 2 << 20;

struct Staged {
    plan: Rc<Plan<1>>,
    outbox: Rc<RingOutbox>,
    own_ring: Option<Rc<Ring>>,
    gpu: Option<Rc<Gpu>>,
    gate: Arc<Gate>,
    window: WindowShare,
    chunk_bytes: usize,
    has_checksums: bool,
}

pub(super) fn open(leg: &Pairing<'_>) -> Option<Box<dyn Sender>> {
    let (Some(path), Lane::Put | Lane::Staged) = (&leg.target.ring, leg.request.lane) else {
        return None;
    };
    let (outbox, pool, is_forced) = (leg.outbox, &leg.source.region, leg.target.forced.is_some());
    let own_ring = || outbox.rings.of(pool, Direction::Gather);
    let own_ring = match (path, &leg.gpu) {
        (RingPath::Ipc(ring), Some(gpu)) => {
            // A ring that has been replaced since is tried with the first chunk.
            ring.upgrade().and_then(|ring| ring.mapped_by(gpu.device)).transpose().ok()?;
            None
        }
        (RingPath::Rdma, _) => Some(own_ring().filter(|it| it.memory().region.is_known_to_rdma())?),
        (RingPath::Emulated, None) => Some(own_ring()?),
        (RingPath::Ipc(_), None) | (RingPath::Emulated, Some(_)) => return None,
    };
    let (plan, bytes) = (leg.packing_plan(), leg.bytes());
    let pays = bytes >= FEWEST_BYTES || leg.gpu.is_some() || leg.target.on_device;
    let works = !outbox.out_of_reach.borrow().contains(&pool.device().map(|it| it.ordinal()))
        && !own_ring.as_ref().is_some_and(|ring| ring.is_exhausted())
        && !leg.request.avoids_ring;
    (is_forced || (pays && works)).then(|| {
        Box::new(Staged {
            plan,
            outbox: Rc::clone(outbox),
            own_ring,
            gpu: leg.gpu.clone(),
            gate: Gate::new(Arc::clone(pool)),
            window: WindowShare::new(leg.channel),
            chunk_bytes: (bytes / 4).clamp(SHORTEST_CHUNK, limits::STAGED_CHUNK_BYTES as u64)
                as usize,
            has_checksums: leg.has_checksums,
        }) as _
    })
}

impl Sender for Staged {
    fn lane(&self) -> Lane {
        Lane::Staged
    }

    fn rules(&self) -> Lane {
        Lane::Read
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        self.plan.cost(extent, wanted)
    }

    fn turn_bytes(&self, _: bool) -> usize {
        self.chunk_bytes
    }

    fn checked_bytes(&self) -> u64 {
        self.chunk_bytes as u64
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError> {
        let Turn { link, session, cursor, extent, slots: [slots, _], scratch, .. } = turn;
        if !self.window.channel.has_room() {
            return Ok(Progress::default());
        }
        let (bytes, slice_over) =
            cursor.advance(&self.plan, extent, [slots], self.chunk_bytes, &mut scratch.gathers);
        let chunk = RingChunk::new((&self.gate, &scratch.gathers), self.has_checksums);
        let (sum, gpu, own_ring) =
            (TurnSum::OfChunk(chunk.chunk()), self.gpu.clone(), self.own_ring.clone());
        let (number, failure) = self.outbox.add(Outgoing { chunk, bytes, gpu, own_ring });
        let (slice, boxes, staged) = (cursor.slice().clone(), Vec::new(), Some(number));
        send_message(link, &Message::Readable(Readable { session, slice, bytes, boxes, staged }));
        Ok(Progress {
            bytes,
            slice_over,
            sum: Some(sum),
            failure: Some(failure),
            ..Progress::default()
        })
    }

    fn set_unread(&mut self, unread: (usize, u64)) {
        self.window.set(unread);
    }

    fn stop(&mut self) {
        self.window.set((0, 0));
        self.gate.close_now();
        self.outbox.purge();
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.stop();
    }
}
