//! The receiving half of a UCX link.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ptr;
use std::rc::{Rc, Weak};

use kvferry_ucx_sys as sys;
use tokio::sync::watch;

use crate::{Link, MAX_MESSAGE_BYTES, TransportError};

/// The most that a peer can send before it hears from us: a message, a window, and their overheads.
const MAX_EARLY_BYTES: usize = 2 * MAX_MESSAGE_BYTES;
const EARLY_FRAME_OVERHEAD: usize = 128;

/// The prefix of every frame's header. The token picks the link; the sequence number restores the
/// order, which UCX does not promise.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) token: u64,
    pub(super) sequence: u64,
}

impl Label {
    pub(super) const BYTES: usize = 16;
    /// From wire version 2, the sequence number of an empty frame that only tests the path.
    pub(super) const PATH_TEST: u64 = u64::MAX;

    pub(super) fn to_bytes(self) -> [u8; Self::BYTES] {
        (u128::from(self.sequence) << 64 | u128::from(self.token)).to_le_bytes()
    }

    pub(super) fn split(header: &[u8]) -> Option<(Self, &[u8])> {
        let (label, rest) = header.split_first_chunk()?;
        let label = u128::from_le_bytes(*label);
        Some((Self { token: label as u64, sequence: (label >> 64) as u64 }, rest))
    }
}

/// Passes frames to a link in order.
pub(super) struct Inbox {
    link: RefCell<Weak<Link>>,
    pub(super) endpoint: Cell<sys::ucp_ep_h>,
    /// The endpoint on which the peer's frames and puts arrive. It is null until the peer announces
    /// it.
    pub(super) counterpart: Cell<sys::ucp_ep_h>,
    /// `Ok` once the peer's test frame has come, or what failed before the link was open.
    pub(super) path: watch::Sender<Option<Result<(), TransportError>>>,
    next: Cell<u64>,
    /// Frames that came before the link was open, or before an earlier frame.
    early: RefCell<BTreeMap<u64, [Vec<u8>; 2]>>,
    early_bytes: Cell<usize>,
}

impl Inbox {
    pub(super) fn new() -> Rc<Self> {
        Rc::new(Self {
            link: RefCell::default(),
            endpoint: Cell::new(ptr::null_mut()),
            counterpart: Cell::new(ptr::null_mut()),
            path: watch::Sender::new(None),
            next: Cell::new(0),
            early: RefCell::default(),
            early_bytes: Cell::new(0),
        })
    }

    /// Starts to pass frames to the link, beginning with those that arrived early.
    pub(super) fn open(&self, link: Weak<Link>) {
        self.link.replace(link);
        self.release_early();
        let path = self.path.borrow().clone();
        if let Some(Err(reason)) = path {
            self.fail(reason);
        }
    }

    pub(super) fn arrive(&self, sequence: u64, header: &[u8], body: &[u8]) {
        if let Some(link) = self.link().filter(|_| sequence == self.next.get()) {
            self.next.update(|next| next + 1);
            link.receive(header, body);
            return self.release_early();
        }
        if sequence == Label::PATH_TEST {
            return self.path.send_modify(|path| _ = path.get_or_insert(Ok(())));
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

    pub(super) fn frames_received(&self) -> u64 {
        self.next.get()
    }

    pub(super) fn is_paired(&self) -> bool {
        self.counterpart.get() == self.endpoint.get()
    }

    pub(super) fn endpoint_failed(&self, endpoint: sys::ucp_ep_h, error: &TransportError) {
        if self.endpoint.get() == endpoint {
            self.fail(error.clone());
        }
    }

    pub(super) fn fail(&self, reason: TransportError) {
        match self.link() {
            Some(link) => link.close(reason),
            None => drop(self.path.send_replace(Some(Err(reason)))),
        }
    }

    fn link(&self) -> Option<Rc<Link>> {
        self.link.borrow().upgrade()
    }
}
