//! What callers' threads ask of the engine thread.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvferry_transports::memory::cuda::{CopyBuffers, Device, Event};
use tokio::sync::oneshot;

use crate::formatter::BlockTable;
use crate::pool::Lease;
use crate::sessions::deposit::StoreSession;
use crate::sessions::join::Join;
use crate::sessions::responder::Responder;
use crate::store::Pending;

pub(crate) type Provider = Box<dyn Fn(PinQuery) + Send>;

pub(crate) enum Command {
    Connect(Arc<Hint>),
    Attach(&'static Device, [CopyBuffers; 2]),
    ConfirmDead(u64),
    Deliver(Box<Delivery>),
    Offer(Box<Offer>),
    Stock(Box<StoreSession>, Pending),
    Grow(u64, OfferUpdate),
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
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) submitted: Instant,
    /// The incarnations of the counterparts, as the hint found them.
    pub(crate) met: OnceLock<Arc<[u64]>>,
    /// Set while a task connects for the hint, which dropping this ends.
    pub(crate) connecting: OnceLock<oneshot::Sender<()>>,
}

pub(crate) struct Delivery {
    /// `None` if the store is all there is to ask.
    pub(crate) sources: Option<Arc<Hint>>,
    /// What is asked of the sources.
    pub(crate) table: Arc<BlockTable>,
    /// It goes before the lease, since the store may be writing to the slots.
    pub(crate) join: Option<Box<Join>>,
    pub(crate) lease: Lease,
    pub(crate) responder: Responder,
}

pub(crate) struct Offer {
    /// The pin query that this answers, if any. Then it serves that request alone.
    pub(crate) query: Option<u64>,
    pub(crate) table: Arc<BlockTable>,
    pub(crate) pins: Arc<Lease>,
    /// `None` while a streamed offer is unfinished.
    pub(crate) payload: Option<Vec<u8>>,
    pub(crate) responder: Responder,
}

/// A step of a streamed offer.
#[derive(Debug)]
pub enum OfferUpdate {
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
