//! What the library does and does not do to the program around it.

use std::fs;
use std::mem::MaybeUninit;

use kvferry::{Config, Engine, Error, Transport};

use crate::process::Process;
use crate::rank::{Rank, Setup, Way};

fn signal_handlers() -> Vec<usize> {
    let handler = |signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: with no new action, the call only writes the current one.
        unsafe {
            libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
            action.assume_init().sa_sigaction
        }
    };
    (1..32).map(handler).collect()
}

fn start_as_a_host_would(variables: &[(&str, &str)]) -> (Rank, bool) {
    let mut process = Process::spawn(&["-u", "UCX_NET_DEVICES"], variables);
    let (address, kept) = process.with(Setup::new(Way::Packed), |local, setup| {
        extern "C" fn own_handler(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGHUP, own_handler as *const () as usize) };
        let before = signal_handlers();
        (local.start(&setup, setup.config()), signal_handlers() == before)
    });
    (Rank { process, address }, kept)
}

#[test]
fn loading_ucx_leaves_signal_handlers_alone_unless_the_user_asks() {
    assert!(start_as_a_host_would(&[]).1);
    assert!(!start_as_a_host_would(&[("UCX_HANDLE_ERRORS", "bt")]).1);
}

#[test]
fn an_engine_on_loopback_listens_nowhere_else() {
    let [mut rank, mut source] = [(); 2].map(|()| start_as_a_host_would(&[]).0);
    source.offer("r", 0..1);
    rank.fetch("r", &[source.address], 0..1);
    let descriptors = fs::read_dir(format!("/proc/{}/fd", rank.pid())).unwrap();
    let sockets: Vec<_> =
        descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let rows = tables
        .iter()
        .flat_map(|table| table.lines())
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    let own = rows.filter(|row| sockets.contains(&format!("socket:[{}]", row[9]).into()));
    let hosts: Vec<_> = own.map(|row| row[1].split_once(':').unwrap().0.to_owned()).collect();
    assert!(hosts.len() >= 2, "the engine and UCX each listen: {hosts:?}");
    assert!(hosts.iter().all(|host| host == "0100007F"), "{hosts:?}");
}

#[test]
fn the_users_ucx_settings_win() {
    // By default kvferry turns this on, and messages then take shared memory.
    let settings = [("UCX_MM_ERROR_HANDLING", "n"), ("UCX_TCP_TX_SEG_SIZE", "4k")];
    let [mut source, mut target] = [(); 2].map(|()| start_as_a_host_would(&settings).0);
    source.offer("r", 0..9);
    assert_eq!(target.fetch("r", &[source.address], 0..9).ways[0].1, "tcp/lo");
    target.assert_holds_only(0..9);
}

#[test]
fn without_ucx_the_default_falls_back_visibly_and_asking_for_it_fails() {
    let setup = Setup::new(Way::BuiltInTcp);
    let mut process = Process::spawn(&[], &[("KVFERRY_UCX_LIB", "/nowhere/libucp.so.0")]);
    let address = process.with(setup.clone(), |local, setup| {
        let config = Config::new(setup.model.clone());
        let refused = Engine::start(config.clone().transport(Transport::Ucx)).unwrap_err();
        assert!(matches!(refused, Error::UcxMissing(_)));
        let address = local.start(&setup, config);
        assert!(local.engine().fallback().unwrap().to_string().contains("apt-get install libucx0"));
        address
    });
    let mut source = Rank { process, address };
    source.offer("r", 0..3);
    let mut target = Setup::new(Way::Mapped).start();
    target.with(setup, |local, setup| {
        local.start(&setup, Config::new(setup.model.clone()));
        assert!(local.engine().ucx_version().is_some());
    });
    assert_eq!(target.fetch("r", &[address], 0..3).ways[0].1, "socket");
    target.assert_holds_only(0..3);
}
