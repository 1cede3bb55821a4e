//! What this machine and this process's limits allow, and what to say when that is too little.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::{fmt, fs};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};

/// UCX takes about 5 MiB at each end of a link within a host, so 8 ranks that each deal with 8
/// others need most of this.
const ENOUGH_SHARED_MEMORY: u64 = 1 << 30;
/// A link within a host takes about a dozen, so this many serve 64 such peers.
const ENOUGH_DESCRIPTORS: u64 = 1024;

pub(crate) const RAISE_LOCKED_MEMORY: &str =
    "raise that with `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container";
/// The remedy for too few descriptors.
pub const RAISE_DESCRIPTORS: &str =
    "raise the limit with `ulimit -n 65536`, or `--ulimit nofile=65536` for a container";
const ENLARGE_SHARED_MEMORY: &str = "enlarge it with `mount -o remount,size=16g /dev/shm`, or \
                                     `--shm-size=16g` for a container";

/// A resource that is too small or exhausted. The message includes the remedy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    /// The size of `/dev/shm`.
    #[error("/dev/shm holds only {0}, too little for UCX; {ENLARGE_SHARED_MEMORY}")]
    SmallSharedMemory(Size),
    /// What others have left of `/dev/shm`.
    #[error("/dev/shm has only {0} free, too little for UCX; {ENLARGE_SHARED_MEMORY}")]
    FullSharedMemory(Size),
    /// The limit on open files.
    #[error("this process may open only {0} descriptors; {RAISE_DESCRIPTORS}")]
    Descriptors(u64),
    /// The limit on locked memory.
    #[error("RDMA locks every pool, and this process may lock only {0}; {RAISE_LOCKED_MEMORY}")]
    LockedMemory(Size),
    /// The ports that UCX may listen on.
    #[error("no port of {0}={1}-{2} is free; widen it, since each peer takes one")]
    Ports(&'static str, u16, u16),
}

/// A number of bytes, shown in its largest whole binary unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A figure under 10 would lose too much to rounding, so it takes the unit below.
        let fits = |shift: u32| self.0 >> shift >= 10 || self.0.trailing_zeros() >= shift;
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
        let mut units = units.filter(|&(shift, _)| self.0 > 0 && fits(shift));
        let (shift, unit) = units.next().unwrap_or((0, "bytes"));
        write!(f, "{} {unit}", self.0 >> shift)
    }
}

/// The file system behind POSIX shared memory.
#[derive(Debug, Clone, Copy)]
pub struct SharedMemory {
    /// The total size.
    pub size: Size,
    /// The free space.
    pub free: Size,
}

impl SharedMemory {
    /// `None` if `/dev/shm` has no size limit. If it is missing, its size is zero.
    pub fn measure() -> Option<Self> {
        let Ok(found) = rustix::fs::statvfs("/dev/shm") else {
            return Some(Self { size: Size(0), free: Size(0) });
        };
        let [size, free] =
            [found.f_blocks, found.f_bavail].map(|blocks| blocks.saturating_mul(found.f_frsize));
        (size > 0).then_some(Self { size: Size(size), free: Size(free) })
    }

    /// Whether a host full of ranks would run out. Half of the needed space may already be in use,
    /// for example by those ranks.
    pub fn shortage() -> Option<Shortage> {
        let is_small = Self::measure()?.size.0 < ENOUGH_SHARED_MEMORY;
        Self::too_little_for(if is_small { u64::MAX } else { ENOUGH_SHARED_MEMORY / 2 })
    }

    pub(crate) fn too_little_for(bytes: u64) -> Option<Shortage> {
        let Self { size, free } = Self::measure()?;
        (free.0 < bytes).then_some(match size.0 < ENOUGH_SHARED_MEMORY {
            true => Shortage::SmallSharedMemory(size),
            false => Shortage::FullSharedMemory(free),
        })
    }
}

/// The bytes that the kernel can still give, within the limits of the process's control groups.
pub fn available_memory() -> Option<u64> {
    let available = number("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10);
    available.into_iter().chain(crate::cgroup::memory_left("/".as_ref())).min()
}

/// Whether System V segments can be made, and may hold all of this machine's memory.
pub(crate) fn has_ample_system_v_memory() -> bool {
    let total = number("/proc/meminfo", "MemTotal:").map_or(u64::MAX, |kib| kib << 10);
    let page = rustix::param::page_size() as u64;
    let is_ample = |name, unit| {
        let limit = number(&format!("/proc/sys/kernel/{name}"), "");
        limit.is_some_and(|limit| limit.saturating_mul(unit) >= total)
    };
    // SAFETY: the calls touch no memory of this process. A sandbox may refuse them.
    let is_allowed = || unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, 1, 0o600);
        id >= 0 && libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) == 0
    };
    is_ample("shmmax", 1) && is_ample("shmall", page) && is_allowed()
}

/// In bytes, or `None` for no limit.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// `None` for no limit.
pub fn descriptor_limit() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

/// Whether a rank with many peers would run out of descriptors.
pub fn descriptor_shortage() -> Option<Shortage> {
    descriptor_limit().filter(|&limit| limit < ENOUGH_DESCRIPTORS).map(Shortage::Descriptors)
}

/// Whether this process has fewer than `wanted` descriptors left now.
pub(crate) fn too_few_descriptors_for(wanted: u64) -> Option<Shortage> {
    let limit = descriptor_limit()?;
    // Since Linux 6.2 the folder's size is the count, which saves a listing of thousands.
    let counted = fs::metadata("/proc/self/fd").ok().map(|folder| folder.len());
    let open = match counted.filter(|&open| open > 0).ok_or_else(|| fs::read_dir("/proc/self/fd")) {
        Ok(open) => open,
        Err(Ok(entries)) => entries.count() as u64,
        Err(Err(error)) if error.raw_os_error() == Some(libc::EMFILE) => limit,
        Err(Err(_)) => return None,
    };
    (open + wanted > limit).then_some(Shortage::Descriptors(limit))
}

/// Whether every TCP port from `first` to `last` is taken, on some interface or other.
pub(crate) fn no_free_port(setting: &'static str, first: u16, last: u16) -> Option<Shortage> {
    // As in UCX, the address is not reused, so a port that has just been closed may count as taken.
    let bind = |port| {
        let socket =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::bind(socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port))
    };
    let is_taken = |port| bind(port) == Err(Errno::ADDRINUSE);
    (first <= last && (first..=last).all(is_taken)).then_some(Shortage::Ports(setting, first, last))
}

fn number(path: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::Size;

    #[test]
    fn sizes_keep_two_digits_unless_they_are_exact() {
        let sizes = [0, 1000, 4096, 64 << 20, 1 << 30, (2 << 30) - 1, (24 << 30) + 1];
        assert_eq!(
            sizes.map(|bytes| Size(bytes).to_string()),
            ["0 bytes", "1000 bytes", "4 KiB", "64 MiB", "1 GiB", "2047 MiB", "24 GiB"]
        );
    }
}
