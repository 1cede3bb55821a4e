//! Makes up and checks the windows and recurrent state of a prompt's first blocks.

use std::ops::Range;

use kvferry::{Blocks, Error, Model, Pool, PoolSpec, Retention};

use super::block::{Key, contents};
use crate::cache;

/// One request's slots for them, as they are after the last of `keys`.
pub(super) struct State<'a> {
    pub(super) model: &'a Model,
    pub(super) pool: &'a Pool,
    pub(super) set: u32,
    pub(super) keys: &'a [Key],
}

/// Each window, chunk and state, with the most slots of `block` tokens that one request needs for it.
fn components(model: &Model, block: u32) -> impl Iterator<Item = (&str, Retention, u32)> {
    model.components().iter().filter_map(move |it| {
        let slots = match it.retention() {
            Retention::Window { tokens } | Retention::Chunk { tokens } => tokens.div_ceil(block),
            Retention::State { .. } => 1,
            _ => return None,
        };
        Some((it.name(), it.retention(), slots))
    })
}

pub(super) fn with_slots(spec: PoolSpec, (model, block): (&Model, u32), sets: u32) -> PoolSpec {
    let components = components(model, block);
    components.fold(spec, |spec, (name, _, slots)| spec.component_slots(name, sets * slots))
}

impl State<'_> {
    pub(super) fn add_to(&self, blocks: Blocks) -> Blocks {
        let add = |blocks: Blocks, (name, retention, slots)| {
            blocks.component(name, (self.set * slots..).take(self.blocks(retention).len()))
        };
        components(self.model, self.pool.block_tokens()).fold(blocks, add)
    }

    pub(super) fn fill(&self) -> Result<(), Error> {
        self.visit(|name, slot, rows| cache::fill(self.pool, name, slot, rows).map(|()| None))
            .map(drop)
    }

    pub(super) fn poison(&self) -> Result<(), Error> {
        let poison = |name: &str, slot| cache::fill(self.pool, name, slot, cache::POISONED);
        self.visit(|name, slot, _| poison(name, slot).map(|()| None)).map(drop)
    }

    pub(super) fn find_fault(&self) -> Result<Option<String>, Error> {
        self.visit(|name, slot, rows| cache::find_fault(self.pool, name, slot, rows))
    }

    /// The first token that a component keeps. Recurrent state is made from the last block.
    fn first_token(&self, retention: Retention) -> u32 {
        let end = self.keys.len() as u32 * self.pool.block_tokens();
        match retention {
            Retention::Window { tokens } => end.saturating_sub(tokens),
            Retention::Chunk { tokens } => (end - 1) / tokens * tokens,
            _ => end - self.pool.block_tokens(),
        }
    }

    /// The blocks from whose keys a component's slots are made.
    fn blocks(&self, retention: Retention) -> Range<u32> {
        self.first_token(retention) / self.pool.block_tokens()..self.keys.len() as u32
    }

    /// Stops at the first slot for which `visit` gives a text.
    fn visit(
        &self,
        visit: impl Fn(&str, u32, cache::Rows<'_>) -> Result<Option<String>, Error>,
    ) -> Result<Option<String>, Error> {
        let block_tokens = self.pool.block_tokens();
        for (name, retention, slots) in components(self.model, block_tokens) {
            let first_token = self.first_token(retention);
            for (slot, block) in (self.set * slots..).zip(self.blocks(retention)) {
                let contents = contents(&self.keys[block as usize]);
                let rows =
                    |row| contents(row).filter(|_| block * block_tokens + row >= first_token);
                if let Some(text) = visit(name, slot, &rows)? {
                    return Ok(Some(text));
                }
            }
        }
        Ok(None)
    }
}
