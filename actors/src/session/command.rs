//! What callers' threads ask of the engine thread.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvferry_transports::memory::cuda::{Device, Event, Kit};
use tokio::sync::oneshot;

use super::join::Join;
use super::stocking::Stocking;
use super::ticket::Ticket;
use crate::formatter::BlockTable;
use crate::pool::Lease;
use crate::store::Pending;

pub(super) type Provider = Box<dyn Fn(PinQuery) + Send>;

pub(super) enum Command {
    Connect(Arc<Hint>),
    Attach(&'static Device, [Kit; 2]),
    ConfirmDead(u64),
    Deliver(Box<Delivery>),
    Offer(Box<Offer>),
    Stock(Box<Stocking>, Pending),
    Grow(u64, Growth),
    Cancel(u64),
    InstallProvider(Provider),
    AnswerPin(u64, PinAnswer),
    AddPool,
    RetirePool(u64),
    Shutdown(Duration),
}

/// Where a request's keys live.
#[derive(Debug)]
pub struct Hint {
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) submitted: Instant,
    /// The incarnations of the counterparts, as the hint found them.
    pub(super) met: OnceLock<Arc<[u64]>>,
    /// Set while a task connects for the hint, which dropping this ends.
    pub(super) connecting: OnceLock<oneshot::Sender<()>>,
}

pub(super) struct Delivery {
    /// `None` if the store is all there is to ask.
    pub(super) sources: Option<Arc<Hint>>,
    /// What is asked of the sources.
    pub(super) table: Arc<BlockTable>,
    /// It goes before the lease, since the store may be writing to the slots.
    pub(super) join: Option<Box<Join>>,
    pub(super) lease: Lease,
    pub(super) ticket: Ticket,
}

pub(super) struct Offer {
    /// The pin query that this answers, if any. Then it serves that request alone.
    pub(super) query: Option<u64>,
    pub(super) table: Arc<BlockTable>,
    pub(super) pins: Arc<Lease>,
    /// `None` while a streamed offer is unfinished.
    pub(super) payload: Option<Vec<u8>>,
    pub(super) ticket: Ticket,
}

/// A step of a streamed offer.
#[derive(Debug)]
pub enum Growth {
    /// A longer table, with pins on its new slots.
    Blocks(Arc<BlockTable>, Arc<Lease>),
    /// These layers are written up to this token.
    Ready(Range<u32>, u32),
    /// What is declared from here on holds only once this has happened.
    After(Event),
    /// Everything is written. This is the payload.
    Finished(Vec<u8>),
}

/// A request that no offer matches.
#[derive(Debug)]
pub struct PinQuery {
    /// Names the query in its answer.
    pub id: u64,
    /// The target's request id.
    pub request_id: String,
    /// What the target asked for.
    pub table: Arc<BlockTable>,
}

/// An answer to a [`PinQuery`] that pins nothing.
#[derive(Debug)]
pub enum PinAnswer {
    /// Fail the request, for this reason.
    Refuse(String),
    /// Let it wait for an offer.
    Defer,
}
