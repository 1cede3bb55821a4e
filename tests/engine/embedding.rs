//! What the library does and does not do to the program around it.

use std::fs;
use std::mem::MaybeUninit;

use kvferry::{Blocks, Config, Engine, Error, Layout, Model, PoolSpec, Transport};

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

#[test]
fn rows_streamed_in_any_layout_are_read_back_from_another() {
    Process::spawn(&[], &[]).run(|_| {
        let start =
            || Engine::start(Config::new(Model::load("qwen3-0.6b", None).unwrap())).unwrap();
        let (source, target, spec) = (start(), start(), PoolSpec::new(2, 4));
        let (dense, row): (Vec<u8>, _) = ((0..4096).map(|_| fastrand::u8(..)).collect(), 2048);
        let plain = target.allocate(&spec).unwrap();
        for layout in Layout::all() {
            let pool = source.allocate(&spec.clone().layout(layout)).unwrap();
            let mut stream = source.stream("r", Blocks::new(&pool, ["a"], [1])).unwrap();
            stream.ready(0..5, 4).unwrap();
            let mut guard = stream.write("attention", 1).unwrap();
            for part in ["k", "v"] {
                guard.write_rows(5, part, 1..3, &dense).unwrap();
            }
            for (layer, rows) in [(5, 1..2), (5, 3..5), (4, 1..3)] {
                assert!(matches!(
                    guard.write_rows(layer, "k", rows, &dense),
                    Err(Error::Blocks(_))
                ));
            }
            drop(guard);
            let _offer = stream.finish();
            target.hint("r", &[source.address()]).unwrap();
            let outcome = target.deliver("r", Blocks::new(&plain, ["a"], [0])).unwrap().wait();
            assert_eq!(outcome.committed_blocks, 1);
            for part in ["k", "v"] {
                let (own, moved) = (pool.read("attention", 1), plain.read("attention", 0));
                assert_eq!(own.unwrap().read_rows(5, part, 1..3).unwrap(), dense, "{layout}");
                assert_eq!(moved.unwrap().plane(5, part).unwrap()[row..3 * row], dense, "{layout}");
            }
        }
    });
}
