//! How ranks find rank 0, and how it checks them.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use kvferry_actors::credentials::Credentials;
use kvferry_actors::{Prover, errors};
use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket, Type};

use super::GroupError;
use super::channel::{Channel, wait};
use super::handshake::{STRANGER, handshake};

/// The longest that one connection's handshake can delay the others.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a rank waits at a port that may be another program's.
const SPARE_TIMEOUT: Duration = Duration::from_secs(1);
const OTHER_JOB: &str = "its address belongs to another job; choose another";
const BACKOFF: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(500));

/// Where rank 0 listens.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum GroupAddress {
    /// An abstract Unix socket, which needs no free port and leaves no file.
    Local(String),
    /// `host:port`.
    Network(String),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) job: String,
    pub(super) rank: u32,
    pub(super) size: u32,
}

pub(super) struct Listener {
    listener: Socket,
    group_address: GroupAddress,
}

impl GroupAddress {
    /// Where a new group's rank 0 may listen.
    pub(super) fn fresh(host: Option<IpAddr>, ports: Option<RangeInclusive<u16>>) -> Vec<Self> {
        let at = |host, port| Self::Network(SocketAddr::new(host, port).to_string());
        match host {
            Some(host) => ports.unwrap_or(0..=0).map(|port| at(host, port)).collect(),
            None => vec![Self::Local(format!("{:x}", random_id()))],
        }
    }

    fn resolve(&self) -> Result<Vec<SockAddr>, GroupError> {
        let resolved = match self {
            Self::Local(name) => SockAddr::unix(format!("\0kvferry-{name}")).map(|one| vec![one]),
            Self::Network(name) => name.to_socket_addrs().map(|all| all.map(Into::into).collect()),
        };
        let mut all = resolved.map_err(|error| failed(format!("{self} is no address: {error}")))?;
        // Every rank prefers IPv4, since not every host that has both can route both.
        all.sort_by_key(SockAddr::is_ipv6);
        Ok(all)
    }
}

impl fmt::Display for GroupAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(name) => write!(f, "@{name}"),
            Self::Network(name) => f.write_str(name),
        }
    }
}

impl Listener {
    /// Listens at the first of `candidates` that is free.
    pub(super) fn open(
        candidates: &[GroupAddress],
        credentials: &Credentials,
    ) -> Result<Self, GroupError> {
        let mut attempts = candidates.iter().map(|it| Self::open_at(it, credentials));
        let first = attempts.next().ok_or(GroupError::OutOfStep)?;
        first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))
    }

    fn open_at(
        group_address: &GroupAddress,
        credentials: &Credentials,
    ) -> Result<Self, GroupError> {
        let address = group_address.resolve()?.into_iter().next();
        let mut address =
            address.ok_or_else(|| failed(format!("{group_address} is no address")))?;
        if let (GroupAddress::Network(name), Some(mut resolved)) =
            (group_address, address.as_socket())
        {
            // A host often resolves its own name to loopback, which the others cannot reach.
            if name.parse::<SocketAddr>().is_err() && !name.starts_with("localhost:") {
                let (v4, v6) = (Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into());
                resolved.set_ip(if resolved.is_ipv4() { v4 } else { v6 });
            }
            let allowed = credentials.authentication.check(resolved.ip());
            allowed.map_err(|error| GroupError::Environment(error.to_string()))?;
            address = resolved.into();
        }
        let listen = || {
            let listener = Socket::new(address.domain(), Type::STREAM, None)?;
            listener.set_reuse_address(true)?;
            listener.set_nonblocking(true)?;
            listener.bind(&address)?;
            listener.listen(4096)?;
            let bound = listener.local_addr()?.as_socket();
            let group_address = bound
                .map_or(group_address.clone(), |bound| GroupAddress::Network(bound.to_string()));
            io::Result::Ok(Self { listener, group_address })
        };
        listen().map_err(|error| {
            failed(format!(
                "cannot listen on {group_address}: {error}; {}",
                errors::listen_remedy(&error)
            ))
        })
    }

    pub(super) fn group_address(&self) -> GroupAddress {
        self.group_address.clone()
    }

    pub(super) fn admit_all(
        self,
        own: &Member,
        credentials: &Credentials,
        deadline: Instant,
    ) -> Result<Vec<Channel>, GroupError> {
        let mut admitted: Vec<Option<Channel>> = (1..own.size).map(|_| None).collect();
        let mut missing = None;
        while let Some(empty) = admitted.iter().position(Option::is_none) {
            let is_readable = wait(&mut [PollFd::new(&self.listener, PollFlags::IN)], deadline);
            if !is_readable || Instant::now() > deadline {
                missing = Some(GroupError::Late(empty as u32 + 1));
                break;
            }
            match self.listener.accept().and_then(|(socket, _)| Channel::new(socket)) {
                Ok(channel) => {
                    // One that hangs up at once was only probing the port.
                    if let Err(error) = admit(channel, own, credentials, &mut admitted)
                        && error != GroupError::Lost(0)
                    {
                        tracing::warn!(%error, "a process was not admitted to the group");
                    }
                }
                Err(_) => thread::sleep(BACKOFF.0),
            }
        }
        let verdict = missing.map_or(Ok(()), Err);
        let mut channels: Vec<_> = admitted.into_iter().flatten().collect();
        let by = Instant::now() + HANDSHAKE_TIMEOUT;
        let told = channels.iter_mut().try_for_each(|channel| channel.send(&verdict, by));
        verdict.and(told).map(|()| channels)
    }
}

fn admit(
    mut channel: Channel,
    own: &Member,
    credentials: &Credentials,
    admitted: &mut [Option<Channel>],
) -> Result<(), GroupError> {
    let by = Instant::now() + HANDSHAKE_TIMEOUT;
    handshake(&mut channel, credentials, Prover::Listener, by)?;
    let Member { job, rank, size } = channel.receive(by)?;
    let reason = match admitted.get_mut((rank as usize).wrapping_sub(1)) {
        _ if job != own.job => OTHER_JOB.into(),
        _ if size != own.size => format!(
            "rank 0 expects {} ranks and rank {rank} expects {size}; start all with the same",
            own.size
        ),
        Some(entry @ None) => {
            channel.rank = rank;
            *entry = Some(channel);
            return Ok(());
        }
        _ => format!("rank {rank} has already joined; give each process a rank of its own"),
    };
    let refusal = Err(GroupError::Refused(reason));
    channel.send(&refusal, by).and(refusal)
}

/// Tries until rank 0 is listening at one of `candidates`, and returns once every rank has arrived.
pub(super) fn join(
    candidates: &[GroupAddress],
    member: &Member,
    credentials: &Credentials,
    deadline: Instant,
) -> Result<Channel, GroupError> {
    let (is_shared, mut pause, mut refusal) = (candidates.len() > 1, BACKOFF.0, None);
    loop {
        let mut absence = None;
        for (index, candidate) in candidates.iter().enumerate() {
            let patience = if index == 0 { HANDSHAKE_TIMEOUT } else { SPARE_TIMEOUT };
            let mut channel = match connect(candidate, patience) {
                Ok(channel) => channel,
                Err(error) => {
                    absence.get_or_insert(error);
                    continue;
                }
            };
            // Rank 0 speaks first, so another program on one of the ports is sent nothing.
            if is_shared && !channel.hears_by(Instant::now() + SPARE_TIMEOUT) {
                absence.get_or_insert(io::Error::other(STRANGER));
                continue;
            }
            let by = if is_shared { Instant::now() + HANDSHAKE_TIMEOUT } else { deadline };
            let greeted = handshake(&mut channel, credentials, Prover::Dialer, by);
            let is_admitted = greeted.is_ok();
            let verdict = greeted.and_then(|()| {
                channel.send(member, deadline)?;
                channel.receive(deadline + HANDSHAKE_TIMEOUT)?
            });
            match verdict {
                Err(GroupError::Refused(why))
                    if is_shared && [STRANGER, OTHER_JOB].contains(&&*why) =>
                {
                    absence.get_or_insert(io::Error::other(why));
                }
                // Another job may have other credentials, so rank 0 is given some time to appear.
                Err(error @ GroupError::Refused(_)) if is_shared && !is_admitted => {
                    // While the first port is free, a refusal at a later one is another job's.
                    let until =
                        if index == 0 { Instant::now() + HANDSHAKE_TIMEOUT } else { deadline };
                    if refusal.as_ref().is_none_or(|(_, earlier)| until < *earlier) {
                        refusal = Some((error, until));
                    }
                }
                Err(_) if is_shared && !is_admitted => {}
                verdict => return verdict.map(|()| channel),
            }
        }
        let next = Instant::now() + pause;
        if let Some((error, _)) = refusal.take_if(|(_, until)| next > deadline.min(*until)) {
            return Err(error);
        }
        if next > deadline {
            let (first, why) = (&candidates[0], absence.unwrap_or(io::ErrorKind::TimedOut.into()));
            let remedy = "check that it is running, and the address";
            return Err(failed(format!("rank 0 is not at {first}: {why}; {remedy}")));
        }
        thread::sleep(pause);
        pause = BACKOFF.1.min(pause + pause / 2);
    }
}

fn connect(group_address: &GroupAddress, timeout: Duration) -> io::Result<Channel> {
    let connect = |address: &SockAddr| {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.connect_timeout(address, timeout)?;
        // A socket can connect to itself if the port is free and in the ephemeral range.
        let itself = socket.local_addr()? == socket.peer_addr()?;
        if itself { Err(io::ErrorKind::ConnectionRefused.into()) } else { Channel::new(socket) }
    };
    // Rank 0's name may not resolve until it has started.
    let resolved =
        group_address.resolve().map_err(|_| io::Error::other("the name does not resolve"));
    let mut addresses = resolved?.into_iter();
    let first = connect(&addresses.next().ok_or(io::ErrorKind::NotFound)?);
    first.or_else(|error| addresses.find_map(|address| connect(&address).ok()).ok_or(error))
}

pub(super) fn random_id() -> u64 {
    RandomState::new().hash_one(())
}

fn failed(reason: String) -> GroupError {
    GroupError::Rendezvous(reason)
}
