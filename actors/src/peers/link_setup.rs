//! The part of a handshake that makes the link: over UCX if that works, and else over the socket.
//!
//! In wire version 1 the two sides swap an [`Attach`], and trust UCX to connect. From version 2
//! they swap [`Terms`], then invitations, and then test the path before any session relies on it.
//! Both see the same messages, so both come to the same decision.

use std::time::Duration;

use kvferry_transports::tls::MaybeTls;
use kvferry_transports::{Invitation, LocalEnd, Network, PendingLink, RouteKind};
use tokio::time::timeout;

use super::handshake::{attach, swap};
use crate::Cause;
pub(crate) use crate::wire::handshake::Terms;
use crate::wire::handshake::{Attach, PathState, UcxFailure};

/// The longest that a side waits for the other's test frame, before they swap path states.
const ROUND: Duration = Duration::from_millis(100);
/// A round needs both engines, so one that is busy or stopped delays the verdict and does not
/// change it. This many rounds outlast the retransmission of a lost SYN.
const ROUNDS: usize = 30;
/// A healthy path has passed long before this round.
const SUSPICIOUS_ROUND: usize = 3;
/// How long making a UCX worker may take. Many may be queued first, but any longer means a hang.
const WORKER_TIMEOUT: Duration = Duration::from_secs(30);
/// A peer's reason goes into logs and outcomes, so it is cut to this.
const MAX_REASON_BYTES: usize = 2048;

const NO_FRAME: &str = "nothing that UCX sent has arrived";
const ROUTES_DIFFER: &str =
    "UCX picks another transport at each end; give both the same UCX_* settings";
const NO_WORKER: &str = "UCX has not made a worker in 30 seconds; check its devices, and that \
                         KVFERRY_PORTS or UCX_TCP_PORT_RANGE has a free port";
const NO_RDMA_PATH: &str = "both have RDMA, but their adapters do not reach each other; name some that \
                            do in `Config::net_devices` or UCX_NET_DEVICES";
const REMEDY_ON_ONE_HOST: &str = "run both as one user, in containers that share their IPC and PID \
                                  namespaces, and let them reach each other's UCX ports";
const REMEDY_BETWEEN_HOSTS: &str = "open UCX's ports in both directions, with no NAT between the \
                                    hosts (KVFERRY_PORTS or UCX_TCP_PORT_RANGE fixes the ports)";

/// What the two sides have settled on.
pub(crate) enum Settled {
    /// Another connection between the two is the one to keep.
    Duplicate,
    Ucx(Box<PendingLink>),
    /// The link uses the socket, as one side asked, or since UCX has no better way than TCP.
    Socket,
    /// The link uses the socket, since UCX failed. The text gives the reason and the remedy.
    FellBack(String),
    /// UCX failed and one side insists on it. The text gives the reason and the remedy.
    Failed(String),
}

pub(crate) struct LinkSetup<'a> {
    pub(crate) network: &'a Network,
    pub(crate) socket: &'a MaybeTls,
    pub(crate) dialed: bool,
    pub(crate) wants_ucx: bool,
    /// Whether the peer is, or may be, on this host, until UCX picks a network to reach it.
    pub(crate) is_neighbour: bool,
    /// It is false for a peer that should share memory with us, and can fall back if it does not.
    pub(crate) needs_rdma: bool,
    /// Why this end's UCX cannot reach the peer, if that is known without trying.
    pub(crate) confinement: Option<&'static str>,
    /// Receives the fault found so far, for requests whose deadlines pass before the test ends.
    pub(crate) report_delay: &'a dyn Fn(String),
}

enum Tested {
    Works(Box<PendingLink>),
    Fails(UcxFailure),
    NotRdma,
}

impl LinkSetup<'_> {
    pub(crate) async fn version_1(mut self, duplicate: bool) -> Result<Settled, Cause> {
        let local_end = match self.wants_ucx && !duplicate {
            true => Some(self.local_end(false).await),
            false => None,
        };
        let local_end = match local_end.transpose() {
            Ok(local_end) => local_end,
            Err(failure) => return Ok(Settled::Failed(self.explain(failure))),
        };
        let ucx = local_end.as_ref().map(|local_end| local_end.invitation());
        let Some(theirs) = attach(&mut self.socket, Attach { duplicate, ucx }).await? else {
            return Ok(Settled::Duplicate);
        };
        let connected =
            local_end.zip(theirs.ucx).map(|(own, peer)| self.network.connect(own, peer));
        let pending = match connected {
            None => return Ok(Settled::Socket),
            Some(Ok(pending)) => pending,
            Some(Err(error)) => return Ok(Settled::Failed(self.explain(error.into()))),
        };
        pending.ready().await.map_err(|error| Cause::PeerLost(self.explain(error.into())))?;
        Ok(Settled::Ucx(pending.into()))
    }

    pub(crate) async fn version_2(
        mut self,
        ours: &Terms,
        theirs: &Terms,
    ) -> Result<Settled, Cause> {
        if ours.duplicate || theirs.duplicate {
            return Ok(Settled::Duplicate);
        }
        let may_fall_back = ours.may_fall_back && theirs.may_fall_back;
        let mut shared = ours.has_rdma && theirs.has_rdma && !self.is_neighbour;
        // The built-in transport is faster than UCX's TCP, and needs no other port.
        if !self.wants_ucx || (may_fall_back && !shared && !self.is_neighbour) {
            return Ok(Settled::Socket);
        }
        let should_share_memory = self.is_neighbour && self.network.has_shared_memory();
        let failure = loop {
            match self.try_ucx(shared).await? {
                Tested::Works(link) if may_fall_back && link.route_kind() == RouteKind::Tcp => {
                    let why =
                        || format!("UCX finds no memory to share with it; {REMEDY_ON_ONE_HOST}");
                    return Ok(should_share_memory
                        .then(why)
                        .map_or(Settled::Socket, Settled::FellBack));
                }
                Tested::NotRdma if may_fall_back && shared => {
                    return Ok(Settled::FellBack(NO_RDMA_PATH.into()));
                }
                Tested::Works(mut pending) => {
                    if ours.network_namespace != theirs.network_namespace {
                        pending.cross_network_namespaces();
                    }
                    return Ok(Settled::Ucx(pending));
                }
                Tested::NotRdma if shared => shared = false,
                Tested::NotRdma => return Err(super::handshake::malformed()),
                Tested::Fails(failure) => break failure,
            }
        };
        Ok(if may_fall_back { Settled::FellBack } else { Settled::Failed }(self.explain(failure)))
    }

    async fn try_ucx(&mut self, shared: bool) -> Result<Tested, Cause> {
        let local_end = self.local_end(shared).await;
        let ours: Result<Invitation, _> =
            local_end.as_ref().map(|local_end| local_end.invitation()).map_err(Clone::clone);
        let pending = match (local_end, swap(&mut self.socket, &ours).await?) {
            (Ok(local_end), Ok(peer)) => self.network.connect(local_end, peer),
            (Err(ours), Err(theirs)) => {
                return Ok(Tested::Fails(self.dialers_failure(ours, theirs)));
            }
            (Err(failure), _) | (_, Err(failure)) => return Ok(Tested::Fails(failure)),
        };
        self.is_neighbour &=
            pending.as_ref().map_or(true, |link| link.route_kind() == RouteKind::SharedMemory);
        let is_rdma_or_own = |link: &PendingLink| !shared || link.route_kind() != RouteKind::Tcp;
        let pending = pending.map(|pending| Some(pending).filter(is_rdma_or_own));
        for round in 0..ROUNDS {
            let ours = match &pending {
                Ok(Some(pending)) => match timeout(ROUND, pending.test_path()).await {
                    Ok(Ok(())) => PathState::Heard(pending.route_kind()),
                    Ok(Err(error)) => PathState::Failed(error.into()),
                    Err(_) => PathState::Waiting,
                },
                Ok(None) => PathState::NotRdma,
                Err(error) => PathState::Failed(error.clone().into()),
            };
            match (swap(&mut self.socket, &ours).await?, ours) {
                (PathState::NotRdma, _) | (_, PathState::NotRdma) => return Ok(Tested::NotRdma),
                (PathState::Failed(theirs), PathState::Failed(ours)) => {
                    return Ok(Tested::Fails(self.dialers_failure(ours, theirs)));
                }
                (PathState::Failed(failure), _) | (_, PathState::Failed(failure)) => {
                    return Ok(Tested::Fails(failure));
                }
                // UCX aborts on the first long frame between such endpoints.
                (PathState::Heard(theirs), PathState::Heard(ours)) if theirs != ours => {
                    let reason = ROUTES_DIFFER.into();
                    return Ok(Tested::Fails(UcxFailure { reason, has_remedy: true }));
                }
                (PathState::Heard(_), PathState::Heard(_)) => {
                    return Ok(pending
                        .ok()
                        .flatten()
                        .map_or(Tested::NotRdma, |pending| Tested::Works(pending.into())));
                }
                _ if round == SUSPICIOUS_ROUND => (self.report_delay)(self.explain(no_frame())),
                _ => {}
            }
        }
        Ok(Tested::Fails(no_frame()))
    }

    async fn local_end(&self, shared: bool) -> Result<LocalEnd, UcxFailure> {
        let making = timeout(WORKER_TIMEOUT, self.network.local_end(shared, self.needs_rdma));
        let made = match self.confinement {
            Some(why) => Err(why),
            None => making.await.map_err(|_| NO_WORKER),
        };
        let made = made.map_err(|why| UcxFailure { reason: why.into(), has_remedy: true });
        // Both ends show this reason, so it says which of them has the fault.
        let end = if self.dialed { "target" } else { "source" };
        made.and_then(|made| Ok(made?)).map_err(|failure| UcxFailure {
            reason: format!("at the {end}, {}", failure.reason),
            ..failure
        })
    }

    /// Where both sides failed, both give one reason, so that a group's logs say it once.
    fn dialers_failure(&self, ours: UcxFailure, theirs: UcxFailure) -> UcxFailure {
        if self.dialed { ours } else { theirs }
    }

    fn explain(&self, UcxFailure { mut reason, has_remedy }: UcxFailure) -> String {
        reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
        match (has_remedy, self.is_neighbour) {
            (true, _) => reason,
            (false, true) => format!("{reason}; {REMEDY_ON_ONE_HOST}"),
            (false, false) => format!("{reason}; {REMEDY_BETWEEN_HOSTS}"),
        }
    }
}

fn no_frame() -> UcxFailure {
    UcxFailure { reason: NO_FRAME.into(), has_remedy: false }
}
