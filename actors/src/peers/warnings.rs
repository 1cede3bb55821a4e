//! Says once for each peer why its transfers take a slower path, and how to get the faster one.

use std::cell::RefCell;
use std::sync::Arc;

use foldhash::HashSet;
use kvferry_transports::background;

use super::connection::PeerInfo;
use crate::ledger::{Fallback, Ledger};

/// With more than this remembered, all are forgotten (S8).
const REMEMBERED: usize = 4096;

/// Warnings are remembered by the peer's incarnation, so that a reconnection repeats none.
pub(crate) struct PeerWarnings(RefCell<HashSet<(u64, Fallback)>>, Arc<Ledger>);

impl PeerWarnings {
    pub(crate) fn new(ledger: Arc<Ledger>) -> Self {
        Self(RefCell::default(), ledger)
    }

    pub(super) fn warn_once(&self, peer: &PeerInfo, fallback: Fallback, reason: &str) {
        let mut said = self.0.borrow_mut();
        if said.contains(&(peer.incarnation, fallback)) {
            return;
        }
        if said.len() == REMEMBERED {
            said.clear();
        }
        said.insert((peer.incarnation, fallback));
        self.1.stats().fallbacks[fallback as usize] += 1;
        let (address, reason) = (peer.address, reason.to_owned());
        let what = match fallback {
            Fallback::Transport => {
                "UCX does not reach a peer, so it gets the built-in TCP transport"
            }
            Fallback::Lane => "a peer on this host gets a slower lane than the mapped one",
            Fallback::Allocator => {
                "a peer on this host cannot map a pool, so it takes the staged lane"
            }
            Fallback::Checksums => {
                "a peer on this host asks for checksums, so its bytes leave the GPU"
            }
            Fallback::Puts => "a peer gets the packed lane, though RDMA reaches it",
            Fallback::Read => "a peer on this host cannot be read, so its bytes are copied twice",
            Fallback::Streams => "a peer gets one TCP stream in place of several",
            Fallback::Version => "a peer is not told of aborts and renewals",
        };
        background::log(move || tracing::warn!(%address, %reason, "{what}"));
    }
}
