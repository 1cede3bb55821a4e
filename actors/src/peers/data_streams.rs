//! The part of a handshake that gives a link over the built-in TCP transport its data streams.
//!
//! The dialer connects again for each stream, and passes the same checks as before. It then names
//! the link by a token that it was told on that link's own socket. If any stream fails, as behind a
//! load balancer, both ends go on without any.

use std::cell::RefCell;
use std::time::Duration;

use foldhash::HashMap;
use kvferry_transports::reads::Streams;
use kvferry_transports::tls::MaybeTls;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::encryption::secure;
use super::handshake::{Failure, Hello, greet, lost, malformed, swap};
use crate::Cause;
use crate::credentials::Credentials;
use crate::wire::handshake::{StreamOf, Terms};

/// How long all the streams of a link may take to connect.
const TIMEOUT: Duration = Duration::from_secs(3);

/// The links that wait for their streams, by token.
#[derive(Default)]
pub(crate) struct AwaitedStreams(RefCell<HashMap<u64, mpsc::Sender<(u32, MaybeTls)>>>);

struct Awaiting<'a>(&'a AwaitedStreams, u64);

impl Drop for Awaiting<'_> {
    fn drop(&mut self) {
        self.0.0.borrow_mut().remove(&self.1);
    }
}

impl AwaitedStreams {
    /// Hands an accepted socket to its link. One that no link waits for is closed.
    pub(super) fn arrive(&self, StreamOf { token, index }: StreamOf, socket: MaybeTls) {
        self.0.borrow().get(&token).map(|link| link.try_send((index, socket)));
    }

    /// The part of the end that was dialed.
    pub(super) async fn accept(
        &self,
        mut socket: &MaybeTls,
        count: u32,
    ) -> Result<Option<Streams>, Cause> {
        let (token, (link, mut arrivals)) =
            (getrandom::u64().map_err(lost)?, mpsc::channel(count as usize));
        self.0.borrow_mut().insert(token, link);
        let _awaiting = Awaiting(self, token);
        swap(&mut socket, &token).await?;
        let mut sockets = Vec::new();
        let collect = async {
            while sockets.len() < count as usize {
                sockets.extend(arrivals.recv().await);
            }
        };
        let were_dialed = swap(&mut socket, &true).await?;
        let are_here =
            timeout(if were_dialed { TIMEOUT } else { Duration::ZERO }, collect).await.is_ok();
        sockets.sort_by_key(|&(index, _)| index);
        let are_whole = are_here && sockets.iter().map(|&(index, _)| index).eq(0..count);
        conclude(socket, are_whole.then(|| sockets.into_iter().map(|(_, it)| it).collect())).await
    }
}

/// The part of the end that dialed the engine with the incarnation `peer`.
pub(super) async fn dial(
    mut socket: &MaybeTls,
    (credentials, ours, peer): (&Credentials, &Hello, u64),
    count: u32,
) -> Result<Option<Streams>, Cause> {
    let (address, token) =
        (socket.get_ref().peer_addr().map_err(lost)?, swap(&mut socket, &0_u64).await?);
    let connect_all = async {
        let mut sockets = Vec::new();
        for index in 0..count {
            let stream = TcpStream::connect(address).await.map_err(lost)?;
            let stream = secure(stream, address, credentials, true).await?;
            let greeting =
                greet(&mut &stream, address, &credentials.authentication, ours, true).await?;
            if greeting.theirs.incarnation != peer {
                return Err(Failure::from(malformed()));
            }
            let stream_of = Some(StreamOf { token, index });
            swap(&mut &stream, &Terms { stream_of, ..Terms::default() }).await?;
            sockets.push(stream);
        }
        Ok(sockets)
    };
    let sockets = timeout(TIMEOUT, connect_all).await.ok().and_then(Result::ok);
    swap(&mut socket, &sockets.is_some()).await?;
    conclude(socket, sockets).await
}

/// Both ends keep their streams, or neither does.
async fn conclude(
    mut socket: &MaybeTls,
    sockets: Option<Vec<MaybeTls>>,
) -> Result<Option<Streams>, Cause> {
    let sockets = sockets.and_then(|all| all.into_iter().map(|it| it.into_std().ok()).collect());
    let peer_has_them = swap(&mut socket, &Option::is_some(&sockets)).await?;
    Ok(sockets.filter(|_| peer_has_them).map(Streams::new))
}
