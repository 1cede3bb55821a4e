//! One operation on a store, and the order in which its blocks become tasks for workers.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use tokio::sync::oneshot;

use super::hold::{Block, Hold, Part};
use super::index::{Index, Tag};
use super::planner::{Done, PlanError, Planner, Task};
use crate::Cause;
use crate::formatter::BlockTable;
use crate::ledger::StoreStats;
use crate::pool::PoolCore;

/// The slots of a pool that the caller has leased for the job (M3).
#[derive(Debug)]
pub(crate) struct Leased {
    pub(crate) pool: Arc<PoolCore>,
    pub(crate) table: Arc<BlockTable>,
}

impl Leased {
    pub(super) fn is_on_device(&self) -> bool {
        self.pool.region.device().is_some()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    IntoStore,
    IntoPool,
}

impl Direction {
    /// Puts the pool's end and the store's in the order of the copy.
    pub(super) fn order<T>(self, [pool, store]: [T; 2]) -> [T; 2] {
        if self == Self::IntoPool { [store, pool] } else { [pool, store] }
    }
}

#[derive(Debug)]
pub(crate) enum Operation {
    Deposit(Leased),
    Deliver(Leased),
    /// Brings blocks into memory, and finds host slots for those that a peer will send.
    Fetch {
        from_peers: bool,
        /// Whether other fetches should wait for what this one brings.
        is_shared: bool,
    },
    /// Brings blocks into host memory, from which a session sends them.
    Serve,
}

impl Operation {
    /// The caller's slots, if it copies to or from any.
    pub(super) fn pool_copy(&self) -> Option<(&Leased, Direction)> {
        match self {
            Self::Deposit(leased) => Some((leased, Direction::IntoStore)),
            Self::Deliver(leased) => Some((leased, Direction::IntoPool)),
            Self::Fetch { .. } | Self::Serve => None,
        }
    }
}

/// How a job ended. By then it touches no pool.
#[derive(Debug)]
pub(crate) struct Report {
    /// One for each key of the prefix that is done.
    pub(crate) done: Vec<Done>,
    /// With every key done, it is the checkpoint's.
    pub(crate) cause: Option<Cause>,
    pub(crate) stats: StoreStats,
    pub(crate) during: Range<Instant>,
    /// The hold of a job that fetches or serves, unless the job was cancelled.
    pub(crate) hold: Option<Hold>,
}

/// The copy of the windows and state between a pool and the checkpoint's buffer. It comes before
/// the pieces of a deposit, and after those of a delivery.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum StateCopy {
    Due,
    Running,
    /// It is done, or the job has none.
    Over,
}

/// The free buffers for checkpoints. Peers have their own, so that one that stalls holds up no pool.
#[derive(Debug)]
pub(super) struct Buffers {
    pub(super) for_pools: Vec<u32>,
    pub(super) for_peers: Vec<u32>,
}

#[derive(Debug)]
pub(super) struct Job {
    pub(super) operation: Arc<Operation>,
    /// Keys, and then pieces.
    pub(super) blocks: Vec<Block>,
    pub(super) keys: usize,
    pub(super) hold: Hold,
    /// The first block that has no task yet.
    pub(super) next: usize,
    pub(super) done: Vec<Option<Done>>,
    pub(super) state_copy: StateCopy,
    /// The first block that failed, and why.
    pub(super) failure: Option<(usize, Cause)>,
    pub(super) cancelled: bool,
    /// Whether a fetch waits for the blocks that other fetches are bringing.
    pub(super) is_patient: bool,
    pub(super) batches_out: usize,
    /// Workers that are reading or writing the caller's pool.
    pub(super) in_pool: usize,
    pub(super) stats: StoreStats,
    pub(super) started: Instant,
    pub(super) reply: Option<oneshot::Sender<Report>>,
    /// Tells the job's `Running` that it has reported.
    pub(super) ended: Arc<AtomicBool>,
    /// What an ended session left behind, to be dropped once no worker is in the pool.
    pub(super) kept: Option<Box<dyn Any + Send>>,
}

impl Job {
    pub(super) fn new(
        hold: Hold,
        blocks: Vec<Block>,
        operation: Operation,
        reply: oneshot::Sender<Report>,
    ) -> Self {
        let keys = blocks.partition_point(|block| matches!(block.part, Part::Key(_)));
        let copies_state = keys < blocks.len() && operation.pool_copy().is_some();
        Self {
            operation: Arc::new(operation),
            done: vec![None; blocks.len()],
            blocks,
            keys,
            hold,
            next: 0,
            state_copy: if copies_state { StateCopy::Due } else { StateCopy::Over },
            failure: None,
            cancelled: false,
            is_patient: true,
            batches_out: 0,
            in_pool: 0,
            stats: StoreStats::default(),
            started: Instant::now(),
            reply: Some(reply),
            ended: Arc::default(),
            kept: None,
        }
    }

    pub(super) fn has_more(&self) -> bool {
        self.failure.is_none()
            && (self.next < self.blocks.len() || self.state_copy == StateCopy::Due)
    }

    pub(super) fn fail(&mut self, position: usize, cause: Cause) {
        if self.failure.as_ref().is_none_or(|(first, _)| position < *first) {
            self.failure = Some((position, cause));
        }
    }

    /// The keys that are done, and why the job is not whole, if it is not.
    pub(super) fn result(&self) -> (Vec<Done>, Option<Cause>) {
        let mut done: Vec<_> = self.done.iter().map_while(|&done| done).collect();
        let is_whole = done.len() == self.blocks.len() && self.state_copy == StateCopy::Over;
        done.truncate(self.keys);
        let cause = self.failure.clone().filter(|_| !is_whole).map(|(_, cause)| cause);
        match (cause, &*self.operation) {
            (cause, _) if done.len() < self.keys => (done, cause),
            // Nobody has asked a fetch for the checkpoint.
            (_, Operation::Fetch { .. }) => (done, None),
            (Some(Cause::NotFound), _) => (done, Some(Cause::StateMissing)),
            (cause, _) => (done, cause),
        }
    }

    /// Returns true if the copy of the windows and state is to run now.
    pub(super) fn begin_state_copy(&mut self, index: &Index, buffers: &mut Buffers) -> bool {
        if self.state_copy != StateCopy::Due || !self.has_more() {
            return false;
        }
        let pieces = || self.blocks[self.keys..].iter().map(|piece| index.entry(piece.id));
        let is_ready = match *self.operation {
            Operation::Deposit(_) if self.next < self.keys || pieces().any(|it| it.busy) => false,
            Operation::Deposit(_) if pieces().all(|piece| piece.home_of(1).is_some()) => {
                self.done[self.keys..].fill(Some(Done::Stored));
                (self.next, self.state_copy) = (self.blocks.len(), StateCopy::Over);
                false
            }
            Operation::Deposit(_) => self.take_buffer(buffers),
            _ => self.next == self.blocks.len() && self.batches_out == 0,
        };
        if is_ready {
            self.state_copy = StateCopy::Running;
        }
        is_ready
    }

    /// `None` if there is no more, or if the next block must wait for something.
    pub(super) fn next_task(
        &mut self,
        planner: &mut Planner<'_>,
        buffers: &mut Buffers,
    ) -> Option<Task> {
        let &block = self.blocks.get(self.next).filter(|_| self.has_more())?;
        let entry = planner.index.entry(block.id);
        let (home, is_hidden) = (entry.home_of(block.tokens), entry.hidden);
        let is_fetch = matches!(*self.operation, Operation::Fetch { .. });
        let is_coming = is_fetch && self.is_patient && entry.loading && home.is_none();
        if !is_hidden && (entry.busy || is_coming) {
            return None;
        }
        let tokens = if home.is_some() { entry.tag.tokens } else { block.tokens };
        let mut task = Task::new(self.next, block, Tag { tokens, ..entry.tag.clone() });
        let is_key = self.next < self.keys;
        let may_start = match *self.operation {
            _ if is_key || is_fetch => true,
            Operation::Deposit(_) => self.state_copy == StateCopy::Over,
            _ => self.take_buffer(buffers),
        };
        let planned = match (&*self.operation, home) {
            _ if !may_start => return None,
            (Operation::Deposit(_), _) if is_hidden => {
                let reason = "the store was cleared, or the key removed, during the deposit";
                Err(PlanError::Failed(Cause::Refused(reason.into())))
            }
            (Operation::Deposit(_), Some(_)) => Ok(()),
            (Operation::Deposit(_), None) => planner.deposit(&mut task),
            (&Operation::Fetch { from_peers: true, is_shared }, None) if is_key && !is_hidden => {
                planner.reserve_for_peer(&mut task).inspect(|()| {
                    if is_shared && !planner.index.entry(block.id).loading {
                        planner.index.set_loading(block.id, true);
                        self.hold.held.blocks[self.next].is_loading = true;
                    }
                })
            }
            (_, None) => {
                planner.stats.misses += self.keys.saturating_sub(self.next) as u64;
                Err(PlanError::Failed(Cause::NotFound))
            }
            (operation, Some(home)) => {
                let planned = match operation {
                    Operation::Fetch { .. } => planner.fetch(&mut task, home),
                    Operation::Serve if is_key => planner.serve(&mut task, home),
                    _ => planner.deliver(&mut task, home),
                };
                planned
                    .inspect(|()| planner.stats.tiers[home.tier as usize].hits += u64::from(is_key))
            }
        };
        match planned {
            Ok(()) => self.next += 1,
            Err(PlanError::Busy) => return None,
            Err(PlanError::Failed(cause)) => {
                self.fail(self.next, cause);
                return None;
            }
        }
        if let Ok(Done::InHeldSlot(slot)) = task.result {
            self.hold.held.slots.push(slot);
        }
        if task.exclusive {
            planner.index.begin_move(block.id);
        }
        Some(task)
    }

    fn take_buffer(&mut self, buffers: &mut Buffers) -> bool {
        let is_for_peer = matches!(*self.operation, Operation::Serve);
        let free = if is_for_peer { &mut buffers.for_peers } else { &mut buffers.for_pools };
        let buffer = &mut self.hold.held.buffer;
        *buffer = buffer.or_else(|| free.pop());
        buffer.is_some()
    }
}
