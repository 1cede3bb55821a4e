//! The packed lane out of device memory: gathers into pinned buffers, sent as each one finishes.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use kvferry_transports::memory::cuda::{CopyQueue, Mark};
use kvferry_transports::memory::{Region, Strided};
use kvferry_transports::{Link, TransportError};

/// One leg's gathers. Those that finish after it is dropped send nothing (S4).
#[derive(Default)]
pub(crate) struct Staging {
    unsent: Rc<Cell<usize>>,
}

impl Staging {
    pub(crate) fn all_sent(&self) -> bool {
        self.unsent.get() == 0
    }

    /// The link takes the bytes whatever its credit, so that a slow peer keeps no buffer.
    pub(crate) fn send(
        &self,
        (copy_queue, since): (&mut CopyQueue, Mark),
        (link, header): (&Rc<Link>, &[u8]),
        (region, boxes): (&Arc<Region>, &[Strided<1>]),
    ) -> Result<(), TransportError> {
        let (link, header, unsent) =
            (Rc::clone(link), header.to_vec(), Rc::downgrade(&self.unsent));
        copy_queue.gather(region, boxes, since, move |bytes| {
            if let Some(unsent) = unsent.upgrade() {
                link.send_dense(&header, bytes);
                unsent.update(|unsent| unsent - 1);
            }
        })?;
        self.unsent.update(|unsent| unsent + 1);
        Ok(())
    }
}
