//! Safe access to one slot of a pool.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use kvferry_actors::pool::{Access, Lease};

use crate::mirror::Mirror;
use crate::{Error, Plane, Pool};

impl Pool {
    /// Borrows one slot of a component to read. Fails while it is being written, being delivered
    /// into or quarantined.
    ///
    /// On a device, a guard holds a copy of the slot, for which this call waits. It does not wait
    /// for the caller's own kernels.
    pub fn read(&self, component: &str, slot: u32) -> Result<SlotRef, Error> {
        SlotRef::take(self, component, slot, Access::Read)
    }

    /// Borrows one slot of a component to write. Fails while anything else is using it.
    ///
    /// On a device, dropping the guard copies the changes back, and waits for that.
    pub fn write(&self, component: &str, slot: u32) -> Result<SlotMut<'static>, Error> {
        SlotRef::take(self, component, slot, Access::Write).map(SlotMut::whole)
    }
}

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

    /// Copies out some `rows` of a plane, which are the block's tokens, as a dense
    /// `[row, head, dim]` array whatever the layout.
    pub fn read_rows(&self, layer: u32, part: &str, rows: Range<u32>) -> Result<Vec<u8>, Error> {
        let (bytes, mut dense) = (self.plane(layer, part)?, Vec::new());
        runs(self.find(layer, part)?, rows)?.for_each(|run| dense.extend_from_slice(&bytes[run]));
        Ok(dense)
    }

    fn find(&self, layer: u32, part: &str) -> Result<&Plane, Error> {
        Ok(&self.pool.planes()[self.pool.find(self.component(), layer, part)?])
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

    /// The reverse of [`SlotRef::read_rows`]. `dense` must hold exactly those rows.
    ///
    /// Under a stream, a pool on a device refuses a layer that interleaves with a ready one.
    pub fn write_rows(
        &mut self,
        layer: u32,
        part: &str,
        rows: Range<u32>,
        mut dense: &[u8],
    ) -> Result<(), Error> {
        let plane = self.slot.find(layer, part)?;
        let (count, runs) = (rows.len(), runs(plane, rows)?);
        let expected = count * plane.heads.len() * plane.part.head_bytes() as usize;
        if dense.len() != expected {
            return Err(Error::Blocks(format!(
                "{count} rows of `{part}` take {expected} bytes, not {}",
                dense.len()
            )));
        }
        let bytes = match self.slot.mirror.is_some() || self.is_ready(layer) {
            true => ptr::from_mut(self.plane_mut(layer, part)?),
            // Ready layers may lie between the runs, so no reference may cover them all.
            false => self.slot.locate(layer, part)?,
        };
        for run in runs {
            assert!(run.end <= bytes.len());
            let next;
            (next, dense) = dense.split_at(run.len());
            // SAFETY: the run is live (M1) and, since planes do not overlap, this layer's alone.
            // The lease keeps all others out but a stream, which reads only ready layers (M3).
            unsafe { bytes.cast::<u8>().add(run.start).copy_from(next.as_ptr(), next.len()) };
        }
        Ok(())
    }

    pub(crate) fn whole(slot: SlotRef) -> Self {
        Self { slot, streamed: None, _stream: PhantomData }
    }

    pub(crate) fn streamed(slot: SlotRef, ready_layers: Vec<u32>, pins: Vec<Arc<Lease>>) -> Self {
        Self { slot, streamed: Some((ready_layers, pins)), _stream: PhantomData }
    }

    fn is_ready(&self, layer: u32) -> bool {
        self.streamed.as_ref().is_some_and(|(ready, _)| ready.binary_search(&layer).is_ok())
    }

    fn touches_ready_layer(&self, bytes: *mut [u8]) -> bool {
        let SlotRef { pool, slot, .. } = &self.slot;
        let starts_before_end = |a: *mut [u8], b: *mut [u8]| a.addr() < b.addr() + b.len();
        let overlaps = |other| starts_before_end(bytes, other) && starts_before_end(other, bytes);
        self.streamed.is_some()
            && pool.planes().iter().enumerate().any(|(index, plane)| {
                self.is_ready(plane.layer)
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

/// Where the elements of `rows` lie among one slot's bytes of `plane`, by row, head and dimension.
fn runs(
    plane: &Plane,
    rows: Range<u32>,
) -> Result<impl Iterator<Item = Range<usize>> + use<>, Error> {
    if rows.start > rows.end || rows.end > plane.rows {
        return Err(Error::Blocks(format!("rows {rows:?} are not among a slot's {}", plane.rows)));
    }
    let (strides, heads, dim) = (plane.strides, plane.heads.len() as u64, plane.part.head_dim());
    let (group, element_bytes) =
        (strides.group_elements.unwrap_or(dim), plane.part.dtype().bytes());
    let starts = rows.flat_map(move |row| {
        (0..heads).map(move |head| u64::from(row) * strides.token + head * strides.head)
    });
    Ok(starts.flat_map(move |start| {
        (0..dim.div_ceil(group)).map(move |index| {
            let first = (start + u64::from(index) * strides.group) as usize;
            first..first + (group.min(dim - index * group) * element_bytes) as usize
        })
    }))
}

fn addresses(bytes: *mut [u8]) -> Range<usize> {
    bytes.addr()..bytes.addr() + bytes.len()
}
