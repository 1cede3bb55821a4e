//! Decides which leg sends next. Legs take short turns, and queue again after each.
//!
//! Higher priorities go first. Within a priority most bytes go to the earliest deadline, so that
//! under overload some transfers finish where even shares would finish none. A leg that is much
//! smaller shares the time with that one, and a small share goes to the oldest, so none starves.
//! Each link has its own queue, and one that cannot send holds up no other.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;

/// The orders in which a queue is kept.
const BY_DEADLINE: usize = 0;
const BY_SIZE: usize = 1;
const BY_AGE: usize = 2;
/// What a byte costs in each order. They get 8, 8 and 1 parts of the bytes, if all need them.
const COSTS: [u64; 3] = [1, 1, 8];
/// A leg passes the most urgent one if that has this many times as much left.
const MUCH_SMALLER: u64 = 8;
/// What a turn costs beside its bytes, in the same unit.
pub(crate) const TURN_OVERHEAD: u64 = 4 << 10;

/// The rate of sending is measured over about this many bytes.
const RATE_BYTES: u64 = 64 << 20;
/// Fewer bytes than this say too little of the rate.
const MIN_RATE_BYTES: u64 = 4 << 20;
/// A longer pause than this for each MiB of a turn is a stalled peer, and says nothing of the rate.
const LONGEST_TURN: Duration = Duration::from_millis(20);
/// A leg needs this much more time than the rate predicts, or it counts as late.
const MARGIN: f64 = 1.5;
/// This bit of a deadline sorts a late leg behind those that can still finish.
const LATE: u64 = 1 << 63;

/// A leg that has something to send.
#[derive(Debug)]
pub(crate) struct Turn<T> {
    pub(crate) leg: T,
    pub(crate) priority: i8,
    /// When its request arrived.
    pub(crate) arrived: Instant,
    /// The earlier of the two ends' deadlines.
    pub(crate) deadline: Instant,
    pub(crate) bytes_left: u64,
    /// Bytes on their way, behind which this leg's must wait.
    pub(crate) bytes_ahead: u64,
    /// What one turn is expected to move.
    pub(crate) bytes: u64,
}

/// A turn's place in one order: its priority, that order's key, its arrival and its number.
type Rank = (Reverse<i8>, u64, u64, u64);

struct Queue<L, T> {
    link: L,
    turns: HashMap<u64, (Turn<T>, [Rank; 3])>,
    orders: [BTreeSet<Rank>; 3],
}

pub(crate) struct Scheduler<L, T> {
    queues: Vec<Queue<L, T>>,
    epoch: Instant,
    turns_queued: u64,
    /// What each order has been charged.
    spent: [u64; 3],
    /// The start and bytes of the last turn, if more work was waiting behind it.
    last_turn: Option<(Instant, u64)>,
    /// The time that recent turns took, and their bytes.
    measured: (Duration, u64),
}

impl<L: PartialEq + Clone, T> Scheduler<L, T> {
    pub(crate) fn new(epoch: Instant) -> Self {
        let (queues, turns_queued, spent, last_turn, measured) = Default::default();
        Self { queues, epoch, turns_queued, spent, last_turn, measured }
    }

    /// Whether a leg that starts now would pass no other.
    pub(crate) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub(crate) fn push(&mut self, link: &L, turn: Turn<T>) {
        self.turns_queued += 1;
        let nanos = |at: Instant| (at - self.epoch).as_nanos() as u64;
        let ranks = [nanos(turn.deadline), turn.bytes_left, 0]
            .map(|key| (Reverse(turn.priority), key, nanos(turn.arrived), self.turns_queued));
        let index = self.queues.iter().position(|queue| queue.link == *link).unwrap_or_else(|| {
            let (turns, orders) = Default::default();
            self.queues.push(Queue { link: link.clone(), turns, orders });
            self.queues.len() - 1
        });
        self.queues[index].insert(turn, ranks);
    }

    /// Forgets the turns of every link that `keep` rejects.
    pub(crate) fn retain_links(&mut self, keep: impl Fn(&L) -> bool) {
        self.queues.retain(|queue| keep(&queue.link));
    }

    /// The turn that comes next on a link that `can_send`. Legs that have ended are dropped.
    pub(crate) fn pop(
        &mut self,
        now: Instant,
        can_send: impl Fn(&L) -> bool,
        has_ended: impl Fn(&T) -> bool,
    ) -> Option<Turn<T>> {
        loop {
            let firsts = self.firsts(&can_send)?;
            let [urgent, smallest, _] = firsts.map(|(at, rank)| &self.queues[at].turns[&rank.3].0);
            let passes = smallest.bytes_left.saturating_mul(MUCH_SMALLER) <= urgent.bytes_left;
            let is_late = firsts[BY_DEADLINE].1.1 < LATE && self.is_late(urgent, now);
            if !passes {
                // An order that is not in use saves nothing up.
                self.spent[BY_SIZE] = self.spent[BY_DEADLINE];
            }
            let wanted = [BY_DEADLINE, BY_SIZE, BY_AGE].into_iter();
            let order = wanted.min_by_key(|&order| self.spent[order]).filter(|_| !is_late);
            let (at, rank) = firsts[order.unwrap_or(BY_DEADLINE)];
            let (turn, mut ranks) = self.queues[at].remove(rank.3)?;
            let Some(order) = order else {
                ranks[BY_DEADLINE].1 |= LATE;
                self.queues[at].insert(turn, ranks);
                continue;
            };
            if self.queues[at].turns.is_empty() {
                self.queues.swap_remove(at);
            }
            if !has_ended(&turn.leg) {
                self.charge(order, &turn, now);
                return Some(turn);
            }
        }
    }

    /// The first turn in each order, with the index of its queue.
    fn firsts(&self, can_send: impl Fn(&L) -> bool) -> Option<[(usize, Rank); 3]> {
        let mut firsts = [None::<(usize, Rank)>; 3];
        for (at, queue) in self.queues.iter().enumerate().filter(|(_, it)| can_send(&it.link)) {
            for (first, order) in firsts.iter_mut().zip(&queue.orders) {
                let ours = order.first().map(|&rank| (at, rank));
                *first = first.iter().copied().chain(ours).min_by_key(|&(_, rank)| rank);
            }
        }
        Some([firsts[0]?, firsts[1]?, firsts[2]?])
    }

    /// Under lasting overload, the earliest deadline is always one that is about to pass.
    fn is_late(&self, turn: &Turn<T>, now: Instant) -> bool {
        let (time, bytes) = self.measured;
        let needed =
            time.as_secs_f64() * (turn.bytes_left + turn.bytes_ahead) as f64 / bytes.max(1) as f64;
        bytes >= MIN_RATE_BYTES && (turn.deadline - now).as_secs_f64() < needed * MARGIN
    }

    fn charge(&mut self, order: usize, turn: &Turn<T>, now: Instant) {
        let bytes = turn.bytes + TURN_OVERHEAD;
        self.spent[order] += bytes * COSTS[order];
        let is_busy = !self.is_empty() || turn.bytes < turn.bytes_left;
        let last = std::mem::replace(&mut self.last_turn, is_busy.then_some((now, bytes)));
        if let Some((began, bytes)) = last {
            let ((time, total), longest) =
                (self.measured, LONGEST_TURN * (bytes >> 20).max(1) as u32);
            let (time, total) = (time + longest.min(now - began), total + bytes);
            self.measured = if total > RATE_BYTES { (time / 2, total / 2) } else { (time, total) };
        }
    }
}

impl<L, T> Queue<L, T> {
    fn insert(&mut self, turn: Turn<T>, ranks: [Rank; 3]) {
        self.orders.iter_mut().zip(ranks).for_each(|(order, rank)| _ = order.insert(rank));
        self.turns.insert(ranks[0].3, (turn, ranks));
    }

    fn remove(&mut self, number: u64) -> Option<(Turn<T>, [Rank; 3])> {
        let (turn, ranks) = self.turns.remove(&number)?;
        self.orders.iter_mut().zip(&ranks).for_each(|(order, rank)| _ = order.remove(rank));
        Some((turn, ranks))
    }
}
