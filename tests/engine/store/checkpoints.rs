//! Windows and recurrent state in a store.

use std::net::SocketAddr;
use std::ops::Range;

use kvferry::{
    Blocks, Cause, Component, Dtype, Engine, Layout, Model, Outcome, Packing, Part, Pool, PoolSpec,
    Request, Retention, Tier,
};

use super::stocked::{Tiers, key};
use crate::cache;
use crate::process::Process;
use crate::rank::{KV, Local, Rank, Setup, Way, on_every_way};

on_every_way!(a_peer_serves_a_checkpoint_from_any_tier_to_any_shape);

const WINDOW: u32 = 40;
/// Of a checkpoint after the first 48 tokens: three blocks of the window, and the state.
const PIECES: u32 = 1 + 3;

pub(super) fn hybrid(way: Way) -> Setup {
    let part = |dim| [Part::new("x", 2, dim, Dtype::Int8)];
    let window = Component::new(
        "window",
        Retention::Window { tokens: WINDOW },
        [4],
        Packing::Row,
        part(1000),
    );
    let state =
        Component::new("state", Retention::State { rows: 3 }, [4, 5], Packing::Row, part(25_000));
    let model =
        Model::new("hybrid", 6, [Component::attention(0..4, 4, 128, Dtype::Bf16), window, state]);
    Setup { model: model.unwrap(), ..Setup::new(way) }
}

pub(super) fn start(setup: &Setup, tiers: &Tiers) -> Rank {
    let mut process = Process::spawn(&[], setup.way.variables());
    let address = process.with((setup.clone(), tiers.clone()), |local, (setup, tiers)| {
        local.engine.insert(Engine::start(setup.config().store(tiers.config())).unwrap()).address()
    });
    Rank { process, address }
}

/// The one prompt up to a token, in a pool of its own, with keys of 16 tokens.
pub(super) struct Prompt {
    pool: Pool,
    end: u32,
    windows_from: u32,
    /// The same prompt has another state under other weights.
    weights: u64,
}

impl Prompt {
    pub(super) fn poisoned(local: &Local, (block, layout): (u32, Layout), end: u32) -> Self {
        let spec = PoolSpec::new(end.div_ceil(block), block).layout(layout);
        let spec = spec.component_slots("window", end.div_ceil(block)).component_slots("state", 1);
        let prompt = Self {
            pool: local.engine().allocate(&spec).unwrap(),
            end,
            windows_from: 0,
            weights: 0,
        };
        prompt.each_slot(|name, slot, _| {
            cache::fill(&prompt.pool, name, slot, cache::POISONED).unwrap()
        });
        prompt
    }

    pub(super) fn filled(local: &Local, end: u32) -> Self {
        Self::filled_by(local, end, 0)
    }

    fn filled_by(local: &Local, end: u32, weights: u64) -> Self {
        let prompt = Self { weights, ..Self::poisoned(local, (16, Layout::Nhd), end) };
        prompt.each_slot(|name, slot, rows| cache::fill(&prompt.pool, name, slot, rows).unwrap());
        prompt
    }

    fn window(&self) -> Range<u32> {
        self.end.saturating_sub(WINDOW).max(self.windows_from)..self.end
    }

    fn slots(&self, tokens: Range<u32>) -> Range<u32> {
        tokens.start / self.pool.block_tokens()..tokens.end.div_ceil(self.pool.block_tokens())
    }

    fn each_slot(&self, mut visit: impl FnMut(&str, u32, cache::Rows<'_>)) {
        for (name, tokens) in [(KV, 0..self.end), ("window", self.window())] {
            for slot in self.slots(0..self.end) {
                let token = |row| {
                    Some(slot * self.pool.block_tokens() + row).filter(|it| tokens.contains(it))
                };
                visit(name, slot, &|row| token(row).map(|it| cache::hash([it.into()])));
            }
        }
        visit("state", 0, &|row| Some(cache::hash([self.end.into(), row.into(), self.weights])));
    }

    fn paged(&self) -> Blocks {
        let keys = (0..self.end.div_ceil(16)).map(key);
        Blocks::new(&self.pool, keys, self.slots(0..self.end)).tokens(0..self.end).key_tokens(16)
    }

    pub(super) fn blocks(&self) -> Blocks {
        let blocks = self.paged().component("window", self.slots(self.window()));
        blocks.component("state", [0]).windows_from(self.windows_from)
    }

    #[track_caller]
    pub(super) fn assert_is_delivered(&self, local: &Local, sources: &[SocketAddr]) -> Outcome {
        local.hint("r", sources);
        let outcome =
            local.engine().deliver(Request::new("r").stored(), self.blocks()).unwrap().wait();
        assert_eq!((&outcome.cause, outcome.usable_tokens), (&None, self.end));
        self.each_slot(|name, slot, rows| {
            assert_eq!(cache::find_fault(&self.pool, name, slot, rows).unwrap(), None)
        });
        outcome
    }
}

fn deposit(local: &Local, blocks: Blocks) -> (u32, u32, Option<Cause>) {
    let outcome = local.engine().deposit("d", blocks).unwrap().wait();
    (outcome.committed_blocks, outcome.usable_tokens, outcome.cause)
}

fn look_up(local: &Local, end: u32) -> (u32, u32, Vec<u32>) {
    let found = local.engine().lookup((0..end.div_ceil(16)).map(key), 0..end).unwrap();
    (found.blocks, found.usable_tokens, found.checkpoints)
}

#[test]
fn a_lookup_gives_the_last_checkpoint_and_each_is_delivered_from_any_tier() {
    for (host, disk) in [(32, 0), (0, 32), (3, 32)] {
        let ((tiers, _folder), setup) = (Tiers::new(host, disk), hybrid(Way::BuiltInTcp));
        let mut rank = start(&setup, &tiers);
        rank.run(|local| {
            for end in [16, 64, 85] {
                assert_eq!(
                    deposit(local, Prompt::filled(local, end).blocks()),
                    (end.div_ceil(16), end, None)
                );
            }
            assert_eq!(deposit(local, Prompt::filled(local, 112).paged()), (7, 0, None));
        });
        if disk > 0 {
            rank.shut_down();
            rank = start(&setup, &tiers);
        }
        rank.run(|local| {
            assert_eq!(look_up(local, 48), (3, 16, vec![16]));
            assert_eq!(look_up(local, 85), (6, 85, vec![16, 64, 85]));
            assert_eq!(look_up(local, 160), (7, 64, vec![16, 64]));
            for (end, shape) in
                [(16, (16, Layout::Nhd)), (64, (24, Layout::Hnd)), (85, (5, Layout::Nhd))]
            {
                let outcome = Prompt::poisoned(local, shape, end).assert_is_delivered(local, &[]);
                let model = local.engine().model();
                let state_bytes = 2 * (2 * 3 * 25_000 + u64::from(end.min(WINDOW)) * 1000);
                assert_eq!(outcome.bytes, u64::from(end) * model.bytes_per_token() + state_bytes);
            }
            let cut = Prompt { windows_from: 48, ..Prompt::poisoned(local, (16, Layout::Nhd), 64) };
            cut.assert_is_delivered(local, &[]);
            let between = Prompt::poisoned(local, (16, Layout::Nhd), 48);
            let outcome = local.engine().deliver("r", between.blocks()).unwrap().wait();
            let ended = (outcome.committed_blocks, outcome.usable_tokens, outcome.cause);
            assert_eq!(ended, (3, 0, Some(Cause::StateMissing)));
        });
    }
}

#[test]
fn a_deposit_that_drops_the_state_says_why() {
    let (tiers, _folder) = Tiers::new(4 + PIECES, 0);
    start(&hybrid(Way::BuiltInTcp), &tiers).run(|local| {
        let prompt = Prompt::filled(local, 64);
        let cut = Prompt { windows_from: 48, ..Prompt::filled(local, 64) };
        for incomplete in [prompt.blocks().without("state"), cut.blocks()] {
            assert_eq!(deposit(local, incomplete), (4, 0, Some(Cause::StateMissing)));
        }
        assert_eq!(
            deposit(local, Prompt::filled(local, 80).blocks()),
            (5, 0, Some(Cause::StoreFull))
        );
        assert_eq!(look_up(local, 80), (5, 0, Vec::new()));
        for written in [PIECES, PIECES] {
            assert_eq!(deposit(local, prompt.blocks()), (4, 64, None));
            let store = local.engine().stats().store;
            let pieces =
                [store.checkpoint_deposit.blocks, store.tier(Tier::Host).checkpoint_blocks];
            assert_eq!(pieces, [u64::from(written); 2]);
        }
    });
}

#[test]
fn a_checkpoint_that_is_evicted_in_part_or_removed_is_gone() {
    let (tiers, _folder) = Tiers::new(4 + 2 * PIECES, 0);
    start(&hybrid(Way::BuiltInTcp), &tiers).run(|local| {
        for end in [48, 64] {
            deposit(local, Prompt::filled(local, end).blocks());
        }
        assert_eq!(look_up(local, 64).2, [48, 64]);
        deposit(local, Prompt::filled(local, 80).paged());
        assert_eq!(look_up(local, 80), (5, 64, vec![64]));
        local.engine().remove([key(3)]).unwrap();
        deposit(local, Prompt::filled(local, 80).paged());
        assert_eq!(look_up(local, 80), (5, 0, Vec::new()));
    });
}

/// The model is the state that each checkpoint must have if it is there at all. Until the first kill,
/// nothing is lost, since the store has room for everything.
#[test]
fn seeded_deposits_removals_and_restarts_never_mix_or_revive_a_state() {
    let setup = hybrid(Way::BuiltInTcp);
    for seed in 0..4 {
        let ((tiers, _folder), mut random) = (Tiers::new(5, 64), fastrand::Rng::with_seed(seed));
        let (mut rank, mut states, mut was_killed) = (start(&setup, &tiers), [None; 6], false);
        for step in 1..80 {
            let (at, verb) = (random.usize(0..states.len()), random.u8(0..20));
            let end = 16 * (at as u32 + 1);
            match verb {
                0..9 => {
                    let is_new = rank.with((end, step), |local, (end, weights)| {
                        let before = local.engine().stats().store.checkpoint_deposit.blocks;
                        assert_eq!(
                            deposit(local, Prompt::filled_by(local, end, weights).blocks()).2,
                            None
                        );
                        local.engine().stats().store.checkpoint_deposit.blocks > before
                    });
                    assert!(
                        is_new == states[at].is_none() || (is_new && was_killed),
                        "{seed} {step}"
                    );
                    states[at] = states[at].filter(|_| !is_new).or(Some(step));
                }
                9..14 => {
                    rank.with(at as u32, |local, at| local.engine().remove([key(at)]).unwrap());
                    states[at] = None;
                }
                14 => {
                    rank.run(|local| local.engine().clear_store().unwrap());
                    states = [None; 6];
                }
                15..17 => {
                    rank.shut_down();
                    rank = start(&setup, &tiers);
                }
                _ if step > 20 => {
                    rank.kill();
                    (rank, was_killed) = (start(&setup, &tiers), true);
                }
                _ => {}
            }
            rank.with((states, was_killed), |local, (states, was_killed)| {
                let (blocks, _, found) = look_up(local, 96);
                for (end, weights) in (1..=blocks).map(|it| 16 * it).zip(states) {
                    assert!(found.contains(&end) == weights.is_some() || was_killed);
                    if found.contains(&end) {
                        let prompt = Prompt::poisoned(local, (16, Layout::Nhd), end);
                        Prompt { weights: weights.unwrap(), ..prompt }
                            .assert_is_delivered(local, &[]);
                    }
                }
            });
        }
    }
}

#[test]
fn many_checkpoints_at_once_take_turns_at_the_buffers() {
    let (tiers, _folder) = Tiers::writing_behind(12, 96);
    start(&hybrid(Way::BuiltInTcp), &tiers).run(|local| {
        let local = &*local;
        std::thread::scope(|scope| {
            for end in (1..=8).map(|blocks| blocks * 16) {
                scope.spawn(move || {
                    let prompt = Prompt::filled(local, end);
                    // Dropping a transfer cancels it, which must give its buffer back.
                    drop(local.engine().deposit("d", prompt.blocks()).unwrap());
                    assert_eq!(deposit(local, prompt.blocks()).2, None);
                    for _ in 0..4 {
                        Prompt::poisoned(local, (16, Layout::Nhd), end)
                            .assert_is_delivered(local, &[]);
                    }
                });
            }
        });
    });
}

fn a_peer_serves_a_checkpoint_from_any_tier_to_any_shape(way: Way) {
    let ((theirs, _a), (ours, _b), setup) = (Tiers::new(6, 24), Tiers::new(8, 0), hybrid(way));
    let mut sources = [0, 1].map(|rank| {
        let (tiers, folder) = Tiers::new(3, 12);
        (start(&setup.shard(2, 1, rank), &tiers), folder)
    });
    let (mut whole, mut target) = (start(&setup, &theirs), start(&setup, &ours));
    for source in sources.iter_mut().map(|(it, _)| it).chain([&mut whole]) {
        source.run(|local| {
            [48, 80]
                .map(|end| assert_eq!(deposit(local, Prompt::filled(local, end).blocks()).2, None))
        });
    }
    for group in [vec![whole.address], sources.iter().map(|(it, _)| it.address).collect()] {
        target.with(group, |local, group| {
            Prompt::poisoned(local, (16, Layout::Nhd), 48).assert_is_delivered(local, &group);
            let cut = Prompt { windows_from: 48, ..Prompt::poisoned(local, (24, Layout::Hnd), 80) };
            cut.assert_is_delivered(local, &group);
            local.hint("r", &group);
            let between = Prompt::poisoned(local, (16, Layout::Nhd), 64);
            let outcome = local
                .engine()
                .deliver(Request::new("r").stored(), between.blocks())
                .unwrap()
                .wait();
            assert_eq!((outcome.usable_tokens, outcome.cause), (0, Some(Cause::StateMissing)));
        });
    }
}
