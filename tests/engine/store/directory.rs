//! Ranks and routers that find each other through a real server.

use std::ops::Range;
use std::time::Duration;

use kvferry::{Cause, Directory, DirectoryConfig, Engine, Error, Layout, Request};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::checkpoints::{Prompt, hybrid};
use super::stocked::{Tiers, key};
use crate::directory_server::DirectoryServer;
use crate::process::{PATIENCE, Process};
use crate::rank::{BLOCK_BYTES, BLOCK_TOKENS, Ended, Rank, Setup, Way, on_every_way, until};

on_every_way!(a_target_goes_on_from_the_next_holder_when_one_is_dead_or_lacks_the_rest);

#[derive(Clone, Serialize, Deserialize)]
struct Member {
    url: String,
    tenant: String,
    group: Option<String>,
    lease: Duration,
    holder_timeout: Duration,
}

impl Member {
    fn of(server: &DirectoryServer) -> Self {
        let (tenant, group) = Default::default();
        Self { url: server.url(), tenant, group, lease: 2 * PATIENCE, holder_timeout: PATIENCE }
    }

    fn config(&self) -> DirectoryConfig {
        let config = DirectoryConfig::new(&self.url).tenant(&self.tenant).lease(self.lease);
        let config = config.timeout(self.holder_timeout).holder_timeout(self.holder_timeout);
        self.group.iter().fold(config, DirectoryConfig::group)
    }

    fn start(&self, setup: &Setup, tiers: Option<&Tiers>) -> Rank {
        let mut process = Process::spawn(&[], setup.way.variables());
        let arguments = (self.clone(), setup.clone(), tiers.cloned());
        let address = process.with(arguments, |local, (member, setup, tiers)| {
            let config = setup.config().directory(member.config());
            let config = tiers.iter().map(Tiers::config).fold(config, kvferry::Config::store);
            match setup.model.state_bytes() {
                0 => local.start(&setup, config),
                _ => local.engine.insert(Engine::start(config).unwrap()).address(),
            }
        });
        Rank { process, address }
    }

    /// A rank whose first `blocks` the directory lists.
    fn holder(&self, setup: &Setup, blocks: u32) -> (Rank, TempDir) {
        let (tiers, folder) = Tiers::new(12, 0);
        let mut rank = self.start(setup, Some(&tiers));
        rank.deposit(0..blocks);
        rank.until_listed(blocks);
        (rank, folder)
    }

    fn router(&self, setup: &Setup) -> Directory {
        Directory::new(&self.config(), &setup.model, BLOCK_TOKENS).unwrap()
    }
}

impl Rank {
    fn until_listed(&mut self, entries: u32) {
        self.with(entries, |local, entries| {
            local.until(|now| now.directory_entries == u64::from(entries))
        });
    }
}

fn prefixes(router: &Directory, blocks: Range<u32>) -> Vec<u32> {
    router.lookup(blocks.map(key)).unwrap().iter().map(|holder| holder.blocks).collect()
}

fn call<T: redis::FromRedisValue>(server: &DirectoryServer, words: &[&str]) -> T {
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
}

fn name_of(server: &DirectoryServer, part: &str) -> String {
    call::<Vec<String>>(server, &["KEYS", &format!("*:{part}")]).remove(0)
}

#[test]
fn a_router_learns_who_holds_how_much_as_that_changes() {
    let (server, setup) = (DirectoryServer::start(), Setup::new(Way::BuiltInTcp));
    let (member, router) = (Member::of(&server), Member::of(&server).router(&setup));
    assert!(prefixes(&router, 0..9).is_empty());
    let ((mut short, _a), (mut long, _b)) = (member.holder(&setup, 3), member.holder(&setup, 7));
    let found = router.lookup((0..9).map(key)).unwrap().into_iter();
    let found: Vec<_> =
        found.map(|it| (it.group, it.sources, it.blocks, it.usable_blocks)).collect();
    let expected =
        |rank: &Rank, blocks| (rank.address.to_string(), vec![rank.address], blocks, blocks);
    assert_eq!(found, [expected(&long, 7), expected(&short, 3)]);
    assert_eq!((prefixes(&router, 5..9), prefixes(&router, 0..0)), (vec![2], vec![]));

    long.run(|local| local.engine().remove([key(2)]).unwrap());
    until(|| prefixes(&router, 0..9) == [3, 2]);
    short.deposit(4..15);
    until(|| prefixes(&router, 0..9) == [2, 1]);
    long.run(|local| local.engine().clear_store().unwrap());
    until(|| prefixes(&router, 0..9) == [1]);
    long.deposit(0..4);
    until(|| prefixes(&router, 0..9) == [4, 1]);
    long.shut_down();
    until(|| prefixes(&router, 0..9) == [1]);
}

#[test]
fn models_revisions_block_sizes_and_tenants_see_nothing_of_each_other() {
    let (server, setup) = (DirectoryServer::start(), Setup::new(Way::BuiltInTcp));
    let (member, other) =
        (Member::of(&server), Member { tenant: "other".into(), ..Member::of(&server) });
    let _holder = member.holder(&setup, 3);
    let renamed = kvferry::Model::new("other", 4, setup.model.components().to_vec()).unwrap();
    let strangers = [
        other.router(&setup),
        member.router(&Setup { model: renamed, ..setup.clone() }),
        member.router(&Setup { model: setup.model.clone().with_revision("v2"), ..setup.clone() }),
        Directory::new(&member.config(), &setup.model, 32).unwrap(),
    ];
    assert_eq!(strangers.map(|it| prefixes(&it, 0..3).len()), [0; 4]);
    other.start(&setup, None).deliver_stored(&[], 0..3).assert("failed", 0, Some(Cause::NotFound));
    member.start(&setup, None).deliver_stored(&[], 0..3).assert("success", 3, None);
}

#[test]
fn another_tenants_engine_at_a_listed_address_is_not_asked() {
    let (server, setup) = (DirectoryServer::start(), Setup::new(Way::BuiltInTcp));
    let (member, other) =
        (Member::of(&server), Member { tenant: "other".into(), ..Member::of(&server) });
    // No other test binds this address, so the port stays free.
    let (mut gone, _a) =
        member.holder(&Setup { listen: ([127, 0, 18, 1], 0).into(), ..setup.clone() }, 3);
    gone.kill();
    let _successor = other.holder(&Setup { listen: gone.address, ..setup.clone() }, 3);
    assert_eq!(prefixes(&member.router(&setup), 0..3), [3]);
    member.start(&setup, None).deliver_stored(&[], 0..3).assert("failed", 0, Some(Cause::NotFound));
}

/// Makes the server list a holder for blocks that it lacks, as if it had only just evicted them.
fn list_falsely(server: &DirectoryServer, id: u32, blocks: Range<u32>) {
    use sha2::Digest;
    let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    for field in blocks.map(|block| sha2::Sha256::digest(key(block))) {
        let script = "redis.call('HSET', KEYS[1], ARGV[1], (redis.call('HGET', KEYS[1], ARGV[1]) or '') .. ARGV[2])";
        let mut command = redis::cmd("EVAL");
        command
            .arg(script)
            .arg(1)
            .arg(name_of(server, "entries"))
            .arg(&field[..16])
            .arg(&id.to_be_bytes()[..]);
        command.exec(&mut connection).unwrap();
    }
}

fn a_target_goes_on_from_the_next_holder_when_one_is_dead_or_lacks_the_rest(way: Way) {
    let (server, setup, (tiers, _folder)) =
        (DirectoryServer::start(), Setup::new(way), Tiers::new(12, 0));
    let member = Member::of(&server);
    let [(mut dead, _a), (mut stale, _b), (mut sound, _c)] =
        [11, 4, 8].map(|it| member.holder(&setup, it));
    dead.kill();
    list_falsely(&server, 2, 4..10);
    let (mut plain, mut stocked) = (member.start(&setup, None), member.start(&setup, Some(&tiers)));
    let ended = plain.deliver_stored(&[], 0..12);
    ended.assert("partial", 8, Some(Cause::NotFound));
    assert_eq!((ended.bytes, ended.usable_tokens), (8 * BLOCK_BYTES, 8 * BLOCK_TOKENS));
    plain.assert_holds_only(0..8);
    for source in [&mut stale, &mut sound] {
        source.assert_settles();
        assert_eq!(source.ledger()[0], 4);
    }
    assert_eq!(plain.ledger(), [0, 0, 8, 8 * BLOCK_BYTES, 0]);

    stocked.deposit(0..1);
    stocked.deposit(5..6);
    stocked.deliver_stored(&[], 0..12).assert("partial", 8, Some(Cause::NotFound));
    stocked.assert_holds_only(0..8);
    stocked.claim(&[], 0..12).assert("partial", 8, Some(Cause::NotFound));
    [stale, sound].iter_mut().for_each(|source| source.kill());
    stocked.deliver_stored(&[], 0..8).assert("success", 8, None);
    stocked.assert_holds_only(0..8);
    stocked.release();
    stocked.assert_nothing_is_claimed();
}

#[test]
fn a_frozen_holder_or_server_costs_only_its_timeout() {
    let (server, setup) = (DirectoryServer::start(), Setup::new(Way::Packed));
    let member = Member { holder_timeout: Duration::from_secs(1), ..Member::of(&server) };
    let [(frozen, _a), _sound] = [8, 6].map(|blocks| member.holder(&setup, blocks));
    let mut target = member.start(&setup, None);
    until(|| target.deliver_stored(&[], 0..8).blocks == 8);
    frozen.freeze();
    // On a busy machine, a sound holder may miss so short a timeout too.
    let mut ended = target.deliver_stored(&[], 0..8);
    assert!(ended.blocks <= 6 && ended.cause == Some(Cause::NotFound), "{ended:?}");
    let fresh = || member.start(&setup, None).deliver_stored(&[], 0..8).blocks;
    until(|| fresh() == 6);

    kill_process(Pid::from_child(&server.process), Signal::STOP).unwrap();
    ended = target.deliver_stored(&[], 0..8);
    ended.assert("failed", 0, Some(Cause::NotFound));
    let refusal = member.router(&setup).lookup([key(0)]).unwrap_err();
    assert!(refusal.to_string().contains("did not answer in time"), "{refusal}");
    target.assert_settles();
}

#[test]
fn a_cancel_or_a_deadline_ends_the_whole_search() {
    let (server, setup) = (DirectoryServer::start(), Setup::new(Way::Packed));
    let member = Member::of(&server);
    let [(frozen, _a), (mut sound, _b)] = [8, 6].map(|blocks| member.holder(&setup, blocks));
    let mut target = member.start(&setup, None);
    target.deliver_stored(&[], 0..8).assert("success", 8, None);
    frozen.freeze();
    target.run(|local| {
        let request = Request::new("r").timeout(Duration::from_millis(100));
        let late = local.engine().deliver(request, local.wanted(0..8)).unwrap();
        Ended::from(&late.wait()).assert("failed", 0, Some(Cause::Deadline));
        let cancelled = local.engine().deliver("r", local.wanted(0..8)).unwrap();
        cancelled.cancel();
        Ended::from(&cancelled.wait()).assert("failed", 0, Some(Cause::Cancelled));
    });
    assert_eq!(sound.ledger(), [0; 5]);
}

#[test]
fn entries_end_with_their_lease_and_are_swept_away() {
    let (server, setup) = (DirectoryServer::start(), Setup::new(Way::BuiltInTcp));
    let member = Member { lease: Duration::from_millis(600), ..Member::of(&server) };
    let ([(mut living, _a), (mut dead, _b)], router) =
        ([3, 9].map(|it| member.holder(&setup, it)), member.router(&setup));
    dead.freeze();
    until(|| prefixes(&router, 0..9) == [3]);
    dead.thaw();
    until(|| prefixes(&router, 0..9) == [9, 3]);
    dead.kill();
    let script = "local all, bytes = redis.call('HGETALL', KEYS[1]), 0
        for at = 1, #all, 2 do if #all[at] == 16 then bytes = bytes + #all[at + 1] end end return bytes";
    let entries = name_of(&server, "entries");
    until(|| call::<u32>(&server, &["EVAL", script, "1", &entries]) == 3 * 4);
    living.kill();
    until(|| call::<Vec<String>>(&server, &["KEYS", "*"]).is_empty());
}

#[test]
fn ranks_work_without_the_server_and_list_everything_again_when_it_is_back() {
    let (mut server, setup) = (DirectoryServer::start(), Setup::new(Way::BuiltInTcp));
    let member = Member { lease: Duration::from_secs(3), ..Member::of(&server) };
    let ((mut holder, _a), router) = (member.holder(&setup, 3), member.router(&setup));
    assert_eq!(prefixes(&router, 0..9), [3]);
    call::<()>(&server, &["SAVE"]);
    holder.deposit(0..5);
    holder.until_listed(5);
    server.kill();
    assert!(matches!(router.lookup([key(0)]), Err(Error::Directory(_))));
    let (tiers, _folder) = Tiers::new(12, 0);
    let mut late = member.start(&setup, Some(&tiers));
    late.deposit(0..2);
    late.deliver_stored(&[], 0..5).assert("partial", 2, Some(Cause::NotFound));
    late.run(|local| local.until(|now| now.directory_failures > 0));

    // The server comes back with what it had saved, which is out of date.
    server.restart();
    until(|| prefixes(&router, 0..9) == [5, 2]);
    until(|| late.deliver_stored(&[], 0..5).blocks == 5);
    late.assert_holds_only(0..5);
    call::<()>(&server, &["DEL", &name_of(&server, "entries")]);
    until(|| prefixes(&router, 0..9) == [5, 2]);
}

#[test]
fn a_restarted_rank_lists_its_disk() {
    let (server, setup, (tiers, _folder)) =
        (DirectoryServer::start(), Setup::new(Way::Packed), Tiers::new(4, 8));
    let member = Member::of(&server);
    let mut rank = member.start(&setup, Some(&tiers));
    rank.deposit(0..6);
    rank.shut_down();
    let mut rank = member.start(&setup, Some(&tiers));
    rank.until_listed(6);
    let mut target = member.start(&setup, None);
    target.deliver_stored(&[], 0..6).assert("success", 6, None);
    target.assert_holds_only(0..6);
}

#[test]
fn a_group_is_listed_once_it_is_whole_and_a_target_finds_the_one_with_the_checkpoint() {
    let (server, setup) = (DirectoryServer::start(), hybrid(Way::Mapped));
    let (alone, router) = (Member::of(&server), Member::of(&server).router(&setup));
    let pair = Member { group: Some("pair".into()), ..alone.clone() };
    let start = |member: &Member, setup: &Setup, end: u32| {
        let (tiers, folder) = Tiers::new(16, 0);
        let mut rank = member.start(setup, Some(&tiers));
        rank.with(end, |local, end| {
            drop(local.engine().deposit("d", Prompt::filled(local, end).blocks()).unwrap().wait())
        });
        rank.until_listed(end / 16 + 1);
        (rank, folder)
    };
    let found = |blocks| {
        let holders = router.lookup((0..blocks).map(key)).unwrap().into_iter();
        Vec::from_iter(holders.map(|it| (it.sources.len(), it.blocks, it.usable_blocks)))
    };
    let _ranks = [start(&alone, &setup, 96), start(&pair, &setup.shard(2, 1, 1), 64)];
    assert_eq!(found(5), [(1, 5, 0)]);
    let _last = start(&pair, &setup.shard(2, 1, 0), 64);
    assert_eq!(found(5), [(2, 4, 4), (1, 5, 0)]);
    alone.start(&setup, None).run(|local| {
        for (end, sources) in [(64, 2), (96, 1)] {
            let outcome =
                Prompt::poisoned(local, (16, Layout::Nhd), end).assert_is_delivered(local, &[]);
            assert_eq!(outcome.transmissions.len(), sources);
        }
    });
}

#[test]
fn settings_that_cannot_work_are_refused_and_no_password_is_shown() {
    let (setup, (tiers, _folder)) = (Setup::new(Way::BuiltInTcp), Tiers::new(2, 0));
    let sound = DirectoryConfig::new("unix:///nowhere?pass=hunter2");
    for (setup, directory, words) in [
        (&setup, DirectoryConfig::new("http://:hunter2@127.0.0.1"), "write it as redis://"),
        (&setup, sound.clone().lease(Duration::ZERO), "lease is 0ns"),
        (&setup, sound.clone().tenant("t".repeat(257)), "over the limit"),
        (&setup.shard(2, 1, 0), sound.clone(), "which 2 ranks make a group"),
    ] {
        let config = setup.config().store(tiers.config()).directory(directory);
        let shown = format!("{config:?}");
        let refusal = Engine::start(config).unwrap_err().to_string();
        assert!(refusal.contains(words) && !(shown + &refusal).contains("hunter2"), "{refusal}");
    }
}
