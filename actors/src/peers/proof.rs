//! Looks for proof that a source with a lost connection has stopped writing (S3).

use std::future::pending;
use std::net::SocketAddr;
use std::rc::Rc;

use super::connection::Connection;
use super::connections::Connections;
use crate::engine::event_loop::Core;
use crate::ledger::SilentSource;
use crate::protocol::can_vouch;

pub(crate) enum Proof {
    /// It exited, said goodbye, or the caller vouched that it is dead.
    Stopped,
    /// The same incarnation can be asked again.
    Reconnected(Rc<Connection>),
}

pub(crate) async fn seek(core: Rc<Core>, address: SocketAddr, lost: Rc<Connection>) -> Proof {
    let incarnation = lost.peer.incarnation;
    let exited = async {
        match &lost.peer.exit {
            Some(exit) => exit.exited().await,
            None => pending().await,
        }
    };
    let reconnected = async {
        loop {
            match Connections::connect(&core, address).await {
                // Another engine at the same address says nothing about the old one.
                Ok(new) if !can_vouch(incarnation, new.peer.incarnation) => pending().await,
                Ok(new) => {
                    core.network.closes_finished().await;
                    // Checked last: a link that has closed would never tell the session so.
                    if new.link.is_open() {
                        return new;
                    }
                }
                Err(_) => {}
            }
        }
    };
    let _listed = core.shared.ledger.list(SilentSource { address, incarnation });
    let proof = tokio::select! {
        biased;
        () = core.until(|| lost.said_goodbye.get() || core.is_confirmed_dead(incarnation)) => Proof::Stopped,
        () = exited => Proof::Stopped,
        connection = reconnected => Proof::Reconnected(connection),
    };
    // Puts that had already left the source can land until our end of the old link is gone.
    if matches!(proof, Proof::Stopped) {
        core.network.closes_finished().await;
    }
    proof
}
