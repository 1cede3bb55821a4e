//! The calls on a [`Handle`] that get memory ready to be a pool.

use std::sync::{Arc, PoisonError};

use kvferry_transports::TransportError;
use kvferry_transports::memory::Region;
use kvferry_transports::memory::cuda::{CopyBuffers, Device};

use super::command::Command;
use super::handle::Handle;
use crate::formatter::layout::{Aliases, PoolLayout};
use crate::pool::PoolCore;
use crate::{Error, Lane};

impl Handle {
    /// Allocates memory that peers on this host can map, where the transport allows.
    pub fn allocate(&self, bytes: u64, device: Option<u32>) -> Result<Region, Error> {
        let (len, permit) = (bytes.max(1) as usize, self.settings().permit);
        if let Some(ordinal) = device {
            return self.register(self.device(ordinal)?.allocate(len, permit)?);
        }
        let region = self
            .ucx
            .as_ref()
            .map_or_else(|_| Region::private(len, permit), |ucx| ucx.allocate(len, permit));
        region.map_err(|error: TransportError| Error::Memory { bytes, reason: error.to_string() })
    }

    /// Lets puts reach a region, unless another lane is forced.
    pub fn register(&self, region: Region) -> Result<Region, Error> {
        let may_put = self.settings().lane.is_none_or(|lane| lane == Lane::Put);
        let Some(ucx) = self.ucx.as_ref().ok().filter(|_| may_put) else { return Ok(region) };
        let bytes = region.spans().iter().map(|span| span.len as u64).sum();
        ucx.register(region).map_err(|error| Error::Memory { bytes, reason: error.to_string() })
    }

    /// Opens a device, and the first time gives the engine's loop its streams and buffers there.
    pub fn device(&self, ordinal: u32) -> Result<&'static Device, Error> {
        if self.settings().checksums {
            return Err(Error::Config(
                "checksums need host memory; turn them off to use a GPU".into(),
            ));
        }
        let device = Device::open(ordinal)?;
        let mut attached = self.shared.devices.lock().unwrap_or_else(PoisonError::into_inner);
        if !attached.contains(&ordinal) {
            self.shared.first_device.get_or_init(|| device);
            self.shared.send(Command::AttachDevice(
                device,
                [CopyBuffers::new(device)?, CopyBuffers::new(device)?],
            ));
            attached.push(ordinal);
            self.shared.store.get().map(|store| store.prepare_for(device)).transpose()?;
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
