//! The search for proof that a source has stopped writing, after its connection is lost (S3).
//!
//! There are two proofs: the source's death, and its own word on a new connection. Either counts
//! only once this end of the old link is gone, since puts that had left the source land until then.

/// What the search needs next. `C` is a connection.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum ProofStep<C> {
    /// Dial the source's address, unless its death is known first.
    Dial,
    /// Another engine has the address, so only the source's death can be proof.
    AwaitDeath,
    /// Wait until every closed link is gone. `None` means that the source is dead.
    AwaitClose(Option<C>),
    /// The search is over: ask the source on this connection.
    Probe(C),
    /// The search is over: no write of the source can land.
    Stopped,
}

#[derive(Debug)]
pub(crate) enum ProofEvent<C> {
    DialFailed,
    /// The engine with this incarnation has answered at the source's address.
    Connected(C, u64),
    /// The source has exited or said goodbye, or the caller has confirmed its death.
    SourceDead,
    /// Every closed link is gone.
    Closed,
}

impl<C> ProofStep<C> {
    /// The step after `event`, in a search for the source with the incarnation `lost`.
    pub(crate) fn after(
        self,
        event: ProofEvent<C>,
        lost: u64,
        is_open: impl Fn(&C) -> bool,
    ) -> Self {
        match (self, event) {
            (Self::Dial | Self::AwaitDeath, ProofEvent::SourceDead) => Self::AwaitClose(None),
            (Self::Dial, ProofEvent::Connected(new, answering)) if answering == lost => {
                Self::AwaitClose(Some(new))
            }
            // Another incarnation cannot speak for the old one, which may only be stalled (S5).
            (Self::Dial, ProofEvent::Connected(..)) => Self::AwaitDeath,
            (Self::AwaitClose(None), ProofEvent::Closed) => Self::Stopped,
            // A link that has already closed would never tell the delivery so.
            (Self::AwaitClose(Some(new)), ProofEvent::Closed) if is_open(&new) => Self::Probe(new),
            (Self::AwaitClose(Some(_)), ProofEvent::Closed) => Self::Dial,
            (step, _) => step,
        }
    }
}
