//! What leaves a full tier, and how the ledger counts it.

use kvferry::{Cause, Tier};

use super::stocked::Tiers;
use crate::rank::{BLOCK_BYTES, Setup, Way};

/// What the kernel has read from and written to disks for this process.
fn kernel_bytes() -> [u64; 2] {
    let io = std::fs::read_to_string("/proc/self/io").unwrap();
    ["read_bytes: ", "write_bytes: "]
        .map(|name| io.lines().find_map(|line| line.strip_prefix(name)).unwrap().parse().unwrap())
}

#[test]
fn a_cascade_writes_what_it_reads_and_the_kernel_agrees() {
    const BLOCKS: u32 = 256;
    let (tiers, _folder) = Tiers::new(8, 2 * BLOCKS);
    tiers.start(&Setup::new(Way::BuiltInTcp).slots(BLOCKS + 1)).run(|local| {
        let (before, prompts) = (kernel_bytes(), (0..BLOCKS).step_by(4).map(|at| at..at + 4));
        prompts.clone().for_each(|prompt| local.deposit(prompt).assert("success", 4, None));
        let store = local.engine().stats().store;
        let [host, disk] = [Tier::Host, Tier::Disk].map(|tier| store.tier(tier));
        assert_eq!([store.deposit.bytes, host.written.bytes], [256 * BLOCK_BYTES; 2]);
        let demoted = [host.read, store.demotion, disk.written].map(|it| (it.blocks, it.bytes));
        assert_eq!((demoted, host.evictions), ([(248, 248 * BLOCK_BYTES); 3], 248));

        for prompt in prompts {
            let outcome = local.engine().deliver("r", local.wanted(prompt)).unwrap().wait();
            assert_eq!((outcome.cause, outcome.bytes), (None, 4 * BLOCK_BYTES));
        }
        local.assert_holds(0..BLOCKS);
        let (store, after) = (local.engine().stats().store, kernel_bytes());
        let [host, disk] = [Tier::Host, Tier::Disk].map(|tier| store.tier(tier));
        assert_eq!([disk.read.bytes, store.promotion.bytes], [256 * BLOCK_BYTES; 2]);
        assert_eq!(host.written.bytes, store.deposit.bytes + disk.read.bytes);
        assert_eq!(host.read.bytes, store.delivery.bytes + disk.written.bytes);
        // A block that still has its copy on disk is not written again.
        assert_eq!(disk.written.bytes, 256 * BLOCK_BYTES);
        for (at, ledger) in [disk.read.bytes, disk.written.bytes].into_iter().enumerate() {
            let kernel = after[at] - before[at];
            println!("{}: ledger {ledger}, kernel {kernel}", ["read", "written"][at]);
            assert!(ledger.abs_diff(kernel) * 50 <= kernel, "ledger {ledger}, kernel {kernel}");
        }
    });
}

#[test]
fn a_tail_leaves_before_its_head_and_a_hit_is_promoted() {
    let (tiers, _folder) = Tiers::new(3, 3);
    let mut rank = tiers.start(&Setup::new(Way::BuiltInTcp));
    rank.deposit(0..3);
    rank.deposit(3..5);
    assert_eq!(rank.homes(0..8), "hddhh---");
    rank.deposit(5..7);
    assert_eq!(rank.homes(0..8), "dd-hdhh-");
    rank.deliver_stored(&[], 0..3).assert("partial", 2, Some(Cause::NotFound));
    rank.assert_holds_only(0..2);
    assert_eq!(rank.homes(0..8), "hh-ddhd-");
}

#[test]
fn claimed_blocks_stay_until_they_are_released() {
    let (tiers, _folder) = Tiers::new(3, 2);
    let mut rank = tiers.start(&Setup::new(Way::BuiltInTcp));
    rank.deposit(0..3);
    rank.claim(&[], 0..4).assert("partial", 3, Some(Cause::NotFound));
    assert_eq!(rank.run(|local| local.engine().stats().store.misses), 1);
    rank.deposit(4..8).assert("partial", 2, Some(Cause::StoreFull));
    assert_eq!(rank.homes(0..8), "hhh-dd--");
    rank.claim(&[], 4..6).assert("failed", 0, Some(Cause::StoreFull));
    rank.deliver_stored(&[], 4..6).assert("success", 2, None);
    rank.assert_holds_only(4..6);
    rank.release();
    rank.deposit(8..13).assert("success", 5, None);
    assert_eq!(rank.homes(0..13), "--------hhhdd");
}

#[test]
fn only_an_engine_with_a_store_starts_its_threads() {
    let ((tiers, _folder), setup) = (Tiers::new(2, 2), Setup::new(Way::BuiltInTcp));
    let threads = |pid: u32| {
        let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let names = tasks.filter_map(|it| std::fs::read(it.unwrap().path().join("comm")).ok());
        names.filter(|name| name == b"kvferry-store\n").count()
    };
    let (mut without, mut with) = (setup.start(), tiers.start(&setup));
    without.offer("r", 0..2);
    with.fetch("r", &[without.address], 0..2).assert("success", 2, None);
    crate::rank::until(|| threads(with.pid()) == 8);
    assert_eq!(threads(without.pid()), 0);
    without.run(|local| {
        let refusal = local.engine().deposit("d", local.filled(0..1)).unwrap_err();
        assert!(refusal.to_string().contains("the engine has no store"));
    });
    with.run(|local| local.engine = None);
    crate::rank::until(|| threads(with.pid()) == 0);
}

#[test]
fn a_request_that_leaves_out_its_first_keys_still_keeps_them_longest() {
    let (tiers, _folder) = Tiers::new(6, 0);
    let mut rank = tiers.start(&Setup::new(Way::Packed));
    rank.deposit(0..3);
    rank.deposit(2..4);
    rank.deposit(8..10);
    rank.deliver_stored(&[], 3..4).assert("success", 1, None);
    rank.deposit(10..13);
    assert_eq!([rank.homes(0..4), rank.homes(8..13)], ["hhh-", "--hhh"]);
}

#[test]
fn a_read_loses_nothing_however_full_the_store_is() {
    for blocks in [15, 18] {
        let (tiers, _folder) = Tiers::new(6, 12);
        let mut rank = tiers.start(&Setup::new(Way::BuiltInTcp).slots(20));
        rank.deposit(0..9);
        rank.deposit(9..blocks);
        for read in [0..9, 9..blocks, 3..9, 0..blocks] {
            rank.deliver_stored(&[], read.clone()).assert("success", read.len() as u32, None);
            rank.assert_holds_only(read.clone());
            let homes = rank.homes(0..blocks);
            // A read of everything has claimed all of the host tier, so nothing moves up.
            let is_promoted = homes[read.start as usize..].starts_with('h');
            assert!(!homes.contains('-') && (is_promoted || read == (0..blocks)), "{homes}");
        }
    }
}

#[test]
fn a_chain_that_grows_a_block_at_a_time_outlasts_what_came_between() {
    let (tiers, _folder) = Tiers::new(4, 8);
    let mut rank = tiers.start(&Setup::new(Way::BuiltInTcp).slots(64));
    rank.deposit(0..1);
    for block in 1..10 {
        rank.deposit(block - 1..block + 1);
        rank.deposit(20 + 2 * block..22 + 2 * block);
    }
    rank.deliver_stored(&[], 0..10).assert("success", 10, None);
    rank.assert_holds_only(0..10);
}
