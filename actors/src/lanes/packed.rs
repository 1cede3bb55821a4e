//! The packed lane out of host memory: chunks that the link gathers, and the target places.

use std::rc::Rc;

use kvferry_transports::TransportError;

use super::link_calls::can_send;
use super::sender::{Pairing, Progress, Sender, Turn};
use crate::Lane;
use crate::formatter::{Cost, Extent, Plan, SlotTable};
use crate::wire::ChunkHeader;

struct Packed(Rc<Plan<1>>);

pub(super) fn open(leg: &Pairing<'_>) -> Option<Box<dyn Sender>> {
    leg.gpu.is_none().then(|| Box::new(Packed(leg.packing_plan())) as _)
}

impl Sender for Packed {
    fn lane(&self) -> Lane {
        Lane::Packed
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        self.0.cost(extent, wanted)
    }

    fn turn_bytes(&self, _: bool) -> usize {
        512 << 10
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError> {
        let Turn { link, session, cursor, posted, extent, slots: [slots, _], scratch, .. } = turn;
        ChunkHeader { session, slice: cursor.slice().clone() }.encode(&mut scratch.header);
        let (mut bytes, chunk_bytes) = (0, link.chunk_bytes_for(turn.request_bytes));
        while !*posted && bytes < self.turn_bytes(turn.is_alone) && can_send(link) {
            let (len, is_last) =
                cursor.advance(&self.0, extent, [slots], chunk_bytes, &mut scratch.gathers);
            link.send_data(&scratch.header, turn.source, &scratch.gathers);
            (bytes, *posted) = (bytes + len, is_last);
        }
        Ok(Progress { bytes, slice_over: *posted && link.is_drained(), ..Progress::default() })
    }
}
