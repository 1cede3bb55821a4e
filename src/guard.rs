//! Safe access to one slot of a pool.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use kvferry_actors::pool::{Access, Lease};

use crate::mirror::Mirror;
use crate::{Error, Pool};

/// One slot of one component, borrowed for reading until this is dropped.
#[derive(Debug)]
pub struct SlotRef {
    pool: Pool,
    component: usize,
    slot: u32,
    /// Present for a pool on a device.
    mirror: Option<Mirror>,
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
        let mut guard = Self { pool: pool.clone(), component, slot, mirror: None, _lease: lease };
        if pool.device().is_some() {
            let own = pool
                .planes()
                .iter()
                .enumerate()
                .filter(|(_, plane)| plane.component == guard.component());
            let planes = own.map(|(index, _)| pool.bytes_in_slot(index, slot).map(addresses));
            guard.mirror =
                Some(Mirror::download(pool.core().region(), planes.collect::<Result<_, _>>()?)?);
        }
        Ok(guard)
    }

    /// The slot's bytes of one [`Plane`](crate::Plane), from its first to its last.
    ///
    /// Index them by the plane's strides. In most layouts that is a dense array, such as
    /// `[token, head, dim]` in NHD; in those that interleave, other planes' bytes lie between.
    pub fn plane(&self, layer: u32, part: &str) -> Result<&[u8], Error> {
        let bytes = self.locate(layer, part)?;
        if let Some(mirror) = &self.mirror {
            return Ok(mirror.get(&addresses(bytes)));
        }
        // SAFETY: the bytes are live (M1) and belong to this slot alone, and the lease keeps every
        // writer out for as long as `self` is borrowed (M3).
        Ok(unsafe { &*bytes })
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
        if let Some(mirror) = &mut self.slot.mirror {
            return Ok(mirror.get_mut(addresses(bytes)));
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

impl Drop for SlotMut<'_> {
    fn drop(&mut self) {
        let SlotRef { pool, mirror, .. } = &mut self.slot;
        // Only a device that has failed refuses, and then every transfer on it fails too.
        if let Some(Err(error)) = mirror.as_mut().map(|mirror| mirror.upload(pool.core().region()))
        {
            tracing::error!(%error, "a guard's changes did not reach the device");
        }
    }
}

fn addresses(bytes: *mut [u8]) -> Range<usize> {
    bytes.addr()..bytes.addr() + bytes.len()
}
