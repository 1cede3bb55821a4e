//! Draws a run's ranks and prompts, and makes the calls that a serving stack would.

use std::time::Instant;

use fastrand::Rng;

use super::Situation;
use super::state::{Call, Health, Origin, Process, Prompt, SOURCE, TARGET, TIMEOUT, World};
use crate::Lane;
use crate::protocol::{Admission, Matcher, PinAnswer, RingBuffers, Scheduler};

impl World {
    pub(super) fn new(seed: u64, tracing: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (calm, has_provider) = (rng.u32(..10) == 0, rng.u32(..4) == 0);
        let (stages, replicas) = [(1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (2, 2)][rng.usize(..6)];
        let choices = [Lane::Packed, Lane::Mapped, Lane::Put, Lane::Put, Lane::Read, Lane::Staged];
        let lane = |_| choices[rng.usize(..choices.len())];
        let lanes: Vec<_> = (0..stages).map(lane).collect();
        let is_new = |lane: &Lane| matches!(lane, Lane::Read | Lane::Staged);
        let version = if calm || lanes.iter().any(is_new) || rng.u32(..4) > 0 { 2 } else { 1 };
        let prompts = (0..rng.usize(1..=3)).map(|index| {
            let (blocks, wants_state) = (rng.u32(1..=4), rng.u32(..3) == 0);
            let request_id = if calm { index } else { rng.usize(..=index) }.to_string();
            let origin = match rng.u32(..8) {
                0 => Origin::Store,
                1..4 if has_provider => Origin::Provider,
                _ => Origin::Offer,
            };
            let held = (0..stages).map(|_| match rng.u32(..10) {
                0 => (rng.u32(..blocks), false),
                draw => (blocks, draw > 1),
            });
            Prompt { request_id, origin, blocks, wants_state, held: held.collect() }
        });
        let mut world = Self {
            prompts: prompts.collect(),
            layers_a_stage: rng.u32(1..=2),
            version,
            max_sessions: if calm || rng.u32(..5) > 0 { 64 } else { rng.usize(1..=2) },
            retries: if calm { 0 } else { 2 },
            rng,
            tracing,
            epoch: Instant::now(),
            steps: 0,
            reached: 0,
            calm,
            has_provider,
            lanes,
            replicas,
            ranks: Default::default(),
            processes: Vec::new(),
            calls: Vec::new(),
            connections: Vec::new(),
            offers: Vec::new(),
            deliveries: Vec::new(),
            staged: Vec::new(),
            ring_puts: Vec::new(),
        };
        for (side, size) in [(SOURCE, stages * replicas), (TARGET, world.rng.usize(1..=2))] {
            world.ranks[side] = (0..size).map(|rank| world.spawn(rank)).collect();
        }
        (0..world.prompts.len()).for_each(|prompt| world.submit(prompt));
        world.trace("setup", (world.version, &world.lanes, &world.ranks, &world.prompts));
        world
    }

    pub(super) fn spawn(&mut self, rank: usize) -> usize {
        let mut matcher = Matcher::new(self.max_sessions, TIMEOUT);
        if self.has_provider {
            matcher.install_provider();
        }
        self.processes.push(Process {
            rank,
            health: Health::Running,
            known_dead: false,
            admission: Admission::new(self.max_sessions, TIMEOUT),
            matcher,
            ring: RingBuffers::new(self.rng.usize(1..=4)),
            ring_memory: Default::default(),
            scheduler: Scheduler::new(self.epoch),
            queries: Vec::new(),
            aborted: Vec::new(),
            slots: Vec::new(),
        });
        self.processes.len() - 1
    }

    /// Every rank is going to ask for the prompt, or to offer it if it comes from offers.
    pub(super) fn submit(&mut self, prompt: usize) {
        let first = if self.prompts[prompt].origin == Origin::Offer { SOURCE } else { TARGET };
        for side in first..=TARGET {
            self.calls.extend((0..self.ranks[side].len()).map(|rank| Call { side, rank, prompt }));
        }
    }

    pub(super) fn call(&mut self, Call { side, rank, prompt }: Call) {
        let (process, now) = (self.ranks[side][rank], self.now());
        if side == SOURCE {
            if let Some(new) = self.start_offer(process, prompt, false) {
                self.feed(process, |matcher| matcher.add_offer(new, None, now));
            }
            return;
        }
        let (id, admission) =
            (&self.prompts[prompt].request_id, &mut self.processes[process].admission);
        if admission.add_hint(id, (), now).is_ok() {
            assert!(admission.add_hint(id, (), now).is_ok(), "S8: a hint could not be replaced");
            let admitted = admission.open_hinted_session(id, true, now).is_ok();
            if self.check_admission(process, admitted) {
                self.deliver(process, prompt);
            }
        }
    }

    /// The provider grants what it has, and otherwise defers or, if faults are allowed, refuses.
    pub(super) fn answer_query(&mut self, process: usize) {
        let (query, now) = (self.processes[process].queries.remove(0), self.now());
        let prompt = usize::from(query.table.keys.iter().next().expect("it has a key")[0]);
        let has_it = self.prompts[prompt].origin == Origin::Provider;
        if let Some(new) = has_it.then(|| self.start_offer(process, prompt, true)).flatten() {
            self.note(
                Situation::GrantOfEndedRequest,
                !self.processes[process].matcher.awaits(query.id),
            );
            return self.feed(process, |matcher| matcher.add_offer(new, Some(query.id), now));
        }
        let refuses = has_it || (!self.calm && self.rng.u32(..8) == 0);
        let answer = if refuses { PinAnswer::Refuse(String::new()) } else { PinAnswer::Defer };
        self.feed(process, |matcher| matcher.answer_pin(query.id, answer));
    }
}
