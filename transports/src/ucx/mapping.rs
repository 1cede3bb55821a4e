//! A peer's pool, mapped into this process.

use std::ptr::{self, NonNull};

use std::sync::Arc;
use std::{fs, thread};

use super::Export;
use super::endpoint::Endpoint;
use super::registration::RemoteKey;
use crate::TransportError;
use crate::memory::{Region, Span};

/// Pages are faulted in steps, since each call holds the address space's lock.
const PREFAULT_STEP: usize = 4 << 20;

/// Memory of another process that plain stores reach.
pub struct PeerRegion {
    region: Region,
    _key: RemoteKey,
}

impl PeerRegion {
    pub(super) fn map(endpoint: &Endpoint, export: &Export) -> Result<Self, TransportError> {
        let key = RemoteKey::unpack(endpoint, export)?;
        let (library, mut start) = (endpoint.worker.library(), ptr::null_mut());
        // SAFETY: the key is live (U3). The call only computes an address.
        let status =
            unsafe { library.api.ucp_rkey_ptr(key.handle, export.address, &raw mut start) };
        library.check("map the peer's memory", status)?;
        let span = NonNull::new(start.cast())
            .map(|start| Span { start, len: export.len as usize })
            .filter(|&span| is_one_shared_mapping(span))
            .ok_or(TransportError::Malformed("a pool that is larger than its memory"))?;
        let alive = Arc::new(());
        prefault_in_background(span, &alive);
        // SAFETY: the span is mapped until `key` drops, and the region is only ever lent out of
        // the struct that holds both (M1). The peer leases the slots that it asks for (M3).
        Ok(Self { region: unsafe { Region::new(vec![span], alive) }, _key: key })
    }

    /// The mapped memory.
    pub fn region(&self) -> &Region {
        &self.region
    }
}

/// UCX checks neither the address nor the length that a peer names, so the kernel is asked (S6).
pub(super) fn is_one_shared_mapping(span: Span) -> bool {
    let start = span.start.addr().get();
    let covers = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (low, high) = range.split_once('-')?;
        let [low, high] = [low, high].map(|hex| usize::from_str_radix(hex, 16).ok());
        Some(rest.starts_with("rw-s") && low? <= start && start.checked_add(span.len)? <= high?)
    };
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().any(|line| covers(line) == Some(true))
}

/// A fault for each page would make the first transfers several times slower.
fn prefault_in_background(span: Span, alive: &Arc<()>) {
    let alive = Arc::downgrade(alive);
    let prefault = move || {
        for offset in (0..span.len).step_by(PREFAULT_STEP) {
            if alive.strong_count() == 0 || !span.prefault(offset, PREFAULT_STEP) {
                break;
            }
        }
    };
    // Without the thread, pages fault in as they are written.
    let _ = thread::Builder::new().name("kvferry-map".into()).spawn(prefault);
}
