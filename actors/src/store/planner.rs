//! Decides where one block goes, and what must move to make room for it.

use std::time::Duration;

use super::hold::{Block, Part};
use super::index::{Id, Index, Location, Move, NoRoom, Purpose, Room, Tag};
use crate::ledger::StoreStats;
use crate::{Cause, Tier};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Done {
    /// The block needs no more work.
    Stored,
    /// The block is in this slot of the host tier.
    InHost(u32),
    /// The block is in, or is to be fetched into, this slot of the job's hold.
    InHeldSlot(u32),
}

/// One block's work, in order: make room, promote the block, and copy it in or out.
#[derive(Debug)]
pub(super) struct Task {
    pub(super) position: usize,
    pub(super) part: Part,
    pub(super) id: Id,
    pub(super) tag: Tag,
    /// Whether the task has made its own block busy.
    pub(super) exclusive: bool,
    /// The moves, each with the time that it took once it has succeeded.
    pub(super) demotions: Vec<(Move, Option<Duration>)>,
    pub(super) promotion: Option<(Move, Option<Duration>)>,
    /// Whether the demotion goes to the slot that the promotion leaves.
    pub(super) is_swap: bool,
    /// The store's end of the copy with the pool or the checkpoint's buffer, and its time.
    pub(super) copy: Option<(Location, Option<Duration>)>,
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
    pub(super) fn new(position: usize, Block { part, id, .. }: Block, tag: Tag) -> Self {
        let (exclusive, demotions, promotion, is_swap, copy) = Default::default();
        let result = Ok(Done::Stored);
        Self { position, part, id, tag, exclusive, demotions, promotion, is_swap, copy, result }
    }

    pub(super) fn uses_disk(&self) -> bool {
        let moves =
            self.demotions.iter().chain(&self.promotion).flat_map(|(it, _)| [it.from, it.to]);
        moves.chain(self.copy.map(|(location, _)| location)).any(|it| it.tier == Tier::Disk)
    }

    fn move_to(&mut self, from: Location, to: Location) {
        let promotion = Move { id: self.id, tag: self.tag.clone(), from, to };
        (self.promotion, self.exclusive) = (Some((promotion, None)), true);
    }
}

impl Planner<'_> {
    /// Places the block in the fastest tier whose blocks are not all claimed.
    pub(super) fn deposit(&mut self, task: &mut Task) -> Result<(), PlanError> {
        self.forget_shorter(task.id)?;
        for tier in self.index.tiers() {
            if let Some(location) = self.room(task, tier, Purpose::Write)? {
                self.index.place(task.id, task.tag.tokens, location);
                (task.copy, task.exclusive) = (Some((location, None)), true);
                return Ok(());
            }
        }
        Err(PlanError::Failed(Cause::StoreFull))
    }

    pub(super) fn deliver(&mut self, task: &mut Task, home: Location) -> Result<(), PlanError> {
        let faster = self.index.tiers().rfind(|&tier| tier < home.tier);
        let promoted = faster.map(|tier| self.promote(task, home, tier)).transpose()?.flatten();
        task.copy = Some((promoted.unwrap_or(home), None));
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

    pub(super) fn reserve_for_peer(&mut self, task: &mut Task) -> Result<(), PlanError> {
        self.forget_shorter(task.id)?;
        let location = self.room(task, Tier::Host, Purpose::Write)?;
        task.result =
            Ok(Done::InHeldSlot(location.ok_or(PlanError::Failed(Cause::StoreFull))?.slot));
        Ok(())
    }

    pub(super) fn serve(&mut self, task: &mut Task, home: Location) -> Result<(), PlanError> {
        let mut in_host = self.index.entry(task.id).copy_in(Tier::Host);
        if home.tier == Tier::Disk {
            in_host = self.promote(task, home, Tier::Host)?;
        }
        task.result = Ok(match in_host {
            Some(copy) => Done::InHost(copy.slot),
            None => {
                let slot = self.staging.pop().ok_or(PlanError::Failed(Cause::StoreFull))?;
                task.move_to(home, Location { tier: Tier::Host, slot });
                Done::InHeldSlot(slot)
            }
        });
        Ok(())
    }

    /// Deletes a copy of the key that has fewer tokens. Fails if another session has claimed it.
    fn forget_shorter(&mut self, id: Id) -> Result<(), PlanError> {
        let entry = self.index.entry(id);
        if entry.is_stored() && entry.claims > 1 {
            let reason = "the store has that key with fewer tokens, and in use; try again later";
            return Err(PlanError::Failed(Cause::Refused(reason.into())));
        }
        if entry.writing {
            return Err(PlanError::Busy);
        }
        self.index.forget(id);
        Ok(())
    }

    fn promote(
        &mut self,
        task: &mut Task,
        from: Location,
        tier: Tier,
    ) -> Result<Option<Location>, PlanError> {
        let to = match self.room(task, tier, Purpose::Read)? {
            Some(to) => {
                self.index.place(task.id, task.tag.tokens, to);
                Some(to)
            }
            None => {
                let room = self.index.swap(task.id, from, tier);
                task.is_swap = room.is_some();
                room.map(|room| self.take_room(task, room))
            }
        };
        Ok(to.inspect(|&to| task.move_to(from, to)))
    }

    fn room(
        &mut self,
        task: &mut Task,
        tier: Tier,
        purpose: Purpose,
    ) -> Result<Option<Location>, PlanError> {
        match self.index.make_room(tier, purpose) {
            Ok(room) => Ok(Some(self.take_room(task, room))),
            Err(NoRoom::Full) => Ok(None),
            Err(NoRoom::Busy) => Err(PlanError::Busy),
        }
    }

    fn take_room(&mut self, task: &mut Task, room: Room) -> Location {
        let Room { location, demotions, dropped_from } = room;
        for tier in demotions.iter().map(|demotion| demotion.from.tier).chain(dropped_from) {
            self.stats.tiers[tier as usize].evictions += 1;
        }
        task.demotions = demotions.into_iter().map(|demotion| (demotion, None)).collect();
        location
    }
}
