//! Device memory that another process on this host maps.

use super::regions::{allocation_of, span_at};
use crate::TransportError;
use crate::cuda::sys::{self, IPC_HANDLE_BYTES, IpcHandle};
use crate::cuda::{Device, IpcExport};
use crate::memory::{Region, RegionPermit, Span};

struct Opened(&'static Device, u64);

impl Device {
    /// Lets peers on this host map a region on this device, if its memory allows that.
    pub(super) fn share(&self, region: Region) -> Region {
        let exports = self.export(region.spans()).unwrap_or_default();
        region.with_ipc_exports(exports)
    }

    /// One for each span. `None` for memory that was mapped or came from a stream's pool, such as
    /// PyTorch's expandable segments.
    fn export(&self, spans: &[Span]) -> Option<Vec<IpcExport>> {
        let export = |span: &Span| {
            let (address, mut handle) = (span.start.addr().get() as u64, IpcHandle([0; _]));
            let base = self.within(|| allocation_of(address)).ok()??.start;
            // SAFETY: the call writes one handle (C2).
            self.call("share device memory", || unsafe {
                sys::cuIpcGetMemHandle(&raw mut handle, base)
            })
            .ok()?;
            Some(IpcExport { handle: handle.0, offset: address - base, len: span.len as u64 })
        };
        spans.iter().map(export).collect()
    }

    /// Maps a peer's region for this device's kernels, if the two devices can reach each other.
    /// `unmap_guard` is dropped once it has been unmapped. The driver may block, so call it off the
    /// engine's thread.
    pub fn map(
        &'static self,
        exports: &[IpcExport],
        unmap_guard: impl Send + Sync + 'static,
        _: RegionPermit,
    ) -> Result<Region, TransportError> {
        let (mut opened, mut spans) = (Vec::<(&[u8; IPC_HANDLE_BYTES], Opened)>::new(), Vec::new());
        for export in exports {
            let known = opened.iter().find(|(handle, _)| **handle == export.handle);
            let base = match known {
                Some((_, Opened(_, base))) => *base,
                None => opened.push_mut((&export.handle, self.open_handle(export.handle)?)).1.1,
            };
            // The driver, not the peer, says how large the allocation is (S6).
            let end = self.within(|| allocation_of(base))?.map_or(0, |allocation| allocation.end);
            let start = base.saturating_add(export.offset);
            if start.saturating_add(export.len) > end {
                return Err(TransportError::Malformed("a pool that is larger than its memory"));
            }
            spans.push(span_at(start, export.len as usize)?);
        }
        let opened: Vec<_> = opened.into_iter().map(|(_, opened)| opened).collect();
        // SAFETY: the spans are mapped until `opened` drops (M1), and the peer leases the slots
        // that it asks for (M3).
        Ok(unsafe { self.region(spans, (opened, unmap_guard)) })
    }

    fn open_handle(
        &'static self,
        handle: [u8; IPC_HANDLE_BYTES],
    ) -> Result<Opened, TransportError> {
        let (handle, flags, mut base) = (IpcHandle(handle), sys::IPC_LAZY_ENABLE_PEER_ACCESS, 0);
        // SAFETY: the driver checks the handle, and writes one address (C2).
        self.call("map the peer's memory", || unsafe {
            sys::cuIpcOpenMemHandle_v2(&raw mut base, handle, flags)
        })?;
        Ok(Opened(self, base))
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: the region that used the mapping is gone, and with it every kernel (M1, C3).
        let _ =
            self.0.call("unmap the peer's memory", || unsafe { sys::cuIpcCloseMemHandle(self.1) });
    }
}
