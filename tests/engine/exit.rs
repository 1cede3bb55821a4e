//! A process that exits while the library's threads are still running.

use std::io::Read;
use std::os::fd::IntoRawFd;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use kvferry::{Blocks, Cause, Engine, Pool, PoolSpec, Request};

use crate::process::Process;
use crate::rank::{Setup, Way};

/// Keeps the process alive for a while after the libraries' destructors have run. C's streams are
/// flushed last of all, and this one holds more than its slow pipe does.
fn exit_slowly() {
    const BUFFER: usize = 4 << 20;
    let (mut reader, writer) = std::io::pipe().unwrap();
    let (buffer, bytes) = (vec![0_u8; BUFFER].leak(), vec![0_u8; BUFFER / 2]);
    // SAFETY: the stream owns the descriptor, and its buffer is never freed.
    unsafe {
        let stream = libc::fdopen(writer.into_raw_fd(), c"w".as_ptr());
        libc::setvbuf(stream, buffer.as_mut_ptr().cast(), libc::_IOFBF, BUFFER);
        libc::fputc(0, stream);
        libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stream);
    }
    thread::spawn(move || {
        reader.read_exact(&mut [0]).unwrap();
        thread::sleep(Duration::from_millis(100));
        std::io::copy(&mut reader, &mut std::io::sink())
    });
}

#[test]
fn a_process_may_exit_while_other_threads_start_and_drop_engines() {
    for _ in 0..3 {
        let mut process = Process::spawn(&[], &[]);
        process.run(|_| {
            exit_slowly();
            let (report, dropped) = mpsc::sync_channel(0);
            thread::spawn(move || {
                loop {
                    let engine = Engine::start(Setup::new(Way::Mapped).config()).unwrap();
                    drop((engine.allocate(&PoolSpec::new(4, 16)).unwrap(), engine));
                    let _ = report.send(());
                }
            });
            dropped.recv().unwrap();
        });
        assert_eq!(process.exit().code(), Some(0));
    }
}

/// By then the main thread's thread-local variables are gone, so it cannot run the engine's loop.
#[test]
fn an_exit_handler_of_the_hosts_may_wait_for_a_transfer() {
    static RANK: Mutex<Option<(Engine, Pool)>> = Mutex::new(None);
    const WAITED: i32 = 7;
    fn wait_for_an_offer() {
        let rank = RANK.lock().unwrap();
        let (engine, pool) = rank.as_ref().unwrap();
        let request = Request::new("r").timeout(Duration::from_millis(5));
        let offer = engine.offer(request, Blocks::new(pool, ["a"], [0])).unwrap();
        engine.poll_once();
        assert_eq!(offer.wait().cause, Some(Cause::Deadline));
    }
    extern "C" fn handler() {
        wait_for_an_offer();
        // SAFETY: the call ends the process, and touches none of its memory.
        unsafe { libc::_exit(WAITED) }
    }
    let mut process = Process::spawn(&[], &[]);
    process.run(|_| {
        let engine = Engine::start(Setup::new(Way::BuiltInTcp).config()).unwrap();
        let pool = engine.allocate(&PoolSpec::new(1, 16)).unwrap();
        *RANK.lock().unwrap() = Some((engine, pool));
        wait_for_an_offer();
        // SAFETY: the handler touches only a static.
        unsafe { libc::atexit(handler) };
    });
    assert_eq!(process.exit().code(), Some(WAITED));
}

#[test]
fn an_exit_handler_of_the_hosts_may_drop_an_engine() {
    static ENGINE: Mutex<Option<Engine>> = Mutex::new(None);
    const DROPPED: i32 = 7;
    extern "C" fn drop_engine() {
        drop(ENGINE.lock().unwrap().take());
        // SAFETY: the call ends the process, and touches none of its memory.
        unsafe { libc::_exit(DROPPED) }
    }
    let mut process = Process::spawn(&[], &[]);
    process.run(|_| {
        // SAFETY: the handler touches only a static. Being earlier, it runs after the library's.
        unsafe { libc::atexit(drop_engine) };
        *ENGINE.lock().unwrap() = Some(Engine::start(Setup::new(Way::Mapped).config()).unwrap());
    });
    assert_eq!(process.exit().code(), Some(DROPPED));
}
