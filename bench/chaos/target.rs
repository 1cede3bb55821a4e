//! What a target does: it starts deliveries, and checks what they commit.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use kvferry::{Lane, Outcome, Request, Status, Transfer, Transport};

use crate::messages::Counts;
use crate::options::Fault;
use crate::process::PATIENCE;
use crate::rank::{Claim, Handle, Job, MAIN_POOL, REUSED, Rank};
use crate::slots::{CANARY, Slots};
use crate::{Result, spread};

/// A request whose id begins with this is served in full, and is never disturbed.
pub(crate) const PROBE: &str = "probe";
/// This is 8 MiB, which is more than the packed lane's credit and the put lane's window.
pub(crate) const LARGE_BLOCKS: usize = 64;
const KEYS_A_PROMPT: u64 = 256;

/// The keys of a prompt's first blocks.
pub(crate) fn prompt(number: u64, blocks: usize) -> Vec<u64> {
    (number * KEYS_A_PROMPT..).take(blocks).collect()
}

/// One of the ids that all ranks share, and the prompt that usually goes with it.
pub(crate) fn reused_id(rng: &mut Rng) -> (String, u64) {
    let number = rng.u64(1..=6);
    (format!("{REUSED}-{number}"), number)
}

pub(crate) fn path_name((transport, lane): (Transport, Lane)) -> String {
    format!("{lane} over {transport}")
}

impl Rank {
    pub(crate) fn deliver_something(&mut self, source: SocketAddr) -> Result<()> {
        let blocks =
            if self.rng.u32(..25) == 0 { self.rng.usize(5..24) } else { self.rng.usize(1..5) };
        let pool = match self.chance(Fault::Pools, 6) {
            true => self.temporary_pool(blocks as u32)?,
            false => MAIN_POOL,
        };
        self.deliver(source, pool, blocks)
    }

    pub(crate) fn burst(&mut self, source: SocketAddr) -> Result<()> {
        if self.chance(Fault::Pools, 1) {
            let pool = self.temporary_pool(4)?;
            self.deliver(source, pool, 4)?;
        }
        self.deliver(source, MAIN_POOL, LARGE_BLOCKS)
    }

    pub(crate) fn start_probe(&mut self, source: SocketAddr) -> Result<()> {
        let number = self.new_prompt();
        let claim = self.claim(MAIN_POOL, prompt(number, LARGE_BLOCKS))?;
        let (id, claim) = (format!("{PROBE}-{number}"), claim.ok_or("no slot is free")?);
        let transfer = self.submit(source, &id, Request::new(&id), &claim)?;
        self.jobs.push(Job { claim, handle: Handle::Transfer(transfer), fault: None });
        Ok(())
    }

    /// Announces a new pool by delivering into it, and drops it before, during or after that.
    pub(crate) fn churn_pool(&mut self, source: SocketAddr) -> Result<()> {
        let (mut pool, number) =
            (Slots::allocate(&self.engine, 2, self.setup.way.device())?, self.new_prompt());
        let (id, keys, slots) = (format!("{PROBE}-{number}"), prompt(number, 2), pool.take(2)?);
        self.engine.hint(&id, &[source])?;
        let request = Request::new(id).timeout(PATIENCE / 2);
        let transfer = self.engine.deliver(request, pool.blocks(&keys, &slots))?;
        thread::sleep(spread(&mut self.rng, 0.02, 5.0));
        self.counts.add("faults: pools dropped", 1);
        if !transfer.wait_timeout(Duration::ZERO) {
            self.counts.add("faults: pools dropped in mid-delivery", 1);
            return Ok(());
        }
        let committed = transfer.wait().committed_blocks as usize;
        for (&slot, &key) in slots.iter().zip(&keys).take(committed) {
            self.counts.add(Counts::VERIFIED, pool.verify(slot, key)?);
        }
        Ok(())
    }

    pub(crate) fn check_delivery(&mut self, claim: &Claim, outcome: &Outcome) -> Result<()> {
        let (committed, asked) = (outcome.committed_blocks as usize, claim.keys.len());
        let consistent = match outcome.status {
            Status::Success => committed == asked && outcome.cause.is_none(),
            Status::Failed => committed == 0 && outcome.cause.is_some(),
            _ => committed <= asked && outcome.cause.is_some(),
        };
        ensure!(consistent, "an outcome contradicts itself, or its request for {asked} blocks");
        for (&slot, &key) in claim.slots.iter().zip(&claim.keys).take(committed) {
            let bytes = self.pool(claim.pool).verify(slot, key);
            let bytes = bytes.map_err(|error| format!("a committed block is wrong: {error}"))?;
            self.counts.add(Counts::VERIFIED, bytes);
        }
        let path = outcome.transmissions.first().map(|sent| path_name((sent.transport, sent.lane)));
        let path = path.unwrap_or("no lane".into());
        if outcome.request_id.starts_with(PROBE) {
            self.probe = Some(outcome.cause.as_ref().map_or(Ok(path), |why| Err(why.to_string())));
            return Ok(());
        }
        self.counts.add(format!("deliveries: {}", outcome.status), 1);
        self.counts.add(format!("lanes: {path}, {}", outcome.status), 1);
        outcome.cause.iter().for_each(|why| self.counts.add(format!("causes: {}", why.name()), 1));
        self.counts.add("quarantines", outcome.quarantine.is_some().into());
        Ok(())
    }

    fn deliver(&mut self, source: SocketAddr, pool: u64, blocks: usize) -> Result<()> {
        let new = self.new_prompt();
        let (id, number) = match self.chance(Fault::Reuse, 3) {
            true => reused_id(&mut self.rng),
            false => (format!("request-{new}"), new),
        };
        // An id is only a label, so the same one may also stand for other keys.
        let number = if self.rng.u32(..4) == 0 { new } else { number };
        let Some(claim) = self.claim(pool, prompt(number, blocks))? else { return Ok(()) };
        let request = self.request(&id);
        let transfer = self.submit(source, &id, request, &claim)?;
        self.watch(claim, Handle::Transfer(transfer));
        Ok(())
    }

    fn submit(
        &mut self,
        source: SocketAddr,
        id: &str,
        request: Request,
        claim: &Claim,
    ) -> Result<Transfer> {
        let blocks = self.pool(claim.pool).blocks(&claim.keys, &claim.slots);
        self.engine.hint(id, &[source])?;
        Ok(self.engine.deliver(request, blocks)?)
    }

    fn new_prompt(&mut self) -> u64 {
        self.rng.u64(1..CANARY / KEYS_A_PROMPT)
    }
}
