//! Copies out of another process on this host, with `process_vm_readv`.
//!
//! That call waits for the other process's address space, which a `fork` or a large `munmap` there
//! holds for long. So each peer has threads of its own, and the engine's loop never makes the call.

use std::io;
use std::sync::Arc;

use super::Gate;
use super::chunk::{Chunk, SHARE_BYTES, Share};
use super::vectors::Vectors;
use super::workers::Workers;
use crate::TransportError;
use crate::memory::{Place, Region, Strided, check_bounds, list_runs, split, total_len};

/// Reads one peer's memory.
pub struct ProcessReader {
    pid: i32,
    workers: Workers,
}

impl ProcessReader {
    /// Whether the kernel lets this process read the other. The call may wait for that process.
    pub fn probe(pid: i32) -> io::Result<()> {
        // The kernel checks the permission before the address, so a bad address means "allowed".
        match read_a_byte(pid, std::ptr::null_mut()) {
            Err(error) if error.raw_os_error() != Some(libc::EFAULT) => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether this kind of read works on a region of ours. It fails on a device's mapped memory.
    pub fn reaches(region: &Region) -> bool {
        let own = std::process::id().cast_signed();
        let mut spans = region.spans().iter();
        region.device().is_none() && spans.all(|span| read_a_byte(own, span.start.as_ptr()).is_ok())
    }

    /// `threads` start with the first read.
    pub fn new(pid: i32, threads: usize) -> Self {
        Self { pid, workers: Workers::new("read", threads) }
    }

    /// Starts to copy `theirs`, which [`locate`] made in the peer, into `ours`.
    pub fn read(
        &self,
        (gate, ours): (&Arc<Gate>, &[Strided<1>]),
        theirs: &[Strided<1>],
        has_checksums: bool,
    ) -> Result<Arc<Chunk>, TransportError> {
        // The kernel checks the addresses, but working them out must not overflow (S6).
        theirs.iter().try_for_each(|strided| strided.check(0, Some(usize::MAX)))?;
        if total_len(theirs) != total_len(ours) {
            return Err(TransportError::OutOfBounds);
        }
        let (pid, (chunk, shares)) = (self.pid, Chunk::new(gate, ours, has_checksums));
        for (share, theirs) in shares.into_iter().zip(split(theirs, SHARE_BYTES)) {
            self.workers.push(move |_| {
                let read =
                    share.chunk.gate.enter(|region| read_share(pid, &share, region, &theirs));
                read.and_then(Result::err).into_iter().for_each(|error| share.fail(error));
            })?;
        }
        Ok(chunk)
    }
}

/// The same boxes, with addresses in this process for their offsets.
pub fn locate(region: &Region, boxes: &[Strided<1>]) -> Result<Vec<Strided<1>>, TransportError> {
    check_bounds(region, boxes)?;
    let located = |strided: &Strided<1>| {
        let [Place { span, offset, strides }] = strided.places;
        let offset = region.spans()[span].start.addr().get() + offset;
        Strided { places: [Place { span: 0, offset, strides }], ..strided.clone() }
    };
    Ok(boxes.iter().map(located).collect())
}

fn read_share(
    pid: i32,
    share: &Share,
    region: &Region,
    theirs: &[Strided<1>],
) -> Result<(), TransportError> {
    let ours = list_runs(region, &share.boxes, usize::MAX)?.unwrap_or_default();
    let (mut ours, mut theirs) = (Vectors::new(ours), Vectors::remote(theirs));
    while !ours.is_empty() {
        // SAFETY: our runs lie in live spans (M1, M2), and the gate keeps them leased (M3).
        let read = unsafe { read_runs(pid, ours.next(), theirs.next()) };
        let read = read.map_err(|error| match error.raw_os_error() {
            Some(libc::ESRCH) => TransportError::Closed,
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
                TransportError::Forbidden(error.to_string())
            }
            _ => TransportError::system("read the source's memory")(error),
        })?;
        ours.advance(read);
        theirs.advance(read);
    }
    share.note_read(region)
}

fn read_a_byte(pid: i32, at: *mut u8) -> io::Result<usize> {
    let mut byte = 0;
    // SAFETY: the one byte that is written is a local variable.
    unsafe {
        read_runs(pid, Vectors::new([(&raw mut byte, 1)]).next(), Vectors::new([(at, 1)]).next())
    }
}

/// # Safety
/// `ours` must be valid for writes.
unsafe fn read_runs(pid: i32, ours: &[libc::iovec], theirs: &[libc::iovec]) -> io::Result<usize> {
    let (to, from) = (ours.as_ptr(), theirs.as_ptr());
    // SAFETY: the caller vouches for our runs, and the kernel checks the peer's.
    match unsafe { libc::process_vm_readv(pid, to, ours.len() as _, from, theirs.len() as _, 0) } {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        read => usize::try_from(read).map_err(|_| io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{AXES, Checksum, RegionPermit, Stores, gather, scatter};

    fn region(len: usize) -> Arc<Region> {
        // SAFETY: each test makes one copy at a time, between different regions (M3).
        Arc::new(Region::private(len, unsafe { RegionPermit::new() }).unwrap())
    }

    fn whole(len: usize) -> [Strided<1>; 1] {
        [Strided::new(len, [1; AXES], [Place::default()])]
    }

    #[tokio::test]
    async fn more_runs_than_one_call_takes_arrive_in_order_with_their_checksum() {
        let (len, own) = (3 << 19, std::process::id().cast_signed());
        let (source, target) = (region(2 * len), region(len));
        let bytes: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
        let place = Place { strides: [0, 0, 0, 192], ..Place::default() };
        let spread = [Strided::new(96, [1, 1, 1, len / 96], [place])];
        scatter(&bytes, &source, &spread, Stores::Cached).unwrap();
        assert!(ProcessReader::probe(own).is_ok() && ProcessReader::reaches(&source));

        let (reader, gate) = (ProcessReader::new(own, 2), Gate::new(Arc::clone(&target)));
        let theirs = locate(&source, &spread).unwrap();
        let chunk = reader.read((&gate, &whole(len)), &theirs, true).unwrap();
        Arc::clone(&chunk).finished().await;
        let mut arrived = Vec::new();
        gather(&target, &whole(len), &mut arrived).unwrap();
        assert!(arrived == bytes);
        assert_eq!(chunk.checksum().map(Checksum::finalize).unwrap(), crc32fast::hash(&bytes));
    }

    #[tokio::test]
    async fn a_bad_address_or_a_closed_gate_fails_the_chunk() {
        let reader = ProcessReader::new(std::process::id().cast_signed(), 1);
        let (source, gate) = (region(64), Gate::new(region(64)));
        let unmapped = reader.read((&gate, &whole(64)), &whole(64), false).unwrap();
        Arc::clone(&unmapped).finished().await;
        assert!(unmapped.checksum().unwrap_err().to_string().contains("Bad address"));

        let theirs = locate(&source, &whole(64)).unwrap();
        assert!(reader.read((&gate, &whole(63)), &theirs, false).is_err());
        gate.close();
        let shut_out = reader.read((&gate, &whole(64)), &theirs, false).unwrap();
        Arc::clone(&shut_out).finished().await;
        assert!(shut_out.checksum().is_err());
    }
}
