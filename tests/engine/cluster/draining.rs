//! Draining, and what peers and probes see of it.

use std::net::TcpStream;
use std::time::Duration;

use kvferry::{Cause, Error};

use super::setting::{fetch_from, get, on_loopback, refusals, transfer};
use crate::fallback::warnings_of;
use crate::process::PATIENCE;
use crate::rank::{Rank, until};

fn health(rank: &mut Rank) -> (bool, bool, String) {
    let (live, ready, state, address) = rank.run(|local| {
        let health = local.engine().health();
        (health.live, health.ready, health.state.to_owned(), local.engine().http_address().unwrap())
    });
    for (path, holds) in [("/livez", live), ("/readyz", ready)] {
        assert_eq!(get(address, path), Some((if holds { 200 } else { 503 }, format!("{state}\n"))));
    }
    (live, ready, state)
}

#[test]
fn a_draining_source_serves_its_offers_and_sends_other_requests_away() {
    let mut source = on_loopback(&vec![("KVFERRY_HTTP", "127.0.0.1:0".into())]);
    let [mut target, mut newcomer] = [(); 2].map(|()| on_loopback(&Vec::new()));
    source.offer("made", 0..4);
    target.deliver("waiting", &[source.address], 8..9);
    source.run(|local| local.until(|now| now.waiting_requests == 1));
    assert_eq!(health(&mut source), (true, true, "running".into()));

    source.run(|local| {
        assert!(!local.engine().drain(PATIENCE).is_done());
        assert!(matches!(local.engine().offer("late", local.filled(4..5)), Err(Error::Shutdown)));
    });
    assert_eq!(health(&mut source), (true, false, "draining".into()));
    target.outcome("waiting").assert("failed", 0, Some(Cause::Shutdown));
    let name = format!("localhost:{}", source.address.port());
    fetch_from(&mut newcomer, "other", &name, 1).assert("failed", 0, Some(Cause::Shutdown));
    let draining = |rank: &mut Rank| rank.run(|local| local.engine().draining_sources());
    assert_eq!(
        [draining(&mut target), draining(&mut newcomer)],
        [[source.address.to_string()], [name]]
    );

    target.fetch("made", &[source.address], 0..4).assert("success", 4, None);
    target.assert_holds_only(0..4);
    let written = source.run(|local| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(local.engine().drain(PATIENCE));
        local.engine().stats().source_write.blocks
    });
    assert_eq!((written, health(&mut source)), (4, (true, false, "drained".into())));
    target.run(|local| {
        until(|| local.engine().draining_sources().is_empty());
        assert_eq!(local.engine().stats().lost_peers, 0);
    });
}

#[test]
fn a_later_call_or_a_drop_brings_the_end_forward() {
    for drops in [false, true] {
        let mut source = on_loopback(&Vec::new());
        source.offer("unclaimed", 0..1);
        source.with(drops, |local, drops| {
            let first = local.engine().drain(Duration::MAX);
            match drops {
                true => local.engine = None,
                false => local.engine().drain(Duration::ZERO).wait(),
            }
            assert!(first.is_done());
        });
        source.outcome("unclaimed").assert("failed", 0, Some(Cause::Shutdown));
    }
}

#[test]
fn a_peer_that_is_killed_while_it_drains_is_not_counted_as_lost() {
    let [mut source, mut target] = [(); 2].map(|()| on_loopback(&Vec::new()));
    transfer(&mut source, &mut target, 1);
    source.offer("unclaimed", 2..3);
    source.run(|local| drop(local.engine().drain(PATIENCE)));
    target.run(|local| until(|| !local.engine().draining_sources().is_empty()));
    source.kill();
    target.run(|local| local.until(|now| now.peers == 0));
    assert_eq!(target.run(|local| local.engine().stats().lost_peers), 0);
}

#[test]
fn a_bare_probe_is_neither_logged_nor_counted() {
    let [mut source, mut target] = [(); 2].map(|()| on_loopback(&Vec::new()));
    for linger in [None, Some(Duration::ZERO)] {
        let probe = TcpStream::connect(source.address).unwrap();
        socket2::SockRef::from(&probe).set_linger(linger).unwrap();
    }
    transfer(&mut source, &mut target, 4);
    assert_eq!(refusals(&mut source), [""; 0]);
    assert_eq!(warnings_of(&mut source, ""), [""; 0]);
}
