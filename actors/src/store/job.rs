//! One operation on a store, and how each of its blocks becomes a task for a worker.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::index::{Entry, Index, Location, Move, NoRoom, Room, Tag};
use super::{Block, Hold};
use crate::formatter::BlockTable;
use crate::ledger::StoreStats;
use crate::pool::PoolCore;
use crate::{Cause, Tier};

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

#[derive(Debug)]
pub(crate) enum Operation {
    Deposit(Leased),
    Deliver(Leased),
    /// Brings blocks into memory, and finds host slots for those that a peer will send.
    Fetch {
        from_peers: bool,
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
    /// One for each block of the prefix that is done.
    pub(crate) done: Vec<Done>,
    pub(crate) cause: Option<Cause>,
    pub(crate) stats: StoreStats,
    pub(crate) during: Range<Instant>,
    /// The hold of a job that fetches or serves, unless the job was cancelled.
    pub(crate) hold: Option<Hold>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Done {
    /// The block needs no more work.
    Stored,
    /// The block is in this slot of the host tier.
    InHost(u32),
    /// The block is in, or is to be fetched into, this slot of the job's hold.
    InHeldSlot(u32),
}

#[derive(Debug)]
pub(super) struct Job {
    pub(super) operation: Arc<Operation>,
    pub(super) blocks: Vec<Block>,
    pub(super) hold: Hold,
    /// The first block that has no task yet.
    pub(super) next: usize,
    pub(super) done: Vec<Option<Done>>,
    /// The first block that failed, and why.
    pub(super) failure: Option<(usize, Cause)>,
    pub(super) cancelled: bool,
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

/// One block's work, in order: make room, promote the block, and copy it to or from the pool.
#[derive(Debug)]
pub(super) struct Task {
    pub(super) position: usize,
    pub(super) key: u32,
    pub(super) tag: Tag,
    /// Whether the task has made its own block busy.
    pub(super) exclusive: bool,
    /// The moves, each with the time that it took once it has succeeded.
    pub(super) demotions: Vec<(Move, Option<Duration>)>,
    pub(super) promotion: Option<(Move, Option<Duration>)>,
    /// The store's end of the copy with the pool, and its time.
    pub(super) pool_copy: Option<(Location, Option<Duration>)>,
    pub(super) result: Result<Done, Cause>,
}

#[derive(Debug)]
pub(super) enum PlanError {
    Busy,
    Failed(Cause),
}

/// What planning a task may use.
pub(super) struct Planner<'a> {
    pub(super) index: &'a mut Index,
    /// Free slots of host memory that belong to no tier.
    pub(super) staging: &'a mut Vec<u32>,
    pub(super) stats: &'a mut StoreStats,
}

impl Task {
    pub(super) fn new(position: usize, key: u32, tag: Tag) -> Self {
        let (exclusive, demotions, promotion, pool_copy) = Default::default();
        let result = Ok(Done::Stored);
        Self { position, key, tag, exclusive, demotions, promotion, pool_copy, result }
    }
}

impl Job {
    pub(super) fn has_more(&self) -> bool {
        self.failure.is_none() && self.next < self.blocks.len()
    }

    pub(super) fn fail(&mut self, position: usize, cause: Cause) {
        if self.failure.as_ref().is_none_or(|(first, _)| position < *first) {
            self.failure = Some((position, cause));
        }
    }

    /// `None` if there is no more, or if the next block must wait for another task.
    pub(super) fn next_task(&mut self, planner: &mut Planner<'_>) -> Option<Task> {
        let &Block { key, digest, tokens } =
            self.blocks.get(self.next).filter(|_| self.has_more())?;
        let entry = Some(planner.index.entry(&digest)).filter(|entry| !entry.busy)?;
        let mut task = Task::new(self.next, key, Tag { digest, tokens, stamp: entry.stamp });
        let planned = match (&*self.operation, entry.home_of(tokens)) {
            (Operation::Deposit(_), Some(_)) => Ok(()),
            (Operation::Deposit(_), None) => planner.deposit(&mut task, &entry),
            (Operation::Fetch { from_peers: true }, None) => {
                planner.reserve_for_peer(&mut task, &entry)
            }
            (_, None) => {
                planner.stats.misses += (self.blocks.len() - self.next) as u64;
                Err(PlanError::Failed(Cause::NotFound))
            }
            (operation, Some(home)) => {
                task.tag.tokens = entry.tokens;
                let planned = match operation {
                    Operation::Fetch { .. } => planner.fetch(&mut task, home),
                    Operation::Serve => planner.serve(&mut task, &entry, home),
                    _ => planner.deliver(&mut task, home),
                };
                planned.inspect(|()| planner.stats.tiers[home.tier as usize].hits += 1)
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
            self.hold.slots.push(slot);
        }
        if task.exclusive {
            planner.index.set_busy(&digest, true);
        }
        Some(task)
    }
}

impl Planner<'_> {
    /// Places the block in the fastest tier whose blocks are not all claimed.
    pub(super) fn deposit(&mut self, task: &mut Task, entry: &Entry) -> Result<(), PlanError> {
        self.forget_shorter(task, entry)?;
        for tier in self.index.tiers() {
            if let Some(location) = self.room(task, tier)? {
                self.index.place(&task.tag.digest, task.tag.tokens, location);
                (task.pool_copy, task.exclusive) = (Some((location, None)), true);
                return Ok(());
            }
        }
        Err(PlanError::Failed(Cause::StoreFull))
    }

    pub(super) fn deliver(&mut self, task: &mut Task, home: Location) -> Result<(), PlanError> {
        let faster = self.index.tiers().rfind(|&tier| tier < home.tier);
        let promoted = faster.map(|tier| self.promote(task, home, tier)).transpose()?.flatten();
        task.pool_copy = Some((promoted.unwrap_or(home), None));
        // A read may find damage, and then frees the slot.
        task.exclusive |= home.tier == Tier::Disk;
        Ok(())
    }

    pub(super) fn fetch(&mut self, task: &mut Task, home: Location) -> Result<(), PlanError> {
        if home.tier == Tier::Disk {
            self.promote(task, home, Tier::Host)?.ok_or(PlanError::Failed(Cause::StoreFull))?;
        }
        Ok(())
    }

    pub(super) fn reserve_for_peer(
        &mut self,
        task: &mut Task,
        entry: &Entry,
    ) -> Result<(), PlanError> {
        self.forget_shorter(task, entry)?;
        let location = self.room(task, Tier::Host)?.ok_or(PlanError::Failed(Cause::StoreFull))?;
        task.result = Ok(Done::InHeldSlot(location.slot));
        Ok(())
    }

    fn serve(&mut self, task: &mut Task, entry: &Entry, home: Location) -> Result<(), PlanError> {
        let mut in_host = entry.copies().find(|copy| copy.tier == Tier::Host);
        if home.tier == Tier::Disk {
            in_host = self.promote(task, home, Tier::Host)?;
        }
        task.result = Ok(match in_host {
            Some(copy) => Done::InHost(copy.slot),
            None => {
                let slot = self.staging.pop().ok_or(PlanError::Failed(Cause::StoreFull))?;
                let staged =
                    Move { tag: task.tag, from: home, to: Location { tier: Tier::Host, slot } };
                (task.promotion, task.exclusive) = (Some((staged, None)), true);
                Done::InHeldSlot(slot)
            }
        });
        Ok(())
    }

    /// Deletes a copy of the key that has fewer tokens. Fails if another session has claimed it.
    fn forget_shorter(&mut self, task: &Task, entry: &Entry) -> Result<(), PlanError> {
        if entry.copies().next().is_some() && entry.claims > 1 {
            let reason = "the store has that key with fewer tokens, and in use; try again later";
            return Err(PlanError::Failed(Cause::Refused(reason.into())));
        }
        self.index.forget(&task.tag.digest);
        Ok(())
    }

    fn promote(
        &mut self,
        task: &mut Task,
        from: Location,
        tier: Tier,
    ) -> Result<Option<Location>, PlanError> {
        Ok(self.room(task, tier)?.inspect(|&to| {
            self.index.place(&task.tag.digest, task.tag.tokens, to);
            (task.promotion, task.exclusive) =
                (Some((Move { tag: task.tag, from, to }, None)), true);
        }))
    }

    fn room(&mut self, task: &mut Task, tier: Tier) -> Result<Option<Location>, PlanError> {
        let Room { location, demotions, dropped_from } = match self.index.make_room(tier) {
            Ok(room) => room,
            Err(NoRoom::Full) => return Ok(None),
            Err(NoRoom::Busy) => return Err(PlanError::Busy),
        };
        for tier in demotions.iter().map(|demotion| demotion.from.tier).chain(dropped_from) {
            self.stats.tiers[tier as usize].evictions += 1;
        }
        task.demotions = demotions.into_iter().map(|demotion| (demotion, None)).collect();
        Ok(Some(location))
    }
}
