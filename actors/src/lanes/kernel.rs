//! The mapped lane between GPUs: a kernel writes into the target's memory through CUDA IPC.
//!
//! It also stands in for puts where that lane is forced on one host. UCX's own would be copies on a
//! stream of UCX's, for which no proof waits (S3).

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::memory::Region;
use kvferry_transports::memory::cuda::{Mark, Repeated};
use kvferry_transports::{Link, TransportError};

use super::gpus::Gpu;
use super::remote_pool::Reach;
use super::sender::{Flush, Pairing, Progress, Sender, Turn};
use crate::Lane;
use crate::formatter::{Cost, Extent, Plan, SlotTable};

/// A kernel would copy the usual 16 MiB in less time than confirming them takes.
const SLICE_BYTES: usize = 512 << 20;

struct Kernel {
    lane: Lane,
    plan: Rc<Plan<2>>,
    gpu: Rc<Gpu>,
    target: Arc<Region>,
    /// Where this leg's launches begin in the GPU's work.
    since: Mark,
    /// What is left to launch of the current slice.
    unlaunched: VecDeque<Repeated>,
}

pub(super) fn open(leg: &Pairing<'_>) -> Option<Box<dyn Sender>> {
    let (Reach::Device(memory), lane @ (Lane::Mapped | Lane::Put)) =
        (&leg.target.reach, leg.request.lane)
    else {
        return None;
    };
    let gpu = leg.gpu.clone().filter(|_| !leg.sums_on_a_device())?;
    let (target, since) = (memory.mapped_by(gpu.device)?.ok()?, gpu.copy_queue.borrow().mark());
    Some(Box::new(Kernel {
        lane,
        plan: leg.direct_plan(),
        gpu,
        target,
        since,
        unlaunched: VecDeque::new(),
    }))
}

impl Sender for Kernel {
    fn lane(&self) -> Lane {
        self.lane
    }

    /// A kernel's writes land after its launch, as puts do.
    fn rules(&self) -> Lane {
        Lane::Put
    }

    fn cost(&self, extent: &Extent, wanted: &SlotTable) -> Cost {
        self.plan.cost(extent, wanted)
    }

    fn turn_bytes(&self, _: bool) -> usize {
        SLICE_BYTES
    }

    fn confirm_bytes(&self) -> u64 {
        SLICE_BYTES as u64
    }

    fn take_turn(&mut self, turn: Turn<'_>) -> Result<Progress, TransportError> {
        if self.unlaunched.is_empty() {
            self.unlaunched = self.plan.kernel_args(turn.extent, turn.slots, turn.cursor.slice());
        }
        let (mut queue, mut bytes) = (self.gpu.copy_queue.borrow_mut(), 0);
        while !self.unlaunched.is_empty() && queue.has_room() {
            bytes += queue.copy([turn.source, &self.target], &mut self.unlaunched, self.since)?;
        }
        let slice_over = self.unlaunched.is_empty();
        let blocked_until = (!slice_over).then(|| queue.next_landing(self.since));
        Ok(Progress { bytes, slice_over, blocked_until, ..Progress::default() })
    }

    fn flush(&self, _: &Rc<Link>) -> Flush {
        let fence = self.gpu.copy_queue.borrow().fence(self.since);
        Box::pin(async { Ok(fence.passed().await?) })
    }
}
