//! The receiving half of a UCX link.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ptr;
use std::rc::{Rc, Weak};

use kvferry_ucx_sys as sys;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::endpoint::Endpoint;
use super::send::{Route, Sender};
use super::worker::Closing;
use super::{Sealed, Worker};
use crate::{Link, MAX_MESSAGE_BYTES, TransportError};

const CHUNK_RANGE: (usize, usize) = (512, 1 << 20);
/// What a peer can send before it hears from us: a message, a window, and their overheads.
const MAX_EARLY_BYTES: usize = 2 * MAX_MESSAGE_BYTES;
const EARLY_FRAME_OVERHEAD: usize = 128;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Invitation {
    address: Sealed,
    token: u64,
    tcp_chunk: u32,
    shared_chunk: u32,
}

/// Leads every frame. The token picks the link; the sequence number restores the order, which
/// UCX does not promise.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) token: u64,
    pub(super) sequence: u64,
}

impl Label {
    pub(super) const BYTES: usize = 16;

    pub(super) fn to_bytes(self) -> [u8; Self::BYTES] {
        (u128::from(self.sequence) << 64 | u128::from(self.token)).to_le_bytes()
    }

    pub(super) fn split(header: &[u8]) -> Option<(Self, &[u8])> {
        let (label, rest) = header.split_first_chunk()?;
        let label = u128::from_le_bytes(*label);
        Some((Self { token: label as u64, sequence: (label >> 64) as u64 }, rest))
    }
}

/// Holds a place in the worker's table of inboxes, from the handshake until the link closes.
pub(crate) struct Doorway {
    worker: Rc<Worker>,
    inbox: Rc<Inbox>,
    invitation: Invitation,
}

impl Doorway {
    pub(crate) fn new(worker: &Rc<Worker>) -> Result<Self, TransportError> {
        let token = getrandom::u64().map_err(TransportError::system("draw a random number"))?;
        let settings = &worker.context.settings;
        let [tcp_chunk, shared_chunk] = [settings.tcp_chunk, settings.shared_chunk]
            .map(|bytes| bytes.min(CHUNK_RANGE.1) as u32);
        let invitation = Invitation { address: worker.address()?, token, tcp_chunk, shared_chunk };
        let inbox = Rc::new(Inbox {
            link: RefCell::default(),
            endpoint: Cell::new(ptr::null_mut()),
            counterpart: Cell::new(ptr::null_mut()),
            next: Cell::new(0),
            early: RefCell::default(),
            early_bytes: Cell::new(0),
        });
        worker.inboxes.borrow_mut().insert(token, Rc::downgrade(&inbox));
        Ok(Self { worker: Rc::clone(worker), inbox, invitation })
    }

    pub(crate) fn invitation(&self) -> Invitation {
        self.invitation.clone()
    }

    pub(crate) fn open(
        self,
        link: &Rc<Link>,
        peer: &Invitation,
        mut lifeline: TcpStream,
    ) -> Result<(), TransportError> {
        let mut endpoint = Endpoint::connect(&self.worker, &peer.address)?;
        let (path, rdma) = endpoint.describe();
        let over_tcp = path.starts_with("tcp/");
        // Only real puts need a close to stop them (S3). A closed link ignores frames.
        if over_tcp && !rdma {
            endpoint.closing = Closing::OnceSent;
        }
        // A chunk must fit one segment at both ends, or UCX reassembles it with an extra copy.
        let chunk = |side: &Invitation| if over_tcp { side.tcp_chunk } else { side.shared_chunk };
        let chunk_bytes = chunk(&self.invitation).min(chunk(peer)) as usize;
        self.inbox.endpoint.set(endpoint.handle);

        let (weak_link, inbox) = (Rc::downgrade(link), Rc::clone(&self.inbox));
        let watching = tokio::task::spawn_local(async move {
            self.inbox.link.replace(weak_link);
            self.inbox.release_early();
            let reason = match lifeline.read(&mut [0]).await {
                Ok(0) => TransportError::Closed,
                Ok(_) => TransportError::Malformed("bytes after the handshake"),
                Err(error) => TransportError::system("stay connected")(error),
            };
            self.worker.drain();
            self.inbox.fail(reason);
        });
        let sender = Sender::new(endpoint, inbox, peer.token, Route { over_tcp, rdma }, watching);
        link.attach(Rc::new(sender), path, chunk_bytes.max(CHUNK_RANGE.0), over_tcp);
        Ok(())
    }
}

impl Drop for Doorway {
    fn drop(&mut self) {
        self.worker.inboxes.borrow_mut().remove(&self.invitation.token);
    }
}

/// Passes frames to a link in order.
pub(super) struct Inbox {
    link: RefCell<Weak<Link>>,
    endpoint: Cell<sys::ucp_ep_h>,
    /// The endpoint on which the peer's frames and puts arrive, once the peer has shown it.
    pub(super) counterpart: Cell<sys::ucp_ep_h>,
    next: Cell<u64>,
    /// Frames that came before the link was open, or before an earlier frame.
    early: RefCell<BTreeMap<u64, [Vec<u8>; 2]>>,
    early_bytes: Cell<usize>,
}

impl Inbox {
    pub(super) fn arrive(&self, sequence: u64, header: &[u8], body: &[u8]) {
        if let Some(link) = self.link().filter(|_| sequence == self.next.get()) {
            self.next.update(|next| next + 1);
            link.receive(header, body);
            return self.release_early();
        }
        self.early_bytes.update(|bytes| bytes + body.len() + EARLY_FRAME_OVERHEAD);
        if self.early_bytes.get() > MAX_EARLY_BYTES {
            return self.fail(TransportError::Malformed("too many frames out of order"));
        }
        self.early.borrow_mut().insert(sequence, [header.to_vec(), body.to_vec()]);
    }

    fn release_early(&self) {
        let take_next = || self.early.borrow_mut().remove(&self.next.get());
        while let Some(([header, body], link)) = take_next().zip(self.link()) {
            self.early_bytes.update(|bytes| bytes - body.len() - EARLY_FRAME_OVERHEAD);
            self.next.update(|next| next + 1);
            link.receive(&header, &body);
        }
    }

    pub(super) fn is_paired(&self) -> bool {
        self.counterpart.get() == self.endpoint.get()
    }

    pub(super) fn endpoint_failed(&self, endpoint: sys::ucp_ep_h, error: &TransportError) {
        if self.endpoint.get() == endpoint && self.link().is_some() {
            self.fail(error.clone());
        }
    }

    pub(super) fn fail(&self, reason: TransportError) {
        if let Some(link) = self.link() {
            link.close(reason);
        }
    }

    fn link(&self) -> Option<Rc<Link>> {
        self.link.borrow().upgrade()
    }
}
