//! The mapped lane between host pools: one strided copy into the target's memory.

use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::{Region, Stores};

use super::remote_pool::Reach;
use super::sender::{Pairing, Progress, Sender, Turn};
use crate::Lane;
use crate::formatter::{Cost, Extent, Plan, SlotTable};

struct Mapped {
    plan: Rc<Plan<2>>,
    target: Arc<Region>,
}

pub(super) fn open(leg: &Pairing<'_>) -> Option<Box<dyn Sender>> {
    let (Reach::Mapped(target), Lane::Mapped, None) =
        (&leg.target.reach, leg.request.lane, &leg.gpu)
    else {
        return None;
    };
    Some(Box::new(Mapped { plan: leg.direct_plan(), target: Arc::clone(target) }))
}

impl Sender for Mapped {
    fn lane(&self) -> Lane {
        Lane::Mapped
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        self.plan.cost(extent, wanted)
    }

    fn turn_bytes(&self) -> usize {
        1 << 20
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError> {
        let Turn { cursor, extent, slots, scratch, .. } = turn;
        let (bytes, slice_over) =
            cursor.advance(&self.plan, extent, slots, self.turn_bytes(), &mut scratch.copies);
        let stores = Stores::for_transfer(turn.request_bytes);
        scratch.copy_pool.copy([turn.source, &self.target], &scratch.copies, stores)?;
        Ok(Progress { bytes, slice_over, blocked_until: None })
    }
}
