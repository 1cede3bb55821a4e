//! A rank's process, and what it keeps between a test's steps.
//!
//! Block `n` of a prompt has the key `n`, and lies in slot `n + 1` at a source and in slot
//! `slots - 1 - n` at a target, unless a test says otherwise.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut, Range};
use std::time::{Duration, Instant};

use kvferry::{
    Blocks, Cause, Component, Config, Dtype, Engine, Lane, Model, OfferStream, Outcome,
    Parallelism, Pool, PoolSpec, Progress, Request, Stats, Transfer, Transport,
};
use serde::{Deserialize, Serialize};

use crate::cache;
use crate::process::{PATIENCE, Process};

pub(crate) const KV: &str = "attention";
pub(crate) const BLOCK_TOKENS: u32 = 16;
/// Of the default model: 4 layers, K and V, 4 heads of 128 two-byte elements.
pub(crate) const BLOCK_BYTES: u64 = 128 << 10;

/// A transport and a lane.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Way {
    Mapped,
    Packed,
    PackedOverTcp,
    BuiltInTcp,
    /// Between pools that the engine allocated, UCX makes each put one copy.
    Put,
    /// Into the caller's memory, and over TCP, puts are emulated with messages, which land late.
    PutIntoCallers,
    PutOverTcp,
    /// Between two callers' memory.
    Read,
    /// Without RDMA, its puts between host rings are emulated too.
    Staged,
}

/// Makes a test of each function for each way.
macro_rules! on_every_way {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::rank::on_every_way!(@ $test:
                mapped Mapped, packed Packed, packed_over_tcp PackedOverTcp,
                built_in_tcp BuiltInTcp, put Put, put_into_callers PutIntoCallers, put_over_tcp PutOverTcp,
                read Read, staged Staged);
        }
    )*};
    (@ $test:ident: $($name:ident $way:ident),*) => {$(
        #[test]
        fn $name() {
            super::$test($crate::rank::Way::$way);
        }
    )*};
}
pub(crate) use on_every_way;

impl Way {
    pub(crate) fn lane(self) -> Lane {
        match self {
            Self::Mapped => Lane::Mapped,
            Self::Read => Lane::Read,
            Self::Staged => Lane::Staged,
            Self::Put | Self::PutIntoCallers | Self::PutOverTcp => Lane::Put,
            Self::Packed | Self::PackedOverTcp | Self::BuiltInTcp => Lane::Packed,
        }
    }

    /// Whether the source writes to the target's slots, so that they may need a quarantine.
    pub(crate) fn source_writes(self) -> bool {
        matches!(self.lane(), Lane::Mapped | Lane::Put)
    }

    /// How far a source's chunks may run ahead of its `write_done`s. That is a window of 16 MiB where
    /// it counts a chunk only once the target has answered for it.
    pub(crate) fn unconfirmed_blocks(self) -> u32 {
        if matches!(self, Self::Read | Self::Staged | Self::BuiltInTcp) { 128 } else { 0 }
    }

    pub(crate) fn variables(self) -> &'static [(&'static str, &'static str)] {
        if matches!(self, Self::PackedOverTcp | Self::PutOverTcp) {
            &[("UCX_TLS", "tcp")]
        } else {
            &[]
        }
    }

    /// Naming UCX makes a test fail, not fall back, where it cannot load.
    pub(crate) fn transport(self) -> Transport {
        if self == Self::BuiltInTcp { Transport::Tcp } else { Transport::Ucx }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) way: Way,
    pub(crate) model: Model,
    pub(crate) parallelism: Parallelism,
    pub(crate) rank: u32,
    pub(crate) slots: u32,
    pub(crate) listen: SocketAddr,
    pub(crate) max_sessions: usize,
    pub(crate) tcp_streams: usize,
    pub(crate) progress: Progress,
}

impl Setup {
    pub(crate) fn new(way: Way) -> Self {
        let model = Model::new("test", 4, [Component::attention(0..4, 4, 128, Dtype::Bf16)]);
        Self {
            way,
            model: model.unwrap(),
            parallelism: Parallelism::default(),
            rank: 0,
            slots: 16,
            listen: ([127, 0, 0, 1], 0).into(),
            max_sessions: 16_384,
            tcp_streams: 2,
            progress: Progress::Thread,
        }
    }

    pub(crate) fn slots(self, slots: u32) -> Self {
        Self { slots, ..self }
    }

    pub(crate) fn shard(&self, tp: u32, pp: u32, rank: u32) -> Self {
        Self { parallelism: Parallelism::new(tp, pp), rank, ..self.clone() }
    }

    pub(crate) fn config(&self) -> Config {
        let shard = self.parallelism.shard(&self.model, self.rank).unwrap();
        let config = Config::new(self.model.clone()).shard(shard).listen(self.listen);
        let config = config.transport(self.way.transport()).lane(self.way.lane());
        let config = config.tcp_streams(self.tcp_streams).progress(self.progress);
        config.timeout(PATIENCE).max_sessions(self.max_sessions)
    }

    pub(crate) fn start(&self) -> Rank {
        self.start_with(&[], &[])
    }

    pub(crate) fn start_with(&self, wrapper: &[&str], variables: &[(&str, &str)]) -> Rank {
        let mut process = Process::spawn(wrapper, &[self.way.variables(), variables].concat());
        let address =
            process.with(self.clone(), |local, setup| local.start(&setup, setup.config()));
        Rank { process, address }
    }

    pub(crate) fn pair(&self) -> (Rank, Rank) {
        (self.start(), self.start())
    }
}

/// The parent's handle.
pub(crate) struct Rank {
    pub(crate) process: Process,
    pub(crate) address: SocketAddr,
}

impl Deref for Rank {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Rank {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Rank {
    pub(crate) fn offer(&mut self, id: &str, blocks: Range<u32>) {
        self.with((id.to_owned(), blocks), |local, (id, blocks)| {
            let transfer = local.engine().offer(&id, local.filled(blocks)).unwrap();
            local.transfers.insert(id, transfer);
        });
    }

    /// Offers `blocks`, of which only the first `ready` may move until the stream is finished.
    pub(crate) fn stream(&mut self, id: &str, blocks: u32, ready: u32) {
        self.with((id.to_owned(), blocks, ready), |local, (id, blocks, ready)| {
            let mut stream = local.engine().stream(&id, local.filled(0..blocks)).unwrap();
            stream.ready(0..4, ready * BLOCK_TOKENS).unwrap();
            local.streams.insert(id, stream);
        });
    }

    pub(crate) fn finish(&mut self, id: &str) {
        self.with(id.to_owned(), |local, id| {
            local.transfers.insert(id.clone(), local.streams.remove(&id).unwrap().finish());
        });
    }

    pub(crate) fn deliver(&mut self, id: &str, sources: &[SocketAddr], blocks: Range<u32>) {
        self.with((id.to_owned(), sources.to_vec(), blocks), |local, (id, sources, blocks)| {
            local.deliver(&id, Request::new(&id), &sources, blocks);
        });
    }

    pub(crate) fn outcome(&mut self, id: &str) -> Ended {
        self.with(id.to_owned(), |local, id| Ended::from(local.outcome(&id)))
    }

    pub(crate) fn fetch(&mut self, id: &str, sources: &[SocketAddr], blocks: Range<u32>) -> Ended {
        self.deliver(id, sources, blocks);
        self.outcome(id)
    }

    /// Checks that the target holds `blocks`, and that every other slot is still poisoned.
    pub(crate) fn assert_holds_only(&mut self, blocks: Range<u32>) {
        self.with(blocks, |local, blocks| {
            local.assert_holds(blocks.clone());
            local.assert_poisoned(0..blocks.start);
            local.assert_poisoned(blocks.end..local.slots);
        });
    }

    /// Waits until no session, pin or quarantined slot is left.
    pub(crate) fn assert_settles(&mut self) {
        self.run(|local| {
            local.until(|now| {
                [now.sessions, now.pinned_slots, now.waiting_requests, now.quarantined_slots]
                    == [0; 4]
                    && now.oldest_quarantine.is_zero()
            });
            (0..local.slots).for_each(|slot| drop(local.pool().write(KV, slot).unwrap()));
        });
    }

    /// Blocks and bytes written, then delivered, and bytes discarded.
    pub(crate) fn ledger(&mut self) -> [u64; 5] {
        self.run(|local| {
            let Stats { source_write: sent, remote_deliver: got, discarded_bytes, .. } =
                local.engine().stats();
            [sent.blocks, sent.bytes, got.blocks, got.bytes, discarded_bytes]
        })
    }
}

/// The part of an outcome that crosses to the parent.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ended {
    pub(crate) status: String,
    pub(crate) cause: Option<Cause>,
    pub(crate) blocks: u32,
    pub(crate) usable_tokens: u32,
    pub(crate) bytes: u64,
    pub(crate) quarantined: Vec<u32>,
    pub(crate) duration: Duration,
    pub(crate) ways: Vec<(Lane, String)>,
}

impl From<&Outcome> for Ended {
    fn from(outcome: &Outcome) -> Self {
        assert_eq!(
            outcome.phases.intervals().into_iter().flatten().sum::<Duration>(),
            outcome.duration
        );
        Self {
            status: outcome.status.to_string(),
            cause: outcome.cause.clone(),
            blocks: outcome.committed_blocks,
            usable_tokens: outcome.usable_tokens,
            bytes: outcome.bytes,
            quarantined: outcome
                .quarantine
                .iter()
                .flat_map(|held| held.slots(KV))
                .copied()
                .collect(),
            duration: outcome.duration,
            ways: outcome
                .transmissions
                .iter()
                .map(|sent| (sent.lane, sent.route.clone()))
                .collect(),
        }
    }
}

impl Ended {
    #[track_caller]
    pub(crate) fn assert(&self, status: &str, blocks: u32, cause: Option<Cause>) {
        assert_eq!((&*self.status, self.blocks, &self.cause), (status, blocks, &cause));
    }

    pub(crate) fn reason(&self) -> String {
        self.cause.as_ref().map(ToString::to_string).unwrap_or_default()
    }
}

/// The child's state.
#[derive(Default)]
pub(crate) struct Local {
    pub(crate) transfers: HashMap<String, Transfer>,
    pub(crate) streams: HashMap<String, OfferStream>,
    pub(crate) outcomes: HashMap<String, Outcome>,
    pub(crate) pool: Option<Pool>,
    pub(crate) engine: Option<Engine>,
    pub(crate) slots: u32,
}

impl Local {
    pub(crate) fn start(&mut self, setup: &Setup, config: Config) -> SocketAddr {
        let engine = Engine::start(config).unwrap();
        let spec = PoolSpec::new(setup.slots, BLOCK_TOKENS);
        let pool = if matches!(setup.way, Way::PutIntoCallers | Way::Read) {
            let bytes = spec.bytes(engine.model(), engine.shard()).unwrap();
            let mut memory = memmap2::MmapMut::map_anon(bytes as usize).unwrap();
            let base = memory.as_mut_ptr();
            // SAFETY: the mapping has the spec's size, and the pool now owns it.
            unsafe {
                engine.register(&spec, memory, |plane| {
                    (base.add(plane.offset as usize), plane.strides)
                })
            }
        } else {
            engine.allocate(&spec)
        };
        let pool = pool.unwrap();
        (0..setup.slots).for_each(|slot| cache::fill(&pool, KV, slot, cache::POISONED).unwrap());
        (self.pool, self.slots) = (Some(pool), setup.slots);
        self.engine.insert(engine).address()
    }

    pub(crate) fn engine(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }

    pub(crate) fn pool(&self) -> &Pool {
        self.pool.as_ref().unwrap()
    }

    /// Fills a source's slots for `blocks`, unless an earlier offer has them pinned.
    pub(crate) fn filled(&self, blocks: Range<u32>) -> Blocks {
        for block in blocks.clone() {
            let filled = cache::fill(self.pool(), KV, block + 1, &contents(block));
            assert!(matches!(filled, Ok(()) | Err(kvferry::Error::SlotBusy { .. })));
        }
        named(self.pool(), blocks, |block| block + 1)
    }

    pub(crate) fn wanted(&self, blocks: Range<u32>) -> Blocks {
        named(self.pool(), blocks, |block| self.slot(block))
    }

    pub(crate) fn slot(&self, block: u32) -> u32 {
        self.slots - 1 - block
    }

    pub(crate) fn deliver(
        &mut self,
        id: &str,
        request: Request,
        from: &[SocketAddr],
        blocks: Range<u32>,
    ) {
        self.engine().hint(id, from).unwrap();
        let transfer = self.engine().deliver(request, self.wanted(blocks)).unwrap();
        self.transfers.insert(id.into(), transfer);
    }

    pub(crate) fn outcome(&mut self, id: &str) -> &Outcome {
        if let Some(transfer) = self.transfers.remove(id) {
            assert!(transfer.wait_timeout(PATIENCE / 2), "`{id}` hangs");
            self.outcomes.insert(id.into(), transfer.wait());
        }
        &self.outcomes[id]
    }

    pub(crate) fn assert_holds(&self, blocks: Range<u32>) {
        for block in blocks {
            let fault = cache::find_fault(self.pool(), KV, self.slot(block), &contents(block));
            assert_eq!(fault.unwrap(), None);
        }
    }

    pub(crate) fn assert_poisoned(&self, blocks: Range<u32>) {
        for slot in blocks.map(|block| self.slot(block)) {
            assert_eq!(cache::find_fault(self.pool(), KV, slot, cache::POISONED).unwrap(), None);
        }
    }

    pub(crate) fn until(&self, holds: impl Fn(Stats) -> bool) {
        until(|| holds(self.engine().stats()));
    }
}

/// For a state that raises no event.
#[track_caller]
pub(crate) fn until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE / 2, "the state never came");
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub(crate) fn named(pool: &Pool, blocks: Range<u32>, slot: impl Fn(u32) -> u32) -> Blocks {
    let tokens = blocks.start * BLOCK_TOKENS..blocks.end * BLOCK_TOKENS;
    Blocks::new(pool, blocks.clone().map(u32::to_be_bytes), blocks.map(slot)).tokens(tokens)
}

pub(crate) fn contents(block: u32) -> impl Fn(u32) -> Option<u64> {
    move |row| Some(cache::hash([block.into(), row.into()]))
}
