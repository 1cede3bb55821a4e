//! The calls on a [`Handle`] that open and use its store.

use std::sync::Arc;
use std::time::Instant;

use kvferry_transports::memory::Region;

use super::Handle;
use super::Hint;
use super::RequestOptions;
use super::Submitted;
use super::command::Command;
use crate::formatter::{BlockTable, Keys, Retention};
use crate::pool::{Access, PoolCore};
use crate::sessions::deposit::{Purpose, StoreSession, in_host_slots};
use crate::store::{Block, Claim, Leased, Operation, Store, StoreConfig};
use crate::trace::Event;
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
            let ids = [self.shared.incarnation, self.shared.next_id()];
            PoolCore::new(ids, Arc::clone(&self.settings().model), layout, region, || {})
        };
        let store = Store::open(config, self.settings(), allocate, pool)?;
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
        self.admit(&options, pool)?;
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
        Ok(self.stock(
            (Role::Deposit, options, started),
            (store, blocks, operation),
            Purpose::Deposit(pins),
        ))
    }

    /// Starts to bring blocks into the store's memory, from its disk and from `sources`.
    pub fn fetch(
        &self,
        options: RequestOptions,
        sources: Option<Arc<Hint>>,
        (keys, tokens): (Keys, std::ops::Range<u32>),
    ) -> Result<(Submitted, Claim), Error> {
        let (started, store) = (Instant::now(), self.store()?);
        let host = store.host_pool().ok_or(Error::Shutdown)?;
        self.admit(&options, &host)?;
        if store.totals().tier(Tier::Host).capacity_blocks == 0 {
            return Err(Error::Config("a fetch needs a host tier; see `StoreConfig::host`".into()));
        }
        keys.check()?;
        let mut table =
            BlockTable { keys, key_tokens: store.block_tokens, tokens, slots: Vec::new() };
        table.check_tokens(store.block_tokens)?;
        table.slots = in_host_slots(&table, &host, &[]).slots;
        let (blocks, [own, claim]) = (Block::all_of(&table), Claim::pair());
        let operation = Operation::Fetch { from_peers: sources.is_some() };
        let purpose = Purpose::Fetch { sources, table, host, claim };
        Ok((self.stock((Role::Fetch, options, started), (store, blocks, operation), purpose), own))
    }

    fn stock(
        &self,
        (role, options, started): (Role, RequestOptions, Instant),
        (store, blocks, operation): (&Arc<Store>, Vec<Block>, Operation),
        purpose: Purpose,
    ) -> Submitted {
        let (submitted, mut responder) = self.shared.open_session(role, options, started);
        responder.requested_blocks = blocks.len() as u32;
        if let Purpose::Fetch { sources: Some(hint), .. } = &purpose {
            responder.trace(|trace_record| {
                trace_record.events.push((hint.submitted, Event::HintSubmitted))
            });
        }
        let (hold, _) = store.claim(blocks.clone(), true);
        let (job, pending) = Store::prepare(hold, blocks, operation, responder.priority);
        if responder.after.is_none() {
            job.proceed();
        }
        self.shared
            .send(Command::Stock(Box::new(StoreSession { job, purpose, responder }), pending));
        submitted
    }

    fn store(&self) -> Result<&Arc<Store>, Error> {
        let absent =
            || Error::Config("the engine has no store; give it one with `Config::store`".into());
        self.shared.store.get().ok_or_else(absent)
    }
}
