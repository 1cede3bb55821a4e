//! Looks for proof that a source with a lost connection has stopped writing (S3).

use std::future::pending;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use super::connection::Connection;
use super::directory::Directory;
use super::driver::Core;

const BACKOFF: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(5));

pub(super) enum Proof {
    Exited,
    /// The same incarnation can be asked again.
    Reconnected(Rc<Connection>),
}

pub(super) async fn seek(core: Rc<Core>, address: SocketAddr, lost: Rc<Connection>) -> Proof {
    let exited = async {
        match &lost.peer.exit {
            Some(exit) => exit.exited().await,
            None => pending().await,
        }
    };
    let reconnected = async {
        let mut pause = BACKOFF.0;
        loop {
            tokio::time::sleep(pause).await;
            match Directory::connect(&core, address).await {
                // Another engine at the same address says nothing about the old one.
                Ok(new) if new.peer.incarnation != lost.peer.incarnation => pending().await,
                Ok(new) if new.link.is_open() => return new,
                _ => pause = BACKOFF.1.min(2 * pause),
            }
        }
    };
    tokio::select! {
        () = exited => Proof::Exited,
        connection = reconnected => Proof::Reconnected(connection),
    }
}
