//! The innermost copy loops.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::ptr;

/// How a copy writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache, for bytes that fit there.
    Cached,
    /// Past the cache, which saves reading each line before overwriting it, on CPUs where that is
    /// faster.
    Streaming,
}

impl Stores {
    /// The faster choice for a transfer of `bytes` in all.
    pub fn for_transfer(bytes: u64) -> Self {
        if bytes >= 1 << 20 { Self::Streaming } else { Self::Cached }
    }
}

/// One end of a row of runs.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub(super) at: *mut u8,
    pub(super) stride: usize,
}

/// Copies `count` runs of `run` bytes.
///
/// # Safety
/// Every run must be valid to read at `from` and to write at `to`, and the two must not overlap.
#[inline]
pub(super) unsafe fn copy_row(from: Cursor, to: Cursor, run: usize, count: usize, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if let Some(copy_row) = x86::kernel_for(run, count, stores) {
        // SAFETY: the CPU has what the kernel needs, and the caller vouches for the runs.
        return unsafe { copy_row(from, to, run, count) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = stores;
    // SAFETY: the caller vouches for the runs. A constant length turns the copy into one move,
    // which layouts that interleave single elements need.
    unsafe {
        match run {
            1 => plain_row(from, to, 1, count),
            2 => plain_row(from, to, 2, count),
            4 => plain_row(from, to, 4, count),
            16 => plain_row(from, to, 16, count),
            _ => plain_row(from, to, run, count),
        }
    }
}

/// Starts to load all of a value into the cache. Its lines then arrive together, not one by one.
#[inline]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of::<T>()).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and a prefetch changes nothing that a program can see.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(ptr::from_ref(value).cast::<i8>().wrapping_add(offset))
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Makes this thread's earlier stores, streamed ones too, visible before its later ones (S2).
pub(super) fn store_fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
    std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
}

#[inline(always)]
unsafe fn plain_row(from: Cursor, to: Cursor, run: usize, count: usize) {
    for index in 0..count {
        // SAFETY: `copy_row`'s caller vouches for each of the `count` runs.
        unsafe {
            let (from, to) = (from.at.add(index * from.stride), to.at.add(index * to.stride));
            ptr::copy_nonoverlapping(from, to, run);
        }
    }
}
