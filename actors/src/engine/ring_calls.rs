//! Gives the engine the rings that a new pool may need, on the thread that makes the pool.

use std::sync::{Arc, PoisonError};

use kvferry_transports::TransportError;
use kvferry_transports::memory::cuda::Device;
use kvferry_transports::memory::{Direction, Region};
use kvferry_transports::ucx::Context;

use super::command::Command;
use super::handle::Handle;
use crate::lanes::{Allocate, RING_BYTES, RingMemory};
use crate::{Error, Lane};

impl Handle {
    /// Rings are made now, since device memory that is taken while a model runs may be missed there.
    pub(super) fn prepare_rings(&self, ucx: &Arc<Context>, pool: &Region) -> Result<(), Error> {
        let (settings, device) = (self.settings(), pool.device());
        let is_forced = settings.lane == Some(Lane::Staged);
        if settings.lane.is_some() && !is_forced {
            return Ok(());
        }
        let has_rdma = ucx.has_rdma() && device.is_none_or(|device| self.rdma_reaches(ucx, device));
        if has_rdma && device.is_some() && !is_forced && !pool.is_known_to_rdma() {
            let reason = "UCX cannot register its memory with an adapter, as with `cuMemAllocAsync`; for \
                          direct puts, take it from `cudaMalloc` or `Engine::allocate`";
            tracing::warn!(
                reason,
                "a pool takes the staged lane to other hosts, even for long runs"
            );
        }
        let puts = has_rdma || (is_forced && device.is_none());
        // The mapped lane serves peers on this host wherever it can.
        let is_unmapped = pool.ipc_exports().is_empty() || settings.checksums || is_forced;
        let is_mapped_by_peers = device.is_some() && is_unmapped;
        let wanted = [(Direction::Gather, puts), (Direction::Scatter, puts || is_mapped_by_peers)];
        let mut made = self.shared.ring_kinds.lock().unwrap_or_else(PoisonError::into_inner);
        for (direction, _) in wanted.into_iter().filter(|&(_, is_wanted)| is_wanted) {
            let kind = (device.map(Device::ordinal), direction);
            if made.contains(&kind) {
                continue;
            }
            let allocate = self.ring_allocator(ucx, device);
            match settings.on_own_cpus(|| allocate()) {
                Ok(memory) => self.shared.rings.add(kind, memory, allocate),
                Err(error) if is_forced => return Err(error),
                Err(reason) => {
                    tracing::warn!(%reason, "there is no ring, so the packed lane replaces the staged one")
                }
            }
            made.push(kind);
        }
        Ok(())
    }

    fn rdma_reaches(&self, ucx: &Arc<Context>, device: &'static Device) -> bool {
        let mut known = self.shared.rdma_reaches.lock().unwrap_or_else(PoisonError::into_inner);
        *known.entry(device.ordinal()).or_insert_with(|| {
            let reaches = ucx.can_put_on(device);
            if !reaches {
                tracing::warn!(device = device.ordinal(), "{}", crate::errors::NO_GPUDIRECT);
            }
            reaches
        })
    }

    fn ring_allocator(&self, ucx: &Arc<Context>, device: Option<&'static Device>) -> Allocate {
        let (ucx, permit, engine) =
            (Arc::clone(ucx), self.settings().permit, Arc::downgrade(&self.shared));
        Arc::new(move || {
            // Unlike UCX's own memory, which may be the heap's, these pages go to nobody else while an
            // adapter still has them registered.
            let region = match device {
                Some(device) => device.allocate(RING_BYTES, permit).map_err(TransportError::from),
                None => Region::private(RING_BYTES, permit),
            };
            let failed = |error: TransportError| Error::Memory {
                bytes: RING_BYTES as u64,
                reason: error.to_string(),
            };
            let region = Arc::new(region.and_then(|region| ucx.register(region)).map_err(failed)?);
            let (id, engine) =
                (engine.upgrade().ok_or(Error::Shutdown)?.accounting.next_id(), engine.clone());
            let retire =
                move || engine.upgrade().iter().for_each(|it| it.send(Command::RetirePool(id)));
            Ok(RingMemory { id, region, retire: Box::new(retire) })
        })
    }
}
