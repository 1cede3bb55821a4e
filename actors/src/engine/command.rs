//! What callers' threads ask of the engine's loop.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use kvferry_transports::memory::cuda::{CopyBuffers, Device};

use crate::peers::{Hint, PathReport};
use crate::pool::PoolCore;
use crate::protocol::PinAnswer;
use crate::sessions::{Delivery, Deposit, Fetch, Offer, OfferUpdate, Provider};
use crate::store::Pending;
use crate::{Address, Cause, RequestId};

#[allow(clippy::large_enum_variant, reason = "a box would cost each session an allocation")]
pub(super) enum Command {
    Connect(RequestId, Arc<Hint>),
    Deliver(Delivery),
    /// The number is that of the pin query which the offer answers.
    Offer(Offer, Option<u64>),
    Deposit(Box<Deposit>, Pending),
    Fetch(Box<Fetch>, Pending),
    Update(u64, OfferUpdate),
    Cancel(u64),
    /// These two have the request's unused hint, if it has one.
    Abort(String, Option<Arc<Hint>>),
    Renew(String, Option<Arc<Hint>>),
    InstallProvider(Provider),
    AnswerPin(u64, PinAnswer),
    AttachDevice(&'static Device, [CopyBuffers; 2]),
    AddPool,
    RetirePool(u64),
    ConfirmDead(u64),
    Inspect(Address, Vec<Arc<PoolCore>>, mpsc::Sender<Result<PathReport, Cause>>),
    /// Sessions may run until then.
    Shutdown(Instant),
}

impl Command {
    pub(super) fn starts_a_session(&self) -> bool {
        matches!(self, Self::Deliver(_) | Self::Offer(..) | Self::Deposit(..) | Self::Fetch(..))
    }

    /// Drops a command that will not run. If it has a store job, its slots and its outcome wait
    /// until no worker is in its pool (S3, S4).
    pub(super) fn discard(self) {
        match self {
            Self::Deliver(delivery) => delivery.discard(),
            Self::Deposit(deposit, _) => deposit.discard(),
            Self::Fetch(fetch, _) => fetch.job.cancel_keeping((fetch.claim, fetch.responder)),
            _ => {}
        }
    }
}
