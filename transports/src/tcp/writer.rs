//! Writes frames to a socket, straight from the pool when their runs are long.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::rc::Rc;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use crate::link::{Body, CONGESTED_BYTES, Carrier};
use crate::memory::{gather, list_runs};
use crate::{Activity, Link, TransportError, frame};

/// With more runs than this in a chunk, packing them beats the kernel's walk over the list.
const MAX_VECTORED_RUNS: usize = 128;

/// The capacity that an empty backlog keeps, which is enough for a few chunks.
const KEPT_BACKLOG_BYTES: usize = 1 << 20;

pub(super) struct Writer {
    outgoing: Rc<Outgoing>,
    packed: RefCell<Vec<u8>>,
    tasks: [JoinHandle<()>; 2],
}

struct Outgoing {
    socket: Rc<TcpStream>,
    /// The bytes that the socket has not accepted yet. They are a copy, so no send outlasts a pin
    /// (S4).
    backlog: RefCell<VecDeque<u8>>,
    backlog_grew: Notify,
}

impl Writer {
    pub(super) fn start(socket: Rc<TcpStream>, link: &Rc<Link>, reading: JoinHandle<()>) -> Self {
        let (backlog, backlog_grew) = Default::default();
        let outgoing = Rc::new(Outgoing { socket, backlog, backlog_grew });
        let flushed = Rc::clone(&outgoing);
        let (activity, backlog_shrank, link) =
            (link.activity(), link.backlog_shrank(), Rc::downgrade(link));
        let flushing = tokio::task::spawn_local(async move {
            let Err(error) = flushed.flush_for_ever(&activity, &backlog_shrank).await;
            if let Some(link) = link.upgrade() {
                link.close(write_failed(error));
            }
        });
        Self { outgoing, packed: RefCell::default(), tasks: [reading, flushing] }
    }
}

impl Carrier for Writer {
    fn send(&self, header: &[u8], body: Body<'_>) -> Result<(), TransportError> {
        let mut packed = self.packed.borrow_mut();
        let mut slices = vec![IoSlice::new(&[]), IoSlice::new(header)];
        match body {
            Body::Bytes(bytes) => slices.push(IoSlice::new(bytes)),
            Body::Batch(bytes) => slices.push(IoSlice::new(bytes)),
            Body::Runs(region, boxes) => match list_runs(region, boxes, MAX_VECTORED_RUNS)? {
                Some(runs) => slices.extend(runs.into_iter().map(|(at, len)| {
                    // SAFETY: the run lies in a live span (M1, M2), and is pinned, so nothing
                    // writes to it during this call (M3).
                    IoSlice::new(unsafe { std::slice::from_raw_parts(at, len) })
                })),
                None => {
                    packed.clear();
                    gather(region, boxes, &mut packed)?;
                    slices.push(IoSlice::new(&packed));
                }
            },
        }
        let body_len: usize = slices[2..].iter().map(|slice| slice.len()).sum();
        let prefix = frame::prefix(header, body_len);
        slices[0] = IoSlice::new(&prefix);
        self.outgoing.write(&mut slices).map_err(write_failed)
    }

    fn is_drained(&self) -> bool {
        self.outgoing.backlog.borrow().is_empty()
    }

    fn backlog(&self) -> usize {
        self.outgoing.backlog.borrow().len()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.tasks.iter().for_each(JoinHandle::abort);
    }
}

impl Outgoing {
    fn write(&self, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        let mut backlog = self.backlog.borrow_mut();
        let written = match backlog.is_empty().then(|| self.send_now(slices)) {
            None | Some(Err(Errno::AGAIN)) => 0,
            Some(result) => result?,
        };
        IoSlice::advance_slices(&mut slices, written);
        slices.iter().for_each(|slice| backlog.extend(&slice[..]));
        if !backlog.is_empty() {
            self.backlog_grew.notify_one();
        }
        Ok(())
    }

    /// `writev` would raise SIGPIPE in a host program that has not ignored it.
    fn send_now(&self, slices: &[IoSlice<'_>]) -> rustix::io::Result<usize> {
        let nothing = &mut SendAncillaryBuffer::default();
        rustix::net::sendmsg(&*self.socket, slices, nothing, SendFlags::NOSIGNAL)
    }

    async fn flush_for_ever(
        &self,
        activity: &Activity,
        backlog_shrank: &Notify,
    ) -> io::Result<Infallible> {
        loop {
            self.backlog_grew.notified().await;
            while !self.backlog.borrow().is_empty() {
                let flush = || {
                    let mut backlog = self.backlog.borrow_mut();
                    let (front, back) = backlog.as_slices();
                    let written = self.send_now(&[IoSlice::new(front), IoSlice::new(back)])?;
                    backlog.drain(..written);
                    Ok(())
                };
                self.socket.async_io(Interest::WRITABLE, flush).await?;
                if self.backlog.borrow().len() < CONGESTED_BYTES {
                    backlog_shrank.notify_one();
                }
            }
            // A burst of large messages would otherwise keep its memory permanently.
            self.backlog.borrow_mut().shrink_to(KEPT_BACKLOG_BYTES);
            activity.note();
        }
    }
}

fn write_failed(error: io::Error) -> TransportError {
    TransportError::system("write to the peer")(error)
}
