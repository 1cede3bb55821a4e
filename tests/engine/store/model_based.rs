//! Seeded runs of every verb, against the reference.

use std::net::SocketAddr;
use std::time::Duration;

use kvferry::{Blocks, Claim, Request, Tier};

use super::events::Announced;
use super::reference::{Reference, Totals, Verb, any_step, parent, with_successors};
use super::stocked::{Tiers, homes, key};
use crate::cache;
use crate::rank::{BLOCK_BYTES, BLOCK_TOKENS, KV, Local, Setup, Way, contents};

const STEPS: usize = 250;

#[test]
fn the_store_does_what_the_reference_does() {
    let ((everything, _folder), setup) = (Tiers::new(128, 0), Setup::new(Way::BuiltInTcp));
    let mut peer = everything.start(&setup);
    peer.run(|local| {
        let mut random = fastrand::Rng::with_seed(0);
        for (_, chain) in (0..1000).map(|_| any_step(&mut random)).filter(|it| it.1.len() == 9) {
            local.engine().deposit("d", filled(local, &chain)).unwrap().wait();
        }
    });
    for (seed, host, disk) in [(1, 4, 12), (2, 10, 20), (3, 12, 3), (4, 14, 0)] {
        let (tiers, _folder) = Tiers::new(host, disk);
        let run = (seed, [0, host, disk], peer.address);
        tiers.start(&setup).with(run, |local, (seed, tiers, peer)| walk(local, seed, tiers, peer));
    }
}

fn walk(local: &Local, seed: u64, capacities: [u32; 3], peer: SocketAddr) {
    let (mut random, mut reference) = (fastrand::Rng::with_seed(seed), Reference::new(capacities));
    let (engine, mut claims) = (local.engine(), Vec::<(Claim, Vec<u32>)>::new());
    let (mut events, mut announced) = (engine.store_events().unwrap(), Announced::default());
    for step in 0..STEPS {
        let (verb, chain) = any_step(&mut random);
        if let Verb::Remove | Verb::Clear = verb {
            claims.drain(..).for_each(|(_, keys)| reference.release(&keys));
        }
        let (done, at) = (reference.apply(verb, &chain), format!("seed {seed}, step {step}"));
        let transfer = match verb {
            Verb::Deposit => engine.deposit("r", filled(local, &chain)).unwrap(),
            Verb::Deliver => engine.deliver("r", poisoned(local, &chain)).unwrap(),
            Verb::Remove => {
                let keys = with_successors(chain[chain.len() - 1]).into_iter().map(key);
                assert_eq!(engine.remove(keys).unwrap(), done, "{at}");
                continue;
            }
            Verb::Clear => {
                engine.clear_store().unwrap();
                continue;
            }
            Verb::Fetch { from_peers } => {
                local.hint("r", from_peers.then_some(peer).as_slice());
                let (keys, tokens) = (chain.iter().copied().map(key), chain.len() as u32);
                let fetch =
                    engine.fetch(Request::new("r").stored(), keys, 0..tokens * BLOCK_TOKENS);
                let (transfer, claim) = fetch.unwrap();
                claims.push((claim, chain[..done].to_vec()));
                transfer
            }
        };
        let outcome = transfer.wait();
        let ended = (outcome.committed_blocks as usize, outcome.cause.is_none());
        assert_eq!(ended, (done, done == chain.len()), "{at}: {outcome:?}");
        for (slot, &block) in (0..).zip(&chain[..done]).filter(|_| verb == Verb::Deliver) {
            let fault = cache::find_fault(local.pool(), KV, slot, &contents(block));
            assert_eq!(fault.unwrap(), None, "{at}");
        }
        assert_matches(local, &reference, &at);
        announced.apply(events.wait(Duration::ZERO).unwrap());
        let blocks = || reference.homes().map(|(block, _)| block);
        assert_eq!(announced.homes(blocks()), homes(engine, blocks()), "{at}");
        let stored = homes(engine, chain.iter().copied()).find('-').unwrap_or(chain.len()) as u32;
        let found =
            engine.lookup(chain.iter().copied().map(key), 0..chain.len() as u32 * BLOCK_TOKENS);
        assert_eq!(found.unwrap().usable_tokens, stored * BLOCK_TOKENS, "{at}");
        if !claims.is_empty() && random.u8(0..3) == 0 {
            let (claim, keys) = claims.swap_remove(random.usize(0..claims.len()));
            claim.release();
            reference.release(&keys);
        }
    }
}

fn assert_matches(local: &Local, reference: &Reference, at: &str) {
    let letter = |(_, home): (_, Option<usize>)| home.map_or('-', |tier| ['?', 'h', 'd'][tier]);
    let found = homes(local.engine(), reference.homes().map(|(block, _)| block));
    assert_eq!(found, String::from_iter(reference.homes().map(letter)), "{at}");
    let parents = reference.homes().filter_map(|(block, home)| home.and(parent(block)));
    assert!(!homes(local.engine(), parents).contains('-'), "{at}: a head left before its tail");

    let store = local.engine().stats().store;
    let tiers = [Tier::Device, Tier::Host, Tier::Disk].map(|tier| store.tier(tier));
    let totals = Totals {
        read: tiers.map(|tier| tier.read.blocks),
        written: tiers.map(|tier| tier.written.blocks),
        evictions: tiers.map(|tier| tier.evictions),
    };
    assert_eq!(totals, reference.totals, "{at}");
    for (number, tier) in tiers.into_iter().enumerate() {
        assert_eq!(tier.blocks, u64::from(reference.occupancy(number)), "{at}");
        assert!([tier.read, tier.written].iter().all(|it| it.bytes == it.blocks * BLOCK_BYTES));
    }
}

fn filled(local: &Local, chain: &[u32]) -> Blocks {
    for (slot, &block) in (0..).zip(chain) {
        cache::fill(local.pool(), KV, slot, &contents(block)).unwrap();
    }
    in_first_slots(local, chain)
}

fn poisoned(local: &Local, chain: &[u32]) -> Blocks {
    for slot in 0..chain.len() as u32 {
        cache::fill(local.pool(), KV, slot, cache::POISONED).unwrap();
    }
    in_first_slots(local, chain)
}

fn in_first_slots(local: &Local, chain: &[u32]) -> Blocks {
    Blocks::new(local.pool(), chain.iter().copied().map(key), 0..chain.len() as u32)
}
