//! Copy loops for x86-64, and the choice among them.

use std::arch::asm;
use std::arch::x86_64::{
    __cpuid, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, _mm256_loadu_si256, _mm256_store_si256,
    _mm256_stream_si256,
};
use std::ptr;
use std::sync::LazyLock;

use super::{Cursor, Stores};

const LINE: usize = 64;
const PREFETCH_BYTES: usize = 2048;
/// Shorter runs would stream partly filled cache lines, which is slower than not streaming.
const MIN_RUN: usize = 128;
/// The hardware fetches ahead in each page apart, so reading several in turn keeps more on its way.
const PAGE: usize = 4096;
const PAGES: usize = 4;

type Kernel = unsafe fn(Cursor, Cursor, usize, usize);

/// Skylake, Cascade Lake and Cooper Lake servers. One of their cores streams about 4.4 GB/s, but
/// writes 5.8 through the cache if it fetches the lines ahead, which their `memcpy` does not do.
static STREAMS_SLOWLY: LazyLock<bool> = LazyLock::new(|| {
    const FAMILY_AND_MODEL: u32 = 0x0fff_0ff0;
    __cpuid(0).ebx.to_le_bytes() == *b"Genu" && __cpuid(1).eax & FAMILY_AND_MODEL == 0x0005_0650
});

/// `None` where `memcpy` does as well.
#[inline]
pub(super) fn kernel_for(run: usize, count: usize, stores: Stores) -> Option<Kernel> {
    if run < MIN_RUN || !is_x86_feature_detected!("avx2") {
        return None;
    }
    match stores {
        _ if *STREAMS_SLOWLY => Some(copy_row::<false>),
        Stores::Streaming => Some(copy_row::<true>),
        Stores::Cached => (run < PREFETCH_BYTES && count > 1).then_some(copy_row::<false>),
    }
}

/// # Safety
/// As for [`copy_row`](super::copy_row), on a CPU with AVX2.
#[target_feature(enable = "avx2")]
unsafe fn copy_row<const STREAM: bool>(from: Cursor, to: Cursor, run: usize, count: usize) {
    // Hardware prefetchers lose track between short runs, so fetch a later run's same line.
    let [source_ahead, target_ahead] =
        [from, to].map(|end| match run < PREFETCH_BYTES && count > 1 {
            true => end.stride.wrapping_mul(PREFETCH_BYTES / run),
            false if STREAM => PREFETCH_BYTES / 2,
            false => PREFETCH_BYTES,
        });
    // Fetching past the end would take lines that another core is using.
    let last_target = to.at.addr() + (count - 1) * to.stride + run;
    for index in 0..count {
        // SAFETY: the caller vouches for the run; `head`, the whole lines and the tail cover
        // exactly it, and the lines are aligned at the target. A prefetch cannot fault, wherever
        // it points, and every CPU with AVX2 runs `prefetchw`, if only as a no-op.
        unsafe {
            let (from, to) = (from.at.add(index * from.stride), to.at.add(index * to.stride));
            let head = (to.addr().wrapping_neg() % LINE).min(run);
            if head > 0 {
                ptr::copy_nonoverlapping(from, to, head);
            }
            let mut done = head;
            while STREAM && done + PAGES * PAGE <= run {
                stream_pages(from.add(done), to.add(done));
                done += PAGES * PAGE;
            }
            while done + LINE <= run {
                let (from, to) = (from.add(done), to.add(done));
                let halves = [from, from.add(LINE / 2)].map(|half| _mm256_loadu_si256(half.cast()));
                if STREAM {
                    _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(source_ahead).cast());
                    _mm256_stream_si256(to.cast(), halves[0]);
                    _mm256_stream_si256(to.add(LINE / 2).cast(), halves[1]);
                } else {
                    let later = to.addr().wrapping_add(target_ahead);
                    if later < last_target {
                        _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(source_ahead).cast());
                        asm!("prefetchw [{}]", in(reg) later, options(nostack, preserves_flags, readonly));
                    }
                    _mm256_store_si256(to.cast(), halves[0]);
                    _mm256_store_si256(to.add(LINE / 2).cast(), halves[1]);
                }
                done += LINE;
            }
            if done < run {
                ptr::copy_nonoverlapping(from.add(done), to.add(done), run - done);
            }
        }
    }
}

/// # Safety
/// [`PAGES`] pages must be valid to read at `from` and to write at `to`, which starts a line.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn stream_pages(from: *const u8, to: *mut u8) {
    for line in (0..PAGE).step_by(LINE) {
        for page in 0..PAGES {
            // SAFETY: the caller vouches for the pages, and this line lies in one of them.
            unsafe {
                let (from, to) = (from.add(page * PAGE + line), to.add(page * PAGE + line));
                let halves = [from, from.add(LINE / 2)].map(|half| _mm256_loadu_si256(half.cast()));
                _mm256_stream_si256(to.cast(), halves[0]);
                _mm256_stream_si256(to.add(LINE / 2).cast(), halves[1]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The other tests reach only the kernel that this machine's CPU chooses.
    #[test]
    fn both_kernels_copy_exactly_their_runs_at_any_alignment() {
        assert!(is_x86_feature_detected!("avx2"), "these tests need a CPU with AVX2");
        let mut source: Vec<_> = (0..100_000).map(|at| (at % 251) as u8).collect();
        for kernel in [copy_row::<true> as Kernel, copy_row::<false>] {
            for (run, offset) in [128, 129, 191, 700, 5000, 16_384, 33_000]
                .into_iter()
                .flat_map(|run| (0..65).map(move |at| (run, at)))
            {
                let (mut target, mut expected) = (vec![255; 100_000], vec![255; 100_000]);
                for index in 0..3 {
                    expected[offset + index * (run + 7)..][..run]
                        .copy_from_slice(&source[index * (run + 1)..][..run]);
                }
                let from = Cursor { at: source.as_mut_ptr(), stride: run + 1 };
                let to = Cursor { at: target[offset..].as_mut_ptr(), stride: run + 7 };
                // SAFETY: the CPU has AVX2, and three such runs fit in both vectors.
                unsafe { kernel(from, to, run, 3) };
                super::super::store_fence();
                assert!(target == expected, "runs of {run} at {offset}");
            }
        }
    }
}
