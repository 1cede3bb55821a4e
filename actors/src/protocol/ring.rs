//! Decides who may use each buffer of a ring.
//!
//! A buffer is lent for one chunk. One that a put may still reach is never lent again, so a late put
//! cannot change another chunk (S3). Peers that stall or die would thus use the ring up, and it is then
//! replaced by a new one (S8).

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;

/// A buffer that has been out for this long is not expected back soon.
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// One loan. A holder is a connection.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Buffer {
    /// How many times the ring had been replaced.
    pub(crate) generation: u64,
    pub(crate) index: usize,
    holder: u64,
}

/// `W` is whatever the caller needs to hand a buffer to a chunk that waits.
#[derive(Debug)]
pub(crate) struct RingBuffers<W> {
    generation: u64,
    /// When each buffer was lent, unless it is free.
    lent: Vec<Option<Instant>>,
    /// The loans of each holder that has any, in all generations.
    held: HashMap<u64, usize>,
    waiting: VecDeque<(u64, W)>,
}

impl<W> RingBuffers<W> {
    pub(crate) fn new(buffers: usize) -> Self {
        let (generation, held, waiting) = Default::default();
        Self { generation, lent: vec![None; buffers], held, waiting }
    }

    pub(crate) fn want(&mut self, holder: u64, waiter: W) {
        self.waiting.push_back((holder, waiter));
    }

    /// Lends a buffer to the oldest waiter that may have one.
    pub(crate) fn next_loan(
        &mut self,
        now: Instant,
        is_gone: impl Fn(&W) -> bool,
    ) -> Option<(Buffer, W)> {
        self.waiting.retain(|(_, waiter)| !is_gone(waiter));
        let index = self.lent.iter().position(Option::is_none)?;
        let (holder, waiter) = self.waiting.remove(self.first_in_line()?)?;
        self.lent[index] = Some(now);
        *self.held.entry(holder).or_default() += 1;
        Some((Buffer { generation: self.generation, index, holder }, waiter))
    }

    /// Ends a loan, with proof that nothing can write the buffer any more.
    pub(crate) fn give_back(&mut self, buffer: Buffer) {
        if buffer.generation == self.generation {
            self.lent[buffer.index] = None;
        }
        self.withhold(buffer);
    }

    /// Ends a loan without that proof.
    pub(crate) fn withhold(&mut self, buffer: Buffer) {
        self.held.entry(buffer.holder).and_modify(|count| *count -= 1);
        self.held.retain(|_, count| *count > 0);
    }

    /// If a chunk waits only for lack of a buffer, the time from which half of them count as stuck.
    pub(crate) fn replacement_due(&self) -> Option<Instant> {
        self.first_in_line()?;
        let mut lent: Vec<_> = self.lent.iter().copied().collect::<Option<_>>()?;
        lent.sort_unstable();
        Some(lent[self.half() - 1] + STUCK_AFTER)
    }

    /// Whether every buffer is lent or withheld.
    pub(crate) fn is_used_up(&self) -> bool {
        self.lent.iter().all(Option::is_some)
    }

    /// The ring could not be replaced, so no waiter should wait any longer.
    pub(crate) fn drop_waiters(&mut self) {
        self.waiting.clear();
    }

    /// The ring has new memory. Loans of the old stay valid.
    pub(crate) fn replace(&mut self) {
        self.generation += 1;
        self.lent.fill(None);
    }

    /// No holder gets more than half, so one that stalls holds up no other.
    fn first_in_line(&self) -> Option<usize> {
        let may_borrow = |holder| self.held.get(holder).is_none_or(|&count| count < self.half());
        self.waiting.iter().position(|(holder, _)| may_borrow(holder))
    }

    fn half(&self) -> usize {
        self.lent.len().div_ceil(2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stalled_holders_take_half_each_and_then_the_ring_is_replaced() {
        let (mut ring, start) = (RingBuffers::new(4), Instant::now());
        let lend_all = |ring: &mut RingBuffers<u64>, holders: &[u64], after| {
            holders.iter().for_each(|&holder| ring.want(holder, holder));
            Vec::from_iter(std::iter::from_fn(|| ring.next_loan(start + after, |_| false)))
        };
        let first = lend_all(&mut ring, &[1, 1, 1], Duration::ZERO);
        assert_eq!((first.len(), lend_all(&mut ring, &[2, 2], STUCK_AFTER).len()), (2, 2));
        assert_eq!(ring.replacement_due(), None, "only a holder at its limit waits");
        assert!(lend_all(&mut ring, &[3], STUCK_AFTER).is_empty());
        assert_eq!(ring.replacement_due(), Some(start + STUCK_AFTER));

        ring.replace();
        let [(lent, 3)] = lend_all(&mut ring, &[], STUCK_AFTER)[..] else {
            panic!("3 alone may borrow")
        };
        ring.give_back(first[0].0);
        let [(next, 1)] = lend_all(&mut ring, &[], STUCK_AFTER)[..] else {
            panic!("1 may borrow again")
        };
        assert_eq!(
            [first[0].0.index, lent.index, next.index],
            [0, 0, 1],
            "an old loan frees nothing"
        );
    }
}
