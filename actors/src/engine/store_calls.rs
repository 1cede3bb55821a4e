//! The calls on a [`Handle`] that open and use its store.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use kvferry_transports::memory::Region;

use super::command::Command;
use super::handle::Handle;
use super::submitted::Submitted;
use crate::blocking::Blocking;
use crate::formatter::{BlockTable, Keys};
use crate::pool::{Access, PoolCore};
use crate::sessions::{Deposit, Fetch, RequestOptions, Responder, Usable, in_host_slots};
use crate::store::{
    Claim, Hold, Leased, Lookup, Operation, Pending, Running, Store, StoreConfig, StoreEvents,
    WithCheckpoint,
};
use crate::{Component, Error, Lane, Role, Tier};

/// A store, and its rank's place among those that together hold a request.
#[allow(missing_docs)]
pub struct StoreDescription {
    pub block_tokens: u32,
    pub has_state: bool,
    /// It is `None` without attention DP.
    pub dp_group: Option<u32>,
    pub position: usize,
    pub group_size: usize,
}

impl Handle {
    /// Gives the engine its store. Call it once, before any session.
    pub fn open_store(&self, config: &StoreConfig) -> Result<(), Error> {
        let allocate = |bytes: u64| match self.settings().lane {
            Some(Lane::Mapped) => self.allocate(bytes, None),
            // Unlike shared memory, this has huge pages, and no peer needs to map all of it.
            _ => Region::private(bytes as usize, self.settings().permit)
                .map_err(|error| Error::Memory { bytes, reason: error.to_string() })
                .and_then(|region| self.register(region)),
        };
        let pool = |layout, region| {
            let ids = [self.shared.incarnation, self.shared.accounting.next_id()];
            PoolCore::new(
                ids,
                Arc::clone(&self.settings().model),
                (layout, Default::default()),
                region,
                || {},
            )
        };
        let settings = self.settings();
        let store = settings.on_own_cpus(|| Store::open(config, settings, allocate, pool))?;
        self.shared.store.get_or_init(|| store);
        Ok(())
    }

    /// Writes the store's memory to its disk until `deadline`, stops its threads, and frees its
    /// memory and its folder.
    pub fn close_store(&self, deadline: impl Fn() -> Instant) {
        let Some(store) = self.shared.store.get() else { return };
        if Blocking::is_allowed() {
            store.write_down(deadline);
        }
        store.close();
    }

    /// What a directory must know of the store, if there is one.
    pub fn describe_store(&self) -> Option<StoreDescription> {
        let (store, shard) = (self.shared.store.get()?, &self.settings().shard);
        Some(StoreDescription {
            block_tokens: store.block_tokens,
            has_state: store.has_checkpoints(),
            dp_group: (shard.parallelism().dp > 1).then(|| shard.dp_group()),
            position: shard.position(),
            group_size: shard.parallelism().group_size(),
        })
    }

    /// How much of these tokens the store can deliver.
    pub fn lookup(&self, keys: Keys, tokens: Range<u32>) -> Result<Lookup, Error> {
        let store = self.store()?;
        keys.check_bounds()?;
        Ok(store.lookup(&stored_table(store, keys, tokens)?))
    }

    /// Hides all that the store holds.
    pub fn clear_store(&self) -> Result<(), Error> {
        self.store()?.clear()
    }

    /// Hides some keys, and returns how many of them were stored.
    pub fn remove(&self, keys: &Keys) -> Result<usize, Error> {
        keys.check_bounds()?;
        self.store()?.remove(keys.iter())
    }

    /// A new reader of the store's events.
    pub fn store_events(&self) -> Result<StoreEvents, Error> {
        self.store().map(StoreEvents::new)
    }

    /// The fastest tier that has each key.
    pub fn query(&self, keys: &Keys) -> Result<Vec<Option<Tier>>, Error> {
        keys.check_bounds()?;
        Ok(self.store()?.query(keys.iter()))
    }

    /// Starts to copy a pool's blocks into the store.
    pub fn deposit(
        &self,
        options: RequestOptions,
        pool: &Arc<PoolCore>,
        table: BlockTable,
    ) -> Result<Submitted, Error> {
        let (started, store) = (Instant::now(), self.store()?);
        self.check(&options, pool)?;
        if [pool.block_tokens(), table.key_tokens] != [store.block_tokens; 2] {
            return Err(Error::Blocks(format!(
                "the store's keys name {} tokens each, so those of a deposit must too",
                store.block_tokens
            )));
        }
        let mut components = pool.model.components().iter().zip(&table.slots);
        let is_left_out =
            |it: &(&Component, &Option<_>)| it.0.retention().is_paged() && it.1.is_none();
        if let Some((component, _)) = components.find(is_left_out) {
            return Err(Error::Blocks(format!("a deposit needs `{}` too", component.name())));
        }
        let (pins, table) = (pool.lease_table(&table, None, Access::Read)?, Arc::new(table));
        let mut responder =
            Responder::admit(&self.shared.accounting, Role::Deposit, options, started)?;
        let takes_checkpoint = store.takes_checkpoint(&table);
        let (with, usable) = match takes_checkpoint {
            Ok(true) => (WithCheckpoint::Yes, Usable::AllOrNone),
            _ if store.has_checkpoints() => (WithCheckpoint::No, Usable::None),
            _ => (WithCheckpoint::No, Usable::AnyPrefix),
        };
        let (hold, usable) =
            (store.claim(&table, with).hold, (table.extent(store.block_tokens), usable));
        responder.requested_blocks = table.keys.len() as u32;
        let clearing = hold.watch_clearing();
        let operation = Operation::Deposit(Leased { pool: Arc::clone(pool), table });
        let (job, pending) = start_job(hold, operation, &responder);
        let (submitted, dropped) = (self.submitted(&responder), takes_checkpoint.err());
        let deposit = Deposit { job, pins, responder, dropped, clearing, usable };
        self.shared.send(Command::Deposit(Box::new(deposit), pending));
        Ok(submitted)
    }

    /// Starts to bring blocks into the store's memory, from its disk and from hinted sources.
    pub fn fetch(
        &self,
        options: RequestOptions,
        (keys, tokens): (Keys, Range<u32>),
    ) -> Result<(Submitted, Claim), Error> {
        let (started, store) = (Instant::now(), self.store()?);
        let host = store.host_pool().ok_or(Error::Shutdown)?;
        self.check(&options, &host)?;
        if store.totals().tier(Tier::Host).capacity_blocks == 0 {
            return Err(Error::Config("a fetch needs a host tier; see `StoreConfig::host`".into()));
        }
        keys.check()?;
        let mut table = stored_table(store, keys, tokens)?;
        table.slots = in_host_slots(&table, &host, &[]).slots;
        let [own, claim] = Claim::pair();
        let (mut responder, sources) = Responder::admit_hinted(
            &self.shared.accounting,
            (Role::Fetch, false),
            options,
            started,
        )?;
        let searches = self.begin_search(&mut responder, sources.is_some());
        responder.requested_blocks = table.keys.len() as u32;
        // A fetch that waits for an offer may wait long, so no other waits for it.
        let operation = Operation::Fetch {
            from_peers: searches || sources.is_some(),
            is_shared: responder.stored,
        };
        let hold = store.claim(&table, WithCheckpoint::IfStored).hold;
        let (job, pending) = start_job(hold, operation, &responder);
        let submitted = self.submitted(&responder);
        let fetch = Fetch { job, sources, table, host, claim, responder };
        self.shared.send(Command::Fetch(Box::new(fetch), pending));
        Ok((submitted, own))
    }

    fn store(&self) -> Result<&Arc<Store>, Error> {
        let absent =
            || Error::Config("the engine has no store; give it one with `Config::store`".into());
        self.shared.store.get().ok_or_else(absent)
    }
}

/// The job of a session that has a CUDA event waits for that.
fn start_job(hold: Hold, operation: Operation, responder: &Responder) -> (Running, Pending) {
    let blocks = hold.blocks().to_vec();
    let (job, pending) = Running::prepare(hold, blocks, operation, responder.priority);
    if responder.after.is_none() {
        job.proceed();
    }
    (job, pending)
}

/// A table of the store's blocks, with no slots.
fn stored_table(store: &Store, keys: Keys, tokens: Range<u32>) -> Result<BlockTable, Error> {
    let table =
        BlockTable { keys, key_tokens: store.block_tokens, tokens, ..BlockTable::default() };
    table.check_tokens(store.block_tokens).map(|()| table)
}
