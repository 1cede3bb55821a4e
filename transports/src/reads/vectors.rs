//! A list of runs for a vectored system call, which may move only some of them.

use crate::memory::Strided;

/// Linux takes no more in one call.
const MOST_A_CALL: usize = 1024;

/// The runs that are still to move. They are only numbers, until a system call is given them.
pub(super) struct Vectors {
    runs: Vec<libc::iovec>,
    done: usize,
}

impl Vectors {
    pub(super) fn new(runs: impl IntoIterator<Item = (*mut u8, usize)>) -> Self {
        let vector = |(at, iov_len): (*mut u8, _)| libc::iovec { iov_base: at.cast(), iov_len };
        Self { runs: runs.into_iter().map(vector).collect(), done: 0 }
    }

    /// The runs of boxes whose offsets are addresses in another process.
    pub(super) fn remote(boxes: &[Strided<1>]) -> Self {
        let mut runs = Vec::new();
        for strided in boxes {
            strided
                .for_each_run(|[at], len| runs.push((std::ptr::without_provenance_mut(at), len)));
        }
        Self::new(runs)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.done == self.runs.len()
    }

    /// As many as one call takes.
    pub(super) fn next(&mut self) -> &mut [libc::iovec] {
        let end = self.runs.len().min(self.done + MOST_A_CALL);
        &mut self.runs[self.done..end]
    }

    pub(super) fn advance(&mut self, mut bytes: usize) {
        while let Some(run) = self.runs.get_mut(self.done) {
            if bytes < run.iov_len {
                (run.iov_base, run.iov_len) =
                    (run.iov_base.wrapping_byte_add(bytes), run.iov_len - bytes);
                return;
            }
            (bytes, self.done) = (bytes - run.iov_len, self.done + 1);
        }
    }

    pub(super) fn bytes_left(&self) -> usize {
        self.runs[self.done..].iter().map(|run| run.iov_len).sum()
    }
}
