//! The ranks of one job, joined through rank 0.

mod channel;
mod environment;
mod error;
#[cfg(test)]
mod golden;
mod handshake;
mod rendezvous;

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use kvferry_actors::credentials::Credentials;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::credentials::Sources;
use crate::{Clock, Error, TlsConfig};
use channel::{Channel, decode, encode};
use environment::Membership;
pub use error::GroupError;
use rendezvous::{GroupAddress, Listener};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Processes that were launched together. They swap addresses, share a clock, and agree on what
/// they all hold. No cache moves through a group, and an [`Engine`](crate::Engine) needs none.
///
/// Every rank must make the same calls in the same order. They block until all have, so in async
/// code make them on a blocking thread. A rank that exits fails the call on all the others, and
/// after any failure the group cannot be used again.
///
/// ```
/// let mut group = kvferry::Group::join()?;
/// let squares = group.all_gather(&group.rank().pow(2))?;
/// assert_eq!(squares.len(), group.size() as usize);
/// # Ok::<(), kvferry::GroupError>(())
/// ```
#[derive(Debug)]
pub struct Group {
    rank: u32,
    size: u32,
    /// Rank 0 has a channel to each other rank, in order. Any other rank has one, to rank 0.
    channels: Result<Vec<Channel>, GroupError>,
    clock: Clock,
    /// Random, and the same on every rank.
    pub(crate) job: u64,
    /// `None` when the ranks met on one host, without a network.
    host: Option<IpAddr>,
    timeout: Duration,
    credentials: Sources,
}

impl Group {
    /// The size of the group that a launcher started this process in, if one did. It reads the
    /// environment and waits for nobody.
    pub fn launched_size() -> Result<Option<u32>, GroupError> {
        Ok(Membership::from_environment()?.map(|membership| membership.size))
    }

    /// Joins the other ranks that `kvferry launch`, Open MPI, MPICH, `srun` or `torchrun` started. A
    /// process with no launcher is a group of one.
    ///
    /// This and every later call wait for up to `KVFERRY_GROUP_TIMEOUT` seconds, 600 by default.
    /// The secret and TLS are those of the environment.
    pub fn join() -> Result<Self, GroupError> {
        Self::join_with(None)
    }

    /// As [`join`](Self::join), with mutual TLS between hosts.
    pub fn join_with_tls(tls: TlsConfig) -> Result<Self, GroupError> {
        Self::join_with(Some(tls))
    }

    fn join_with(tls: Option<TlsConfig>) -> Result<Self, GroupError> {
        let timeout = environment::timeout()?.unwrap_or(DEFAULT_TIMEOUT);
        let (channels, clock) = (Ok(Vec::new()), Clock::local());
        let mut group = Self {
            rank: 0,
            size: 1,
            channels,
            clock,
            job: rendezvous::random_id(),
            host: None,
            timeout,
            credentials: Sources::new(None, tls).map_err(unusable)?,
        };
        let Some(membership) = Membership::from_environment()?.filter(|all| all.size > 1) else {
            return Ok(group);
        };
        (group.rank, group.size) = (membership.rank, membership.size);
        let (candidates, credentials) =
            (membership.candidates?, group.credentials.load().map_err(unusable)?);
        let listener =
            (group.rank == 0).then(|| Listener::open(&candidates, &credentials)).transpose()?;
        group.connect_ranks((listener, &candidates), &credentials, &membership.job)?;
        group.calibrate()?;
        group.find_host()?;
        group.job = group.all_gather(&rendezvous::random_id())?[0];
        Ok(group)
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The time line that all ranks share.
    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// An address of this host that the other ranks can reach, for an engine to listen on.
    pub fn host(&self) -> IpAddr {
        self.host.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    pub(crate) fn tls(&self) -> Option<&TlsConfig> {
        self.credentials.tls.as_ref()
    }

    /// Gives every rank's `value` to every rank, in rank order: 64 MiB at most, in all.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
    ) -> Result<Vec<T>, GroupError> {
        let channels = self.channels.as_mut().map_err(|error| error.clone())?;
        let deadline = Instant::now() + self.timeout;
        let gathered = encode(value).and_then(|own| match self.rank {
            0 => gather_at_root(channels, own, deadline),
            _ => {
                // Rank 0 knows which rank is late or lost, so read its answer even if this send
                // fails.
                let _ = channels[0].send(&ByteBuf::from(own), deadline);
                channels[0].receive(deadline + Duration::from_secs(2))?
            }
        });
        let values = gathered.and_then(|all| all.iter().map(|bytes| decode(bytes)).collect());
        values.inspect_err(|error| self.channels = Err(error.clone()))
    }

    /// Gives every rank the `value` of the one rank that has `Some`: 64 MiB at most. With none or
    /// several, it fails with [`GroupError::OutOfStep`].
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &mut self,
        value: Option<T>,
    ) -> Result<T, GroupError> {
        let given: Vec<T> = self.all_gather(&value)?.into_iter().flatten().collect();
        let only = <[T; 1]>::try_from(given).map(|[value]| value);
        only.map_err(|_| GroupError::OutOfStep)
            .inspect_err(|error| self.channels = Err(error.clone()))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<(), GroupError> {
        self.all_gather(&()).map(drop)
    }

    /// The prefix that every rank holds, given this rank's, such as its outcome's `usable_tokens`.
    /// A decode group must resume from there, since its ranks' deliveries may end differently.
    pub fn agree_on_prefix(&mut self, tokens: u32) -> Result<u32, GroupError> {
        Ok(self.all_gather(&tokens)?.into_iter().fold(tokens, u32::min))
    }

    /// Makes a group of the ranks that give the same `color`, in their present order and with the
    /// same clock, such as the decode ranks of a job that also has prefill ranks.
    pub fn split(&mut self, color: u32) -> Result<Self, GroupError> {
        let colors = self.all_gather(&color)?;
        let alike = |colors: &[u32]| colors.iter().filter(|&&other| other == color).count() as u32;
        let (rank, size) = (alike(&colors[..self.rank as usize]), alike(&colors));
        let prepare = || {
            let credentials = self.credentials.load().map_err(unusable)?;
            let candidates =
                GroupAddress::fresh(self.host, crate::environment::ports(None).map_err(unusable)?);
            let listener = (rank == 0).then(|| Listener::open(&candidates, &credentials));
            Ok::<_, GroupError>((listener.transpose()?, credentials))
        };
        let (listener, credentials) =
            prepare().inspect_err(|error| self.channels = Err(error.clone()))?;
        let group_addresses = self.all_gather(&listener.as_ref().map(Listener::group_address))?;
        let group_address =
            group_addresses.into_iter().zip(colors).find(|&(_, other)| other == color);
        let group_address = group_address
            .and_then(|(group_address, _)| group_address)
            .ok_or(GroupError::OutOfStep)?;
        let mut group = Self {
            rank,
            size,
            channels: Ok(Vec::new()),
            credentials: self.credentials.clone(),
            ..*self
        };
        group.connect_ranks((listener, &[group_address]), &credentials, "")?;
        group.job = group.all_gather(&rendezvous::random_id())?[0];
        Ok(group)
    }

    fn connect_ranks(
        &mut self,
        (listener, candidates): (Option<Listener>, &[GroupAddress]),
        credentials: &Credentials,
        job: &str,
    ) -> Result<(), GroupError> {
        let member = rendezvous::Member { job: job.into(), rank: self.rank, size: self.size };
        let deadline = Instant::now() + self.timeout;
        self.channels = Ok(match listener {
            Some(listener) => listener.admit_all(&member, credentials, deadline)?,
            None => vec![rendezvous::join(candidates, &member, credentials, deadline)?],
        });
        Ok(())
    }

    /// Rank 0 reads its clock for each rank a few times, and the reading with the shortest round
    /// trip is used.
    fn calibrate(&mut self) -> Result<(), GroupError> {
        const ROUND_TRIPS: usize = 8;
        let (deadline, mut readings) = (Instant::now() + self.timeout, Vec::new());
        for channel in self.channels.iter_mut().flatten() {
            for _ in 0..ROUND_TRIPS {
                if self.rank == 0 {
                    channel.receive::<()>(deadline)?;
                    channel.send(&self.clock.at(Instant::now()), deadline)?;
                } else {
                    let asked = Instant::now();
                    channel.send(&(), deadline)?;
                    let (time, half) = (channel.receive(deadline)?, asked.elapsed() / 2);
                    readings.push(Clock::new(asked + half, time, half));
                }
            }
        }
        self.clock = readings.into_iter().min_by_key(Clock::uncertainty).unwrap_or(self.clock);
        Ok(())
    }

    /// A rank that reached rank 0 over loopback shares its host, and so takes the address at which
    /// ranks elsewhere reached it.
    fn find_host(&mut self) -> Result<(), GroupError> {
        let own = self.channels.iter().flatten().filter_map(Channel::local_ip);
        let own = own.min_by_key(IpAddr::is_loopback);
        let roots = self.all_gather(&own)?.into_iter().next().flatten();
        self.host = own.filter(|ip| !ip.is_loopback()).or(roots);
        Ok(())
    }
}

fn unusable(error: Error) -> GroupError {
    GroupError::Environment(if let Error::Config(reason) = error {
        reason
    } else {
        error.to_string()
    })
}

fn gather_at_root(
    channels: &mut [Channel],
    own: Vec<u8>,
    deadline: Instant,
) -> Result<Vec<ByteBuf>, GroupError> {
    let gathered = channel::receive_from_all(channels, deadline).and_then(|mut all| {
        all.insert(0, own.into());
        channel::check_size(all.iter().map(|bytes| bytes.len()).sum()).map(|()| all)
    });
    // The result goes to every other rank, even if it is a failure or one of them has gone.
    let told = channels.iter_mut().map(|channel| channel.send(&gathered, deadline));
    let told = told.collect::<Vec<_>>().into_iter().collect::<Result<(), _>>();
    gathered.and_then(|all| told.map(|()| all))
}
