//! Locks on many slots of a pool, taken all or none.

use std::sync::Arc;

use super::PoolCore;
use super::slot_state::Access;
use crate::Error;
use crate::formatter::SlotTable;

/// Slots held until this is dropped.
#[derive(Debug)]
pub struct Lease {
    pool: Arc<PoolCore>,
    slots: SlotTable,
    access: Access,
}

impl Lease {
    pub(super) fn take(
        pool: &Arc<PoolCore>,
        slots: SlotTable,
        access: Access,
    ) -> Result<Self, Error> {
        let mut lease = Self { pool: Arc::clone(pool), slots, access };
        for index in 0..lease.slots.len() {
            let states = &pool.states[index];
            let component = || pool.model.components()[index].name().to_owned();
            let take = |slot: u32| {
                let Some(state) = states.get(slot as usize) else {
                    let slots = states.len() as u32;
                    return Err(Error::SlotOutOfRange { component: component(), slot, slots });
                };
                let busy = |used| Error::SlotBusy { component: component(), slot, used };
                state.enter(access).map_err(busy)
            };
            let list = lease.slots[index].get_or_insert_default();
            let refusal =
                list.iter().enumerate().find_map(|(at, &slot)| Some((at, take(slot).err()?)));
            if let Some((taken, error)) = refusal {
                list.truncate(taken);
                lease.slots.truncate(index + 1);
                return Err(error);
            }
        }
        lease.check_aliases().map(|()| lease)
    }

    /// Each lease takes its own slots before it looks at those that share their memory, so of two
    /// that conflict, at least one sees the other.
    fn check_aliases(&self) -> Result<(), Error> {
        for &(ours, theirs) in &self.pool.aliases {
            let (count, states) = (self.pool.states[ours].len(), &self.pool.states[theirs]);
            for &slot in self.slots.get(ours).into_iter().flatten().flatten() {
                let [start, end] = [slot, slot + 1].map(|edge| edge as usize * states.len());
                let mut shared = states[start / count..end.div_ceil(count)].iter();
                shared.try_for_each(|state| state.admits_alias(self.access)).map_err(|used| {
                    let component = self.pool.model.components()[ours].name().into();
                    Error::SlotBusy { component, slot, used }
                })?;
            }
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.iter().flatten().map(|slots| slots.len()).sum()
    }

    /// The pool that the slots belong to.
    pub fn pool(&self) -> &Arc<PoolCore> {
        &self.pool
    }

    /// Gives back the first `blocks` paged slots of a delivery, and quarantines the others.
    pub(crate) fn quarantine_after(&mut self, blocks: usize) {
        for (index, list) in self.slots.iter_mut().enumerate() {
            let paged = self.pool.model.components()[index].retention().is_paged();
            let (list, states) = (list.get_or_insert_default(), &self.pool.states[index]);
            let returned = if paged { blocks.min(list.len()) } else { 0 };
            list.drain(..returned).for_each(|slot| states[slot as usize].leave(self.access));
            list.iter().for_each(|&slot| states[slot as usize].quarantine());
        }
    }

    /// The slots held, by the name of their component.
    pub(crate) fn named_slots(&self) -> Vec<(String, Vec<u32>)> {
        let named = self.pool.model.components().iter().zip(&self.slots);
        named
            .map(|(c, slots)| (c.name().to_owned(), slots.as_deref().unwrap_or_default().to_vec()))
            .collect()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        for (states, slots) in self.pool.states.iter().zip(&self.slots) {
            slots.iter().flatten().for_each(|&slot| states[slot as usize].leave(self.access));
        }
    }
}
