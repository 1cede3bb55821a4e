//! A link's data streams: more sockets, each with a thread at either end, that carry only bytes.
//!
//! A message on the link announces each chunk. Both ends cut it into shares, and deal those to the
//! streams in turn, so a stream needs no framing. Hence every byte that was announced is sent and
//! received: a leg that has stopped sends zeros, or throws them away.

use std::cell::Cell;
use std::io::IoSlice;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, OnceLock};
use std::{io, mem, slice};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::Notify;

use super::Gate;
use super::chunk::{Chunk, SHARE_BYTES, Share};
use super::vectors::Vectors;
use super::workers::Workers;
use crate::TransportError;
use crate::memory::cuda::{PinnedBuffer, STAGED_BYTES};
use crate::memory::{
    self, AXES, Place, Region, Stores, Strided, gather, list_runs, scatter, total_len,
};
use crate::syscalls::set_low_water_mark;
use crate::tls::MaybeTls;

type Socket = MaybeTls<TcpStream>;

/// With more runs than this in a share, a copy of ours beats the kernel's walk over the list.
const MAX_VECTORED_RUNS: usize = 128;
/// TLS may have taken a part of a record from the socket already, which is less than this.
const HELD_BY_TLS: usize = 32 << 10;
/// Some kernels keep waiting for a whole batch even when the socket's buffer is full.
const BATCH_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// The streams of one link. Dropping it closes them.
pub struct Streams {
    streams: Vec<Stream>,
    /// The stream of the next share, in each direction.
    next: [Cell<usize>; 2],
    failure: Arc<Failure>,
}

struct Stream {
    socket: Arc<Socket>,
    workers: [Workers; 2],
}

#[derive(Default)]
struct Failure(OnceLock<TransportError>, Notify);

#[derive(Clone, Copy)]
enum Direction {
    Send,
    Receive,
}

impl Streams {
    /// The sockets must not block, and both ends must give them in one order.
    pub fn new(sockets: Vec<Socket>) -> Self {
        let workers = || ["send", "receive"].map(|name| Workers::new(name, 1));
        let streams =
            sockets.into_iter().map(|it| Stream { socket: Arc::new(it), workers: workers() });
        Self { streams: streams.collect(), next: Default::default(), failure: Arc::default() }
    }

    /// Resolves once a stream has failed, after which the link is of no use.
    pub fn failed(&self) -> impl Future<Output = TransportError> + use<> {
        let failure = Arc::clone(&self.failure);
        async move {
            failure.1.notified().await;
            failure.0.get().cloned().unwrap_or(TransportError::Closed)
        }
    }

    /// The shares, or for a GPU the batches of them, that have yet to be sent.
    pub fn unsent(&self) -> usize {
        self.streams.iter().map(|stream| stream.workers[Direction::Send as usize].queued()).sum()
    }

    /// Starts to send `boxes`. The chunk has its checksum before the peer has all of its bytes.
    pub fn send(
        &self,
        (gate, boxes): (&Arc<Gate>, &[Strided<1>]),
        has_checksums: bool,
    ) -> Result<Arc<Chunk>, TransportError> {
        self.start(Direction::Send, Chunk::new(gate, boxes, has_checksums))
    }

    /// Starts to receive the next chunk that the peer has announced into `boxes`.
    pub fn receive(
        &self,
        (gate, boxes): (&Arc<Gate>, &[Strided<1>]),
        has_checksums: bool,
    ) -> Result<Arc<Chunk>, TransportError> {
        self.start(Direction::Receive, Chunk::new(gate, boxes, has_checksums))
    }

    /// Throws away the next chunk that the peer has announced.
    pub fn discard(&self, bytes: usize) -> Result<(), TransportError> {
        let nowhere = [Strided::new(bytes, [1; AXES], [Place::default()])];
        self.receive((&Arc::default(), &nowhere), false).map(drop)
    }

    fn start(
        &self,
        direction: Direction,
        (chunk, shares): (Arc<Chunk>, Vec<Share>),
    ) -> Result<Arc<Chunk>, TransportError> {
        // One launch serves as many of a stream's shares as fit a pinned buffer.
        let most =
            if chunk.gate.device_region().is_some() { STAGED_BYTES / SHARE_BYTES } else { 1 };
        let (next, count) = (&self.next[direction as usize], self.streams.len());
        let mut batches = Vec::from_iter(self.streams.iter().map(|_| Vec::new()));
        for share in shares {
            let index = next.replace((next.get() + 1) % count);
            batches[index].push(share);
            if batches[index].len() == most {
                self.queue(direction, index, mem::take(&mut batches[index]))?;
            }
        }
        let mut rest = batches.into_iter().enumerate().filter(|(_, batch)| !batch.is_empty());
        rest.try_for_each(|(index, batch)| self.queue(direction, index, batch))?;
        Ok(chunk)
    }

    fn queue(
        &self,
        direction: Direction,
        index: usize,
        shares: Vec<Share>,
    ) -> Result<(), TransportError> {
        let Stream { socket, workers } = &self.streams[index];
        let (socket, failure) = (Arc::clone(socket), Arc::clone(&self.failure));
        workers[direction as usize].push(move |buffer| {
            let mut out_of_step = OutOfStep(Some((&socket, &failure)));
            let moved = match (direction, shares[0].chunk.gate.device_region()) {
                (Direction::Send, Some(region)) => send_from_device(&socket, &shares, region),
                (Direction::Receive, Some(region)) => receive_on_device(&socket, &shares, region),
                (Direction::Send, None) => {
                    shares.iter().try_for_each(|it| send(&socket, it, buffer))
                }
                (_, None) => shares.iter().try_for_each(|it| receive(&socket, it, buffer)),
            };
            match moved {
                Ok(()) => out_of_step.0 = None,
                Err(error) => shares[0].fail(failure.0.get_or_init(|| error).clone()),
            }
        })
    }
}

impl Drop for Streams {
    /// This wakes the threads, and fails the shares that they have left.
    fn drop(&mut self) {
        self.streams
            .iter()
            .for_each(|stream| drop(stream.socket.get_ref().shutdown(Shutdown::Both)));
    }
}

/// Closes a stream whose share was cut short, even by a panic. Later bytes would be taken for others.
struct OutOfStep<'a>(Option<(&'a Socket, &'a Failure)>);

impl Drop for OutOfStep<'_> {
    fn drop(&mut self) {
        if let Some((socket, failure)) = self.0 {
            let _ = socket.get_ref().shutdown(Shutdown::Both);
            failure.1.notify_one();
        }
    }
}

fn send(socket: &Socket, share: &Share, buffer: &mut Vec<u8>) -> Result<(), TransportError> {
    buffer.clear();
    let prepared = share.chunk.gate.enter(|region| {
        let runs = list_runs(region, &share.boxes, MAX_VECTORED_RUNS)?;
        if runs.is_none() {
            gather(region, &share.boxes, buffer)?;
        }
        share.note_read(region).map(|()| runs)
    });
    let left = match prepared.transpose()?.flatten() {
        Some(runs) => move_in_place(socket, Direction::Send, share, Vectors::new(runs))?,
        None => total_len(&share.boxes),
    };
    // Whatever was not gathered goes as zeros.
    buffer.resize(left, 0);
    move_buffer(socket, Direction::Send, buffer)
}

fn receive(socket: &Socket, share: &Share, buffer: &mut Vec<u8>) -> Result<(), TransportError> {
    let gate = &share.chunk.gate;
    let runs = gate.enter(|region| list_runs(region, &share.boxes, MAX_VECTORED_RUNS));
    let runs = runs.transpose()?.flatten();
    let is_in_place = runs.is_some();
    let left = match runs {
        Some(runs) => move_in_place(socket, Direction::Receive, share, Vectors::new(runs))?,
        None => total_len(&share.boxes),
    };
    buffer.resize(left, 0);
    move_buffer(socket, Direction::Receive, buffer)?;
    // A gate never opens again, so one that is open now has let every byte in.
    let placed = gate.enter(|region| {
        if !is_in_place {
            scatter(buffer, region, &share.boxes, Stores::Cached)?;
        }
        share.note_read(region)
    });
    placed.unwrap_or(Ok(()))
}

/// A failed gather closes the stream, since the target would take any bytes in its place for good.
fn send_from_device(
    socket: &Socket,
    shares: &[Share],
    region: Arc<Region>,
) -> Result<(), TransportError> {
    let mut pinned = PinnedBuffer::for_region(&region)?;
    copy_pinned(&mut pinned, memory::Direction::Gather, &region, shares)?;
    drop(region);
    move_buffer(socket, Direction::Send, bytes_of(&mut pinned, shares))
}

fn receive_on_device(
    socket: &Socket,
    shares: &[Share],
    region: Arc<Region>,
) -> Result<(), TransportError> {
    let mut pinned = PinnedBuffer::for_region(&region)?;
    drop(region);
    move_buffer(socket, Direction::Receive, bytes_of(&mut pinned, shares))?;
    let scatter = |region: &_| copy_pinned(&mut pinned, memory::Direction::Scatter, region, shares);
    if let Some(Err(error)) = shares[0].chunk.gate.enter(scatter) {
        shares[0].fail(error);
    }
    Ok(())
}

fn copy_pinned(
    pinned: &mut PinnedBuffer,
    direction: memory::Direction,
    region: &Region,
    shares: &[Share],
) -> Result<(), TransportError> {
    let (parts, summed) = (shares.iter().map(|it| &*it.boxes), shares[0].chunk.has_checksums);
    let mut sums = pinned.copy(direction, region, parts, summed)?.into_iter();
    shares.iter().for_each(|share| share.note_summed(sums.next().unwrap_or_default()));
    Ok(())
}

fn bytes_of<'a>(pinned: &'a mut PinnedBuffer, shares: &[Share]) -> &'a mut [u8] {
    &mut pinned.bytes()[..shares.iter().map(|share| total_len(&share.boxes)).sum()]
}

/// Moves `runs` of the share's pool until its gate closes, and returns the bytes that are left.
/// The thread is never inside the gate while it waits for the peer.
fn move_in_place(
    socket: &Socket,
    direction: Direction,
    share: &Share,
    mut runs: Vectors,
) -> Result<usize, TransportError> {
    while !runs.is_empty() {
        // SAFETY: the runs lie in the gate's region (M1, M2), and it keeps them leased (M3).
        let attempt =
            share.chunk.gate.enter(|_| unsafe { attempt(socket, direction, runs.next()) });
        let Some(attempt) = attempt else { break };
        runs.advance(wait_if_blocked(socket, direction, &runs, attempt)?);
    }
    Ok(runs.bytes_left())
}

fn move_buffer(
    socket: &Socket,
    direction: Direction,
    buffer: &mut [u8],
) -> Result<(), TransportError> {
    let mut runs =
        Vectors::new((!buffer.is_empty()).then_some((buffer.as_mut_ptr(), buffer.len())));
    while !runs.is_empty() {
        // SAFETY: the one run is the borrowed buffer.
        let attempt = unsafe { attempt(socket, direction, runs.next()) };
        runs.advance(wait_if_blocked(socket, direction, &runs, attempt)?);
    }
    Ok(())
}

/// # Safety
/// `runs` must be valid to read for a send, and to write for a receive.
unsafe fn attempt(
    socket: &Socket,
    direction: Direction,
    runs: &mut [libc::iovec],
) -> io::Result<usize> {
    if socket.is_tls() {
        // SAFETY: the caller vouches for the runs.
        return unsafe { attempt_with_tls(socket, direction, runs) };
    }
    // SAFETY: a header of zeros names no address, and the caller vouches for the runs.
    let moved = unsafe {
        let mut header: libc::msghdr = mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (runs.as_mut_ptr(), runs.len() as _);
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        match direction {
            Direction::Send => libc::sendmsg(socket.get_ref().as_raw_fd(), &header, flags),
            Direction::Receive => {
                libc::recvmsg(socket.get_ref().as_raw_fd(), &raw mut header, flags)
            }
        }
    };
    usize::try_from(moved).map_err(|_| io::Error::last_os_error())
}

/// # Safety
/// As for [`attempt`], and there must be a run.
unsafe fn attempt_with_tls(
    socket: &Socket,
    direction: Direction,
    runs: &[libc::iovec],
) -> io::Result<usize> {
    // SAFETY: the caller vouches for the runs, and no slice outlives this call.
    unsafe {
        match direction {
            Direction::Send => {
                let bytes =
                    |run: &libc::iovec| slice::from_raw_parts(run.iov_base.cast(), run.iov_len);
                socket.try_write(&Vec::from_iter(runs.iter().map(bytes).map(IoSlice::new)))
            }
            Direction::Receive => {
                socket.try_read(slice::from_raw_parts_mut(runs[0].iov_base.cast(), runs[0].iov_len))
            }
        }
    }
}

/// The bytes that an attempt moved, which are none if it had to wait.
fn wait_if_blocked(
    socket: &Socket,
    direction: Direction,
    left: &Vectors,
    attempt: io::Result<usize>,
) -> Result<usize, TransportError> {
    let (wanted, action) = match direction {
        Direction::Send => (PollFlags::OUT, "write to the peer"),
        Direction::Receive => (PollFlags::IN, "read from the peer"),
    };
    match attempt {
        Ok(0) => Err(TransportError::Closed),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            // Decryption keeps the cores busy, so a wake-up for each packet would be felt.
            let is_batched = socket.is_tls() && matches!(direction, Direction::Receive);
            if is_batched {
                let due = left.bytes_left().min(SHARE_BYTES).saturating_sub(HELD_BY_TLS);
                set_low_water_mark(socket.as_fd(), due);
            }
            // The next attempt reports any error.
            let _ = poll(&mut [PollFd::new(socket, wanted)], is_batched.then_some(&BATCH_TIMEOUT));
            Ok(0)
        }
        other => other.map_err(TransportError::system(action)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;
    use crate::memory::RegionPermit;

    const LEN: usize = 5 << 18;

    fn pair() -> [Streams; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = |_| {
            let dialed = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let ends = [dialed, listener.accept().unwrap().0];
            ends.iter().for_each(|end| end.set_nonblocking(true).unwrap());
            <(_, _)>::from(ends.map(MaybeTls::plain))
        };
        <[_; 2]>::from((0..2).map(connect).unzip::<_, _, Vec<_>, Vec<_>>()).map(Streams::new)
    }

    /// A region with `bytes` in runs of `run`, every other of which is left out.
    fn spread(bytes: &[u8], run: usize) -> (Arc<Region>, [Strided<1>; 1]) {
        // SAFETY: each region is used by one copy at a time (M3).
        let region = Region::private(2 * LEN, unsafe { RegionPermit::new() }).unwrap();
        let place = Place { strides: [0, 0, 0, 2 * run], ..Place::default() };
        let boxes = [Strided::new(run, [1, 1, 1, LEN / run], [place])];
        scatter(bytes, &region, &boxes, Stores::Cached).unwrap();
        (Arc::new(region), boxes)
    }

    #[tokio::test]
    async fn chunks_stay_in_step_whichever_end_has_stopped() {
        let ([source, target], closed) = (pair(), Arc::<Gate>::default());
        let bytes: Vec<_> = (0..LEN).map(|at| (at % 251) as u8).collect();
        for runs in [[64, 65_536], [65_536, 64], [65_536, 32_768]] {
            let [(from, sent), (to, wanted)] =
                [spread(&bytes, runs[0]), spread(&[7; LEN], runs[1])];
            let [from_gate, to_gate] = [&from, &to].map(|region| Gate::new(Arc::clone(region)));
            let arrived = async |chunk: Arc<Chunk>| {
                Arc::clone(&chunk).finished().await;
                let mut bytes = Vec::new();
                gather(&to, &wanted, &mut bytes).unwrap();
                (bytes, chunk.checksum().unwrap().finalize())
            };
            source.send((&from_gate, &sent), false).unwrap();
            target.discard(LEN).unwrap();
            let zeros = source.send((&closed, &sent), true).unwrap();
            assert!(
                arrived(target.receive((&to_gate, &wanted), true).unwrap()).await.0 == [0; LEN]
            );

            Arc::clone(&zeros).finished().await;
            assert!(zeros.checksum().is_err());

            let chunk = source.send((&from_gate, &sent), true).unwrap();
            let (found, sum) = arrived(target.receive((&to_gate, &wanted), true).unwrap()).await;
            assert!(found == bytes);
            assert_eq!([sum, chunk.checksum().unwrap().finalize()], [crc32fast::hash(&bytes); 2]);
        }
    }

    #[tokio::test]
    async fn a_gate_closes_in_mid_share_and_the_stream_stays_in_step_until_the_peer_is_lost() {
        const RUN: usize = 65_536;
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = listener.accept().unwrap().0;
        socket.set_nonblocking(true).unwrap();
        let target = Streams::new(vec![MaybeTls::plain(socket.try_clone().unwrap())]);
        let [(first, wanted), (second, _)] = [(); 2].map(|()| spread(&[7; LEN], RUN));
        let contents = |region| {
            let mut bytes = Vec::new();
            gather(region, &wanted, &mut bytes).map(|()| bytes).unwrap()
        };
        peer.write_all(&[1; 100]).unwrap();
        poll(&mut [PollFd::new(&socket, PollFlags::IN)], None).unwrap();
        let gate = Gate::new(Arc::clone(&first));
        let cut_short = target.receive((&gate, &wanted), false).unwrap();
        while socket.peek(&mut [0]).is_ok() {
            std::thread::yield_now();
        }
        gate.emptied().await;

        let gate = Gate::new(Arc::clone(&second));
        let [next, never] =
            [&gate, &Arc::default()].map(|it| target.receive((it, &wanted), false).unwrap());
        peer.write_all(&[&[2; LEN - 100][..], &[3; LEN]].concat()).unwrap();
        Arc::clone(&next).finished().await;
        assert!(contents(&first) == [&[1; 100][..], &[7; LEN - 100]].concat());
        assert!(contents(&second) == [3; LEN] && cut_short.checksum().is_err());
        drop(peer);
        assert!(matches!(target.failed().await, TransportError::Closed));
        never.finished().await;
    }
}
