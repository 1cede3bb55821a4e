//! The packed lane out of device memory: gathers into pinned buffers, sent as each one finishes.

use std::cell::Cell;
use std::rc::Rc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::cuda::{KernelSum, Mark, STAGED_BYTES};

use super::checksum::TurnSum;
use super::gpus::Gpu;
use super::link_calls::can_send;
use super::sender::{Pairing, Progress, Sender, Turn};
use crate::Lane;
use crate::formatter::{Cost, Extent, Plan, SlotTable};
use crate::wire::ChunkHeader;

struct PackedDevice {
    plan: Rc<Plan<1>>,
    gpu: Rc<Gpu>,
    /// Where this leg's gathers begin in the GPU's work.
    since: Mark,
    /// Gathers hold this count weakly, and send nothing once it has been dropped (S4).
    unsent: Rc<Cell<usize>>,
    has_checksums: bool,
}

pub(super) fn open(leg: &Pairing<'_>) -> Option<Box<dyn Sender>> {
    let gpu = leg.gpu.clone()?;
    let since = gpu.copy_queue.borrow().mark();
    let (plan, has_checksums) = (leg.packing_plan(), leg.has_checksums);
    Some(Box::new(PackedDevice { plan, gpu, since, unsent: Rc::default(), has_checksums }))
}

impl Sender for PackedDevice {
    fn lane(&self) -> Lane {
        Lane::Packed
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        self.plan.cost(extent, wanted)
    }

    fn turn_bytes(&self, _: bool) -> usize {
        STAGED_BYTES
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError> {
        let Turn { link, session, cursor, posted, extent, slots: [slots, _], scratch, .. } = turn;
        let (mut queue, mut bytes, mut sum) = (self.gpu.copy_queue.borrow_mut(), 0, None);
        if !*posted && queue.has_room() && can_send(link) {
            (bytes, *posted) =
                cursor.advance(&self.plan, extent, [slots], STAGED_BYTES, &mut scratch.gathers);
            let (link, unsent, mut header) = (Rc::clone(link), Rc::downgrade(&self.unsent), vec![]);
            ChunkHeader { session, slice: cursor.slice().clone() }.encode(&mut header);
            sum = self.has_checksums.then(KernelSum::default);
            // The link takes the bytes whatever its credit, so that a slow peer keeps no buffer.
            queue.gather(
                (turn.source, &scratch.gathers),
                self.since,
                sum.clone(),
                move |bytes| {
                    if let Some(unsent) = unsent.upgrade() {
                        link.send_dense(&header, bytes);
                        unsent.update(|unsent| unsent - 1);
                    }
                },
            )?;
            self.unsent.update(|unsent| unsent + 1);
        }
        let slice_over = *posted && self.unsent.get() == 0;
        let is_blocked = !slice_over && (*posted || !queue.has_room());
        let blocked_until = is_blocked.then(|| queue.next_landing(self.since));
        Ok(Progress {
            bytes,
            slice_over,
            blocked_until,
            sum: sum.map(TurnSum::OfKernel),
            failure: None,
        })
    }

    fn stop(&mut self) {
        self.unsent = Rc::default();
    }
}
