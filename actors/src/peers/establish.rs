//! Takes a new socket through the handshake, to a connection with its peer actor.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kvferry_transports::background::{self, Queue, Work};
use kvferry_transports::reads::ProcessReader;
use kvferry_transports::topology::rdma_ports;
use kvferry_transports::{Link, ProcessIdentity, network_namespace};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::connection::{Connection, PeerInfo};
use super::data_streams;
use super::encryption::secure;
use super::handshake::{
    Failure, GREETING_TIMEOUT, Greeting, Hello, greet_after_preamble, lost, preamble, swap, within,
};
use super::link_setup::{LinkSetup, Settled, Terms};
use super::peer::{Peer, PeerContext};
use crate::lanes::{ReadChannel, Reader};
use crate::ledger::{Fallback, Refusal};
use crate::settings::Settings;
use crate::{Cause, Lane, Transport};

/// An admitted peer gets longer, since both ends may have many other workers to create first.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

const NO_STREAMS: &str = "its further connections failed or reached another engine; hint at each \
                          engine's own address, and leave both some descriptors";

const LOOPBACK_ONLY: &str = "it listens on loopback, or UCX_NET_DEVICES names only `lo`, so its UCX \
                             reaches no other host; give `Config::listen` an address of the network";
const MEMORY_ONLY: &str = "TLS keeps UCX to shared memory, since UCX cannot encrypt; leave the \
                           transport and the lane on auto";

/// Returns the peer's incarnation. Its connection is in the table, or about to be. An accepted socket
/// without TLS has been sent the preamble already.
pub(super) async fn establish(
    local: &Rc<PeerContext>,
    ours: &Hello,
    socket: TcpStream,
    dialed: bool,
    report_delay: impl Fn(SocketAddr, Cause),
) -> Result<u64, Failure> {
    let remote = socket.peer_addr().map_err(lost)?;
    let (settings, credentials) = (&local.settings, local.settings.credentials.get());
    let greeting = async {
        let socket = secure(socket, remote, &credentials, dialed).await?;
        if dialed || socket.is_tls() {
            (&socket).write_all(&preamble()).await.map_err(lost)?;
        }
        let authentication = &credentials.authentication;
        let greeting =
            greet_after_preamble(&mut &socket, remote, authentication, ours, dialed).await?;
        Ok::<_, Failure>((socket, greeting))
    };
    let (socket, Greeting { version, theirs, transport }) =
        within(GREETING_TIMEOUT, remote, greeting).await?;

    let decides = ours.incarnation < theirs.incarnation;
    let reservation = decides.then(|| local.connections.reserve(theirs.incarnation));
    let duplicate = matches!(reservation, Some(None));
    let terms = own_terms(local, duplicate);
    let their_terms = match version {
        1 => Terms::default(),
        _ => within(SETUP_TIMEOUT, remote, swap(&mut &socket, &terms)).await?,
    };
    if let Some(stream_of) = their_terms.stream_of {
        local.awaited_streams.arrive(stream_of, socket);
        return Ok(theirs.incarnation);
    }
    let address = SocketAddr::new(remote.ip(), theirs.port);
    let processes = ours.process.as_ref().zip(theirs.process.as_ref());
    let on_this_host = processes.map(|(own, peer)| own.shares_host_with(peer));
    let unreached =
        |why| Cause::PeerLost(format!("UCX does not reach the engine at {address}: {why}"));
    let is_far = on_this_host == Some(false) && !remote.ip().to_canonical().is_loopback();
    let confinement = (is_far && !local.network.reaches_other_hosts())
        .then_some(if socket.is_tls() { MEMORY_ONLY } else { LOOPBACK_ONLY });
    let setup = LinkSetup {
        confinement,
        network: &local.network,
        socket: &socket,
        dialed,
        wants_ucx: transport == Transport::Ucx,
        is_neighbour: on_this_host.unwrap_or(true),
        needs_rdma: !(terms.may_fall_back && their_terms.may_fall_back)
            || processes.and_then(|(own, peer)| own.pid_of(peer)).is_none(),
        report_delay: &|why| report_delay(address, unreached(why)),
    };
    let settling = async {
        if version == 1 {
            setup.version_1(duplicate).await
        } else {
            setup.version_2(&terms, &their_terms).await
        }
    };
    let (ucx, without_ucx) = match within(SETUP_TIMEOUT, remote, settling).await? {
        Settled::Duplicate => return Ok(theirs.incarnation),
        Settled::Failed(why) => {
            return Err(Failure {
                cause: unreached(why),
                is_transient: false,
                refusal: Refusal::Ucx,
            });
        }
        Settled::Ucx(pending) => (Some(*pending), None),
        Settled::Socket => {
            let ends = [(ours, &terms), (&theirs, &their_terms)];
            (None, Some(why_no_ucx(ends, on_this_host == Some(true), confinement).await))
        }
        Settled::FellBack(why) => (None, Some((why, true))),
    };

    let count = if ucx.is_some() { 0 } else { terms.streams.min(their_terms.streams) };
    let connecting_streams = async {
        let credentials = (&*credentials, ours, theirs.incarnation);
        match (count, dialed) {
            (0, _) => Ok(None),
            (_, true) => data_streams::dial(&socket, credentials, count).await,
            (_, false) => local.awaited_streams.accept(&socket, count).await,
        }
    };
    let streams = within(SETUP_TIMEOUT, remote, connecting_streams).await?;

    let (processes, queue) = (processes.filter(|_| ucx.is_some()), Rc::new(Queue::new("peer")));
    let watching = async {
        let Some((own, peer)) = processes else { return Ok::<_, Cause>(None) };
        Ok(own.watch(peer, &queue).await.map(Rc::new))
    };
    let peer = PeerInfo {
        incarnation: theirs.incarnation,
        address,
        transport: if ucx.is_some() { Transport::Ucx } else { Transport::Tcp },
        checksums: ours.checksums || theirs.checksums,
        on_this_host: on_this_host == Some(true),
        pid: processes.and_then(|(own, peer)| own.pid_of(peer)),
        exit: within(SETUP_TIMEOUT, remote, watching).await?,
        queue,
        shard: Rc::new(theirs.shard),
        version,
        without_ucx,
    };
    if let Some((why, true)) = &peer.without_ucx {
        local.warnings.warn_once(&peer, Fallback::Transport, why);
    }
    if count > 0 && streams.is_none() {
        local.warnings.warn_once(&peer, Fallback::Streams, NO_STREAMS);
    }
    let probed =
        within(SETUP_TIMEOUT, remote, async { Ok::<_, Cause>(probe(&peer).await) }).await?;
    let link = local.network.open(socket, ucx);
    let reader = match streams {
        Some(streams) => Ok(Reader::Streams(streams)),
        None => process_reader(&link, probed, settings.copy_threads),
    };
    let connection = Connection::new(link, peer, ReadChannel::new(reader), &local.rings);
    Peer::launch(local, &connection);
    local.connections.insert(connection, theirs.incarnation == ours.incarnation && !dialed);
    Ok(theirs.incarnation)
}

/// Why two ends that tried nothing else use the socket, and whether that looks like a mistake.
async fn why_no_ucx(
    [(ours, our_terms), (theirs, their_terms)]: [(&Hello, &Terms); 2],
    on_this_host: bool,
    confinement: Option<&'static str>,
) -> (String, bool) {
    let lacks_ucx = |hello: &Hello| !hello.transports.contains(&Transport::Ucx);
    let has_ports =
        async || background::run(Work::Connect, rdma_ports).await.is_some_and(|it| !it.is_empty());
    let why = match confinement {
        Some(MEMORY_ONLY) => "TLS is on, and only the built-in TCP is encrypted",
        _ if lacks_ucx(ours) => "this end has no UCX, or asks for the built-in TCP",
        _ if lacks_ucx(theirs) => "the peer has no UCX, or asks for the built-in TCP",
        _ if on_this_host => "UCX_TLS allows no shared memory",
        Some(why) if their_terms.has_rdma && has_ports().await => {
            return (format!("both hosts have RDMA, but at this end {why}"), true);
        }
        _ if our_terms.has_rdma => "the peer's UCX has no RDMA",
        _ if their_terms.has_rdma => "this end's UCX has no RDMA",
        _ => "neither end's UCX has RDMA",
    };
    (why.into(), false)
}

/// The peer's PID, or why the kernel does not let us read it. `None` if the read lane does not apply.
async fn probe(peer: &PeerInfo) -> Option<std::io::Result<i32>> {
    // Only a watched PID is known to be the peer's.
    let pid = peer.pid.filter(|_| peer.exit.is_some() && peer.has_version_2())?;
    peer.queue.run(move || ProcessReader::probe(pid).map(|()| pid)).await
}

fn process_reader(
    link: &Link,
    probed: Option<std::io::Result<i32>>,
    threads: usize,
) -> Result<Reader, String> {
    // A user who has kept UCX from shared memory wants every byte to cross the network.
    match probed.filter(|_| link.one_sided().is_some_and(|link| link.allows_shared_memory())) {
        None => Ok(Reader::None),
        Some(Ok(pid)) => Ok(Reader::Process(ProcessReader::new(pid, threads))),
        Some(Err(error)) => Err(format!("the kernel refuses to let this process read it: {error}")),
    }
}

fn own_terms(local: &PeerContext, duplicate: bool) -> Terms {
    let Settings { transport, lane, tcp_streams, .. } = *local.settings;
    Terms {
        duplicate,
        may_fall_back: transport.is_none() && lane.is_none_or(|lane| lane == Lane::Packed),
        has_rdma: local.network.has_rdma(),
        network_namespace: network_namespace(),
        streams: tcp_streams as u32,
        stream_of: None,
    }
}

pub(super) fn own_hello(settings: &Settings, incarnation: u64, port: u16, has_ucx: bool) -> Hello {
    let ucx = has_ucx.then_some(Transport::Ucx);
    let tcp = (settings.transport != Some(Transport::Ucx)).then_some(Transport::Tcp);
    Hello {
        incarnation,
        port,
        model: Arc::clone(&settings.model),
        shard: settings.shard.clone(),
        process: ProcessIdentity::own(),
        checksums: settings.checksums,
        transports: ucx.into_iter().chain(tcp).collect(),
    }
}
