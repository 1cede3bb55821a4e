//! Memory for a caller's own tensors that peers on this host can map.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use kvferry_transports::memory::Region;

/// Zeroed host memory from [`Engine::allocate_shared`](crate::Engine::allocate_shared), which starts
/// at a page. Clones share it, and it is freed once they and the pools in it are gone.
#[derive(Debug, Clone)]
pub struct SharedBuffer {
    region: Arc<Region>,
    len: usize,
}

impl SharedBuffer {
    /// Its first byte. While a pool lies in it, using that needs the care that
    /// [`Engine::register`](crate::Engine::register) describes.
    pub fn as_ptr(&self) -> *mut u8 {
        self.region.spans()[0].start.as_ptr()
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// An engine's buffers, so that it knows a pool that lies in them.
#[derive(Debug, Default)]
pub(crate) struct SharedBuffers(Mutex<Vec<Weak<Region>>>);

impl SharedBuffers {
    pub(crate) fn add(&self, region: Region, len: usize) -> SharedBuffer {
        let (region, mut all) =
            (Arc::new(region), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&region));
        SharedBuffer { region, len }
    }

    /// The buffers that hold `planes`, in rising order, or none unless each plane lies in one.
    pub(crate) fn holding(&self, planes: impl Iterator<Item = Range<u64>>) -> Vec<Arc<Region>> {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let all: Vec<_> = all.iter().filter_map(Weak::upgrade).collect();
        let holder = |plane: Range<u64>| {
            let holds = |Range { start, end }| start <= plane.start && plane.end <= end;
            all.iter().find(|buffer| holds(addresses(buffer))).cloned()
        };
        let mut holders = planes.map(holder).collect::<Option<Vec<_>>>().unwrap_or_default();
        holders.sort_by_key(|buffer| addresses(buffer).start);
        holders.dedup_by(|a, b| Arc::ptr_eq(a, b));
        holders
    }
}

pub(crate) fn addresses(buffer: &Region) -> Range<u64> {
    let span = buffer.spans()[0];
    let start = span.start.expose_provenance().get() as u64;
    start..start + span.len as u64
}
