//! Carries out both ends' parts in proving that a source's writes have stopped (S3).

use std::future::pending;
use std::net::SocketAddr;
use std::rc::Rc;

use super::connection::Connection;
use super::dialer::{Dialer, Reached};
use super::peer::PeerContext;
use crate::Cause;
use crate::lanes::flush_puts;
use crate::ledger::SilentSource;
use crate::protocol::{ProofEvent, ProofStep};
use crate::wire::{Message, SessionId, WriteDone};

#[derive(Clone)]
pub(crate) struct WriteProof {
    pub(crate) local: Rc<PeerContext>,
    pub(crate) dialer: Rc<Dialer>,
}

impl WriteProof {
    /// At a target, resolves to a new connection on which the source of a `lost` one can be probed,
    /// or to `None` once that source has provably stopped.
    pub(crate) async fn seek(
        self,
        address: SocketAddr,
        lost: Rc<Connection>,
    ) -> Option<Rc<Connection>> {
        let (incarnation, mut step) = (lost.peer.incarnation, ProofStep::Dial);
        let _listed = self.local.connections.ledger.list(SilentSource { address, incarnation });
        loop {
            let event = match step {
                ProofStep::Probe(connection) => return Some(connection),
                ProofStep::Stopped => return None,
                ProofStep::AwaitClose(_) => {
                    self.local.network.closes_finished().await;
                    ProofEvent::Closed
                }
                ProofStep::Dial | ProofStep::AwaitDeath => tokio::select! {
                    biased;
                    () = self.death_of(&lost) => ProofEvent::SourceDead,
                    event = self.dial(address), if step == ProofStep::Dial => event,
                },
            };
            step = step.after(event, incarnation, |new| new.link.is_open());
        }
    }

    /// At a source, answers a probe for a session that starts no more writes, once those that it
    /// began have landed or died with their link.
    pub(crate) async fn vouch(self, connection: Rc<Connection>, session: SessionId, cause: Cause) {
        self.local.gpus.writes_finished().await;
        self.local.network.closes_finished().await;
        if flush_puts(&connection.link).await.is_ok() {
            connection.send(&Message::WriteDone(WriteDone::nothing(session, cause)));
        }
    }

    async fn dial(&self, address: SocketAddr) -> ProofEvent<Rc<Connection>> {
        let connected =
            |(_, new): Reached| ProofEvent::Connected(Rc::clone(&new), new.peer.incarnation);
        self.dialer.connect(&address.into()).await.map_or(ProofEvent::DialFailed, connected)
    }

    async fn death_of(&self, lost: &Connection) {
        let (connections, incarnation) = (&self.local.connections, lost.peer.incarnation);
        let is_known = || lost.said_goodbye.get() || connections.is_confirmed_dead(incarnation);
        let exited = async {
            match &lost.peer.exit {
                Some(exit) => exit.exited().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = connections.until(is_known) => {}
            () = exited => {}
        }
    }
}
