//! Finds out, over a link's socket, that UCX has stopped carrying its frames.
//!
//! A firewall or NAT can drop UCX's connection and leave the socket alone. UCX's TCP then retries
//! for a quarter of an hour. So from wire version 2, a side with unconfirmed frames asks the other
//! how many have arrived. A round needs both engines to run, so a stopped peer is never mistaken
//! for a stalled path.

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Mutex, Notify, mpsc};

use super::inbox::Inbox;
use crate::TransportError;
use crate::tls::MaybeTls;

const ROUND: Duration = Duration::from_secs(1);
/// The path fails after this many rounds without an arrival, which matches the socket's own
/// timeout.
const STALLED_ROUNDS: u32 = 10;

/// The socket carries little-endian words. Any word other than these two is a count of frames, in
/// answer to `ASK`.
pub(super) const ASK: u64 = u64::MAX;
pub(super) const STALLED: u64 = u64::MAX - 1;

/// How many frames a link has sent.
#[derive(Default)]
pub(super) struct SentFrames {
    count: Cell<u64>,
    changed: Notify,
}

impl SentFrames {
    /// Counts a frame, and returns its sequence number.
    pub(super) fn next(&self) -> u64 {
        self.changed.notify_one();
        self.count.replace(self.count.get() + 1)
    }
}

/// What the peer's answers have shown.
#[derive(Default)]
struct Arrivals {
    count: u64,
    stalled_rounds: u32,
}

impl Arrivals {
    /// Takes the answer of a round that began with frames unconfirmed.
    fn record(&mut self, count: u64) -> Result<(), TransportError> {
        self.stalled_rounds = if count > self.count { 0 } else { self.stalled_rounds + 1 };
        self.count = self.count.max(count);
        if self.stalled_rounds < STALLED_ROUNDS { Ok(()) } else { Err(TransportError::Stalled) }
    }
}

/// Runs until the socket or the path fails. It sleeps while every frame is confirmed.
pub(super) async fn monitor_path(
    socket: &MaybeTls,
    sent: &SentFrames,
    inbox: &Inbox,
) -> Result<Infallible, TransportError> {
    let (mut reader, writer) = (socket, socket);
    let (writer, (answer, mut answers)) = (Mutex::new(writer), mpsc::channel(1));
    let write = async |word| writer.lock().await.write_u64_le(word).await.map_err(socket_error);
    let asking = async {
        let mut arrivals = Arrivals::default();
        loop {
            while arrivals.count >= sent.count.get() {
                sent.changed.notified().await;
            }
            tokio::time::sleep(ROUND).await;
            write(ASK).await?;
            let count = answers.recv().await.ok_or(TransportError::Closed)?;
            if let Err(stalled) = arrivals.record(count) {
                // The peer is told, so that both ends name the true cause.
                return write(STALLED).await.and(Err(stalled));
            }
        }
    };
    let answering = async {
        loop {
            match reader.read_u64_le().await.map_err(socket_error)? {
                ASK => write(inbox.frames_received()).await?,
                STALLED => return Err(TransportError::Stalled),
                count => answer
                    .try_send(count)
                    .map_err(|_| TransportError::Malformed("a count that nobody asked for"))?,
            }
            crate::tasks::yield_now().await;
        }
    };
    tokio::select! {
        ended = asking => ended,
        ended = answering => ended,
    }
}

fn socket_error(error: io::Error) -> TransportError {
    match error.kind() {
        ErrorKind::UnexpectedEof => TransportError::Closed,
        _ => TransportError::system("stay connected")(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ten_rounds_in_a_row_without_an_arrival_fail_the_path() {
        let mut arrivals = Arrivals::default();
        for count in 1..=3 {
            assert!((0..STALLED_ROUNDS).all(|_| arrivals.record(count).is_ok()));
        }
        assert!(matches!(arrivals.record(3), Err(TransportError::Stalled)));
    }
}
