//! Asks a running engine what it is, and finds out how its bytes would come here.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;

use super::connection::Connection;
use super::dialer::Dialer;
use super::encryption::secure;
use super::handshake::{self, Failure, GREETING_TIMEOUT, Hello, lost, within};
use super::reach::Resolver;
use crate::credentials::Credentials;
use crate::pool::PoolCore;
use crate::wire::handshake::{Attach, Terms};
use crate::{Address, Cause, Lane, Model, Shard, Transport};

/// What an engine says of itself.
pub struct Introduction {
    /// Where it was reached.
    pub address: SocketAddr,
    /// This host's address on the way there.
    pub own_ip: IpAddr,
    /// Its model.
    pub model: Model,
    /// Its part of that.
    pub shard: Shard,
}

/// How a peer is linked to this engine.
#[allow(missing_docs)]
pub struct PathReport {
    pub transport: Transport,
    pub route: String,
    pub version: u16,
    pub is_draining: bool,
    pub on_this_host: bool,
    /// Whether this process sees the peer's.
    pub shares_pids: bool,
    pub has_streams: bool,
    /// Why the link does not use UCX, and whether it should.
    pub without_ucx: Option<(String, bool)>,
    /// Why the read lane is forbidden.
    pub read_refusal: Option<String>,
    /// For each pool, its lane and how long the peer took to answer with that.
    pub lanes: Vec<(Lane, Duration)>,
}

/// Passes the engine's checks, and answers with its own model. It then calls the connection a
/// duplicate, so that the engine counts no refusal.
pub async fn introduce(
    address: &Address,
    credentials: &Credentials,
) -> Result<Introduction, Cause> {
    let socket = Resolver::default().connect(address).await.map_err(|failure| failure.cause)?;
    let (address, own) = (socket.peer_addr().map_err(lost)?, socket.local_addr().map_err(lost)?);
    let listening = async {
        let socket = &mut &secure(socket, address, credentials, true).await?;
        socket.write_all(&handshake::preamble()).await.map_err(lost)?;
        let version = handshake::admit(socket, address, &credentials.authentication, true).await?;
        let theirs: Hello = handshake::receive(socket).await?;
        let ours = Hello { incarnation: 0, process: None, ..theirs };
        handshake::send(socket, &ours).await?;
        if version == 1 {
            handshake::attach(socket, Attach { duplicate: true, ucx: None }).await?;
        } else {
            handshake::swap(socket, &Terms { duplicate: true, ..Terms::default() }).await?;
        }
        Ok::<_, Failure>(ours)
    };
    let Hello { model, shard, .. } =
        within(GREETING_TIMEOUT, address, listening).await.map_err(|failure| failure.cause)?;
    let model = Arc::unwrap_or_clone(model);
    Ok(Introduction { address, own_ip: own.ip(), model, shard })
}

/// Connects as a delivery would, and tells the peer of `pools`.
pub(crate) async fn inspect(
    dialer: Rc<Dialer>,
    address: Address,
    pools: Vec<Arc<PoolCore>>,
) -> Result<PathReport, Cause> {
    let ((_, connection), mut lanes) = (dialer.connect(&address).await?, Vec::new());
    for pool in pools {
        let asked = Instant::now();
        lanes.push((connection.lane_for(&pool, None).await?, asked.elapsed()));
    }
    let Connection { peer, link, reads, .. } = &*connection;
    Ok(PathReport {
        transport: peer.transport,
        route: link.route().into(),
        version: peer.version,
        is_draining: connection.is_draining.get(),
        on_this_host: peer.on_this_host,
        shares_pids: peer.exit.is_some(),
        has_streams: reads.with_streams(|_| ()).is_some(),
        without_ucx: peer.without_ucx.clone(),
        read_refusal: reads.refusal(),
        lanes,
    })
}
