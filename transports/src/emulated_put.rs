//! Puts as frames, for the put lane forced where nothing can write the peer's memory directly.
//!
//! UCX can emulate puts itself, but if the source dies while they are being acknowledged it crashes
//! the target, over TCP (1.13 and 1.22) and shared memory (1.22). Like real puts, these are written
//! whatever state their session is in, until the link closes.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use tokio::sync::oneshot;

use crate::TransportError;
use crate::memory::{AXES, Place, Region, Stores, Strided, scatter};

#[derive(Default)]
pub(crate) struct EmulatedPuts {
    exposed: RefCell<Vec<Weak<Region>>>,
    pub(crate) used: Cell<bool>,
    /// Frames keep their order, so the peer's echo of a flush shows that all before it has landed.
    pub(crate) flushes: RefCell<VecDeque<oneshot::Sender<bool>>>,
}

impl EmulatedPuts {
    pub(crate) fn expose(&self, region: &Arc<Region>) {
        let mut exposed = self.exposed.borrow_mut();
        exposed.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(region));
        exposed.push(Arc::downgrade(region));
    }

    pub(crate) fn apply(&self, address: &[u8], bytes: &[u8]) -> Result<(), TransportError> {
        let stray = TransportError::Malformed("a put outside every pool that it was shown");
        let Ok(address) = address.try_into().map(usize::from_le_bytes) else { return Err(stray) };
        for region in self.exposed.borrow().iter().filter_map(Weak::upgrade) {
            for (span, held) in region.spans().iter().enumerate() {
                let offset = address.wrapping_sub(held.start.addr().get());
                if offset < held.len {
                    let place = Place { span, offset, strides: [0; AXES] };
                    let run = [Strided::new(bytes.len(), [1; AXES], [place])];
                    return scatter(bytes, &region, &run, Stores::Cached);
                }
            }
        }
        Err(stray)
    }
}
