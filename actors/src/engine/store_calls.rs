//! The calls on a [`Handle`] that open and use its store.

use std::sync::Arc;
use std::time::Instant;

use kvferry_transports::memory::Region;

use super::command::Command;
use super::handle::Handle;
use super::submitted::Submitted;
use crate::formatter::{BlockTable, Keys, Retention};
use crate::pool::{Access, PoolCore};
use crate::sessions::{Deposit, Fetch, RequestOptions, Responder, in_host_slots};
use crate::store::{Block, Claim, Leased, Operation, Pending, Running, Store, StoreConfig};
use crate::{Error, Lane, Role, Tier};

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

    /// Stops the store's threads, and frees its memory and its folder.
    pub fn close_store(&self) {
        self.shared.store.get().inspect(|store| store.close());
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
        mut table: BlockTable,
    ) -> Result<Submitted, Error> {
        let (started, store) = (Instant::now(), self.store()?);
        self.check(&options, pool)?;
        if [pool.block_tokens(), table.key_tokens] != [store.block_tokens; 2] {
            return Err(Error::Blocks(format!(
                "the store's blocks have {} tokens, so those of a deposit must too",
                store.block_tokens
            )));
        }
        for (component, slots) in pool.model.components().iter().zip(&mut table.slots) {
            match (component.retention(), &slots) {
                (Retention::Paged, Some(_)) => {}
                (Retention::Paged, None) => {
                    return Err(Error::Blocks(format!(
                        "a deposit needs `{}` too",
                        component.name()
                    )));
                }
                _ => *slots = None,
            }
        }
        let pins = pool.lease_table(&table, None, Access::Read)?;
        let blocks = Block::all_of(&table);
        let operation =
            Operation::Deposit(Leased { pool: Arc::clone(pool), table: Arc::new(table) });
        let mut responder =
            Responder::admit(&self.shared.accounting, Role::Deposit, options, started)?;
        let (job, pending) = start_job(store, blocks, operation, &mut responder);
        let submitted = self.submitted(&responder);
        self.shared.send(Command::Deposit(Box::new(Deposit { job, pins, responder }), pending));
        Ok(submitted)
    }

    /// Starts to bring blocks into the store's memory, from its disk and from hinted sources.
    pub fn fetch(
        &self,
        options: RequestOptions,
        (keys, tokens): (Keys, std::ops::Range<u32>),
    ) -> Result<(Submitted, Claim), Error> {
        let (started, store) = (Instant::now(), self.store()?);
        let host = store.host_pool().ok_or(Error::Shutdown)?;
        self.check(&options, &host)?;
        if store.totals().tier(Tier::Host).capacity_blocks == 0 {
            return Err(Error::Config("a fetch needs a host tier; see `StoreConfig::host`".into()));
        }
        keys.check()?;
        let mut table = BlockTable {
            keys,
            key_tokens: store.block_tokens,
            tokens,
            slots: Default::default(),
            windows_from: 0,
        };
        table.check_tokens(store.block_tokens)?;
        table.slots = in_host_slots(&table, &host, &[]).slots;
        let (blocks, [own, claim]) = (Block::all_of(&table), Claim::pair());
        let (mut responder, sources) = Responder::admit_hinted(
            &self.shared.accounting,
            (Role::Fetch, false),
            options,
            started,
        )?;
        let operation = Operation::Fetch { from_peers: sources.is_some() };
        let (job, pending) = start_job(store, blocks, operation, &mut responder);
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
fn start_job(
    store: &Arc<Store>,
    blocks: Vec<Block>,
    operation: Operation,
    responder: &mut Responder,
) -> (Running, Pending) {
    responder.requested_blocks = blocks.len() as u32;
    let (hold, _) = store.claim(blocks.clone(), true);
    let (job, pending) = Store::prepare(hold, blocks, operation, responder.priority);
    if responder.after.is_none() {
        job.proceed();
    }
    (job, pending)
}
