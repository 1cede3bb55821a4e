//! Makes up and checks the windows and recurrent state of a prompt's first blocks.

use std::ops::Range;

use kvferry::{Blocks, Error, Model, Pool, PoolSpec, Retention};

use super::block::{BLOCK_TOKENS, contents};
use super::line::Key;
use crate::cache;

/// One request's slots for them, as they are after the last of `keys`.
pub(super) struct State<'a> {
    pub(super) model: &'a Model,
    pub(super) pool: &'a Pool,
    pub(super) set: u32,
    pub(super) keys: &'a [Key],
}

/// Each window and state, with the slots that one request needs for it.
fn components(model: &Model) -> impl Iterator<Item = (&str, Retention, u32)> {
    model.components().iter().filter_map(|it| match it.retention() {
        Retention::Window { tokens } => {
            Some((it.name(), it.retention(), tokens.div_ceil(BLOCK_TOKENS)))
        }
        Retention::State { .. } => Some((it.name(), it.retention(), 1)),
        _ => None,
    })
}

pub(super) fn with_slots(spec: PoolSpec, model: &Model, sets: u32) -> PoolSpec {
    components(model).fold(spec, |spec, (name, _, slots)| spec.component_slots(name, sets * slots))
}

impl State<'_> {
    pub(super) fn add_to(&self, blocks: Blocks) -> Blocks {
        let add = |blocks: Blocks, (name, retention, slots)| {
            blocks.component(name, (self.set * slots..).take(self.blocks(retention).len()))
        };
        components(self.model).fold(blocks, add)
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

    /// The blocks from whose keys a component's slots are made.
    fn blocks(&self, retention: Retention) -> Range<u32> {
        let blocks = self.keys.len() as u32;
        match retention {
            Retention::Window { tokens } => {
                blocks.saturating_sub(tokens.div_ceil(BLOCK_TOKENS))..blocks
            }
            _ => blocks - 1..blocks,
        }
    }

    /// Stops at the first slot for which `visit` gives a text.
    fn visit(
        &self,
        visit: impl Fn(&str, u32, cache::Rows<'_>) -> Result<Option<String>, Error>,
    ) -> Result<Option<String>, Error> {
        let end = self.keys.len() as u32 * BLOCK_TOKENS;
        for (name, retention, slots) in components(self.model) {
            let first_token = if let Retention::Window { tokens } = retention {
                end.saturating_sub(tokens)
            } else {
                0
            };
            for (slot, block) in (self.set * slots..).zip(self.blocks(retention)) {
                let contents = contents(&self.keys[block as usize]);
                let rows =
                    |row| contents(row).filter(|_| block * BLOCK_TOKENS + row >= first_token);
                if let Some(text) = visit(name, slot, &rows)? {
                    return Ok(Some(text));
                }
            }
        }
        Ok(None)
    }
}
