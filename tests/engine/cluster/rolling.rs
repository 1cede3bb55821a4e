//! A rolling restart under load, while the secret and the certificates change.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use kvferry::{Engine, Error, PinRequest, Pool, Request};

use super::setting::{Files, LARGE, SLOTS, Variables, fetch_from, refusals, spawn, start};
use crate::cache;
use crate::hosts::Hosts;
use crate::process::PATIENCE;
use crate::rank::{KV, Rank, contents, named, until};

const SOURCES: [&str; 2] = ["prefill-0.test:7000", "prefill-1.test:7000"];
const OLD: &str = "the secret of last year";
const NEW: &str = "the secret of this year";
/// The secrets, the certificate and the authorities, before the rotation and after each of its steps.
const STEPS: [(&[&str], &str, &str); 4] = [
    (&[OLD], "old", "old-authority"),
    (&[OLD, NEW], "old", "both-authorities"),
    (&[NEW, OLD], "new", "both-authorities"),
    (&[NEW], "new", "new-authority"),
];

/// In a decode rank: its engine, its thread of requests, and those verified from each IP address.
static ENGINE: OnceLock<Arc<Engine>> = OnceLock::new();
static LOAD: Mutex<Option<JoinHandle<u64>>> = Mutex::new(None);
static SERVED: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// Ranks 0 and 1 are prefill, on host 0. The others are decode, on host 1.
struct Cluster {
    hosts: Hosts,
    files: Files,
    /// Like a pod, a prefill rank gets another IP address each time.
    ips: [String; 2],
    started: u32,
}

impl Cluster {
    fn give(&self, rank: usize, step: usize) -> Variables {
        let ((secrets, certificate, authority), files) = (STEPS[step], &self.files);
        files.copy(&format!("{certificate}.pem"), &format!("{rank}.pem"));
        files.copy(&format!("{certificate}.key"), &format!("{rank}.key"));
        files.copy(&format!("{authority}.pem"), &format!("{rank}-trusts.pem"));
        let secret = files.write(&format!("{rank}.secret"), secrets.join("\n"));
        let more = vec![("KVFERRY_SECRET_FILE", secret), ("KVFERRY_PORTS", "7000-7003".into())];
        [files.tls(&rank.to_string(), &format!("{rank}-trusts")), more].concat()
    }

    fn start(&mut self, rank: usize, step: usize) -> Rank {
        let process = spawn(&self.files.with_names(&self.hosts, rank / 2), &self.give(rank, step));
        if rank >= 2 {
            let mut decode = start(process, "0.0.0.0:0", None);
            decode.run(|local| {
                let engine = ENGINE.get_or_init(|| Arc::new(local.engine.take().unwrap()));
                let pool = local.pool().clone();
                *LOAD.lock().unwrap() =
                    Some(thread::spawn(move || ask_until_drained(engine, &pool)));
            });
            return decode;
        }
        self.started += 1;
        let ip = format!("10.77.0.{}", 10 + self.started);
        self.hosts.shell(0, &format!("ip address add {ip}/24 dev wire"));
        let mut prefill = start(process, &format!("{ip}:0"), None);
        prefill.run(|local| {
            let (blocks, grant) = (local.filled(0..LARGE), PinRequest::grant);
            // A grant fails once the engine is draining.
            local
                .engine()
                .set_pin_provider(move |it| drop(grant(it, blocks.clone(), drop)))
                .unwrap();
        });
        self.ips[rank] = ip;
        let names =
            format!("{:<15} prefill-0.test\n{:<15} prefill-1.test\n", self.ips[0], self.ips[1]);
        // The file is never emptied, since a lookup may come at any time.
        let mut file = std::fs::File::options().write(true).open(self.files.path("hosts")).unwrap();
        std::io::Write::write_all(&mut file, names.as_bytes()).unwrap();
        prefill
    }
}

/// Gives each request to one source, and to the other if that fails. Returns how many were retried.
fn ask_until_drained(engine: &Engine, pool: &Pool) -> u64 {
    let mut retried = 0;
    for request in 0.. {
        let mut sources = [0, 1].map(|offset| SOURCES[(request + offset) % 2]);
        sources.sort_by_key(|source| engine.draining_sources().iter().any(|it| it == source));
        let (blocks, mut causes) = (if request % 3 == 0 { LARGE } else { 1 }, Vec::new());
        for source in sources {
            (0..blocks).for_each(|slot| cache::fill(pool, KV, slot, cache::POISONED).unwrap());
            let id = format!("{request} {source}");
            engine.hint_hosts(&id, &[source]).unwrap();
            let outcome = match engine.deliver(Request::new(id), named(pool, 0..blocks, |it| it)) {
                Err(Error::Shutdown) => return retried,
                delivery => delivery.unwrap().wait(),
            };
            if outcome.cause.is_none() {
                let fault = |slot| cache::find_fault(pool, KV, slot, &contents(slot)).unwrap();
                assert_eq!((0..blocks).find_map(fault), None);
                let ip = outcome.transmissions[0].peer.ip().to_string();
                *SERVED.lock().unwrap().entry(ip).or_default() += 1;
                break;
            }
            causes.extend(outcome.cause);
        }
        assert!(causes.len() < 2, "a request failed at both sources: {causes:?}");
        retried += causes.len() as u64;
    }
    retried
}

/// Drains a rank, checks what it leaves behind, and returns how many of its requests were retried.
fn stop(mut rank: Rank) -> u64 {
    let retried = rank.run(|local| {
        let engine = ENGINE.get().map_or_else(|| local.engine(), Arc::as_ref);
        assert!(engine.drain(PATIENCE).wait_timeout(PATIENCE / 2));
        let retried = LOAD.lock().unwrap().take().map_or(0, |load| load.join().unwrap());
        let stats = engine.stats();
        assert_eq!([stats.sessions, stats.pinned_slots, stats.quarantined_slots], [0; 3]);
        assert!(
            stats.refused_handshakes().all(|(reason, count)| count == 0 || reason == "incomplete")
        );
        (0..SLOTS).for_each(|slot| drop(local.pool().write(KV, slot).unwrap()));
        retried
    });
    assert!(rank.process.exit().success());
    retried
}

fn wait_until_each_serves_each(cluster: &Cluster, decodes: &mut [Rank]) {
    for decode in decodes {
        decode.with(cluster.ips.clone(), |_, ips| {
            SERVED.lock().unwrap().clear();
            until(|| {
                assert!(!LOAD.lock().unwrap().as_ref().unwrap().is_finished());
                ips.iter().all(|ip| SERVED.lock().unwrap().get(ip) >= Some(&3))
            });
        });
    }
}

#[test]
fn no_request_is_lost_while_every_rank_restarts_and_the_credentials_change() {
    let (hosts, files) = (Hosts::new(), Files::new());
    hosts.firewall(0, "7000");
    hosts.firewall(1, "1");
    files.write("hosts", "");
    let mut cluster = Cluster { hosts, files, ips: ["0.0.0.0"; 2].map(Into::into), started: 0 };
    let (mut ranks, mut retried) = (Vec::from_iter((0..4).map(|rank| cluster.start(rank, 0))), 0);
    for step in 1..STEPS.len() {
        // Half of the ranks take each step while they run, and then admit those that restart with it.
        let reloading = [step % 2, 2 + step % 2];
        for rank in reloading {
            let reloads = ranks[rank].run(|it| {
                ENGINE.get().map_or_else(|| it.engine(), Arc::as_ref).stats().credential_reloads
            });
            cluster.give(rank, step);
            ranks[rank].with(reloads, |local, before| {
                let engine = ENGINE.get().map_or_else(|| local.engine(), Arc::as_ref);
                until(|| engine.stats().credential_reloads > before);
            });
        }
        for rank in reloading.map(|rank| rank ^ 1) {
            wait_until_each_serves_each(&cluster, &mut ranks[2..]);
            retried += stop(ranks.remove(rank));
            ranks.insert(rank, cluster.start(rank, step));
        }
    }
    wait_until_each_serves_each(&cluster, &mut ranks[2..]);
    retried += ranks.drain(2..).map(stop).sum::<u64>();
    assert!(retried > 0, "no request met a restart");

    let outdated = spawn(&cluster.files.with_names(&cluster.hosts, 1), &cluster.give(4, 0));
    let mut outdated = start(outdated, "127.0.0.1:0", None);
    for source in SOURCES {
        assert_eq!(fetch_from(&mut outdated, "r", source, 1).blocks, 0);
    }
    assert_eq!(refusals(&mut outdated), ["certificate"]);
}
