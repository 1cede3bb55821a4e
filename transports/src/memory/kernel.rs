//! The innermost copy loops.

use std::ptr;

use super::Stores;

/// One end of a row of runs.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub(super) at: *mut u8,
    pub(super) stride: usize,
}

/// Shorter runs would stream partly filled cache lines, which is slower than not streaming.
#[cfg(target_arch = "x86_64")]
const MIN_STREAMED_RUN: usize = 128;

/// Copies `count` runs of `run` bytes.
///
/// # Safety
/// Every run must be valid to read at `from` and to write at `to`, and the two must not overlap.
#[inline]
pub(super) unsafe fn copy_row(from: Cursor, to: Cursor, run: usize, count: usize, stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if stores == Stores::Streaming && run >= MIN_STREAMED_RUN && is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2, and the caller vouches for the runs.
        return unsafe { x86::stream_row(from, to, run, count) };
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

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm256_loadu_si256, _mm256_stream_si256};
    use std::ptr;

    use super::Cursor;

    const LINE: usize = 64;
    const PREFETCH_BYTES: usize = 2048;

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn stream_row(from: Cursor, to: Cursor, run: usize, count: usize) {
        // Hardware prefetchers lose track between short runs, so fetch a later run's same line.
        let ahead = if run < PREFETCH_BYTES && count > 1 {
            from.stride.wrapping_mul(PREFETCH_BYTES / run)
        } else {
            PREFETCH_BYTES / 2
        };
        for index in 0..count {
            // SAFETY: `copy_row`'s caller vouches for the run; `head`, the whole lines and the
            // tail cover exactly it, and streamed addresses are line-aligned. A prefetch cannot
            // fault, wherever it points.
            unsafe {
                let (from, to) = (from.at.add(index * from.stride), to.at.add(index * to.stride));
                let head = (to.addr().wrapping_neg() % LINE).min(run);
                if head > 0 {
                    ptr::copy_nonoverlapping(from, to, head);
                }
                let mut done = head;
                while done + LINE <= run {
                    _mm_prefetch::<_MM_HINT_T0>(from.add(done).wrapping_add(ahead).cast());
                    let low = _mm256_loadu_si256(from.add(done).cast());
                    let high = _mm256_loadu_si256(from.add(done + LINE / 2).cast());
                    _mm256_stream_si256(to.add(done).cast(), low);
                    _mm256_stream_si256(to.add(done + LINE / 2).cast(), high);
                    done += LINE;
                }
                if done < run {
                    ptr::copy_nonoverlapping(from.add(done), to.add(done), run - done);
                }
            }
        }
    }
}
