//! A leg whose target reads its chunks: out of this process's memory on the read lane, or out of the
//! link's data streams on the packed lane.
//!
//! The source only announces each chunk. It counts one as written once the target says that it has
//! read it, so its `write_done` shows that the pins were held until then (S4).

use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::reads::{Gate, Streams, locate};

use super::checksum::TurnSum;
use super::link_calls::send_message;
use super::read_channel::WindowShare;
use super::remote_pool::Reach;
use super::sender::{Pairing, Progress, Sender, Turn};
use crate::formatter::{Cost, Extent, Plan, SlotTable};
use crate::wire::{Message, Readable};
use crate::{Lane, limits};

/// A smaller leg has arrived by messages before the threads that would read it are awake.
const FEWEST_BYTES: u64 = 2 << 20;
/// The kernel looks up each run of the other process, so with shorter runs two copies are faster.
const SHORTEST_RUN: usize = 16 << 10;

struct Read {
    plan: Rc<Plan<1>>,
    window: WindowShare,
    /// It is present where threads of ours send the chunks over streams.
    gate: Option<Arc<Gate>>,
    has_checksums: bool,
}

pub(super) fn open(leg: &Pairing<'_>) -> Option<Box<dyn Sender>> {
    let has_streams = leg.channel.with_streams(|_| ()).is_some();
    let is_read_lane = matches!((&leg.target.reach, leg.request.lane), (Reach::Read, Lane::Read));
    if !(has_streams || (is_read_lane && leg.gpu.is_none() && !leg.target.on_device)) {
        return None;
    }
    let (plan, is_large) = (leg.packing_plan(), leg.bytes() >= FEWEST_BYTES);
    let pays = || is_large && (has_streams || leg.direct_plan().typical_run() >= SHORTEST_RUN);
    let works = has_streams || leg.source.peers_can_read;
    (works && (leg.target.forced == Some(Lane::Read) || pays())).then(|| {
        let gate = has_streams.then(|| Gate::new(Arc::clone(&leg.source.region)));
        let (window, has_checksums) = (WindowShare::new(leg.channel), leg.has_checksums);
        Box::new(Read { plan, window, gate, has_checksums }) as _
    })
}

impl Sender for Read {
    fn lane(&self) -> Lane {
        if self.gate.is_some() { Lane::Packed } else { Lane::Read }
    }

    fn rules(&self) -> Lane {
        Lane::Read
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        self.plan.cost(extent, wanted)
    }

    fn turn_bytes(&self, _: bool) -> usize {
        limits::READ_CHUNK_BYTES
    }

    /// Each chunk wakes both engines, so fewer are worth a coarser prefix.
    fn checked_bytes(&self) -> u64 {
        2 << 20
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError> {
        let Turn { link, session, cursor, extent, slots: [slots, _], scratch, .. } = turn;
        if !self.window.channel.has_room() {
            return Ok(Progress::default());
        }
        let (bytes, slice_over) = cursor.advance(
            &self.plan,
            extent,
            [slots],
            self.turn_bytes(turn.is_alone),
            &mut scratch.gathers,
        );
        let (boxes, sum) = match &self.gate {
            None => (locate(turn.source, &scratch.gathers)?, None),
            Some(gate) => {
                let send = |it: &Streams| it.send((gate, &scratch.gathers), self.has_checksums);
                let sent =
                    self.window.channel.with_streams(send).unwrap_or(Err(TransportError::Closed));
                // A part of the chunk may be on its way, so the streams are out of step.
                let chunk = sent.inspect_err(|error| link.close(error.clone()))?;
                (Vec::new(), Some(TurnSum::OfChunk(chunk)))
            }
        };
        let readable =
            Readable { session, slice: cursor.slice().clone(), bytes, boxes, staged: None };
        send_message(link, &Message::Readable(readable));
        Ok(Progress { bytes, slice_over, sum, ..Progress::default() })
    }

    fn set_unread(&mut self, unread: (usize, u64)) {
        self.window.set(unread);
    }

    fn stop(&mut self) {
        self.window.set((0, 0));
        self.gate.iter().for_each(|gate| gate.close_now());
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        self.stop();
    }
}
