//! Accepts peers' connections, with a bound on the handshakes in progress (S8).

use std::rc::Rc;
use std::time::Duration;

use kvferry_transports::background;
use kvferry_transports::tasks::{AbortHandle, spawn, yield_now};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::dialer::Dialer;
use super::handshake::{Failure, GREETING_TIMEOUT, preamble};
use crate::limits;

/// The wait after the system refuses to accept a connection.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) async fn accept(dialer: Rc<Dialer>, listener: TcpListener) {
    let mut pending = Vec::new();
    loop {
        let Ok((mut socket, address)) = listener.accept().await else {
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
            if is_a_probe(&mut socket, dialer.has_tls()).await {
                return;
            }
            if let Err(Failure { cause, .. }) = dialer.establish(socket, None).await {
                background::log(
                    move || tracing::warn!(%address, %cause, "a peer was not admitted"),
                );
            }
        }));
        // A flood of connections must not starve the transfers.
        yield_now().await;
    }
}

/// Whether the other end says nothing at all. Without TLS, a dialer may wait for our preamble.
async fn is_a_probe(socket: &mut TcpStream, has_tls: bool) -> bool {
    let first_byte = async {
        socket.write_all(&if has_tls { Vec::new() } else { preamble() }).await?;
        socket.peek(&mut [0]).await
    };
    !matches!(timeout(GREETING_TIMEOUT, first_byte).await, Ok(Ok(1)))
}
