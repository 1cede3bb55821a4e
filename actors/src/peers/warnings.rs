//! Says once for each peer why its transfers take a slower path, and how to get the faster one.

use std::cell::RefCell;

use foldhash::HashSet;
use kvferry_transports::background;

use super::connection::PeerInfo;

/// With more than this remembered, all are forgotten (S8).
const REMEMBERED: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Fallback {
    /// From UCX to the built-in TCP transport.
    Transport,
    /// From the mapped lane to another.
    Lane,
    /// From the mapped lane to the staged one, for a pool of ours.
    Allocator,
    /// From the mapped lane to the packed one, for a pool of ours on a GPU.
    Checksums,
    /// From the staged lane to the packed one, between hosts.
    Puts,
    /// From the read lane to the packed one.
    Read,
    /// From the link's data streams to its one socket.
    Streams,
    /// From wire version 2 to 1.
    Version,
}

/// Warnings are remembered by the peer's incarnation, so that a reconnection repeats none.
#[derive(Default)]
pub(crate) struct PeerWarnings(RefCell<HashSet<(u64, Fallback)>>);

impl PeerWarnings {
    pub(super) fn warn_once(&self, peer: &PeerInfo, fallback: Fallback, reason: &str) {
        let mut said = self.0.borrow_mut();
        if said.contains(&(peer.incarnation, fallback)) {
            return;
        }
        if said.len() == REMEMBERED {
            said.clear();
        }
        said.insert((peer.incarnation, fallback));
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
