//! Maps a peer's pool into this process, with system calls that fail cleanly if it has gone.

use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, thread};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::Export;
use super::packed_key::{FILE_PREFIX, Segment};
use crate::TransportError;
use crate::memory::{Region, RegionPermit, Span};

/// Pages are faulted in steps, since each call holds the address space's lock.
const PREFAULT_STEP: usize = 4 << 20;
const TOO_LARGE: TransportError =
    TransportError::Malformed("a pool that is larger than its memory");

enum Attachment {
    SystemV(Span),
    File(Span),
}

impl Export {
    /// Whether the peer's UCX allocated it in shared memory.
    pub fn is_shared_memory(&self) -> bool {
        self.segment().is_some()
    }

    /// Maps the spans, which the process `pid` of this PID namespace must have allocated in shared
    /// memory. That may wait for the process, so call it off the engine's thread.
    pub fn map(exports: &[Self], pid: i32, _: RegionPermit) -> Result<Region, TransportError> {
        let attachments = exports.iter().map(|it| it.attach(pid)).collect::<Result<Vec<_>, _>>()?;
        let span = |&(Attachment::SystemV(span) | Attachment::File(span)): &_| span;
        let (spans, alive): (Vec<_>, _) = (attachments.iter().map(span).collect(), Arc::new(()));
        prefault(spans.clone(), &alive);
        // SAFETY: the spans are mapped until `attachments` drop, even if the peer dies (M1). The
        // peer leases the slots that it asks for (M3).
        Ok(unsafe { Region::new(spans, (alive, attachments)) })
    }

    fn attach(&self, pid: i32) -> Result<Attachment, TransportError> {
        let len = self.len as usize;
        match self.segment() {
            Some((Segment::SystemV(id), _)) => attach_segment(id, pid, len),
            Some((Segment::Descriptor { pid: owner, number }, _)) if owner == pid => {
                map_file(Path::new(&format!("/proc/{pid}/fd/{number}")), len)
            }
            Some((Segment::File(path), _)) => map_file(&path, len),
            _ => Err(TransportError::OutOfReach),
        }
    }
}

fn failed(error: impl ToString) -> TransportError {
    TransportError::system("map the peer's pool")(error)
}

fn attach_segment(id: i32, pid: i32, len: usize) -> Result<Attachment, TransportError> {
    // SAFETY: with no address given, the kernel picks pages that nothing else uses.
    let start = unsafe { libc::shmat(id, ptr::null(), 0) };
    let start = NonNull::new(start.cast::<u8>()).filter(|start| start.addr().get() != usize::MAX);
    let start = start.ok_or_else(|| failed(io::Error::last_os_error()))?;
    // While it is attached, the id cannot come to name another segment.
    let attachment = Attachment::SystemV(Span { start, len });
    let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
    // SAFETY: the call only writes the struct, for which zeros are valid too.
    let status = unsafe {
        libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr());
        status.assume_init()
    };
    // In another IPC namespace, the same id names an unrelated segment.
    if status.shm_cpid != pid {
        return Err(failed("it is in another IPC namespace"));
    }
    // The kernel, not the peer, says how large the memory is (S6).
    if status.shm_segsz < len { Err(TOO_LARGE) } else { Ok(attachment) }
}

fn map_file(path: &Path, len: usize) -> Result<Attachment, TransportError> {
    // The peer may have reused the descriptor for anything, so the file is not opened until it is
    // known to be UCX's.
    let found = File::options().read(true).custom_flags(libc::O_PATH).open(path).map_err(failed)?;
    let (link, status) = (format!("/proc/self/fd/{}", found.as_raw_fd()), found.metadata());
    let (name, status) = (fs::read_link(&link).map_err(failed)?, status.map_err(failed)?);
    let name = name.file_name().unwrap_or_default().as_encoded_bytes();
    if !status.is_file() || !name.starts_with(FILE_PREFIX.as_bytes()) {
        return Err(failed("it has been freed"));
    }
    if status.len() < len as u64 {
        return Err(TOO_LARGE);
    }
    let file = File::options().read(true).write(true).open(link).map_err(failed)?;
    let (access, whole) = (ProtFlags::READ | ProtFlags::WRITE, status.len() as usize);
    // SAFETY: with no address given, the kernel picks pages that nothing else uses.
    let start = unsafe { mm::mmap(ptr::null_mut(), whole, access, MapFlags::SHARED, file, 0) };
    let start = NonNull::new(start.map_err(failed)?.cast()).ok_or(TransportError::OutOfBounds)?;
    Ok(Attachment::File(Span { start, len: whole }))
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: this is the whole of our own mapping, and its region is being dropped (M1). The
        // calls go through libc, where UCX's registration cache sees them.
        unsafe {
            match *self {
                Self::SystemV(span) => libc::shmdt(span.start.as_ptr().cast()),
                Self::File(span) => libc::munmap(span.start.as_ptr().cast(), span.len),
            };
        }
    }
}

/// Fills the page tables ahead of use. A fault for each page would make the first transfers several
/// times slower.
fn prefault(spans: Vec<Span>, alive: &Arc<()>) {
    let (alive, bytes) = (Arc::downgrade(alive), spans.iter().map(|span| span.len).sum::<usize>());
    let prefault = move || {
        let steps = |&span: &Span| (0..span.len).step_by(PREFAULT_STEP).map(move |at| (span, at));
        let mut steps = spans.iter().flat_map(steps);
        steps.all(|(span, at)| alive.strong_count() > 0 && span.prefault(at, PREFAULT_STEP));
    };
    if bytes <= PREFAULT_STEP {
        return prefault();
    }
    // Without the thread, pages fault in as they are written.
    let _ = thread::Builder::new().name("kvferry-fault".into()).spawn(prefault);
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::ucx::Context;

    #[test]
    fn a_pool_maps_only_while_its_owner_has_it_and_is_the_process_named() {
        // SAFETY: nothing reads or writes the regions (M3).
        let (permit, pid) = (unsafe { RegionPermit::new() }, std::process::id() as i32);
        let context = Context::new(Ipv4Addr::LOCALHOST.into(), Default::default()).unwrap();
        let pool = context.allocate(1 << 16, permit).unwrap();
        let exports = pool.exports();
        assert_eq!(Export::map(&exports, pid, permit).unwrap().spans()[0].len, 1 << 16);
        assert!(Export::map(&exports, 1, permit).is_err());
        drop(pool);
        assert!(Export::map(&exports, pid, permit).is_err());
    }
}
