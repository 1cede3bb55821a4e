//! How ranks find rank 0, and how it checks them.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use kvferry_actors::{Authentication, Prover, Trial, errors};
use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket, Type};

use super::GroupError;
use super::channel::{Channel, wait};

/// The magic, the version and the challenge are sent before the peer's version is known, so no
/// release may change their form.
const MAGIC: [u8; 7] = *b"kvgroup";
/// The newest version that this release speaks. Two ranks use the lower of their versions, so no
/// version is refused.
const VERSION: u8 = 1;
/// The longest that one connection's handshake can delay the others.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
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
    pub(super) fn fresh(host: Option<IpAddr>) -> Self {
        match host {
            Some(host) => Self::Network(SocketAddr::new(host, 0).to_string()),
            None => Self::Local(format!("{:x}", random_id())),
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
    pub(super) fn open(group_address: &GroupAddress) -> Result<Self, GroupError> {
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
            let allowed = Authentication::from_environment().check(resolved.ip());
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
        authentication: &Authentication,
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
                    if let Err(error) = admit(channel, own, authentication, &mut admitted) {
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
    authentication: &Authentication,
    admitted: &mut [Option<Channel>],
) -> Result<(), GroupError> {
    let by = Instant::now() + HANDSHAKE_TIMEOUT;
    handshake(&mut channel, authentication, Prover::Listener, by)?;
    let Member { job, rank, size } = channel.receive(by)?;
    let reason = match admitted.get_mut((rank as usize).wrapping_sub(1)) {
        _ if job != own.job => "its address belongs to another job; choose another".into(),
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

/// Tries until rank 0 is listening, and returns once every rank has arrived.
pub(super) fn join(
    group_address: &GroupAddress,
    member: &Member,
    authentication: &Authentication,
    deadline: Instant,
) -> Result<Channel, GroupError> {
    let connect = |address: &SockAddr| {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.connect_timeout(address, HANDSHAKE_TIMEOUT)?;
        // A socket can connect to itself if the port is free and in the ephemeral range.
        let itself = socket.local_addr()? == socket.peer_addr()?;
        if itself { Err(io::ErrorKind::ConnectionRefused.into()) } else { Channel::new(socket) }
    };
    // Rank 0's name may not resolve until it has started.
    let attempt = || {
        let mut addresses = group_address
            .resolve()
            .map_err(|_| io::Error::other("the name does not resolve"))?
            .into_iter();
        let first = connect(&addresses.next().ok_or(io::ErrorKind::NotFound)?);
        first.or_else(|error| addresses.find_map(|address| connect(&address).ok()).ok_or(error))
    };
    let mut pause = BACKOFF.0;
    let mut channel = loop {
        match attempt() {
            Ok(channel) => break channel,
            Err(error) if Instant::now() + pause > deadline => {
                let remedy = "check that it is running, and the address";
                return Err(failed(format!("rank 0 is not at {group_address}: {error}; {remedy}")));
            }
            Err(_) => thread::sleep(pause),
        }
        pause = BACKOFF.1.min(pause + pause / 2);
    };
    handshake(&mut channel, authentication, Prover::Dialer, deadline)?;
    channel.send(member, deadline)?;
    channel.receive::<Result<(), GroupError>>(deadline + HANDSHAKE_TIMEOUT)?.map(|()| channel)
}

fn handshake(
    channel: &mut Channel,
    authentication: &Authentication,
    own: Prover,
    by: Instant,
) -> Result<(), GroupError> {
    let refused = |reason: &str| GroupError::Refused(reason.into());
    let ours = authentication.challenge().map_err(|error| failed(error.to_string()))?;
    channel.write(&[&MAGIC[..], &[VERSION], &ours].concat(), by)?;
    if channel.is_another_users() || channel.read_array(by)? != MAGIC {
        return Err(refused("the other end is not a rank of this job; check the address"));
    }
    let [_their_version] = channel.read_array(by)?;
    let theirs = channel.read_array(by)?;
    let trial = match own {
        Prover::Dialer => authentication.trial(&ours, &theirs),
        Prover::Listener => authentication.trial(&theirs, &ours),
    };
    let Some(trial) = trial.map_err(refused)? else { return Ok(()) };
    let accepted = match own {
        Prover::Dialer => {
            channel.write(&trial.response(own), by)?;
            trial.accepts(Prover::Listener, &channel.read_array(by)?)
        }
        Prover::Listener => {
            let accepted = trial.accepts(Prover::Dialer, &channel.read_array(by)?);
            channel.write(&if accepted { trial.response(own) } else { [0; _] }, by)?;
            accepted
        }
    };
    if accepted { Ok(()) } else { Err(refused(Trial::FAILED)) }
}

pub(super) fn random_id() -> u64 {
    RandomState::new().hash_one(())
}

fn failed(reason: String) -> GroupError {
    GroupError::Rendezvous(reason)
}
