//! The calls on a [`Handle`] that get memory ready to be a pool.

use std::sync::{Arc, PoisonError};

use kvferry_transports::TransportError;
use kvferry_transports::memory::Region;
use kvferry_transports::memory::cuda::{CopyBuffers, Device};

use super::command::Command;
use super::handle::Handle;
use crate::formatter::layout::{Aliases, PoolLayout};
use crate::pool::PoolCore;
use crate::store::Store;
use crate::{Error, Lane};

impl Handle {
    /// Allocates memory that peers on this host can map, where the transport allows.
    pub fn allocate(&self, bytes: u64, device: Option<u32>) -> Result<Region, Error> {
        let (len, permit) = (bytes.max(1) as usize, self.settings().permit);
        if let Some(ordinal) = device {
            return self.register(self.device(ordinal)?.allocate(len, permit)?);
        }
        let failed = |error: TransportError| Error::Memory { bytes, reason: error.to_string() };
        let Ok(ucx) = &self.ucx else { return Region::private(len, permit).map_err(failed) };
        let region = ucx.allocate(len, permit).map_err(failed)?;
        self.prepare_rings(ucx, &region).map(|()| region)
    }

    /// Lets puts reach a region or a ring beside it, unless another lane is forced.
    pub fn register(&self, region: Region) -> Result<Region, Error> {
        let region = region.with_copy_options(self.settings().copy_options);
        let Ok(ucx) = &self.ucx else { return Ok(region) };
        let bytes = region.spans().iter().map(|span| span.len as u64).sum();
        let may_put = self.settings().lane.is_none_or(|lane| lane == Lane::Put);
        let region = if may_put { ucx.register(region) } else { Ok(region) };
        let region = region.map_err(|error| Error::Memory { bytes, reason: error.to_string() })?;
        // The pool comes first, since it may take all the memory that can be locked.
        self.prepare_rings(ucx, &region).map(|()| region)
    }

    /// Opens a device, and the first time gives the engine's loop its streams and buffers there.
    pub fn device(&self, ordinal: u32) -> Result<&'static Device, Error> {
        let device = Device::open(ordinal)?;
        let mut attached = self.shared.devices.lock().unwrap_or_else(PoisonError::into_inner);
        if !attached.contains(&ordinal) {
            self.shared.first_device.get_or_init(|| device);
            let settings = self.settings();
            let buffers =
                || settings.on_own_cpus(|| CopyBuffers::new(device, settings.copy_options));
            self.shared.send(Command::AttachDevice(device, [buffers()?, buffers()?]));
            attached.push(ordinal);
            let prepare = |store: &Arc<Store>| store.prepare_for(device, settings.copy_options);
            settings.on_own_cpus(|| self.shared.store.get().map(prepare)).transpose()?;
        }
        Ok(device)
    }

    /// Makes a pool of a region.
    pub fn pool(&self, layout: PoolLayout, aliases: Aliases, region: Region) -> Arc<PoolCore> {
        let (id, engine) = (self.shared.accounting.next_id(), Arc::clone(&self.shared));
        let (model, owner) = (Arc::clone(&self.settings().model), engine.incarnation);
        let retire = move || engine.send(Command::RetirePool(id));
        let pool = PoolCore::new([owner, id], model, (layout, aliases), region, retire);
        self.shared.pools.add(&pool);
        self.shared.send(Command::AddPool);
        pool
    }
}
