//! A socket between rank 0 and another rank, which carries whole values before a deadline.

use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use kvferry_transports::tls::{Identity, MaybeTls, TlsError};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use socket2::{Socket, TcpKeepalive};

use super::GroupError;

const MAX_GATHERED_BYTES: usize = 64 << 20;
/// The longest frame: the gathered values, plus their length prefixes.
const MAX_FRAME_BYTES: usize = MAX_GATHERED_BYTES + (1 << 20);

#[derive(Debug)]
pub(super) struct Channel {
    socket: MaybeTls<Socket>,
    /// The rank at the other end.
    pub(super) rank: u32,
}

impl Channel {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        if socket.local_addr()?.as_socket().is_some() {
            socket.set_tcp_nodelay(true)?;
            let [idle, interval] = [10, 2].map(Duration::from_secs);
            socket
                .set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval))?;
        }
        Ok(Self { socket: MaybeTls::plain(socket), rank: 0 })
    }

    pub(super) fn start_tls(
        &mut self,
        identity: &Identity,
        dialed: bool,
        by: Instant,
    ) -> Result<(), GroupError> {
        let failed = |error| match error {
            TlsError::Socket(_) => GroupError::Lost(self.rank),
            refusal => GroupError::Refused(refusal.to_string()),
        };
        self.socket.start_tls(identity, dialed).map_err(failed)?;
        while let Some(interest) = self.socket.try_handshake().map_err(failed)? {
            let wanted = if interest.is_readable() { PollFlags::IN } else { PollFlags::OUT };
            self.progress(Err(ErrorKind::WouldBlock.into()), wanted, by)?;
        }
        Ok(())
    }

    /// Whether the other end sends anything before it hangs up, or time is up.
    pub(super) fn hears_by(&self, by: Instant) -> bool {
        wait(&mut [PollFd::new(&self.socket, PollFlags::IN)], by)
            && self.socket.get_ref().peek(&mut [MaybeUninit::uninit()]).is_ok_and(|bytes| bytes > 0)
    }

    pub(super) fn local_ip(&self) -> Option<IpAddr> {
        Some(self.socket.get_ref().local_addr().ok()?.as_socket()?.ip().to_canonical())
    }

    /// Any user can connect to a local socket, so this asks the kernel for the peer's user.
    pub(super) fn is_another_users(&self) -> bool {
        let peer = || rustix::net::sockopt::socket_peercred(&self.socket);
        self.local_ip().is_none()
            && !peer().is_ok_and(|peer| peer.uid == rustix::process::geteuid())
    }

    pub(super) fn send(&mut self, value: &impl Serialize, by: Instant) -> Result<(), GroupError> {
        let bytes = encode(value)?;
        self.write(&[&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat(), by)
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self, by: Instant) -> Result<T, GroupError> {
        let len = u32::from_be_bytes(self.read_array(by)?) as usize;
        if len > MAX_FRAME_BYTES {
            return Err(GroupError::OutOfStep);
        }
        let mut bytes = vec![0; len];
        self.read(&mut bytes, by)?;
        decode(&bytes)
    }

    pub(super) fn write(&mut self, mut bytes: &[u8], by: Instant) -> Result<(), GroupError> {
        while !bytes.is_empty() {
            let sent = self.socket.try_write(&[IoSlice::new(bytes)]);
            bytes = &bytes[self.progress(sent, PollFlags::OUT, by)?..];
        }
        Ok(())
    }

    pub(super) fn read_array<const N: usize>(
        &mut self,
        by: Instant,
    ) -> Result<[u8; N], GroupError> {
        let mut bytes = [0; N];
        self.read(&mut bytes, by).map(|()| bytes)
    }

    fn read(&mut self, mut bytes: &mut [u8], by: Instant) -> Result<(), GroupError> {
        while !bytes.is_empty() {
            let read = self.socket.try_read(bytes);
            bytes = &mut bytes[self.progress(read, PollFlags::IN, by)?..];
        }
        Ok(())
    }

    /// The bytes that an attempt moved, which are none if it had to wait.
    fn progress(
        &self,
        attempt: io::Result<usize>,
        wanted: PollFlags,
        by: Instant,
    ) -> Result<usize, GroupError> {
        match attempt.map_err(|error| error.kind()) {
            Ok(bytes @ 1..) => Ok(bytes),
            Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                let ready = wait(&mut [PollFd::new(&self.socket, wanted)], by);
                if ready { Ok(0) } else { Err(GroupError::Late(self.rank)) }
            }
            _ => Err(GroupError::Lost(self.rank)),
        }
    }
}

/// Receives a value from each channel in order of arrival, so that a rank's exit is seen while
/// another is still busy. A rank sends nothing more until it is answered, so TLS holds none unread.
pub(super) fn receive_from_all(
    channels: &mut [Channel],
    by: Instant,
) -> Result<Vec<ByteBuf>, GroupError> {
    let mut values = vec![ByteBuf::new(); channels.len()];
    let mut pending: Vec<usize> = (0..channels.len()).collect();
    while let Some(&first) = pending.first() {
        let watch = |&index: &usize| PollFd::new(&channels[index].socket, PollFlags::IN);
        let mut watched: Vec<_> = pending.iter().map(watch).collect();
        if !wait(&mut watched, by) {
            return Err(GroupError::Late(channels[first].rank));
        }
        let ready: Vec<_> = watched.iter().map(|socket| !socket.revents().is_empty()).collect();
        for (index, ready) in std::mem::take(&mut pending).into_iter().zip(ready) {
            if ready {
                values[index] = channels[index].receive(by)?;
            } else {
                pending.push(index);
            }
        }
    }
    Ok(values)
}

/// Returns whether any socket became ready in time.
pub(super) fn wait(sockets: &mut [PollFd<'_>], by: Instant) -> bool {
    loop {
        let left = Timespec::try_from(by.saturating_duration_since(Instant::now())).ok();
        match poll(sockets, left.as_ref()) {
            Err(Errno::INTR) => {}
            result => return result.is_ok_and(|ready| ready > 0),
        }
    }
}

pub(super) fn check_size(bytes: usize) -> Result<(), GroupError> {
    if bytes <= MAX_GATHERED_BYTES {
        return Ok(());
    }
    Err(GroupError::Value(format!("{bytes} bytes are over the limit of 64 MiB; send less")))
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>, GroupError> {
    let bytes = bincode::serde::encode_to_vec(value, bincode::config::standard());
    let bytes = bytes.map_err(|error| GroupError::Value(error.to_string()))?;
    if bytes.len() > MAX_FRAME_BYTES {
        check_size(bytes.len())?;
    }
    Ok(bytes)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, GroupError> {
    kvferry_actors::decode(bytes).ok_or(GroupError::OutOfStep)
}
