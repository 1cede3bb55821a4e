//! Many sessions, long prompts, scattered blocks and competing requests.

use std::fs;
use std::time::{Duration, Instant};

use kvferry::{
    Blocks, Component, Dtype, Error, Lane, Model, Packing, Part, PoolSpec, Request, Retention,
    TransferSet,
};
use rustix::process::{Pid, Signal, kill_process};

use crate::cache;
use crate::delays::behind_a_relay;
use crate::process::PATIENCE;
use crate::rank::{KV, Local, Rank, Setup, Way, contents, named, on_every_way, until};
use crate::streaming::has_landed;

on_every_way!(
    a_thousand_idle_sessions_and_a_stalled_transfer_let_the_engine_sleep,
    a_higher_priority_passes_a_shorter_request_that_came_first,
    a_million_token_prompt_arrives,
);

/// Over all of a rank's threads.
struct Activity {
    switches: u64,
    on_core: Duration,
    asleep: bool,
}

fn activity(rank: &Rank) -> Activity {
    let mut total = Activity { switches: 0, on_core: Duration::ZERO, asleep: true };
    for task in fs::read_dir(format!("/proc/{}/task", rank.pid())).unwrap().flatten() {
        let [status, times] = ["status", "schedstat"]
            .map(|name| fs::read_to_string(task.path().join(name)).unwrap_or_default());
        let switches = status.lines().filter_map(|line| line.split_once("ctxt_switches:"));
        total.switches +=
            switches.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum::<u64>();
        let nanoseconds = times.split(' ').next().and_then(|field| field.parse().ok());
        total.on_core += Duration::from_nanos(nanoseconds.unwrap_or(0));
        total.asleep &= status.contains("State:\tS");
    }
    total
}

/// Waits for a second in which the rank hardly wakes. One that spins is never found asleep.
fn assert_comes_to_rest(rank: &Rank, name: &str) {
    until(|| {
        let (before, started) = (activity(rank), Instant::now());
        std::thread::sleep(Duration::from_secs(1));
        let after = activity(rank);
        let share =
            after.on_core.saturating_sub(before.on_core).div_duration_f64(started.elapsed());
        let switches = after.switches.abs_diff(before.switches);
        println!("{name}: {switches} context switches, {:.3}% of a core", share * 100.0);
        before.asleep && after.asleep && switches <= 30
    });
}

fn a_thousand_idle_sessions_and_a_stalled_transfer_let_the_engine_sleep(way: Way) {
    let (mut source, mut target) = Setup::new(way).slots(1202).pair();
    target.with(source.address, |local, source| {
        for block in 200..1200 {
            let id = block.to_string();
            local.deliver(&id, Request::new(&id), &[source], block..block + 1);
        }
        local.deliver("r", Request::new("r"), &[source], 0..200);
    });
    source.run(|local| {
        local.until(|stats| stats.waiting_requests == 1001);
        for id in 0..1000 {
            local.engine().offer(format!("unclaimed {id}"), local.filled(0..1)).unwrap().detach();
        }
    });
    target.freeze();
    source.stream("r", 200, 199);
    assert_comes_to_rest(&source, "source");
    source.freeze();
    target.thaw();
    assert_comes_to_rest(&target, "target");

    source.thaw();
    target.run(|local| until(|| has_landed(local, 198, 3)));
    source.finish("r");
    target.outcome("r").assert("success", 200, None);
}

fn a_higher_priority_passes_a_shorter_request_that_came_first(way: Way) {
    let (mut source, mut target) = Setup::new(way).slots(904).pair();
    let mut bystander = Setup::new(way).start();
    source.offer("connect", 0..1);
    target.fetch("connect", &[source.address], 0..1).assert("success", 1, None);
    source.offer("bulk", 1..401);
    source.offer("urgent", 401..901);
    source.freeze();
    target.with(source.address, |local, source| {
        local.deliver("bulk", Request::new("bulk"), &[source], 1..401);
        local.deliver("urgent", Request::new("urgent").priority(1), &[source], 401..901);
    });
    // By the end of a later delivery, both requests lie in front of the source.
    bystander.offer("fence", 0..1);
    target.fetch("fence", &[bystander.address], 0..1).assert("success", 1, None);
    let order = target.with(source.pid(), |local, source| {
        let mut set = TransferSet::new();
        local.transfers.drain().for_each(|(id, transfer)| set.insert(id, transfer));
        kill_process(Pid::from_raw(source as i32).unwrap(), Signal::CONT).unwrap();
        let ended = std::iter::repeat_with(|| set.wait(PATIENCE)).flatten().take(2);
        ended.map(|(id, outcome)| (id, outcome.committed_blocks)).collect::<Vec<_>>()
    });
    assert_eq!(order, [("urgent".into(), 500), ("bulk".into(), 400)]);
}

fn a_million_token_prompt_arrives(way: Way) {
    const BLOCKS: u32 = (1 << 20) / 16;
    let model = Model::load("tiny", None).unwrap();
    let (mut source, mut target) = Setup { model, ..Setup::new(way) }.slots(BLOCKS + 1).pair();
    source.offer("r", 0..BLOCKS);
    assert_eq!(target.fetch("r", &[source.address], 0..BLOCKS).usable_tokens, 1 << 20);
    target.assert_holds_only(0..BLOCKS);
}

#[test]
fn the_most_keys_pass_and_one_more_is_refused_by_the_call() {
    const MOST: u32 = 1 << 20;
    fn blocks(local: &Local, count: u32) -> Blocks {
        let keys = (0..count).map(|block| [block.to_be_bytes(); 8].concat());
        Blocks::new(local.pool(), keys, 0..count)
    }
    let model = Model::load("tiny", None).unwrap();
    let (mut source, mut target) = Setup { model, ..Setup::new(Way::Packed) }.pair();
    for rank in [&mut source, &mut target] {
        rank.run(|local| local.pool = local.engine().allocate(&PoolSpec::new(MOST + 1, 1)).ok());
    }
    source.run(|local| {
        cache::fill(local.pool(), KV, MOST - 1, &contents(0)).unwrap();
        let refused = local.engine().offer("r", blocks(local, MOST + 1));
        assert!(matches!(refused, Err(Error::Limit { .. })));
        local.engine().offer("r", blocks(local, MOST)).unwrap().detach();
    });
    target.with(source.address, |local, source| {
        local.engine().hint("r", &[source]).unwrap();
        let refused = local.engine().deliver("r", blocks(local, MOST + 1));
        assert!(matches!(refused, Err(Error::Limit { .. })));
        let outcome = local.engine().deliver("r", blocks(local, MOST)).unwrap().wait();
        assert_eq!((outcome.cause, outcome.usable_tokens), (None, MOST));
        assert_eq!(cache::find_fault(local.pool(), KV, MOST - 1, &contents(0)).unwrap(), None);
    });
}

/// 2 MiB, which is within the credits, of blocks whose K and V are each one run of `run_bytes`, and one block before them.
fn in_runs_of(run_bytes: u32, way: Way) -> (Setup, u32) {
    let attention = Component::attention(0..1, 1, run_bytes / 32, Dtype::Bf16);
    let (model, blocks) = (Model::new("test", 1, [attention]).unwrap(), (1 << 20) / run_bytes);
    (Setup { model, ..Setup::new(way) }.slots(blocks + 2), blocks)
}

/// Offers blocks 1 to `blocks`, from slots that are `step` apart.
fn offer_spread(source: &mut Rank, blocks: u32, step: u32) {
    source.with((blocks, step), |local, (blocks, step)| {
        let slot = |block| (block - 1) * step % blocks;
        (1..=blocks).for_each(|n| cache::fill(local.pool(), KV, slot(n), &contents(n)).unwrap());
        local.engine().offer("r", named(local.pool(), 1..blocks + 1, slot)).unwrap().detach();
    });
}

#[test]
fn the_number_of_writes_follows_the_bytes_however_they_are_scattered() {
    for (run_bytes, step) in [256, 4096, 65_536].into_iter().flat_map(|run| [(run, 1), (run, 13)]) {
        let (setup, blocks) = in_runs_of(run_bytes, Way::BuiltInTcp);
        let (mut source, mut target, relay) = behind_a_relay(&setup);
        offer_spread(&mut source, blocks, step);
        target.deliver("r", &[relay.address], 1..blocks + 1);
        let frames = relay.take_through_message();
        assert_eq!(frames.iter().filter(|frame| frame.is_data()).count(), 8);
        relay.pass(&frames);
        target.outcome("r").assert("success", blocks, None);
        target.assert_holds_only(0..blocks + 1);
    }
}

#[test]
fn a_forced_put_lane_puts_even_short_runs() {
    let (setup, blocks) = in_runs_of(256, Way::Put);
    let (mut source, mut target) = setup.pair();
    offer_spread(&mut source, blocks, 13);
    assert_eq!(target.fetch("r", &[source.address], 1..blocks + 1).ways[0].0, Lane::Put);
    target.assert_holds_only(1..blocks + 1);
}

/// Every element is a hash of its part and head, so the check of the bytes is one of coordinates.
#[test]
fn four_ranks_share_two_heads_in_pairs_and_split_each_section_of_a_row() {
    let parts = [("two", 2), ("four", 4), ("eight", 8)];
    let parts = parts.map(|(name, heads)| Part::new(name, heads, 24, Dtype::Bf16));
    let row = Component::new(KV, Retention::Paged, [0], Packing::Row, parts);
    let setup = Setup { model: Model::new("test", 1, [row]).unwrap(), ..Setup::new(Way::Mapped) };
    let mut source = setup.start();
    source.offer("r", 0..5);
    for (rank, head) in (0..).zip([0, 0, 1, 1]) {
        let mut target = setup.shard(4, 1, rank).start();
        target.fetch("r", &[source.address], 0..5).assert("success", 5, None);
        let held: Vec<_> = target
            .run(|local| local.pool().planes().iter().map(|plane| plane.heads.clone()).collect());
        assert_eq!(held, [head..head + 1, rank..rank + 1, 2 * rank..2 * rank + 2]);
        target.assert_holds_only(0..5);
    }
}
