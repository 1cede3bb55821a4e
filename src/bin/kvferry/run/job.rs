//! What every rank of a run knows: the two groups, the requests, and where their blocks lie.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use kvferry::{
    Blocks, Component, Engine, Error, Group, Model, Parallelism, Pool, PoolSpec, Retention, Shard,
};

use super::Args;
use crate::spec::Spec;
use crate::{Failure, cache};

/// Slots that no request uses, and that must stay poisoned.
const SPARE_SLOTS: u32 = 2;
/// The library's limits, checked here before any rank starts.
const MAX_ID_BYTES: usize = 1024;
const MAX_BLOCKS: u32 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) enum Side {
    Prefill,
    Decode,
}

pub(super) struct Job<'a> {
    pub(super) args: &'a Args,
    pub(super) model: Model,
    pub(super) prefill: Parallelism,
    pub(super) decode: Parallelism,
}

/// One process of the run.
pub(super) struct Rank<'a> {
    pub(super) job: &'a Job<'a>,
    pub(super) side: Side,
    pub(super) dp_group: u32,
    pub(super) engine: Engine,
    pub(super) pool: Pool,
    /// The address of every engine, prefill's first.
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) world: Group,
    /// The ranks of this side that serve the same requests.
    pub(super) peers: Group,
}

/// Where one component of one request lies in a pool.
pub(super) struct Placement<'a> {
    pub(super) component: &'a Component,
    /// The tokens, or rows of state, that the component keeps.
    pub(super) live: Range<u32>,
    /// How many of those a slot spans.
    span: u32,
    /// The context ranks that share those, how many tokens each takes at a time, and this one's turn.
    dealing: [u32; 3],
    pub(super) slots: Vec<u32>,
}

impl<'a> Job<'a> {
    pub(super) fn new(args: &'a Args) -> Result<Self, Failure> {
        let (shape, model) = (&args.shape, args.shape.load_model()?);
        let (prefill, decode) = (shape.prefill.parallelism(), shape.decode.parallelism());
        let job = Self { args, model, prefill, decode };
        if job.request_id(args.requests - 1).len() > MAX_ID_BYTES {
            let reason =
                format!("over the limit of {MAX_ID_BYTES} bytes in a request id; shorten it");
            return Err(Failure::Input(reason));
        }
        for side in [Side::Prefill, Side::Decode] {
            job.shard(side, 0)?;
            if job.spec(side).device(0).is_some() {
                args.engine.check_on_a_gpu()?;
            }
            let blocks = shape.tokens.div_ceil(job.spec(side).key_tokens());
            if blocks.saturating_mul(job.wave()) > MAX_BLOCKS {
                return Err(Failure::Input(format!(
                    "over the limit of {MAX_BLOCKS} blocks in flight; use fewer --tokens, larger \
                     blocks or a smaller --in-flight"
                )));
            }
        }
        Ok(job)
    }

    /// What the two sides must agree on when they are started apart. Engines compare the models.
    pub(super) fn description(&self) -> String {
        let Args { shape, requests, in_flight, source_blocks, stage, .. } = self.args;
        let (tokens, prefill, decode) = (shape.tokens, &shape.prefill, &shape.decode);
        let mut flags = format!(
            "--tokens {tokens} --prefill {prefill} --decode {decode} --requests {requests} \
             --in-flight {in_flight}"
        );
        flags.extend(self.args.request_id.iter().map(|id| format!(" --request-id {id}")));
        flags.extend(source_blocks.map(|blocks| format!(" --source-blocks {blocks}")));
        let stage = stage.and_then(|fault| clap::ValueEnum::to_possible_value(&fault));
        flags.extend(stage.map(|fault| format!(" --stage {}", fault.get_name())));
        flags
    }

    pub(super) fn check_agreement(&self, descriptions: &[String]) -> Result<(), Failure> {
        match descriptions.iter().find(|other| **other != descriptions[0]) {
            None => Ok(()),
            Some(other) => Err(Failure::Input(format!(
                "the sides differ; give both the same flags\n  prefill: {}\n  decode:  {other}",
                descriptions[0]
            ))),
        }
    }

    pub(super) fn request_id(&self, request: u32) -> String {
        match (&self.args.request_id, request + 1) {
            (None, number) => number.to_string(),
            (Some(id), 1) => id.clone(),
            (Some(id), number) => format!("{id}-{number}"),
        }
    }

    pub(super) fn place(&self, world_rank: u32) -> (Side, u32) {
        let decode_rank = world_rank.checked_sub(self.prefill.ranks());
        decode_rank.map_or((Side::Prefill, world_rank), |rank| (Side::Decode, rank))
    }

    pub(super) fn shard(&self, side: Side, rank: u32) -> Result<Shard, Error> {
        self.parallelism(side).shard(&self.model, rank)
    }

    pub(super) fn dp_group(&self, side: Side, rank: u32) -> u32 {
        let groups = self.parallelism(side).dp_groups();
        groups.iter().position(|group| group.contains(&rank)).unwrap_or(0) as u32
    }

    pub(super) fn pool_spec(&self, side: Side, rank: u32) -> PoolSpec {
        let spec = PoolSpec::new(1, self.spec(side).block()).layout(self.spec(side).layout());
        let spec = self.spec(side).device(rank).into_iter().fold(spec, PoolSpec::device);
        self.model.components().iter().fold(spec, |spec, component| {
            spec.component_slots(component.name(), self.slots(side, component))
        })
    }

    /// The host memory that a rank's pool takes.
    pub(super) fn pool_bytes(&self, world_rank: u32) -> Result<u64, Error> {
        let (side, rank) = self.place(world_rank);
        let bytes = self.pool_spec(side, rank).bytes(&self.model, &self.shard(side, rank)?)?;
        Ok(if self.spec(side).device(rank).is_some() { 0 } else { bytes })
    }

    /// A minute, and more for a wave that would outlast that at 20 MB/s.
    pub(super) fn timeout(&self) -> Duration {
        let tokens = u64::from(self.args.shape.tokens);
        let request = self.model.bytes_per_token().saturating_mul(tokens) / 20_000_000;
        Duration::from_secs(request.saturating_mul(self.wave().into()).saturating_add(60))
    }

    /// The tokens that prefill holds.
    pub(super) fn source_tokens(&self) -> u32 {
        let blocks = self.args.source_blocks.unwrap_or(u32::MAX);
        blocks.saturating_mul(self.key_tokens()).min(self.args.shape.tokens)
    }

    pub(super) fn key_tokens(&self) -> u32 {
        self.args.shape.prefill.key_tokens()
    }

    pub(super) fn slots(&self, side: Side, component: &Component) -> u32 {
        self.placement((side, 0), component).1 * self.wave() + SPARE_SLOTS
    }

    /// A placement without its slots, and how many it needs.
    fn placement<'c>(
        &self,
        (side, rank): (Side, u32),
        component: &'c Component,
    ) -> (Placement<'c>, u32) {
        let (tokens, spec) = (self.args.shape.tokens, self.spec(side));
        let (live, span) = match component.retention() {
            Retention::Window { tokens: window } => {
                (tokens.saturating_sub(window)..tokens, spec.block())
            }
            Retention::Chunk { tokens: chunk } => {
                ((tokens - 1) / chunk * chunk..tokens, spec.block())
            }
            Retention::State { rows } => (0..rows, rows),
            _ => (0..tokens, spec.key_tokens()),
        };
        let dealing = match component.retention().is_paged() {
            true => [spec.cp(), spec.interleave(), rank % spec.cp()],
            false => [1, 1, 0],
        };
        let slots = live.end.div_ceil(span) - live.start / span;
        (Placement { component, live, span, dealing, slots: Vec::new() }, slots)
    }

    fn wave(&self) -> u32 {
        self.args.in_flight.min(self.args.requests)
    }

    pub(super) fn spec(&self, side: Side) -> &Spec {
        if side == Side::Prefill { &self.args.shape.prefill } else { &self.args.shape.decode }
    }

    fn parallelism(&self, side: Side) -> &Parallelism {
        if side == Side::Prefill { &self.prefill } else { &self.decode }
    }
}

impl<'a> Rank<'a> {
    /// Assigns shuffled slots to those of the wave's requests that this rank serves.
    pub(super) fn assign_slots(&self, wave: Range<u32>) -> Vec<(u32, Vec<Placement<'a>>)> {
        let (job, side) = (self.job, self.side);
        let mut random =
            fastrand::Rng::with_seed(cache::hash([wave.start, self.world.rank()].map(u64::from)));
        let groups = job.parallelism(side).dp_groups().len() as u32;
        let served = wave.filter(|request| request % groups == self.dp_group);
        let mut assigned: Vec<_> = served.map(|request| (request, Vec::new())).collect();
        for component in job.model.components() {
            let mut free: Vec<_> = (0..job.slots(side, component)).collect();
            random.shuffle(&mut free);
            for (_, placements) in &mut assigned {
                let (placement, needed) =
                    job.placement((side, self.engine.shard().rank()), component);
                let slots = free.split_off(free.len() - needed as usize);
                placements.push(Placement { slots, ..placement });
            }
        }
        assigned
    }

    /// The first `tokens` of a request, in these places.
    pub(super) fn blocks(&self, request: u32, tokens: u32, placements: &[Placement<'_>]) -> Blocks {
        let keys = (0..tokens.div_ceil(self.job.key_tokens())).map(|block| key(request, block));
        let blocks = Blocks::new(&self.pool, keys.map(u64::to_le_bytes), []);
        let blocks = blocks.tokens(0..tokens).key_tokens(self.job.key_tokens());
        placements.iter().fold(blocks, |blocks, placement| {
            let slots = placement.slots_for(tokens, self.job);
            match slots {
                [] if !placement.is_paged() => blocks,
                _ => blocks.component(placement.component.name(), slots.iter().copied()),
            }
        })
    }
}

impl Placement<'_> {
    pub(super) fn is_paged(&self) -> bool {
        self.component.retention().is_paged()
    }

    /// The slots that a prefix of `tokens` fills. Windows and state exist only at the very end.
    pub(super) fn slots_for(&self, tokens: u32, job: &Job<'_>) -> &[u32] {
        match self.is_paged() {
            true => &self.slots[..tokens.div_ceil(self.span) as usize],
            false if tokens == job.args.shape.tokens => &self.slots,
            false => &[],
        }
    }

    /// What the placement's `index`th slot holds.
    pub(super) fn contents(
        &self,
        job: &Job<'_>,
        request: u32,
        index: usize,
    ) -> impl Fn(u32) -> Option<u64> {
        let first = (self.live.start / self.span + index as u32) * self.span;
        let (key_tokens, row_tokens) = (job.key_tokens(), self.component.retention().row_tokens());
        let [ranks, interleave, turn] = self.dealing;
        let rows_a_turn = (interleave / row_tokens).max(1);
        move |row| {
            let of_all_ranks = (row / rows_a_turn * ranks + turn) * rows_a_turn + row % rows_a_turn;
            let last_token = (first / row_tokens + of_all_ranks + 1) * row_tokens - 1;
            let is_here = |token: &u32| self.live.contains(token) && *token < first + self.span;
            let token = Some(last_token).filter(is_here)?;
            Some(cache::hash([key(request, token / key_tokens), token.into()]))
        }
    }
}

/// Stands for the first token, which prefill samples.
pub(super) fn payload(request: u32) -> [u8; 4] {
    (key(request, u32::MAX) as u32).to_le_bytes()
}

fn key(request: u32, block: u32) -> u64 {
    cache::hash([u64::from(request) << 32 | u64::from(block)])
}
