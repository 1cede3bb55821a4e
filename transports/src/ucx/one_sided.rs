//! What only a link over UCX can do: put into a peer's memory.

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;

use super::packed_key::Segment;
use super::put::PutPath;
use super::send::Sender;
use super::{Export, RemoteRegion};
use crate::memory::{Region, Strided};
use crate::{Link, TransportError};

impl Link {
    /// `None` unless the link is open and over UCX.
    pub fn one_sided(&self) -> Option<OneSided> {
        let carrier: Rc<dyn Any> = self.carrier()?;
        carrier.downcast().ok().map(OneSided)
    }

    /// Starts to copy each box from its first place to its second. A put cannot be cancelled. A
    /// failure closes the link.
    pub fn put(&self, (from, to): (&Arc<Region>, &RemoteRegion), boxes: &[Strided<2>]) {
        self.send_batch();
        let Some(OneSided(sender)) = self.one_sided() else { return };
        let posted = to.runs(from, boxes).and_then(|runs| {
            if to.is_direct() {
                let post = |run| sender.puts.post(&sender.endpoint, (from, to), run);
                return runs.iter().try_for_each(post);
            }
            for run in &runs {
                let bytes = run.offsets[0]..run.offsets[0] + run.len;
                self.emulate_put(from, run.spans[0], bytes, to.address(run));
            }
            Ok(())
        });
        posted.unwrap_or_else(|error| self.close(error));
    }
}

/// A UCX link's ways to write a peer's memory without its help. Do not keep it: it holds the
/// endpoint open.
pub struct OneSided(Rc<Sender>);

impl OneSided {
    /// Whether puts take RDMA. Elsewhere they are emulated, more slowly than chunks travel.
    pub fn has_rdma(&self) -> bool {
        self.0.endpoint.route.puts_take_rdma()
    }

    /// Whether puts take RDMA over a connection, which they need to go straight into a pool (S3).
    pub fn has_reliable_rdma(&self) -> bool {
        self.0.endpoint.route.is_reliable
    }

    /// Whether closing this link is known to stop the peer's puts (S3). UCX pairs two workers'
    /// endpoints by counting them, so a handshake that was cut short can leave them crossed.
    pub fn closing_stops_puts(&self) -> bool {
        !self.has_reliable_rdma() || self.0.inbox.is_paired()
    }

    /// Whether this end's UCX may use shared memory.
    pub fn allows_shared_memory(&self) -> bool {
        self.0.endpoint.worker.context.inventory().has_shared_memory()
    }

    /// Gets ready to put into a pool, which this process may have `mapped`. The next message lets
    /// the peer check the pairing.
    pub fn attach(
        &self,
        exports: &[Export],
        mapped: Option<Arc<Region>>,
    ) -> Result<RemoteRegion, TransportError> {
        let is_system_v = |it: &Export| matches!(it.segment(), Some((Segment::SystemV(_), _)));
        let path = match (exports.iter().all(is_system_v), mapped) {
            _ if self.has_reliable_rdma() => PutPath::Rdma,
            (true, Some(mapped)) if !self.is_over_tcp() => PutPath::SharedMemory(mapped),
            _ => PutPath::Emulated,
        };
        self.0.announce_pairing.update(|pending| pending || self.has_reliable_rdma());
        RemoteRegion::attach(&self.0.endpoint, exports, path)
    }

    /// Gets ready to put into a ring. A late put does no harm there, so any RDMA will do.
    pub fn attach_ring(&self, exports: &[Export]) -> Result<RemoteRegion, TransportError> {
        let path = if self.has_rdma() { PutPath::Rdma } else { PutPath::Emulated };
        let mut ring = RemoteRegion::attach(&self.0.endpoint, exports, path)?;
        ring.is_ring = true;
        Ok(ring)
    }

    /// Whether messages go through a socket, in which case no lane may bypass it through shared
    /// memory.
    pub fn is_over_tcp(&self) -> bool {
        self.0.endpoint.route.is_over_tcp()
    }
}
