//! The blocks of one request, as a caller names them.

use std::ops::Range;
use std::sync::Arc;

use kvferry_actors::engine::{Handle, RequestOptions};
use kvferry_actors::errors::check_limit;
use kvferry_actors::formatter::{BlockTable, Keys, SlotList, SlotTable};
use kvferry_actors::limits;
use kvferry_actors::pool::Lease;
use kvferry_transports::memory::cuda::Event;

use crate::{CudaEvent, Error, Pool, Request};

pub(crate) type Pinned = (Arc<BlockTable>, Arc<Lease>);

/// A request's keys, and the slots of one pool where its blocks are or should go.
///
/// It is checked when it is submitted.
#[derive(Debug, Clone)]
#[must_use]
pub struct Blocks {
    pub(crate) pool: Pool,
    keys: Keys,
    slots: SlotList,
    tokens: Option<Range<u32>>,
    key_tokens: Option<u32>,
    windows_from: u32,
    components: Vec<(String, Option<SlotList>)>,
    payload: Vec<u8>,
    pub(crate) after: Option<Event>,
}

impl Blocks {
    /// Consecutive blocks of a prompt, with a key and a slot each.
    ///
    /// A key is 1 to 256 opaque bytes that name one block at the source, such as the hash of the
    /// prefix up to it. `slots` serve every component that grows with the prompt. Windows and
    /// recurrent state are left out until [`component`](Self::component) gives them slots.
    pub fn new(
        pool: &Pool,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
        slots: impl IntoIterator<Item = u32>,
    ) -> Self {
        let (pool, keys, slots) = (pool.clone(), keys.into_iter().collect(), bounded(slots));
        Self {
            pool,
            keys,
            slots,
            tokens: None,
            key_tokens: None,
            windows_from: 0,
            components: Vec::new(),
            payload: Vec::new(),
            after: None,
        }
    }

    /// Which of the prompt's tokens these blocks hold. Defaults to full blocks from token 0.
    ///
    /// The range starts where a block of this pool starts. If it ends inside one, only the valid
    /// tokens move. Windows and recurrent state are those at its end.
    pub fn tokens(self, tokens: Range<u32>) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// For a delivery, the source's [`Pool::key_tokens`], where they differ from this pool's. The
    /// keys are then those of the source's blocks that the tokens touch, and no longer one a slot.
    pub fn key_tokens(self, tokens: u32) -> Self {
        Self { key_tokens: Some(tokens), ..self }
    }

    /// Gives a component slots of its own: one a block if it is paged, one for each block that a
    /// window touches, or one for recurrent state.
    pub fn component(
        mut self,
        name: impl Into<String>,
        slots: impl IntoIterator<Item = u32>,
    ) -> Self {
        self.components.push((name.into(), Some(bounded(slots))));
        self
    }

    /// Leaves the tokens before `token` out of every window, since the pool already holds them, as
    /// after a hit in its prefix cache. `token` starts a block, and a window's slots then begin with
    /// that block's.
    pub fn windows_from(self, token: u32) -> Self {
        Self { windows_from: token, ..self }
    }

    /// Leaves a component out of the request.
    pub fn without(mut self, name: impl Into<String>) -> Self {
        self.components.push((name.into(), None));
        self
    }

    /// For an offer, up to 1 MiB of opaque bytes that arrive with the last block, such as the first
    /// token. A target keeps that of the highest rank that feeds it and has one, so give it on every
    /// rank of the last pipeline stage.
    pub fn payload(self, payload: impl Into<Vec<u8>>) -> Self {
        Self { payload: payload.into(), ..self }
    }

    /// Has the engine leave the slots alone until `event` has happened. For an offer or a deposit,
    /// record it after the kernels that write them; for a delivery, after the last that use them.
    pub fn after(self, event: CudaEvent) -> Self {
        Self { after: Some(event.0), ..self }
    }

    /// What the engine needs to know besides the table.
    pub(crate) fn options(&mut self, request: Request) -> RequestOptions {
        let options = request.into_options();
        RequestOptions { after: self.after.take(), ..options }
    }

    /// Pins the slots that `earlier` has not pinned already.
    pub(crate) fn pin(mut self, earlier: Option<&BlockTable>) -> Result<(Pinned, Vec<u8>), Error> {
        let payload = checked_payload(std::mem::take(&mut self.payload))?;
        let (pool, table) = self.into_table()?;
        let pins = Handle::pin(pool.core(), &table, earlier)?;
        Ok(((Arc::new(table), pins), payload))
    }

    pub(crate) fn wanted(self) -> Result<(Pool, BlockTable), Error> {
        if !self.payload.is_empty() {
            return Err(Error::Blocks("a payload goes with the offer, not the delivery".into()));
        }
        self.into_table()
    }

    pub(crate) fn into_table(self) -> Result<(Pool, BlockTable), Error> {
        let core = self.pool.core();
        let key_tokens = self.key_tokens.unwrap_or(core.block_tokens());
        let tokens = self.tokens.unwrap_or(0..key_tokens.saturating_mul(self.keys.len() as u32));
        let paged = core.model().components().iter().map(|c| c.retention().is_paged());
        let mut slots: SlotTable = paged.map(|paged| paged.then(|| self.slots.clone())).collect();
        for (name, own) in self.components {
            slots[core.component(&name)?] = own;
        }
        Ok((
            self.pool,
            BlockTable {
                keys: self.keys,
                key_tokens,
                tokens,
                slots,
                windows_from: self.windows_from,
            },
        ))
    }
}

pub(crate) fn checked_payload(payload: Vec<u8>) -> Result<Vec<u8>, Error> {
    check_limit("bytes in a payload", payload.len(), limits::PAYLOAD_BYTES).map(|()| payload)
}

/// Stops just past the limit, which submitting then reports.
fn bounded(slots: impl IntoIterator<Item = u32>) -> SlotList {
    slots.into_iter().take(limits::BLOCKS + 1).collect()
}
