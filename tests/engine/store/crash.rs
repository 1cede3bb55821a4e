//! A process that is killed while it writes to its disk tier.

use std::sync::Arc;

use kvferry::Tier;

use super::stocked::{Tiers, homes};
use crate::cache;
use crate::rank::{KV, Local, Setup, Way, contents, named, until};

const KILLS: u32 = 100;
const DISK_BLOCKS: u32 = 24;
const PROMPT_BLOCKS: u32 = 16;
/// Far more keys than fit, so that each write replaces another key's block.
const KEYS: u32 = 32 * PROMPT_BLOCKS;

#[test]
fn after_each_kill_every_block_that_is_served_is_right() {
    let ((tiers, _folder), setup) = (Tiers::new(0, DISK_BLOCKS), Setup::new(Way::BuiltInTcp));
    let (mut random, mut served) = (fastrand::Rng::with_seed(6), Vec::new());
    for _ in 0..KILLS {
        let mut rank = tiers.start(&setup);
        served.push(rank.run(serve_all));
        let plan = (random.u32(0..KEYS / PROMPT_BLOCKS), random.u64(24..48));
        rank.with(plan, |local, (first, blocks)| keep_writing(local, first, blocks));
        rank.kill();
    }
    served.push(tiers.start(&setup).run(serve_all));
    let reopened = &served[1..];
    let cut_short = reopened.iter().filter(|&&blocks| blocks < DISK_BLOCKS).count();
    println!("{} blocks served; {cut_short} kills cut a write short", reopened.iter().sum::<u32>());
    // Only the blocks that the eight workers had in hand may be gone.
    assert!(reopened.iter().all(|&blocks| blocks >= DISK_BLOCKS - 8), "{served:?}");
    assert!(cut_short > 0, "no kill came during a write");
}

/// Delivers and checks each block that the store says that it has, and counts them.
fn serve_all(local: &mut Local) -> u32 {
    let homes = homes(local.engine(), 0..KEYS);
    let stored = (0..).zip(homes.chars()).filter(|&(_, home)| home == 'd');
    for (block, _) in stored.clone() {
        let wanted = named(local.pool(), block..block + 1, |_| 0);
        assert_eq!(local.engine().deliver("r", wanted).unwrap().wait().cause, None);
        assert_eq!(cache::find_fault(local.pool(), KV, 0, &contents(block)).unwrap(), None);
    }
    stored.count() as u32
}

/// Returns once `blocks` are written, and goes on writing.
fn keep_writing(local: &mut Local, first_prompt: u32, blocks: u64) {
    let (engine, pool) = (Arc::new(local.engine.take().unwrap()), local.pool().clone());
    let writer = Arc::clone(&engine);
    std::thread::spawn(move || {
        for start in (first_prompt..).map(|prompt| prompt * PROMPT_BLOCKS % KEYS) {
            let (prompt, slot) = (start..start + PROMPT_BLOCKS, |block| block - start);
            prompt.clone().for_each(|it| cache::fill(&pool, KV, slot(it), &contents(it)).unwrap());
            assert_eq!(writer.deposit("d", named(&pool, prompt, slot)).unwrap().wait().cause, None);
        }
    });
    until(|| engine.stats().store.tier(Tier::Disk).written.blocks >= blocks);
}
