//! Bursts of legal messages that together are more than a peer may leave unread.

use std::time::Duration;

use kvferry::{Blocks, Cause, Model, PoolSpec, Request, Transfer};

use crate::rank::{Rank, Setup, Way, named, on_every_way};

const PAYLOAD_BYTES: usize = 1 << 20;
const PAYLOADS: u32 = 300;

on_every_way!(the_largest_payloads_wait_for_a_slow_target);

mod the_largest_requests_wait_for_a_slow_source {
    crate::rank::on_every_way!(@ the_largest_requests_wait_for_a_slow_source:
        packed Packed, built_in_tcp BuiltInTcp);
}

fn tiny_pair(way: Way, slots: u32) -> (Rank, Rank) {
    Setup { model: Model::load("tiny", None).unwrap(), ..Setup::new(way) }.slots(slots).pair()
}

/// Returns once the rank's engine has seen every earlier call, since they come in order.
fn catch_up(rank: &mut Rank) {
    rank.run(|local| {
        let last = Request::new("last").timeout(Duration::from_millis(200));
        let offer = local.engine().offer(last, named(local.pool(), 0..1, |_| 0)).unwrap();
        assert_eq!(offer.wait().cause, Some(Cause::Deadline));
    });
}

fn the_largest_payloads_wait_for_a_slow_target(way: Way) {
    let (mut source, mut target) = tiny_pair(way, PAYLOADS + 1);
    target.with(source.address, |local, source| {
        // A request for no block takes no turn, and so only its payload can wait.
        for (id, block) in (0..PAYLOADS).map(|block| (block.to_string(), block)) {
            local.deliver(&id, Request::new(&id), &[source], block..block + u32::from(block < 20));
        }
    });
    source.run(|local| local.until(|now| now.waiting_requests == PAYLOADS as usize));
    target.freeze();
    source.run(|local| {
        for block in 0..PAYLOADS {
            let blocks = local.filled(block..block + 1).payload(vec![block as u8; PAYLOAD_BYTES]);
            local.engine().offer(block.to_string(), blocks).unwrap().detach();
        }
    });
    catch_up(&mut source);
    target.thaw();
    target.run(|local| {
        for block in 0..PAYLOADS {
            let outcome = local.transfers.remove(&block.to_string()).unwrap().wait();
            assert_eq!(outcome.cause, None);
            assert!(outcome.payload == [block as u8; PAYLOAD_BYTES]);
        }
        local.assert_holds(0..20);
    });
    source.assert_settles();
}

fn the_largest_requests_wait_for_a_slow_source(way: Way) {
    /// With keys of 256 bytes, each request is 25 MiB.
    const KEYS: u32 = 100_000;
    const REQUESTS: u32 = 12;
    let (mut source, mut target) = tiny_pair(way, 4);
    target.run(|local| {
        local.pool = local.engine().allocate(&PoolSpec::new(KEYS * REQUESTS + 1, 1)).ok();
    });
    source.run(|local| {
        let provide = |request: kvferry::PinRequest| request.refuse("it has arrived");
        local.engine().set_pin_provider(provide).unwrap();
    });
    let ask = |target: &mut Rank, source, requests: u32, keys: u32| {
        target.with((source, requests, keys), |local, (source, requests, keys)| {
            for (id, first) in (0..requests).map(|n| (n.to_string(), 1 + n * keys)) {
                let names = (0..keys).map(|key| [key.to_be_bytes(); 64].concat());
                let blocks = Blocks::new(local.pool(), names, first..first + keys);
                local.engine().hint(&id, &[source]).unwrap();
                local.transfers.insert(id.clone(), local.engine().deliver(&id, blocks).unwrap());
            }
        });
    };
    let assert_all_arrive = |target: &mut Rank| {
        target.run(|local| {
            for outcome in std::mem::take(&mut local.transfers).into_values().map(Transfer::wait) {
                assert_eq!(outcome.cause, Some(Cause::PinFailed("it has arrived".into())));
            }
        });
    };
    ask(&mut target, source.address, 1, 1);
    assert_all_arrive(&mut target);
    source.freeze();
    ask(&mut target, source.address, REQUESTS, KEYS);
    target.run(|local| {
        let last = Request::new("last").timeout(Duration::from_millis(200));
        local.engine().offer(last, Blocks::new(local.pool(), ["a"], [0])).unwrap().wait();
    });
    source.thaw();
    assert_all_arrive(&mut target);
}
