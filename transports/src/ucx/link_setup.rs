//! A UCX link that is being set up: its worker, then its endpoint, a test of the path, and the link.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;

use kvferry_ucx_sys as sys;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::watch;

use super::endpoint::Endpoint;
use super::inbox::Inbox;
use super::path_monitor::{SentFrames, monitor_path};
use super::send::{Sender, send_path_test};
use super::{Envelope, Worker};
use crate::link::Carrier;
use crate::tls::MaybeTls;
use crate::{Link, TransportError, tasks};

const CHUNK_RANGE: (usize, usize) = (512, 1 << 20);

/// What a peer needs to open a UCX link to this engine.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Invitation {
    address: Envelope,
    token: u64,
    tcp_chunk: u32,
    shared_chunk: u32,
}

/// The kind of transport that UCX has picked for an endpoint's messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RouteKind {
    /// System V or POSIX shared memory.
    SharedMemory,
    /// UCX's own TCP.
    Tcp,
    /// Any network adapter's own transport.
    Rdma,
}

/// Our half of a UCX link, before the peer's is known. It holds a place in the worker's table of
/// inboxes until the link closes, and keeps frames that arrive early.
pub struct LocalEnd {
    pub(crate) worker: Rc<Worker>,
    inbox: Rc<Inbox>,
    invitation: Invitation,
}

/// A UCX link that has its endpoint, and may or may not reach the peer.
pub struct PendingLink {
    endpoint: Endpoint,
    local_end: LocalEnd,
    peer: Invitation,
    readiness: watch::Receiver<sys::ucs_status_t>,
    has_sent_test: Cell<bool>,
    wakes_by_socket: bool,
}

impl LocalEnd {
    pub(crate) fn new(worker: Rc<Worker>) -> Result<Self, TransportError> {
        let token = getrandom::u64().map_err(TransportError::system("draw a random number"))?;
        let settings = &worker.context.settings;
        let [tcp_chunk, shared_chunk] = [settings.tcp_chunk, settings.shared_chunk]
            .map(|bytes| bytes.min(CHUNK_RANGE.1) as u32);
        let (address, inbox) = (worker.address.clone(), Inbox::new());
        worker.handlers.inboxes.borrow_mut().insert(token, Rc::downgrade(&inbox));
        Ok(Self {
            worker,
            inbox,
            invitation: Invitation { address, token, tcp_chunk, shared_chunk },
        })
    }

    /// What to send to the peer.
    pub fn invitation(&self) -> Invitation {
        self.invitation.clone()
    }

    pub(crate) fn connect(self, peer: Invitation) -> Result<PendingLink, TransportError> {
        let endpoint = Endpoint::connect(&self.worker, &peer.address)?;
        self.inbox.endpoint.set(endpoint.handle);
        let (readiness, (has_sent_test, wakes_by_socket)) =
            (endpoint.readiness(), Default::default());
        Ok(PendingLink {
            endpoint,
            local_end: self,
            peer,
            readiness,
            has_sent_test,
            wakes_by_socket,
        })
    }
}

impl Drop for LocalEnd {
    fn drop(&mut self) {
        self.worker.handlers.inboxes.borrow_mut().remove(&self.invitation.token);
    }
}

impl PendingLink {
    /// The kind of transport that the link's messages would use.
    pub fn route_kind(&self) -> RouteKind {
        match &self.endpoint.route {
            route if route.is_shared_memory() => RouteKind::SharedMemory,
            route if route.is_over_tcp() => RouteKind::Tcp,
            _ => RouteKind::Rdma,
        }
    }

    /// Resolves once it is safe to send or the endpoint has failed, if ever.
    pub async fn ready(&self) -> Result<(), TransportError> {
        let mut readiness = self.readiness.clone();
        let status = readiness.wait_for(|&status| status != sys::UCS_INPROGRESS).await;
        let status = *status.map_err(|_| TransportError::Closed)?;
        self.endpoint.worker.library().check("reach the peer", status)
    }

    /// Sends the peer a test frame, once however often it is called. Resolves once the peer's has
    /// arrived or the endpoint has failed, if ever.
    pub async fn test_path(&self) -> Result<(), TransportError> {
        self.ready().await?;
        if !self.has_sent_test.replace(true) {
            send_path_test(&self.endpoint, self.peer.token)?;
        }
        let mut path = self.local_end.inbox.path.subscribe();
        let tested = path.wait_for(Option::is_some).await.ok().and_then(|path| path.clone());
        tested.unwrap_or(Err(TransportError::Closed))
    }

    /// Says that the peer is in another network namespace. Both ends must call it, or neither.
    ///
    /// UCX's shared memory wakes a sleeping peer through a Unix socket, which does not cross
    /// network namespaces. So each send is followed by a byte on the link's own socket.
    pub fn cross_network_namespaces(&mut self) {
        self.wakes_by_socket = self.endpoint.route.is_shared_memory();
    }

    pub(crate) fn open(self, link: &Rc<Link>, socket: MaybeTls) {
        let Self { endpoint, local_end, peer, has_sent_test, wakes_by_socket, .. } = self;
        let (route, socket) = (endpoint.route.clone(), Rc::new(socket));
        // Peers of wire version 1 test no path, and take no bytes on the socket.
        let is_monitored = has_sent_test.get() && !route.is_shared_memory();
        let sent = Rc::<SentFrames>::default();
        let labels = (peer.token, Rc::clone(&sent));
        // A chunk must fit one segment at both ends, or UCX reassembles it with an extra copy.
        let chunk = |side: &Invitation| match route.is_over_tcp() {
            true => side.tcp_chunk as usize,
            false => side.shared_chunk as usize,
        };
        let chunk_bytes = chunk(&local_end.invitation).min(chunk(&peer)).max(CHUNK_RANGE.0);

        let (weak_link, inbox) = (Rc::downgrade(link), Rc::clone(&local_end.inbox));
        let (doorbell, activity) =
            (wakes_by_socket.then(|| Rc::clone(&socket)), Rc::clone(link.activity()));
        let watching = tasks::spawn(async move {
            local_end.inbox.open(weak_link);
            let wake = wakes_by_socket.then_some(|| {
                local_end.worker.note_activity();
                activity.note();
            });
            let Err(reason) = match is_monitored {
                true => monitor_path(&socket, &sent, &local_end.inbox).await,
                false => watch_socket(&socket, wake).await,
            };
            local_end.worker.drain();
            local_end.inbox.fail(reason);
        });
        let sender =
            Sender::new(endpoint, inbox, labels, link.backlog_shrank(), doorbell, watching);
        let carrier: Rc<dyn Carrier> = Rc::new(sender);
        link.attach(carrier, route.name.clone(), chunk_bytes, route.is_over_tcp());
    }
}

/// The handshake's socket stays open to show that the peer lives.
async fn watch_socket(
    mut socket: &MaybeTls,
    wake: Option<impl Fn()>,
) -> Result<Infallible, TransportError> {
    let failed = TransportError::system("stay connected");
    loop {
        match (socket.read(&mut [0; 256]).await, &wake) {
            (Ok(0), _) => return Err(TransportError::Closed),
            (Ok(_), None) => return Err(TransportError::Malformed("bytes after the handshake")),
            (Ok(_), Some(wake)) => wake(),
            (Err(error), _) => return Err(failed(error)),
        }
        tasks::yield_now().await;
    }
}
