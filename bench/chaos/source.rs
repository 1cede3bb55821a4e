//! What a source does: it serves each request by a grant, an offer or a stream, chosen at random.

use kvferry::{Blocks, OfferStream, PinRequest};

use crate::Result;
use crate::messages::Counts;
use crate::options::Fault;
use crate::rank::{Claim, Event, Handle, MAIN_POOL, Rank};
use crate::slots::{BLOCK_TOKENS, LAYERS};
use crate::target::{LARGE_BLOCKS, PROBE, prompt, reused_id};

impl Rank {
    pub(crate) fn answer(&mut self, request: PinRequest) -> Result<()> {
        self.counts.add(Counts::REQUESTS, 1);
        let keys = request.keys().map(|key| Ok(u64::from_be_bytes(key.try_into()?)));
        let mut keys = keys.collect::<Result<Vec<_>>>()?;
        self.counts.add(Counts::LARGE_REQUESTS, (keys.len() == LARGE_BLOCKS).into());
        let id = request.request_id().to_owned();
        if id.starts_with(PROBE) {
            return self.grant(request, MAIN_POOL, keys);
        }
        if self.chance(Fault::Cancel, 30) {
            request.refuse("the source chose to");
            return Ok(());
        }
        if self.chance(Fault::Drop, 30) {
            return Ok(());
        }
        if self.chance(Fault::Cancel, 15) {
            keys.truncate(self.rng.usize(1..=keys.len()));
        }
        let pool = match self.chance(Fault::Pools, 10) {
            true => self.temporary_pool(keys.len() as u32)?,
            false => MAIN_POOL,
        };
        if self.rng.bool() {
            return self.grant(request, pool, keys);
        }
        request.defer();
        self.offer(&id, pool, keys)
    }

    /// Now and then makes an offer that waits for whichever target next uses its id.
    pub(crate) fn offer_unasked(&mut self) -> Result<()> {
        if !self.chance(Fault::Reuse, 6) {
            return Ok(());
        }
        let (id, number) = reused_id(&mut self.rng);
        self.offer(&id, MAIN_POOL, prompt(number, 4))
    }

    /// Declares some more of a stream ready, or finishes it.
    pub(crate) fn continue_stream(
        &mut self,
        mut stream: OfferStream,
        ready: u32,
        claim: &Claim,
    ) -> Result<Handle> {
        let all = claim.keys.len() as u32 * LAYERS;
        if ready == all {
            return Ok(Handle::Transfer(stream.finish()));
        }
        let ready = all.min(ready + self.rng.u32(1..=all.div_ceil(2)));
        for layer in 0..LAYERS {
            let blocks = (ready + LAYERS - 1 - layer) / LAYERS;
            stream.ready(layer..layer + 1, blocks * BLOCK_TOKENS)?;
        }
        Ok(Handle::Stream(stream, ready))
    }

    fn grant(&mut self, request: PinRequest, pool: u64, keys: Vec<u64>) -> Result<()> {
        let Some((claim, blocks)) = self.prefill(pool, keys)? else {
            request.refuse("the source has no free slot");
            return Ok(());
        };
        let events = self.events.clone();
        let released = move |outcome| drop(events.send(Event::Released(claim, Box::new(outcome))));
        Ok(request.grant(blocks, released)?)
    }

    fn offer(&mut self, id: &str, pool: u64, keys: Vec<u64>) -> Result<()> {
        let Some((claim, blocks)) = self.prefill(pool, keys)? else { return Ok(()) };
        let request = self.request(id);
        let handle = match self.rng.bool() {
            true => Handle::Transfer(self.engine.offer(request, blocks)?),
            false => Handle::Stream(self.engine.stream(request, blocks)?, 0),
        };
        self.watch(claim, handle);
        Ok(())
    }

    fn prefill(&mut self, pool: u64, keys: Vec<u64>) -> Result<Option<(Claim, Blocks)>> {
        let Some(claim) = self.claim(pool, keys)? else { return Ok(None) };
        let pool = self.pool(pool);
        claim.slots.iter().zip(&claim.keys).try_for_each(|(&slot, &key)| pool.fill(slot, key))?;
        let blocks = pool.blocks(&claim.keys, &claim.slots);
        Ok(Some((claim, blocks)))
    }
}
