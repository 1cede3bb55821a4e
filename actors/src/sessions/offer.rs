//! An offer as a caller makes it, and the steps by which a streamed one grows.

use std::ops::Range;
use std::sync::Arc;

use kvferry_transports::memory::cuda::Event;

use super::responder::Responder;
use crate::formatter::BlockTable;
use crate::pool::Lease;

pub(crate) struct Offer {
    pub(crate) table: Arc<BlockTable>,
    pub(crate) pins: Arc<Lease>,
    /// It is `None` while a streamed offer is unfinished.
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
