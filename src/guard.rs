//! Safe access to one slot of a pool.

use std::marker::PhantomData;
use std::sync::Arc;

use kvferry_actors::pool::{Access, Lease};

use crate::{Error, Pool};

/// One slot of one component, borrowed for reading until this is dropped.
#[derive(Debug)]
pub struct SlotRef {
    pool: Pool,
    component: usize,
    slot: u32,
    _lease: Lease,
}

impl SlotRef {
    pub(crate) fn take(
        pool: &Pool,
        component: &str,
        slot: u32,
        access: Access,
    ) -> Result<Self, Error> {
        let component = pool.core().component(component)?;
        let lease = pool.core().lease_slot(component, slot, access)?;
        Ok(Self { pool: pool.clone(), component, slot, _lease: lease })
    }

    /// The slot's bytes of one [`Plane`](crate::Plane), from its first to its last.
    ///
    /// Index them by the plane's strides. In most layouts that is a dense array, such as
    /// `[token, head, dim]` in NHD; in those that interleave, other planes' bytes lie between.
    pub fn plane(&self, layer: u32, part: &str) -> Result<&[u8], Error> {
        // SAFETY: the bytes are live (M1) and belong to this slot alone, and the lease keeps every
        // writer out for as long as `self` is borrowed (M3).
        self.locate(layer, part).map(|bytes| unsafe { &*bytes })
    }

    fn component(&self) -> &str {
        self.pool.core().model().components()[self.component].name()
    }

    fn locate(&self, layer: u32, part: &str) -> Result<*mut [u8], Error> {
        self.pool.bytes_in_slot(self.pool.find(self.component(), layer, part)?, self.slot)
    }
}

/// One slot of one component, borrowed for writing until this is dropped.
#[derive(Debug)]
pub struct SlotMut<'a> {
    slot: SlotRef,
    /// Under a stream: the layers that are ready, which the engine may be reading, and its pins.
    streamed: Option<(Vec<u32>, Vec<Arc<Lease>>)>,
    _stream: PhantomData<&'a mut ()>,
}

impl SlotMut<'_> {
    /// As [`SlotRef::plane`], to write.
    pub fn plane_mut(&mut self, layer: u32, part: &str) -> Result<&mut [u8], Error> {
        let bytes = self.slot.locate(layer, part)?;
        if self.touches_ready_layer(bytes) {
            return Err(Error::Blocks(format!(
                "layer {layer} of slot {} is ready, or interleaves with a layer that is, so it can \
                 no longer be written",
                self.slot.slot
            )));
        }
        // SAFETY: the bytes are live (M1) and belong to this slot alone. The lease keeps all others
        // out but a stream's own session, which reads only ready layers (M3).
        Ok(unsafe { &mut *bytes })
    }

    pub(crate) fn whole(slot: SlotRef) -> Self {
        Self { slot, streamed: None, _stream: PhantomData }
    }

    pub(crate) fn streamed(slot: SlotRef, ready_layers: Vec<u32>, pins: Vec<Arc<Lease>>) -> Self {
        Self { slot, streamed: Some((ready_layers, pins)), _stream: PhantomData }
    }

    fn touches_ready_layer(&self, bytes: *mut [u8]) -> bool {
        let Some((ready_layers, _)) = &self.streamed else { return false };
        let SlotRef { pool, slot, .. } = &self.slot;
        let starts_before_end = |a: *mut [u8], b: *mut [u8]| a.addr() < b.addr() + b.len();
        let overlaps = |other| starts_before_end(bytes, other) && starts_before_end(other, bytes);
        pool.planes().iter().enumerate().any(|(index, plane)| {
            ready_layers.binary_search(&plane.layer).is_ok()
                && plane.component == self.slot.component()
                && pool.bytes_in_slot(index, *slot).is_ok_and(overlaps)
        })
    }
}
