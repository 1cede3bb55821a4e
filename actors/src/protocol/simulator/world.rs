//! Everything that exists in one run. Things name each other by index, and are never removed.

use std::fmt::Debug;
use std::ops::Range;

use fastrand::Rng;

use super::Situation;
use super::matching::Claim;
use super::memory::Slot;
use super::network::Connection;
use super::source::Offer;
use super::target::Delivery;
use crate::Lane;

pub(super) const SOURCE: usize = 0;
pub(super) const TARGET: usize = 1;
pub(super) const MAX_LAYERS: usize = 6;

pub(super) struct World {
    pub(super) rng: Rng,
    pub(super) tracing: bool,
    pub(super) steps: u64,
    /// A bit for each `Situation`.
    pub(super) reached: u64,
    /// No fault is injected and no id is reused, so every outcome is known in advance.
    pub(super) calm: bool,
    /// The lane that each source rank takes. Sources are pipeline stages that feed every target.
    pub(super) lanes: Vec<Lane>,
    pub(super) layers_a_source: u32,
    /// The process that listens at each rank's address, for sources and for targets.
    pub(super) ranks: [Vec<usize>; 2],
    /// The index is the incarnation.
    pub(super) processes: Vec<Process>,
    pub(super) prompts: Vec<Prompt>,
    /// Offers and deliveries that callers have yet to submit.
    pub(super) calls: Vec<Call>,
    pub(super) retries: u32,
    pub(super) connections: Vec<Connection>,
    pub(super) offers: Vec<Offer>,
    /// Requests that wait for an offer, at any source.
    pub(super) waiting: Vec<Claim>,
    pub(super) deliveries: Vec<Delivery>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Health {
    Running,
    Stalled,
    Dead,
}

pub(super) struct Process {
    pub(super) rank: usize,
    pub(super) health: Health,
    /// Whether its peers can tell that it is dead, by a pidfd or from their callers.
    pub(super) known_dead: bool,
    pub(super) sessions: u64,
    pub(super) slots: Vec<Slot>,
}

#[derive(Debug)]
pub(super) struct Prompt {
    pub(super) request_id: usize,
    pub(super) blocks: u32,
    pub(super) wants_state: bool,
    /// The blocks that each source rank holds, and whether it holds the state.
    pub(super) held: Vec<(u32, bool)>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Call {
    pub(super) side: usize,
    pub(super) rank: usize,
    pub(super) prompt: usize,
}

impl World {
    pub(super) fn new(seed: u64, tracing: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let calm = rng.u32(..10) == 0;
        let sizes = [[1, 1, 2, 2, 3][rng.usize(..5)], rng.usize(1..=2)];
        let lane = |_| [Lane::Packed, Lane::Mapped, Lane::Put, Lane::Put][rng.usize(..4)];
        let lanes = (0..sizes[SOURCE]).map(lane).collect();
        let prompts = (0..rng.usize(1..=3)).map(|index| {
            let (blocks, wants_state) = (rng.u32(1..=4), rng.u32(..3) == 0);
            let request_id = if calm { index } else { rng.usize(..=index) };
            let held = (0..sizes[SOURCE]).map(|_| match rng.u32(..10) {
                0 => (rng.u32(..blocks), false),
                draw => (blocks, draw > 1),
            });
            Prompt { request_id, blocks, wants_state, held: held.collect() }
        });
        let mut world = Self {
            prompts: prompts.collect(),
            layers_a_source: rng.u32(1..=2),
            retries: if calm { 0 } else { 2 },
            rng,
            tracing,
            steps: 0,
            reached: 0,
            calm,
            lanes,
            ranks: Default::default(),
            processes: Vec::new(),
            calls: Vec::new(),
            connections: Vec::new(),
            offers: Vec::new(),
            waiting: Vec::new(),
            deliveries: Vec::new(),
        };
        for side in [SOURCE, TARGET] {
            world.ranks[side] = (0..sizes[side]).map(|rank| world.spawn(rank)).collect();
        }
        (0..world.prompts.len()).for_each(|prompt| world.submit(prompt));
        world.trace("setup", (&world.lanes, &world.ranks, &world.prompts));
        world
    }

    pub(super) fn spawn(&mut self, rank: usize) -> usize {
        let (health, slots) = (Health::Running, Vec::new());
        self.processes.push(Process { rank, health, known_dead: false, sessions: 0, slots });
        self.processes.len() - 1
    }

    /// Every rank is going to offer the prompt, or ask for it.
    pub(super) fn submit(&mut self, prompt: usize) {
        for side in [SOURCE, TARGET] {
            self.calls.extend((0..self.ranks[side].len()).map(|rank| Call { side, rank, prompt }));
        }
    }

    pub(super) fn layers_of(&self, rank: usize) -> Range<u32> {
        rank as u32 * self.layers_a_source..(rank as u32 + 1) * self.layers_a_source
    }

    pub(super) fn runs(&self, process: usize) -> bool {
        self.processes[process].health == Health::Running
    }

    pub(super) fn is_dead(&self, process: usize) -> bool {
        self.processes[process].health == Health::Dead
    }

    pub(super) fn note(&mut self, situation: Situation, holds: bool) {
        self.reached |= u64::from(holds) << situation as u32;
    }

    pub(super) fn trace(&self, what: &str, detail: impl Debug) {
        if self.tracing {
            println!("{:>5} {what} {detail:?}", self.steps);
        }
    }
}
