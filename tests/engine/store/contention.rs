//! Many callers at two small stores that fetch from each other.

use std::net::SocketAddr;

use kvferry::{Blocks, Cause, PoolSpec, Request};

use super::reference::{Verb, any_step};
use super::stocked::{Tiers, key};
use crate::cache;
use crate::rank::{BLOCK_TOKENS, KV, Local, Setup, Way, contents};

const CALLERS: u64 = 4;
const STEPS: usize = 150;

#[test]
fn whatever_is_committed_is_right_and_nothing_stays_claimed() {
    for way in [Way::Mapped, Way::PutIntoCallers, Way::BuiltInTcp] {
        let (tiers, setup) = (
            [(10, 30), (3, 20)].map(|(host, disk)| Tiers::writing_behind(host, disk)),
            Setup::new(way).slots(48),
        );
        let mut ranks = tiers.each_ref().map(|(tiers, _)| tiers.start(&setup));
        let peers = [(ranks[1].address, 0), (ranks[0].address, CALLERS)];
        std::thread::scope(|scope| {
            for (rank, peer) in ranks.iter_mut().zip(peers) {
                scope.spawn(move || assert!(rank.with(peer, crowd) > 0));
            }
        });
        ranks.iter_mut().for_each(|rank| rank.assert_settles());
        ranks.iter_mut().for_each(|rank| rank.assert_nothing_is_claimed());
    }
}

/// Returns how many blocks were checked.
fn crowd(local: &mut Local, (peer, first_seed): (SocketAddr, u64)) -> u32 {
    let local = &*local;
    std::thread::scope(|scope| {
        let seeds = first_seed..first_seed + CALLERS;
        let callers: Vec<_> = seeds.map(|it| scope.spawn(move || call(local, peer, it))).collect();
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    })
}

fn call(local: &Local, peer: SocketAddr, seed: u64) -> u32 {
    let (engine, mut random) = (local.engine(), fastrand::Rng::with_seed(seed));
    let pool = engine.allocate(&PoolSpec::new(9, BLOCK_TOKENS)).unwrap();
    let (id, mut checked, mut claim) = (seed.to_string(), 0, None);
    for _ in 0..STEPS {
        let (verb, chain) = any_step(&mut random);
        for (slot, &block) in (0..).zip(&chain) {
            let contents = contents(block);
            let rows = if verb == Verb::Deposit { &contents } else { cache::POISONED };
            cache::fill(&pool, KV, slot, rows).unwrap();
        }
        let (keys, count) = (chain.iter().copied().map(key), chain.len() as u32);
        let (request, blocks) =
            (Request::new(&id).stored(), Blocks::new(&pool, keys.clone(), 0..count));
        local.hint(&id, random.bool().then_some(peer).as_slice());
        let transfer = match verb {
            Verb::Deposit => engine.deposit(request, blocks).unwrap(),
            Verb::Deliver => engine.deliver(request, blocks).unwrap(),
            Verb::Remove | Verb::Clear => {
                engine.drop_hint(&id);
                if verb == Verb::Clear {
                    engine.clear_store()
                } else {
                    engine.remove(keys).map(drop)
                }
                .unwrap();
                continue;
            }
            Verb::Fetch { .. } => {
                let (transfer, new) = engine.fetch(request, keys, 0..count * BLOCK_TOKENS).unwrap();
                drop(claim.replace(new));
                transfer
            }
        };
        if random.u8(0..5) == 0 {
            transfer.cancel();
        }
        let outcome = transfer.wait();
        let ordinary = [Cause::NotFound, Cause::StoreFull, Cause::Cancelled];
        let overtaken = |cause: &Cause| {
            let words = if verb == Verb::Deposit { "during the deposit" } else { "fetch again" };
            verb != Verb::Deliver && cause.to_string().contains(words)
        };
        let expected = |cause| ordinary.contains(cause) || overtaken(cause);
        assert!(outcome.cause.as_ref().is_none_or(expected), "{outcome:?}");
        assert!(outcome.quarantine.is_none_or(|it| it.wait_timeout(crate::process::PATIENCE)));
        let delivered = if verb == Verb::Deliver { outcome.committed_blocks } else { 0 };
        for (slot, &block) in (0..delivered).zip(&chain) {
            assert_eq!(cache::find_fault(&pool, KV, slot, &contents(block)).unwrap(), None);
        }
        checked += delivered;
    }
    checked
}
