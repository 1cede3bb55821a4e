//! A rank's cache memory.

use std::any::Any;
use std::num::NonZero;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use kvferry_actors::engine::Handle;
use kvferry_actors::formatter::layout::{Arrangement, arrange, device_of, planes};
use kvferry_actors::pool::PoolCore;
use kvferry_transports::memory::cuda::refuse_device_memory;
use kvferry_transports::memory::{Region, Span};

use crate::shared_buffer::{SharedBuffers, addresses as addresses_of};
use crate::{Error, Plane, PoolSpec, Strides};

/// Slots that blocks are offered from and delivered into. Clones share the memory.
///
/// The caller's allocator decides which slot holds what. The pool only tracks who is using each,
/// and refuses a guard, an offer or a delivery that would conflict.
#[derive(Debug, Clone)]
pub struct Pool(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    core: Arc<PoolCore>,
    planes: Vec<Plane>,
    /// Each plane's first byte, with its provenance exposed.
    addresses: Vec<u64>,
    slot_extents: Vec<Option<u64>>,
}

impl Pool {
    /// The tokens that a slot holds, as in the pool's spec.
    pub fn block_tokens(&self) -> u32 {
        self.0.core.held_tokens()
    }

    /// The prompt's tokens that a block spans and a key names: the [`block_tokens`](Self::block_tokens)
    /// of all the context ranks together.
    pub fn key_tokens(&self) -> u32 {
        self.0.core.block_tokens()
    }

    /// The CUDA device that has the memory, or `None` for the host.
    pub fn device(&self) -> Option<u32> {
        self.0.core.region().device().map(|device| device.ordinal())
    }

    /// Every part of every layer that this rank holds, by component, layer and part.
    pub fn planes(&self) -> &[Plane] {
        &self.0.planes
    }

    /// The address of a plane's slot 0, for kernels that index the pool by the plane's strides.
    /// Using it needs the care that [`Engine::register`](crate::Engine::register) describes.
    pub fn address(&self, component: &str, layer: u32, part: &str) -> Result<*mut u8, Error> {
        let plane = self.find(component, layer, part)?;
        Ok(ptr::with_exposed_provenance_mut(self.0.addresses[plane] as usize))
    }

    pub(crate) fn allocate(engine: &Handle, spec: &PoolSpec) -> Result<Self, Error> {
        let (model, shard) = (&engine.settings().model, &engine.settings().shard);
        let planes = planes(model, shard, spec)?;
        let len = planes.iter().map(|plane| plane.offset + plane.extent()).max().unwrap_or(0);
        let region = engine.allocate(len, device_of(spec))?;
        let base = region.spans()[0].start.expose_provenance().get() as u64;
        let addresses: Vec<_> = planes.iter().map(|plane| base + plane.offset).collect();
        let arrangement =
            arrange((model, shard), spec, &planes, &addresses, &[addresses_of(&region)])?;
        Ok(Self::new(engine, region, arrangement, planes, addresses))
    }

    /// # Safety
    /// As for [`Engine::register`](crate::Engine::register).
    pub(crate) unsafe fn register(
        (engine, buffers): (&Handle, &SharedBuffers),
        spec: &PoolSpec,
        owner: impl Any + Send + Sync,
        mut locate: impl FnMut(&Plane) -> (*mut u8, Strides),
    ) -> Result<Self, Error> {
        let (model, shard) = (&engine.settings().model, &engine.settings().shard);
        let (mut planes, mut addresses) = (planes(model, shard, spec)?, Vec::new());
        for plane in &mut planes {
            let address;
            (address, plane.strides) = locate(plane);
            addresses.push(address.expose_provenance() as u64);
        }
        let arrangement = arrange((model, shard), spec, &planes, &addresses, &[])?;
        let holders = buffers.holding(arrangement.spans.iter().cloned());
        if !holders.is_empty() && device_of(spec).is_none() {
            let spans: Vec<_> = holders.iter().map(|buffer| addresses_of(buffer)).collect();
            let arrangement = arrange((model, shard), spec, &planes, &addresses, &spans)?;
            // SAFETY: the engine touches only the planes' own bytes, for which the caller promises M3.
            let region = unsafe { Region::joined(holders, owner) };
            return Ok(Self::new(engine, region, arrangement, planes, addresses));
        }
        let spans = arrangement.spans.iter().map(|span| {
            let start = NonNull::with_exposed_provenance(NonZero::new(span.start as usize)?);
            Some(Span { start, len: (span.end - span.start) as usize })
        });
        let null = || Error::Pool("a plane's address is null".into());
        let spans: Vec<_> = spans.collect::<Option<_>>().ok_or_else(null)?;
        // SAFETY: the spans are the planes' own bytes, for which the caller promises M1 and M3.
        let region = unsafe {
            match device_of(spec) {
                Some(device) => engine.device(device)?.adopt(spans, owner)?,
                None => refuse_device_memory(&spans).map(|()| Region::of_caller(spans, owner))?,
            }
        };
        Ok(Self::new(engine, engine.register(region)?, arrangement, planes, addresses))
    }

    fn new(
        engine: &Handle,
        region: Region,
        Arrangement { layout, slot_extents, aliases, .. }: Arrangement,
        planes: Vec<Plane>,
        addresses: Vec<u64>,
    ) -> Self {
        Self(Arc::new(Inner {
            core: engine.pool(layout, aliases, region),
            planes,
            addresses,
            slot_extents,
        }))
    }

    pub(crate) fn core(&self) -> &Arc<PoolCore> {
        &self.0.core
    }

    /// The index of a plane.
    pub(crate) fn find(&self, component: &str, layer: u32, part: &str) -> Result<usize, Error> {
        let wanted =
            |p: &Plane| p.layer == layer && p.component == component && p.part.name() == part;
        let missing = || Error::NotHeld(format!("`{part}` in layer {layer} of `{component}`"));
        self.0.planes.iter().position(wanted).ok_or_else(missing)
    }

    /// A plane's bytes in one slot, from first to last. No other slot has a byte among them.
    pub(crate) fn bytes_in_slot(&self, plane: usize, slot: u32) -> Result<*mut [u8], Error> {
        let scattered =
            || Error::Pool("guards need slots to be the outermost axis of a plane".into());
        let len = self.0.slot_extents[plane].ok_or_else(scattered)?;
        let start = self.0.addresses[plane] + u64::from(slot) * self.0.planes[plane].strides.slot;
        Ok(ptr::slice_from_raw_parts_mut(
            ptr::with_exposed_provenance_mut(start as usize),
            len as usize,
        ))
    }
}
