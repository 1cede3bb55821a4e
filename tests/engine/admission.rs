//! Who gets in, and what the others cost.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

use kvferry::{Cause, Engine, Error};

use crate::hosts::{ADDRESSES, Hosts, SECRET};
use crate::process::{PATIENCE, Process};
use crate::rank::{Rank, Setup, Way, until};
use crate::relay::Relay;

/// The magic word and the oldest and newest wire version.
pub(crate) const PREAMBLE_BYTES: usize = 12;
/// The preamble, a challenge and a response.
const PROOF_BYTES: usize = PREAMBLE_BYTES + 33 + 32;
const PENDING_HANDSHAKES: usize = 256;

#[test]
fn an_address_beyond_loopback_needs_a_secret_or_the_word_insecure() {
    let hosts = Hosts::new();
    let [mut source, mut target] = [0, 1].map(|host| {
        let wrapper = hosts.wrapper(host);
        let wrapper: Vec<_> = wrapper.iter().map(String::as_str).collect();
        let mut process =
            Process::spawn(&wrapper, &[("KVFERRY_SECRET", ""), ("KVFERRY_INSECURE", "")]);
        let listen = SocketAddr::new(ADDRESSES[host].parse().unwrap(), 0);
        let address = process.with(Setup { listen, ..Setup::new(Way::Packed) }, |local, setup| {
            for config in [setup.config(), setup.config().listen(([0; 4], 0).into())] {
                let refused = Engine::start(config).unwrap_err();
                assert!(matches!(&refused, Error::Config(why) if why.contains("KVFERRY_SECRET")));
            }
            assert!(matches!(Engine::start(setup.config().secret("short")), Err(Error::Config(_))));
            local.start(&setup, setup.config().insecure())
        });
        Rank { process, address }
    });
    source.offer("r", 0..4);
    target.fetch("r", &[source.address], 0..4).assert("success", 4, None);
}

#[test]
fn a_wrong_or_one_sided_secret_is_refused_before_anything_else_is_said() {
    let start = |secret| Setup::new(Way::Mapped).start_with(&[], &[("KVFERRY_SECRET", secret)]);
    for (sources, targets, words) in [
        (SECRET, "another secret of enough bytes", "secrets differ"),
        (SECRET, "", "only one side"),
        ("", SECRET, "only one side"),
    ] {
        let (mut source, mut target) = (start(sources), start(targets));
        let relay = Relay::to(source.address);
        source.offer("r", 0..4);
        let ended = target.fetch("r", &[source.address], 0..4);
        assert!(
            matches!(&ended.cause, Some(Cause::Refused(why)) if why.contains(words)),
            "{ended:?}"
        );
        target.with(relay.address, |local, relay| local.engine().hint("h", &[relay]).unwrap());
        assert!(relay.final_bytes().iter().all(|&bytes| bytes <= PROOF_BYTES));
        target.assert_holds_only(0..0);

        start(sources).fetch("r", &[source.address], 0..4).assert("success", 4, None);
    }
}

#[test]
fn another_wire_version_is_refused_with_both_numbers() {
    let mut target = Setup::new(Way::Mapped).start();
    let mut preamble = [0; PREAMBLE_BYTES];
    connect(target.address).read_exact(&mut preamble).unwrap();
    let ours = u16::from_be_bytes(*preamble.last_chunk().unwrap());
    preamble[8..].copy_from_slice([(ours + 1).to_be_bytes(); 2].as_flattened());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            socket.write_all(&preamble).unwrap();
            let _ = socket.read_to_end(&mut Vec::new());
        }
    });
    let ended = target.fetch("r", &[address], 0..4);
    let Some(Cause::Mismatch(found)) = ended.cause else { panic!("{ended:?}") };
    let expected = ["wire version".into(), format!("1 to {ours}"), (ours + 1).to_string()];
    assert_eq!([found.field, found.ours, found.theirs], expected);
}

fn connect(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

pub(crate) fn descriptors(rank: &Rank) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", rank.pid())).unwrap().count()
}

#[test]
fn silent_and_noisy_clients_cost_a_bounded_amount_and_disturb_nobody() {
    let (mut source, mut target) = Setup::new(Way::Mapped).pair();
    let mut newcomer = Setup::new(Way::Mapped).start();
    source.stream("r", 8, 4);
    target.deliver("r", &[source.address], 0..8);
    source.offer("fence", 9..10);
    target.fetch("fence", &[source.address], 9..10).assert("success", 1, None);
    let (before, address) = (descriptors(&source), source.address);
    let accepted = || {
        let (mut socket, mut preamble) = (connect(address), [0; PREAMBLE_BYTES]);
        socket.read_exact(&mut preamble).unwrap();
        (socket, preamble)
    };

    // The noise starts at each step of the handshake in turn: zeros are a challenge with no secret.
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..300 {
        let (mut socket, preamble) = accepted();
        let mut bytes = [&preamble[..], &[0; 33], &200_u32.to_be_bytes()].concat();
        bytes.truncate([0, PREAMBLE_BYTES, PREAMBLE_BYTES + 33, bytes.len()][round % 4]);
        bytes.extend((0..4096).map(|_| random.u8(..)));
        // The engine may hang up at any point.
        let _ = socket.write_all(&bytes).and_then(|()| socket.shutdown(Shutdown::Write));
        let _ = socket.read_to_end(&mut Vec::new());
    }
    until(|| descriptors(&source) <= before);

    let silent: Vec<_> = (0..PENDING_HANDSHAKES + 150).map(|_| accepted()).collect();
    assert!(descriptors(&source) <= before + PENDING_HANDSHAKES + 1);
    source.finish("r");
    target.outcome("r").assert("success", 8, None);
    target.run(|local| local.assert_holds(0..8));
    source.offer("new", 0..8);
    newcomer.fetch("new", &[address], 0..8).assert("success", 8, None);
    drop((silent, newcomer));
    until(|| descriptors(&source) <= before);
}
