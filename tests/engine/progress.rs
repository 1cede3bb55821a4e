//! Callers' threads that run the engine's loop, and the engine's own thread when they stop.

use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::Duration;

use kvferry::{Cause, Progress, Request, Status, Transfer};

use crate::blocking::{Blocking, IS_BLOCKED};
use crate::rank::{Local, Rank, Setup, Way, on_every_way, until};

on_every_way!(threads_that_poll_wait_and_leave_share_one_loop);

fn polled(way: Way) -> Setup {
    Setup { progress: Progress::Caller, ..Setup::new(way) }
}

/// Returns two ranks that have each other's pools.
fn connected(setup: &Setup) -> (Rank, Rank) {
    let (mut source, mut target) = setup.pair();
    source.offer("first", 0..1);
    target.fetch("first", &[source.address], 0..1).assert("success", 1, None);
    (source, target)
}

/// An offer that nobody asks for, and that will wake `waker`.
fn watched(local: &Local, waker: impl Into<Waker>) -> Transfer {
    let mut offer = local.engine().offer("watched", local.filled(0..0)).unwrap();
    assert!(Pin::new(&mut offer).poll(&mut Context::from_waker(&waker.into())).is_pending());
    offer
}

/// From here on, only callers can run the loop.
fn hold_the_engines_thread(local: &mut Local) {
    drop(watched(local, Arc::new(Blocking)));
    until(|| IS_BLOCKED.load(SeqCst));
}

/// One wait would leave the loop once that was idle.
fn wait_again_and_again(local: &mut Local) {
    until(|| local.transfers["r"].wait_timeout(Duration::from_millis(1)));
}

/// Notes the thread that woke it.
#[derive(Default)]
struct Witness(Mutex<Option<ThreadId>>);

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = Some(thread::current().id());
    }
}

#[test]
fn a_caller_that_waits_needs_no_engine_thread_in_either_mode() {
    for setup in [Setup::new(Way::Mapped), polled(Way::Packed), polled(Way::BuiltInTcp)] {
        let (mut source, mut target) = connected(&setup);
        target.run(hold_the_engines_thread);
        source.offer("r", 1..5);
        target.deliver("r", &[source.address], 1..5);
        target.run(wait_again_and_again);
        target.outcome("r").assert("success", 4, None);
        target.assert_holds_only(0..5);
    }
}

#[test]
fn a_source_that_polls_serves_and_runs_its_wakers_itself() {
    let (mut source, mut target) = connected(&polled(Way::Mapped));
    source.run(hold_the_engines_thread);
    target.deliver("r", &[source.address], 1..5);
    source.run(|local| {
        let witness = Arc::new(Witness::default());
        let mut offer = local.engine().offer("r", local.filled(1..5)).unwrap();
        let waker = Waker::from(Arc::clone(&witness));
        assert!(Pin::new(&mut offer).poll(&mut Context::from_waker(&waker)).is_pending());
        until(|| local.engine().poll_once() && witness.0.lock().unwrap().is_some());
        assert_eq!(*witness.0.lock().unwrap(), Some(thread::current().id()));
    });
    target.outcome("r").assert("success", 4, None);
}

/// S8.
#[test]
fn after_a_caller_stops_polling_peers_are_served_and_deadlines_pass() {
    let (mut source, mut target) = connected(&polled(Way::Mapped));
    source.offer("r", 1..5);
    source.run(|local| {
        let brief = Request::new("brief").timeout(Duration::from_millis(50));
        let offer = local.engine().offer(brief, local.filled(5..6)).unwrap();
        local.transfers.insert("brief".into(), offer);
        (0..100).for_each(|_| _ = local.engine().poll_once());
    });
    target.fetch("r", &[source.address], 1..5).assert("success", 4, None);
    source.assert_settles();
    source.outcome("brief").assert("failed", 0, Some(Cause::Deadline));
}

#[test]
fn a_caller_may_wait_while_it_holds_a_lock_that_a_waker_takes() {
    polled(Way::BuiltInTcp).start().run(|local| {
        for _ in 0..100 {
            let witness = Arc::new(Witness::default());
            let (other, held) = (watched(local, Arc::clone(&witness)), witness.0.lock().unwrap());
            let own = local.engine().offer("own", local.filled(0..0)).unwrap();
            other.cancel();
            own.cancel();
            assert_eq!(own.wait().cause, Some(Cause::Cancelled));
            drop(held);
            until(|| witness.0.lock().unwrap().is_some());
        }
    });
}

#[test]
fn a_forked_child_that_polls_takes_nothing_from_its_parent() {
    let (mut source, mut target) = connected(&polled(Way::BuiltInTcp));
    target.run(hold_the_engines_thread);
    target.deliver("r", &[source.address], 1..5);
    source.offer("r", 1..5);
    target.run(|local| {
        let mut status = -1;
        // SAFETY: the child makes one call, which takes no lock there, and exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(local.engine().poll_once().into()),
                child => libc::waitpid(child, &raw mut status, 0),
            }
        };
        assert_eq!(status, 0);
    });
    target.run(wait_again_and_again);
    target.outcome("r").assert("success", 4, None);
}

fn threads_that_poll_wait_and_leave_share_one_loop(way: Way) {
    const EACH: u32 = 50;
    let (mut source, mut target) = polled(way).slots(3 * EACH + 2).pair();
    (0..3 * EACH).for_each(|block| source.offer(&block.to_string(), block..block + 1));
    target.with(source.address, |local, source| {
        let (local, engine) = (&*local, local.engine());
        let deliver = |block: u32| {
            engine.hint(&block.to_string(), &[source]).unwrap();
            let transfer = engine.deliver(block.to_string(), local.wanted(block..block + 1));
            let transfer = transfer.unwrap();
            let has_ended = || transfer.wait_timeout(Duration::ZERO);
            match block % 3 {
                0 => until(has_ended),
                1 => until(|| !engine.poll_once() && has_ended()),
                _ => {}
            }
            assert_eq!(transfer.wait().status, Status::Success);
        };
        thread::scope(|scope| {
            for first in [0, EACH, 2 * EACH] {
                scope.spawn(move || (first..first + EACH).for_each(deliver));
            }
        });
    });
    target.assert_holds_only(0..3 * EACH);
    source.assert_settles();
}
