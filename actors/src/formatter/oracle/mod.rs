//! Runs the planner on random cases, and compares each byte with a naive model of the cache.
//!
//! `draw` and `memory` say who holds what, and where, without any of the planner's code.
//! `KVFERRY_TEST_SEED` is the first case's seed, and `KVFERRY_TEST_CASES` how many follow.

mod draw;
mod memory;

use std::ops::Range;
use std::panic;

use fastrand::Rng;
use kvferry_transports::memory::{AXES, Crew, Place, Region, Stores, Strided, gather, scatter};

use self::draw::{Case, Group, pick};
use self::memory::Memory;
use super::layout::{Arrangement, PoolSpec, arrange, planes};
use super::{BlockTable, Cursor, Extent, Model, Plan, Retention, Shard, Share, Side, Slice};
use super::{SlotTable, counterparts, covers_exactly, turns};

#[test]
fn plans_move_what_a_naive_copy_would() {
    let setting = |name, default| std::env::var(name).map_or(default, |n| n.parse().unwrap());
    let first: u64 = setting("KVFERRY_TEST_SEED", 0);
    for seed in (0..setting("KVFERRY_TEST_CASES", 800)).map(|case| first.wrapping_add(case)) {
        let mut rng = Rng::with_seed(seed);
        let case = Case::draw(&mut rng);
        let passed = panic::catch_unwind(|| check(&mut rng.clone(), &case)).is_ok();
        assert!(passed, "KVFERRY_TEST_SEED={seed} fails: {case:?}");
    }
}

fn check(rng: &mut Rng, case: &Case) {
    let Case { model, source, target, wanted } = case;
    let everything = vec![true; wanted.len()];
    let [from, to] = [source, target].map(|group| {
        let dp_group = rng.u32(..group.dp);
        let ranks = group.ranks_of(dp_group);
        assert_eq!(group.parallelism.dp_groups()[dp_group as usize], ranks);
        ranks
    });
    let sources: Vec<_> =
        from.iter().map(|&rank| Rank::new(rng, case, source, rank, &everything)).collect();
    let filled: Vec<_> =
        sources.iter().map(|rank| region_of(&rank.picture(model, source, |_, _| true).0)).collect();

    // Only whole target blocks move, and state only if it is that of the request's last token.
    let Range { start, end } = target.tokens;
    let held = source.tokens.end.saturating_sub(start) / target.block * target.block;
    let reached = if source.tokens.end >= end { end } else { start + held };
    let arrives = |retention, token| match retention {
        Retention::Paged => token < reached,
        _ => source.tokens.end == end,
    };

    for rank in to {
        let own = Rank::new(rng, case, target, rank, wanted);
        let (expected, once) = own.picture(model, target, arrives);
        let group = sources[0].shard.parallelism();
        let feeding = counterparts(&own.shard, group);
        for (position, other) in sources.iter().enumerate() {
            let fed = counterparts(&other.shard, own.shard.parallelism());
            assert_eq!(fed.contains(&own.shard.position()), feeding.contains(&position));
        }
        for turn in 0..turns(&own.shard, group) {
            let share = |&at: &usize| Share::new(model, &sources[at].shard, &own.shard, turn);
            let shares: Vec<_> = feeding.iter().map(share).collect();
            assert!(covers_exactly(model, &own.shard, &shares.iter().collect::<Vec<_>>()));
            for packed in [false, true] {
                let mut landed =
                    Landed { region: region_of(&own.noise), writes: vec![0; once.len()] };
                for (&at, share) in feeding.iter().zip(&shares) {
                    let leg = Leg { model, share, ends: [&sources[at], &own], from: &filled[at] };
                    leg.run(rng, packed, &mut landed);
                }
                let what = format!("rank {rank}, turn {turn}, packed {packed}");
                assert!(landed.writes == once, "{what}: not each wanted byte is written once");
                let mut bytes = Vec::new();
                gather(&landed.region, &whole(once.len()), &mut bytes).unwrap();
                assert!(bytes == expected, "{what}: wrong bytes");
            }
        }
    }
}

/// One rank's pool and request, as the oracle sees them and as the planner does.
struct Rank {
    memory: Memory,
    /// What the pool holds where it has nothing of the request.
    noise: Vec<u8>,
    shard: Shard,
    pool: Arrangement,
    table: BlockTable,
}

impl Rank {
    fn new(rng: &mut Rng, case: &Case, group: &Group, rank: u32, named: &[bool]) -> Self {
        let (model, key_tokens) = (&case.model, case.source.block);
        let mut spec = PoolSpec::new(1, group.block).layout(group.layout.unwrap_or_default());
        let (mut sizes, mut slots) = (Vec::new(), SlotTable::new());
        for (component, named) in model.components().iter().zip(named) {
            let needed = blocks_of(group.live(component), group.rows(component)).len();
            let mut free: Vec<u32> = (0..needed as u32 + rng.u32(..3)).collect();
            rng.shuffle(&mut free);
            spec = spec.component_slots(component.name(), free.len() as u32);
            sizes.push(free.len() as u32);
            slots.push(named.then(|| free[..needed].to_vec()));
        }
        let memory = Memory::new(rng, model, group, rank, &sizes);
        let mut noise = vec![0; memory.len + 1];
        rng.fill(&mut noise);

        let shard = group.parallelism.shard(model, rank).unwrap();
        let mut planes = planes(model, &shard, &spec).unwrap();
        for (plane, &(address, strides)) in planes.iter_mut().zip(&memory.registered) {
            (plane.offset, plane.strides) = (address, strides);
        }
        let addresses: Vec<_> = planes.iter().map(|plane| plane.offset).collect();
        let buffer = rng.bool().then_some(0..memory.len as u64);
        let pool = arrange(model, &spec, &planes, &addresses, buffer).unwrap();
        pool.layout.check(model, &shard).unwrap();

        let keys = blocks_of(group.tokens.clone(), key_tokens).map(u32::to_le_bytes).collect();
        let table = BlockTable { keys, key_tokens, tokens: group.tokens.clone(), slots };
        table.check(model, &pool.layout).unwrap();
        Self { memory, noise, shard, pool, table }
    }

    /// The pool once it holds the tokens that are `present`, and a 1 for each of their bytes.
    fn picture(
        &self,
        model: &Model,
        group: &Group,
        present: impl Fn(Retention, u32) -> bool,
    ) -> (Vec<u8>, Vec<u8>) {
        let (mut bytes, mut marks) = (self.noise.clone(), vec![0; self.noise.len()]);
        for at in &self.memory.elements {
            let component = &model.components()[at.component];
            let mut slots = self.table.slots[at.component].iter().flatten();
            let Some(nth) = slots.position(|&slot| slot == at.slot) else { continue };
            let (live, rows) = (group.live(component), group.rows(component));
            let token = (live.start / rows + nth as u32) * rows + at.row;
            if live.contains(&token) && present(component.retention(), token) {
                let name =
                    [at.component as u32, at.layer, at.part as u32, at.head, token, at.index];
                let seed = name.iter().fold(0, |seed, &n| seed * 1201 + u64::from(n));
                let size = component.parts()[at.part].dtype().bytes() as usize;
                Rng::with_seed(seed).fill(&mut bytes[at.address..][..size]);
                marks[at.address..][..size].fill(1);
            }
        }
        (bytes, marks)
    }

    fn side(&self) -> Side<'_> {
        Side { shard: &self.shard, layout: &self.pool.layout }
    }

    /// Safe code can make only regions of one span, so the pool's spans lie in one.
    fn flatten(&self, place: &mut Place) {
        place.offset += self.pool.spans[std::mem::take(&mut place.span)].start as usize;
    }
}

struct Landed {
    region: Region,
    writes: Vec<u8>,
}

impl Landed {
    fn note<const N: usize>(&mut self, boxes: &[Strided<N>]) {
        for runs in boxes {
            runs.for_each_run(|at, len| {
                self.writes[at[N - 1]..][..len].iter_mut().for_each(|n| *n += 1)
            });
        }
    }
}

/// One source's part in a delivery, driven as the sessions drive it.
struct Leg<'a> {
    model: &'a Model,
    share: &'a Share,
    ends: [&'a Rank; 2],
    from: &'a Region,
}

impl Leg<'_> {
    fn run(&self, rng: &mut Rng, packed: bool, landed: &mut Landed) {
        let Self { model, share, ends: [source, target], .. } = *self;
        let extent = target.table.extent(target.pool.layout.block_tokens);
        let found = source.table.find(&target.table, model, share);
        let blocks = found.blocks(&source.table, &extent, u32::MAX);
        let state = found.state && target.table.wants_state(model, share);
        let mut slices = Vec::from_iter(state.then_some(Slice::State));
        for layers in halves(rng, &share.layers) {
            let slice = |blocks| Slice::Paged { layers: layers.clone(), blocks };
            slices.extend(halves(rng, &(0..blocks)).map(slice));
        }

        let (sides, wanted) = (self.ends.map(Rank::side), &target.table.slots);
        let (mut moved, cost) = (0, Plan::between(model, share, sides).cost(&extent, wanted));
        assert_eq!(Plan::packing(model, share, sides).cost(&extent, wanted), cost);
        assert_eq!(Plan::unpacking(model, share, sides[1]).cost(&extent, wanted), cost);
        let charged = cost.bytes(&extent, blocks, state) as usize;
        let most = pick(rng, &[charged / 40 + 1, charged / 3 + 1, usize::MAX, usize::MAX]);
        for slice in slices {
            let send = if packed { Self::pack } else { Self::copy };
            moved += send(self, &extent, &found.slots, slice, &mut || rng.usize(1..=most), landed);
        }
        assert_eq!(moved, charged);
    }

    fn copy(
        &self,
        extent: &Extent,
        slots: &SlotTable,
        slice: Slice,
        budget: &mut dyn FnMut() -> usize,
        landed: &mut Landed,
    ) -> usize {
        let plan = Plan::between(self.model, self.share, self.ends.map(Rank::side)).fused();
        let (mut cursor, mut boxes, mut moved) = (Cursor::new(slice), Vec::new(), 0);
        loop {
            let (tables, budget) = ([slots, &self.ends[1].table.slots], budget());
            let (len, over) = cursor.advance(&plan, extent, tables, budget, &mut boxes);
            assert!(len <= budget && (len > 0 || over));
            for runs in &mut boxes {
                self.ends.iter().zip(&mut runs.places).for_each(|(end, place)| end.flatten(place));
            }
            Crew::new(1).copy([self.from, &landed.region], &boxes, Stores::Cached).unwrap();
            landed.note(&boxes);
            moved += len;
            if over {
                return moved;
            }
        }
    }

    fn pack(
        &self,
        extent: &Extent,
        slots: &SlotTable,
        slice: Slice,
        budget: &mut dyn FnMut() -> usize,
        landed: &mut Landed,
    ) -> usize {
        let [source, target] = self.ends;
        let packing = Plan::packing(self.model, self.share, self.ends.map(Rank::side));
        let unpacking = Plan::unpacking(self.model, self.share, target.side());
        let (mut reader, mut writer) = (Cursor::new(slice.clone()), Cursor::new(slice));
        let (mut boxes, mut moved) = (Vec::new(), 0);
        loop {
            let (mut chunk, budget) = (Vec::new(), budget());
            let (len, sent) = reader.advance(&packing, extent, [slots], budget, &mut boxes);
            assert!(len <= budget && (len > 0 || sent));
            boxes.iter_mut().for_each(|runs| source.flatten(&mut runs.places[0]));
            gather(self.from, &boxes, &mut chunk).unwrap();

            let tables = [&target.table.slots];
            let placed = writer.advance(&unpacking, extent, tables, chunk.len(), &mut boxes);
            assert_eq!(placed, (len, sent));
            boxes.iter_mut().for_each(|runs| target.flatten(&mut runs.places[0]));
            scatter(&chunk, &landed.region, &boxes, Stores::Cached).unwrap();
            landed.note(&boxes);
            moved += len;
            if sent {
                return moved;
            }
        }
    }
}

fn blocks_of(tokens: Range<u32>, block: u32) -> Range<u32> {
    tokens.start / block..(tokens.end - 1) / block + 1
}

fn halves(rng: &mut Rng, range: &Range<u32>) -> [Range<u32>; 2] {
    let middle = if rng.bool() { range.end } else { rng.u32(range.start..=range.end) };
    [range.start..middle, middle..range.end]
}

fn whole(len: usize) -> [Strided<1>; 1] {
    [Strided::new(len, [1; AXES], [Place::default()])]
}

fn region_of(bytes: &[u8]) -> Region {
    let region = Region::private(bytes.len()).unwrap();
    scatter(bytes, &region, &whole(bytes.len()), Stores::Cached).unwrap();
    region
}
