//! An offer that grows as prefill runs.

use std::ops::Range;
use std::sync::{Arc, Weak};

use kvferry_actors::engine::{Handle, OfferUpdate};
use kvferry_actors::formatter::BlockTable;
use kvferry_actors::pool::{Access, Lease};

use crate::{Blocks, CudaEvent, Error, Pool, Request, SlotMut, SlotRef, SlotRelease, Transfer};

/// An offer whose blocks are still being computed, by chunks of tokens, by layers, or both.
///
/// Targets are confirmed a block once it has arrived in every layer. Windows, recurrent state and
/// the payload move after [`finish`](Self::finish). Dropping the stream before then cancels it.
#[derive(Debug)]
#[must_use = "dropping a stream cancels it"]
pub struct OfferStream {
    transfer: Transfer,
    pool: Pool,
    table: Arc<BlockTable>,
    /// The session owns the pins, and releases them when it ends.
    pins: Vec<Weak<Lease>>,
    /// For each of the model's layers, the token up to which it is written.
    ready: Vec<u32>,
    payload: Vec<u8>,
}

impl OfferStream {
    pub(crate) fn start(
        engine: &Handle,
        request: Request,
        mut blocks: Blocks,
    ) -> Result<Self, Error> {
        let (options, pool) = (blocks.options(request), blocks.pool.clone());
        let (pinned, payload) = blocks.pin(None)?;
        let (table, pins) = (Arc::clone(&pinned.0), vec![Arc::downgrade(&pinned.1)]);
        let transfer = Transfer::new(engine.offer(options, None, pinned, None)?);
        let ready = vec![0; pool.core().model().layers() as usize];
        Ok(Self { transfer, pool, table, pins, ready, payload })
    }

    /// Names more blocks, for a stack that allocates them chunk by chunk. `blocks` repeats the
    /// earlier keys and slots first. Give windows and state their slots only with the last tokens.
    pub fn extend(&mut self, mut blocks: Blocks) -> Result<(), Error> {
        if !Arc::ptr_eq(blocks.pool.core(), self.pool.core()) {
            return Err(Error::Blocks("a stream's blocks must all be in one pool".into()));
        }
        let event = blocks.after.take();
        let ((table, pins), payload) = blocks.pin(Some(&self.table))?;
        self.pins.push(Arc::downgrade(&pins));
        self.table = Arc::clone(&table);
        if !payload.is_empty() {
            self.payload = payload;
        }
        self.transfer.submitted().update(OfferUpdate::Blocks(table, pins));
        event.into_iter().for_each(|event| self.after(CudaEvent(event)));
        Ok(())
    }

    /// Makes every later [`ready`](Self::ready), and [`finish`](Self::finish), take effect only once
    /// `event` has happened. Record one after each layer's kernels, and call this before `ready`.
    pub fn after(&mut self, event: CudaEvent) {
        self.transfer.submitted().update(OfferUpdate::After(event.0));
    }

    /// Says that `layers`, counted over the whole model, are written for every token before
    /// `tokens`. They start to move at once, and must not change afterwards.
    pub fn ready(&mut self, layers: Range<u32>, tokens: u32) -> Result<(), Error> {
        let (count, named) = (self.ready.len(), self.table.tokens.end);
        let marks = self.ready.get_mut(layers.start as usize..layers.end as usize);
        let Some(marks) = marks.filter(|_| tokens <= named) else {
            return Err(Error::Blocks(format!(
                "layers {layers:?} up to token {tokens} reach past the model's {count} layers or \
                 the stream's {named} tokens"
            )));
        };
        marks.iter_mut().for_each(|mark| *mark = tokens.max(*mark));
        self.transfer.submitted().update(OfferUpdate::Ready(layers, tokens));
        Ok(())
    }

    /// Borrows one of the stream's slots, which [`Pool::write`] refuses since they are pinned.
    /// Layers that are ready for any of its tokens stay out of reach.
    pub fn write(&mut self, component: &str, slot: u32) -> Result<SlotMut<'_>, Error> {
        let (core, table) = (self.pool.core(), &self.table);
        let index = core.component(component)?;
        let block = table.slots[index].iter().flatten().position(|&named| named == slot);
        let pins: Option<Vec<_>> = self.pins.iter().map(Weak::upgrade).collect();
        let (Some(block), Some(pins)) = (block, pins) else {
            // The stream has no pin on it, or has ended.
            return self.pool.write(component, slot);
        };
        let paged = core.model().components()[index].retention().is_paged();
        let is_ready =
            |tokens| paged && tokens > table.tokens.start + block as u32 * table.key_tokens;
        let ready_layers = (0..).zip(&self.ready).filter(|&(_, &tokens)| is_ready(tokens));
        let ready_layers = ready_layers.map(|(layer, _)| layer).collect();
        let slot = SlotRef::take(&self.pool, component, slot, Access::WriteUnderPin)?;
        Ok(SlotMut::streamed(slot, ready_layers, pins))
    }

    /// Replaces the payload, which is seldom known before prefill ends. See [`Blocks::payload`].
    pub fn set_payload(&mut self, payload: impl Into<Vec<u8>>) -> Result<(), Error> {
        self.payload = crate::blocks::checked_payload(payload.into())?;
        Ok(())
    }

    /// See [`Transfer::release`].
    pub fn release(&self) -> SlotRelease {
        self.transfer.release()
    }

    /// Gives up, and returns the transfer, whose outcome says when the pins are released. Targets
    /// keep the prefix that was already confirmed.
    pub fn cancel(self) -> Transfer {
        self.transfer.cancel();
        self.transfer
    }

    /// Says that everything is written, and that no more blocks will come.
    pub fn finish(self) -> Transfer {
        self.transfer.submitted().update(OfferUpdate::Finished(self.payload));
        self.transfer
    }
}
