//! A socket that is read and written alike with TLS and without.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::{fmt, net};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::backend::{Identity, Session};
use super::error::TlsError;
use crate::activity::would_block;
use crate::background::{self, Work};
use crate::syscalls::{receive, send};

/// A socket, with or without TLS. One thread may read it while another writes.
pub struct MaybeTls<S = TcpStream> {
    socket: S,
    session: Option<Box<Mutex<Session>>>,
}

impl<S: AsFd> MaybeTls<S> {
    /// Without TLS.
    pub fn plain(socket: S) -> Self {
        Self { socket, session: None }
    }

    /// Turns TLS on. Its handshake comes next.
    pub fn start_tls(&mut self, identity: &Identity, dialed: bool) -> Result<(), TlsError> {
        self.session = Some(Box::new(Session::new(identity, dialed)?.into()));
        Ok(())
    }

    /// Goes as far with the handshake as it can, and returns what to wait for, if anything. The
    /// listener must be the first to send after it.
    pub fn try_handshake(&self) -> Result<Option<Interest>, TlsError> {
        self.session().map_or(Ok(None), |mut session| session.handshake(self.as_fd()))
    }

    /// The socket below any TLS.
    pub fn get_ref(&self) -> &S {
        &self.socket
    }

    /// Whether it has TLS.
    pub fn is_tls(&self) -> bool {
        self.session.is_some()
    }

    /// Reads without waiting. With TLS there may be data even if the socket is not readable.
    pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        match self.session() {
            Some(mut session) => session.read(self.as_fd(), into),
            None => receive(self.as_fd(), into),
        }
    }

    /// Writes without waiting, and counts only bytes that the socket has taken.
    ///
    /// After `WouldBlock`, the next call must offer at least as many bytes. TLS may have encrypted
    /// some of the earlier ones, and then sends and counts those in place of the new.
    pub fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.session() {
            Some(mut session) => session.write(self.as_fd(), slices),
            None => send(self.as_fd(), slices),
        }
    }

    fn session(&self) -> Option<MutexGuard<'_, Session>> {
        Some(self.session.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl MaybeTls {
    /// Carries out the handshake. Its signatures take milliseconds, so they are made off the loop.
    /// A listener sends `refusal` to a peer that has no TLS.
    pub async fn handshake(mut self, refusal: &[u8]) -> Result<Self, TlsError> {
        loop {
            for interest in [Interest::READABLE, Interest::WRITABLE] {
                let _ = self.socket.try_io(interest, would_block);
            }
            let step = background::run(Work::Tls, move || (self.try_handshake(), self));
            let wanted;
            (wanted, self) = step.await.ok_or_else(|| io::Error::other("TLS panicked"))?;
            match wanted {
                Ok(None) => return Ok(self),
                Ok(Some(interest)) => drop(self.socket.ready(interest).await?),
                Err(TlsError::NotTls) => {
                    let _ = send(self.as_fd(), &[IoSlice::new(refusal)]);
                    return Err(TlsError::NotTls);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Takes it out of the runtime, for other threads.
    pub fn into_std(self) -> io::Result<MaybeTls<net::TcpStream>> {
        Ok(MaybeTls { socket: self.socket.into_std()?, session: self.session })
    }

    /// Readiness is only a reason to try again, since TLS holds bytes of its own.
    fn poll_io(
        &self,
        context: &mut Context<'_>,
        interest: Interest,
        mut attempt: impl FnMut() -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            let readiness = match interest {
                Interest::READABLE => self.socket.poll_read_ready(context)?,
                _ => self.socket.poll_write_ready(context)?,
            };
            let is_ready = readiness.is_ready();
            match if is_ready { self.socket.try_io(interest, &mut attempt) } else { attempt() } {
                Err(error) if error.kind() == ErrorKind::WouldBlock && is_ready => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Poll::Pending,
                result => return Poll::Ready(result),
            }
        }
    }
}

impl<S: AsFd> AsFd for MaybeTls<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<S: fmt::Debug> fmt::Debug for MaybeTls<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}

impl AsyncRead for &MaybeTls {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_io(context, Interest::READABLE, || self.try_read(into.initialize_unfilled()))
            .map_ok(|read| into.advance(read))
    }
}

impl AsyncWrite for &MaybeTls {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_io(context, Interest::WRITABLE, || self.try_write(&[IoSlice::new(bytes)]))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write)?))
    }
}
