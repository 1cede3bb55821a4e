//! Runs the planner on random cases, and compares each byte with a naive model of the cache.
//!
//! `draw` and `memory` say who holds what, and where, without any of the planner's code.
//! `KVFERRY_TEST_SEED` is the first case's seed, and `KVFERRY_TEST_CASES` how many follow.

mod draw;
mod kernel;
mod leg;
mod memory;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic;

use fastrand::Rng;
use kvferry_transports::memory::cuda::{Device, download, upload};
use kvferry_transports::memory::{AXES, Place, Region, Strided};

use self::draw::{Case, Group, pick};
use self::leg::{Landed, Leg, Way};
use self::memory::Memory;
use super::layout::{Arrangement, PoolSpec, arrange, planes};
use super::{BlockTable, Model, Retention, Shard, Share, Side};
use super::{SlotTable, counterparts, covers_exactly, turns};

#[test]
fn plans_move_what_a_naive_copy_would() {
    seeds().for_each(|seed| drop(check_seed(seed, None, &[Way::Copy, Way::Pack])));
}

fn seeds() -> impl Iterator<Item = u64> {
    let setting = |name, default| std::env::var(name).map_or(default, |n| n.parse().unwrap());
    let first: u64 = setting("KVFERRY_TEST_SEED", 0);
    (0..setting("KVFERRY_TEST_CASES", 800)).map(move |case| first.wrapping_add(case))
}

/// Each way, with each alignment that one of its boxes had.
type Coverage = BTreeSet<(Way, usize)>;

fn check_seed(seed: u64, device: Option<&'static Device>, ways: &[Way]) -> Coverage {
    let mut rng = Rng::with_seed(seed);
    let case = Case::draw(&mut rng);
    panic::catch_unwind(|| check(&mut rng.clone(), &case, device, ways))
        .unwrap_or_else(|_| panic!("KVFERRY_TEST_SEED={seed} fails: {case:?}"))
}

fn check(rng: &mut Rng, case: &Case, device: Option<&'static Device>, ways: &[Way]) -> Coverage {
    let mut alignments = BTreeSet::new();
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
    let filled: Vec<_> = sources
        .iter()
        .map(|rank| region_of(&rank.picture(model, source, |_, _| true).0, device))
        .collect();

    // Only whole target blocks move, and state only if it is that of the request's last token.
    let Range { start, end } = target.tokens;
    let held = source.tokens.end.saturating_sub(start) / target.block * target.block;
    let reached = if source.tokens.end >= end { end } else { start + held };
    let arrives = |retention, token| match retention {
        Retention::Paged | Retention::Compressed { .. } => token < reached,
        _ => source.tokens.end == end,
    };

    // Every launch on a device finishes late, so there one rank stands for its group.
    for rank in if device.is_some() { vec![pick(rng, &to)] } else { to } {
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
            for &way in ways {
                let mut landed = Landed::new(region_of(&own.noise, device));
                for (&at, share) in feeding.iter().zip(&shares) {
                    let leg = Leg { model, share, ends: [&sources[at], &own], from: &filled[at] };
                    leg.run(rng, way, &mut landed);
                }
                let what = format!("rank {rank}, turn {turn}, {way:?}");
                assert!(landed.writes == once, "{what}: not each wanted byte is written once");
                let mut bytes = Vec::new();
                download(&landed.region, &whole(once.len()), &mut bytes).unwrap();
                assert!(bytes == expected, "{what}: wrong bytes");
                alignments.extend(landed.alignments.iter().map(|&bytes| (way, bytes)));
            }
        }
    }
    alignments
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
        let mut spec =
            PoolSpec::new(1, group.block / group.cp).layout(group.layout.unwrap_or_default());
        let (mut sizes, mut slots) = (Vec::new(), SlotTable::new());
        for (component, named) in model.components().iter().zip(named) {
            let needed = blocks_of(group.live(component), group.span(component)).len();
            let mut free: Vec<u32> = (0..needed as u32 + rng.u32(..3)).collect();
            rng.shuffle(&mut free);
            spec = spec.component_slots(component.name(), free.len() as u32);
            sizes.push(free.len() as u32);
            slots.push(named.then(|| free[..needed].into()));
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
        let pool = arrange((model, &shard), &spec, &planes, &addresses, buffer.as_slice()).unwrap();
        pool.layout.check(model, &shard).unwrap();

        let keys = blocks_of(group.tokens.clone(), key_tokens).map(u32::to_le_bytes).collect();
        let table = BlockTable {
            keys,
            key_tokens,
            tokens: group.tokens.clone(),
            slots,
            windows_from: group.windows_from,
        };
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
            let live = group.live(component);
            let block = live.start / group.span(component) + nth as u32;
            let mut held = group.held(self.shard.rank(), component, block);
            let Some(token) = held.nth(at.row as usize) else { continue };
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

fn blocks_of(tokens: Range<u32>, block: u32) -> Range<u32> {
    tokens.start / block..(tokens.end - 1) / block + 1
}

fn whole(len: usize) -> [Strided<1>; 1] {
    [Strided::new(len, [1; AXES], [Place::default()])]
}

fn region_of(bytes: &[u8], device: Option<&'static Device>) -> Region {
    let region = match device {
        Some(device) => device.allocate(bytes.len(), crate::test_permits().0).unwrap(),
        None => Region::private(bytes.len(), crate::test_permits().0).unwrap(),
    };
    upload(bytes, &region, &whole(bytes.len())).unwrap();
    region
}
