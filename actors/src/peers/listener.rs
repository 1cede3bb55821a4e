//! Accepts peers' connections, with a bound on the handshakes in progress (S8).

use std::rc::Rc;
use std::time::Duration;

use kvferry_transports::background;
use kvferry_transports::tasks::{AbortHandle, spawn, yield_now};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::dialer::Dialer;
use super::establish::Failure;
use crate::limits;

/// The wait after the system refuses to accept a connection.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) async fn accept(dialer: Rc<Dialer>, listener: TcpListener) {
    let mut pending = Vec::new();
    loop {
        let Ok((socket, address)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        // Clients that say nothing must not keep real peers out, so the oldest goes.
        pending.retain(|handshake: &AbortHandle| !handshake.is_aborted());
        if pending.len() == limits::HANDSHAKES {
            pending.remove(0).abort();
        }
        let dialer = Rc::clone(&dialer);
        pending.push(spawn(async move {
            if let Err(Failure { cause, .. }) = dialer.establish(socket, false).await {
                background::log(
                    move || tracing::warn!(%address, %cause, "a peer was not admitted"),
                );
            }
        }));
        // A flood of connections must not starve the transfers.
        yield_now().await;
    }
}
