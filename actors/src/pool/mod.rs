//! A pool's memory, its geometry, and who is using each slot.

mod lease;
mod slot_state;

use std::fmt;
use std::sync::{Arc, OnceLock};

use kvferry_transports::memory::Region;
use kvferry_transports::reads::ProcessReader;
use smallvec::smallvec;

use crate::Error;
pub use crate::SlotUse;
use crate::formatter::layout::{Aliases, PoolLayout};
use crate::formatter::{BlockTable, Model, Plan, SlotTable};
pub use lease::Lease;
pub use slot_state::Access;
use slot_state::SlotState;

/// What a pool's handles, guards and sessions share.
pub struct PoolCore {
    /// The incarnation of the engine that made it.
    pub(crate) owner: u64,
    pub(crate) id: u64,
    pub(crate) model: Arc<Model>,
    pub(crate) layout: Arc<PoolLayout>,
    pub(crate) region: Arc<Region>,
    /// Whether the read lane works on this kind of memory.
    pub(crate) peers_can_read: bool,
    /// The plans that copy from this pool into the engine's store, and back.
    pub(crate) store_plans: OnceLock<[Plan<2>; 2]>,
    /// By component, then by slot.
    states: Vec<Box<[SlotState]>>,
    aliases: Aliases,
    on_drop: Box<dyn Fn() + Send + Sync>,
}

impl PoolCore {
    pub(crate) fn new(
        [owner, id]: [u64; 2],
        model: Arc<Model>,
        (layout, aliases): (PoolLayout, Aliases),
        region: Region,
        on_drop: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let free = |slots| (0..slots).map(|_| SlotState::default()).collect();
        let states = layout.components.iter().map(|component| free(component.slots)).collect();
        let (layout, region, on_drop) = (Arc::new(layout), Arc::new(region), Box::new(on_drop));
        Arc::new(Self {
            owner,
            id,
            model,
            layout,
            peers_can_read: ProcessReader::reaches(&region),
            region,
            store_plans: OnceLock::new(),
            states,
            aliases,
            on_drop,
        })
    }

    /// The model whose cache it holds.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Its memory.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The prompt's tokens that a block spans.
    pub fn block_tokens(&self) -> u32 {
        self.layout.block_tokens
    }

    /// How many of those a slot holds.
    pub fn held_tokens(&self) -> u32 {
        self.layout.block_tokens / self.layout.split.ranks
    }

    /// The index of the component called `name`.
    pub fn component(&self, name: &str) -> Result<usize, Error> {
        let index = self.model.components().iter().position(|component| component.name() == name);
        index.ok_or_else(|| Error::NotHeld(format!("component `{name}`")))
    }

    /// Takes one slot.
    pub fn lease_slot(
        self: &Arc<Self>,
        component: usize,
        slot: u32,
        access: Access,
    ) -> Result<Lease, Error> {
        let mut slots: SlotTable = smallvec![None; self.layout.components.len()];
        slots[component] = Some(smallvec![slot]);
        Lease::take(self, slots, access)
    }

    /// A lease on no slot.
    pub(crate) fn lease_nothing(self: &Arc<Self>) -> Result<Lease, Error> {
        Lease::take(self, SlotTable::new(), Access::Read)
    }

    /// Checks a caller's table, and takes all or none of the slots that `earlier` does not have.
    pub(crate) fn lease_table(
        self: &Arc<Self>,
        table: &BlockTable,
        earlier: Option<&BlockTable>,
        access: Access,
    ) -> Result<Lease, Error> {
        table.check(&self.model, &self.layout)?;
        let mut slots = table.slots.clone();
        for pair in slots.iter_mut().zip(earlier.iter().flat_map(|earlier| &earlier.slots)) {
            if let (Some(slots), Some(held)) = pair {
                slots.drain(..held.len());
            }
        }
        Lease::take(self, slots, access)
    }

    /// Whether a prefix delivered by `table` has every component that this rank holds. Windows and
    /// recurrent state come only with the `whole` of a request.
    pub(crate) fn is_usable(&self, table: &BlockTable, whole: bool) -> bool {
        let mut components =
            self.model.components().iter().zip(&self.layout.components).zip(&table.slots);
        components.all(|((component, layout), slots)| {
            let arrived = slots.is_some() && (whole || component.retention().is_paged());
            arrived || layout.planes.is_empty()
        })
    }
}

impl fmt::Debug for PoolCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolCore").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Drop for PoolCore {
    fn drop(&mut self) {
        (self.on_drop)();
    }
}
