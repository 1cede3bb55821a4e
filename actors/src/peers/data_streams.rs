//! The part of a handshake that gives a link over the built-in TCP transport its data streams.
//!
//! The dialer connects again for each stream, and passes the same checks as before. It then names
//! the link by a token that it was told on that link's own socket. If any stream fails, as behind a
//! load balancer, both ends go on without any.

use std::cell::RefCell;
use std::time::Duration;

use foldhash::HashMap;
use kvferry_transports::Network;
use kvferry_transports::reads::Streams;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::handshake::{Hello, greet, lost, malformed, swap};
use crate::wire::handshake::{StreamOf, Terms};
use crate::{Authentication, Cause};

/// How long all the streams of a link may take to connect.
const TIMEOUT: Duration = Duration::from_secs(3);

/// The links that wait for their streams, by token.
#[derive(Default)]
pub(crate) struct AwaitedStreams(RefCell<HashMap<u64, mpsc::Sender<(u32, TcpStream)>>>);

struct Awaiting<'a>(&'a AwaitedStreams, u64);

impl Drop for Awaiting<'_> {
    fn drop(&mut self) {
        self.0.0.borrow_mut().remove(&self.1);
    }
}

impl AwaitedStreams {
    /// Hands an accepted socket to its link. One that no link waits for is closed.
    pub(super) fn arrive(&self, StreamOf { token, index }: StreamOf, socket: TcpStream) {
        self.0.borrow().get(&token).map(|link| link.try_send((index, socket)));
    }

    /// The part of the end that was dialed.
    pub(super) async fn accept(
        &self,
        socket: &mut TcpStream,
        count: u32,
    ) -> Result<Option<Streams>, Cause> {
        let (token, (link, mut arrivals)) =
            (getrandom::u64().map_err(lost)?, mpsc::channel(count as usize));
        self.0.borrow_mut().insert(token, link);
        let _awaiting = Awaiting(self, token);
        swap(socket, &token).await?;
        let mut sockets = Vec::new();
        let collect = async {
            while sockets.len() < count as usize {
                sockets.extend(arrivals.recv().await);
            }
        };
        let were_dialed = swap(socket, &true).await?;
        let are_here =
            timeout(if were_dialed { TIMEOUT } else { Duration::ZERO }, collect).await.is_ok();
        sockets.sort_by_key(|&(index, _)| index);
        let are_whole = are_here && sockets.iter().map(|&(index, _)| index).eq(0..count);
        conclude(socket, are_whole.then(|| sockets.into_iter().map(|(_, it)| it).collect())).await
    }
}

/// The part of the end that dialed the engine with the incarnation `peer`.
pub(super) async fn dial(
    socket: &mut TcpStream,
    (authentication, ours, peer): (&Authentication, &Hello, u64),
    count: u32,
) -> Result<Option<Streams>, Cause> {
    let (address, token) = (socket.peer_addr().map_err(lost)?, swap(socket, &0_u64).await?);
    let connect_all = async {
        let mut sockets = Vec::new();
        for index in 0..count {
            let mut stream = TcpStream::connect(address).await.map_err(lost)?;
            Network::prepare(&stream).map_err(lost)?;
            if greet(&mut stream, address, authentication, ours, true).await?.theirs.incarnation
                != peer
            {
                return Err(malformed());
            }
            let stream_of = Some(StreamOf { token, index });
            swap(&mut stream, &Terms { stream_of, ..Terms::default() }).await?;
            sockets.push(stream);
        }
        Ok(sockets)
    };
    let sockets = timeout(TIMEOUT, connect_all).await.ok().and_then(Result::ok);
    swap(socket, &sockets.is_some()).await?;
    conclude(socket, sockets).await
}

/// Both ends keep their streams, or neither does.
async fn conclude(
    socket: &mut TcpStream,
    sockets: Option<Vec<TcpStream>>,
) -> Result<Option<Streams>, Cause> {
    let sockets = sockets.and_then(|all| all.into_iter().map(|it| it.into_std().ok()).collect());
    let peer_has_them = swap(socket, &Option::is_some(&sockets)).await?;
    Ok(sockets.filter(|_| peer_has_them).map(Streams::new))
}
