//! A machine with two devices.

use kvferry::{Config, Engine, Lane, PoolSpec, Tier};

use super::driver::Allocator;
use super::on_gpu_ways;
use super::side::Side;
use crate::rank::{BLOCK_TOKENS, Way};

on_gpu_ways!(one_engine_sends_from_either_device);

fn one_engine_sends_from_either_device(way: Way) {
    let (mut source, mut target) = Side::new(way).on(Some(1)).pair();
    source.offer("r", 0..4);
    target.fetch("r", &[source.address], 0..4).assert("success", 4, None);
    // The target's pool was mapped before this device had one.
    source.run(|local| {
        let spec = PoolSpec::new(local.slots, BLOCK_TOKENS).device(0);
        local.pool = Some(local.engine().allocate(&spec).unwrap());
    });
    source.offer("next", 4..8);
    let ended = target.fetch("next", &[source.address], 4..8);
    ended.assert("success", 4, None);
    assert_eq!(ended.ways[0].0, way.lane());
    target.assert_holds_only(0..8);
}

#[test]
fn a_source_that_is_met_before_it_has_a_pool_still_gets_a_lane_on_the_device() {
    for (allocator, lane) in [(Allocator::Plain, Lane::Mapped), (Allocator::Virtual, Lane::Staged)]
    {
        let side = Side {
            forces_lane: false,
            registered_at: Some(0),
            allocator,
            ..Side::new(Way::Mapped)
        };
        let (mut source, mut target) = side.pair();
        source.address = source.run(|local| {
            let config = Config::new(local.engine().model().clone()).device(0);
            local.engine.insert(Engine::start(config).unwrap()).address()
        });
        target.deliver("r", &[source.address], 0..4);
        source.run(|local| {
            local.until(|stats| stats.waiting_requests == 1);
            let spec = PoolSpec::new(local.slots, BLOCK_TOKENS).device(0);
            local.pool = Some(local.engine().allocate(&spec).unwrap());
        });
        source.offer("r", 0..4);
        assert_eq!(target.outcome("r").ways[0].0, lane);
        target.assert_holds_only(0..4);
    }
}

#[test]
fn a_pool_on_one_device_uses_a_tier_on_the_other() {
    let side = Side { store: Some(([4, 4, 0], "".into())), ..Side::new(Way::Packed) };
    side.on(Some(1)).start().run(|local| {
        for block in 0..6 {
            local.engine().deposit("d", local.filled(block..block + 1)).unwrap().wait();
        }
        let tiers = local.engine().query([0, 5].map(u32::to_be_bytes)).unwrap();
        assert_eq!(tiers, [Some(Tier::Host), Some(Tier::Device)]);
        assert_eq!(local.engine().deliver("r", local.wanted(0..6)).unwrap().wait().cause, None);
        local.assert_holds(0..6);
    });
}
