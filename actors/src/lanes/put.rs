//! The put lane: one-sided writes into the target's pool, which count after a flush (S2).

use std::rc::Rc;

use kvferry_transports::TransportError;
use kvferry_transports::ucx::RemoteRegion;

use super::link_calls::can_send;
use super::remote_pool::Reach;
use super::sender::{Pairing, Progress, Sender, Turn};
use crate::Lane;
use crate::formatter::{Cost, Extent, Plan, SlotTable};

const TURN_BYTES: usize = 1 << 20;
/// With shorter runs, a put for each costs more than packing them.
const SHORTEST_RUN: usize = 4096;
/// This bounds the puts of a turn where the lane is forced on short runs.
const PUTS_A_TURN: usize = 256;

struct Put {
    plan: Rc<Plan<2>>,
    target: Rc<RemoteRegion>,
    turn_bytes: usize,
}

pub(super) fn open(leg: &Pairing<'_>) -> Option<Box<dyn Sender>> {
    let (Reach::Put(target), Lane::Put) = (&leg.target.reach, leg.request.lane) else {
        return None;
    };
    let works = target.takes_puts_from(&leg.source.region) && !leg.sums_on_a_device();
    let plan = works.then(|| leg.direct_plan())?;
    let run = plan.typical_run();
    let put =
        Put { plan, target: Rc::clone(target), turn_bytes: TURN_BYTES.min(run * PUTS_A_TURN) };
    (run >= SHORTEST_RUN || leg.target.forced.is_some()).then(|| Box::new(put) as _)
}

impl Sender for Put {
    fn lane(&self) -> Lane {
        Lane::Put
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        self.plan.cost(extent, wanted)
    }

    fn turn_bytes(&self, _: bool) -> usize {
        self.turn_bytes
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError> {
        let Turn { link, cursor, extent, slots, scratch, .. } = turn;
        if !can_send(link) {
            return Ok(Progress::default());
        }
        let (bytes, slice_over) =
            cursor.advance(&self.plan, extent, slots, self.turn_bytes, &mut scratch.copies);
        link.put((turn.source, &self.target), &scratch.copies);
        Ok(Progress { bytes, slice_over, ..Progress::default() })
    }
}
