//! The workloads: their models, and which slots each request uses.

use clap::ValueEnum;
use kvferry::{Blocks, Component, Dtype, Error, Model, Packing, Part, Pool, PoolSpec, Retention};
use serde::Serialize;

use super::Args;
use crate::cache;
use crate::engine_options::ProgressChoice;

pub(super) const SOURCE: u32 = 0;
pub(super) const TARGET: u32 = 1;
/// The one component of the small workloads, and that of the models.
const PAGES: &str = "pages";
const ATTENTION: &str = "attention";
/// The blocks in one `llama` request.
const BULK_BLOCKS: u32 = 256;

#[derive(ValueEnum, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Workload {
    /// One block of 4 KiB
    Block,
    /// 16 blocks of 4 KiB
    Small,
    /// 448 tokens of Qwen3-0.6B: 49 MiB in runs of 128 KiB
    Qwen3,
    /// 4,096 tokens of Llama-3.1-8B: 512 MiB in runs of 32 KiB
    Llama,
    /// One rank's quarter of 1,024 tokens of Llama-3.1-8B: 32 MiB in runs of 512 bytes
    Reshard,
}

pub(super) struct Work {
    pub(super) model: Model,
    component: &'static str,
    block_tokens: u32,
    blocks: u32,
    pub(super) target_tp: u32,
    pub(super) in_flight: u32,
    pub(super) has_bulk: bool,
    /// Whether the source's own thread serves each request, by polling its offer.
    pub(super) source_polls: bool,
    /// The slots from which each of the requests in flight draws its own.
    slots_each: u32,
    pub(super) warm_ups: u64,
    /// How many requests to make, including warm-ups.
    pub(super) requests: u64,
}

impl Work {
    pub(super) fn new(args: &Args) -> Result<Self, Error> {
        let llama = || Model::load("llama-3.1-8b", None);
        let pages = || {
            let parts = [Part::new("k", 1, 128, Dtype::Bf16)];
            let pages = Component::new(PAGES, Retention::Paged, [0], Packing::Row, parts);
            let bulk = args.beside_llama.then(llama).transpose()?;
            let others = bulk.iter().flat_map(Model::components).cloned();
            Model::new(
                "small",
                bulk.as_ref().map_or(1, Model::layers),
                [pages].into_iter().chain(others),
            )
        };
        let (model, component, block_tokens, blocks, target_tp, requests) = match args.workload {
            Workload::Block => (pages()?, PAGES, 16, 1, 1, 400),
            Workload::Small => (pages()?, PAGES, 16, 16, 1, 400),
            Workload::Qwen3 => (Model::load("qwen3-0.6b", None)?, ATTENTION, 64, 7, 1, 20),
            Workload::Llama => (llama()?, ATTENTION, 16, BULK_BLOCKS, 1, 6),
            Workload::Reshard => (llama()?, ATTENTION, 16, 64, 4, 6),
        };
        if args.beside_llama && component != PAGES {
            return Err(Error::Config("--beside-llama needs the workload block or small".into()));
        }
        if args.in_flight > 1 && target_tp > 1 {
            return Err(Error::Config(
                "reshard runs one request at a time; drop --in-flight".into(),
            ));
        }
        let blocks = args.tokens.map_or(blocks, |tokens| tokens.div_ceil(block_tokens));
        let as_the_peers = args.tokens.is_none() && args.in_flight == 1;
        let warm_ups = args.warm_ups * u64::from(args.in_flight);
        Ok(Self {
            model,
            component,
            block_tokens,
            blocks,
            target_tp,
            in_flight: args.in_flight,
            has_bulk: args.beside_llama,
            source_polls: args.engine.progress == ProgressChoice::Caller,
            slots_each: if as_the_peers { (2 * blocks).max(16) } else { blocks + 1 },
            warm_ups,
            requests: warm_ups + args.requests.unwrap_or(requests * u64::from(args.in_flight)),
        })
    }

    pub(super) fn spec(&self) -> PoolSpec {
        PoolSpec::new(BULK_BLOCKS, self.block_tokens).component_slots(self.component, self.slots())
    }

    fn slots(&self) -> u32 {
        self.slots_each.saturating_mul(self.in_flight)
    }

    /// A request's slots. No two of any `in_flight` consecutive requests share a slot.
    fn drawn_slots(&self, request: u64, side: u32) -> Vec<u32> {
        let first = (request % u64::from(self.in_flight)) as u32 * self.slots_each;
        let mut slots: Vec<_> = (first..first + self.slots_each).collect();
        fastrand::Rng::with_seed(cache::hash([request, side.into()])).shuffle(&mut slots);
        slots.truncate(self.blocks as usize);
        slots
    }

    pub(super) fn blocks(&self, pool: &Pool, request: u64, side: u32) -> Blocks {
        let keys = (0..self.blocks).map(|block| cache::hash([request, block.into()]).to_le_bytes());
        let blocks = Blocks::new(pool, keys, self.drawn_slots(request, side));
        if self.has_bulk { blocks.without(ATTENTION) } else { blocks }
    }

    /// The `llama` request that streams beside the timed ones.
    pub(super) fn bulk(pool: &Pool) -> Blocks {
        Blocks::new(pool, (0..BULK_BLOCKS).map(u32::to_le_bytes), 0..BULK_BLOCKS).without(PAGES)
    }

    /// Writes every slot, so that no page is first touched while timing.
    pub(super) fn fill(&self, pool: &Pool, side: u32) -> Result<(), Error> {
        let bulk = (0..BULK_BLOCKS).filter(|_| self.has_bulk).map(|slot| (ATTENTION, slot));
        (0..self.slots()).map(|slot| (self.component, slot)).chain(bulk).try_for_each(
            |(component, slot)| {
                let filled = contents(slot);
                cache::fill(
                    pool,
                    component,
                    slot,
                    if side == SOURCE { &filled } else { cache::POISONED },
                )
            },
        )
    }

    /// Checks the last requests: as many as were in flight.
    pub(super) fn find_fault(&self, pool: &Pool) -> Result<Option<String>, Error> {
        let last = self.requests.saturating_sub(self.in_flight.into())..self.requests;
        let mut pairs = last.flat_map(|request| {
            self.drawn_slots(request, SOURCE).into_iter().zip(self.drawn_slots(request, TARGET))
        });
        let check =
            |(from, to)| cache::find_fault(pool, self.component, to, &contents(from)).transpose();
        pairs.find_map(check).transpose()
    }
}

/// The source's pool is filled once, so contents follow its slots.
fn contents(source_slot: u32) -> impl Fn(u32) -> Option<u64> {
    move |row| Some(cache::hash([source_slot.into(), row.into()]))
}
