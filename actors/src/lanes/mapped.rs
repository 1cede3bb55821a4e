//! The mapped lane between host pools: one strided copy into the target's memory.

use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::{Checksum, Region, Stores};

use super::checksum::TurnSum;
use super::remote_pool::Reach;
use super::sender::{Pairing, Progress, Sender, Turn};
use crate::Lane;
use crate::formatter::{Cost, Extent, Plan, SlotTable};

struct Mapped {
    plan: Rc<Plan<2>>,
    target: Arc<Region>,
    has_checksums: bool,
}

pub(super) fn open(leg: &Pairing<'_>) -> Option<Box<dyn Sender>> {
    let (Reach::Mapped(target), Lane::Mapped, None) =
        (&leg.target.reach, leg.request.lane, &leg.gpu)
    else {
        return None;
    };
    let (target, has_checksums) = (Arc::clone(target), leg.has_checksums);
    Some(Box::new(Mapped { plan: leg.direct_plan(), target, has_checksums }))
}

impl Sender for Mapped {
    fn lane(&self) -> Lane {
        Lane::Mapped
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        self.plan.cost(extent, wanted)
    }

    /// The other copying threads are idle between two turns.
    fn turn_bytes(&self, is_alone: bool) -> usize {
        if is_alone { 4 << 20 } else { 1 << 20 }
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError> {
        let Turn { cursor, extent, slots, scratch, .. } = turn;
        let (bytes, slice_over) = cursor.advance(
            &self.plan,
            extent,
            slots,
            self.turn_bytes(turn.is_alone),
            &mut scratch.copies,
        );
        let (stores, mut sum) =
            (Stores::for_transfer(turn.request_bytes), self.has_checksums.then(Checksum::new));
        scratch.copy_pool.copy(
            [turn.source, &self.target],
            &scratch.copies,
            stores,
            sum.as_mut(),
        )?;
        Ok(Progress { bytes, slice_over, sum: sum.map(TurnSum::Known), ..Progress::default() })
    }
}
