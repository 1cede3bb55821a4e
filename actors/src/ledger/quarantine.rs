//! Slots that outlive their delivery.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::promise::Promise;

/// Slots of an ended delivery that a source may still write to.
///
/// Keep them from the allocator until the quarantine is lifted. That happens when the source says
/// that it has stopped, its process exits on this host, or the caller confirms its death, and never
/// merely because time has passed. If the engine shuts down first, it is never lifted.
#[derive(Debug, Clone)]
pub struct Quarantine {
    pub(crate) slots: Arc<[(String, Vec<u32>)]>,
    pub(crate) lifted: Arc<Promise<()>>,
}

impl Quarantine {
    /// The quarantined slots of one component.
    pub fn slots(&self, component: &str) -> &[u32] {
        self.slots.iter().find(|(name, _)| name == component).map_or(&[], |(_, slots)| slots)
    }

    /// Whether the slots may be reused.
    pub fn is_lifted(&self) -> bool {
        self.lifted.is_set()
    }

    /// Blocks until the slots may be reused, or `timeout` passes. Returns whether they may.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.lifted.wait(Some(timeout))
    }

    /// Resolves, on any runtime, once the slots may be reused.
    pub async fn lifted(&self) {
        poll_fn(|context| self.lifted.poll_set(context)).await;
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.iter().map(|(_, slots)| slots.len()).sum()
    }
}

/// A source that may still write to this engine's slots, and that cannot be reached to ask.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct SilentSource {
    /// The address that the source listened on. Another engine may be there by now.
    pub address: SocketAddr,
    /// What `Engine::incarnation` returns there.
    pub incarnation: u64,
}
