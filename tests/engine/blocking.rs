//! Callers' code that blocks, which holds up no transfer, or else is reported.

use std::io::Write;
use std::net::TcpStream;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};

use kvferry::{Blocks, Engine, PoolSpec};

use crate::process::Process;
use crate::rank::{BLOCK_TOKENS, Rank, Setup, Way, until};
use crate::warnings;

pub(crate) static IS_BLOCKED: AtomicBool = AtomicBool::new(false);
static RELEASE: Barrier = Barrier::new(2);

fn block() {
    IS_BLOCKED.store(true, SeqCst);
    RELEASE.wait();
}

pub(crate) struct Blocking;

impl Wake for Blocking {
    fn wake(self: Arc<Self>) {
        block();
    }
}

fn assert_serves_while_blocked(source: &mut Rank) {
    source.run(|_| until(|| IS_BLOCKED.load(SeqCst)));
    source.offer("meanwhile", 0..4);
    let mut target = Setup::new(Way::Mapped).start();
    target.fetch("meanwhile", &[source.address], 0..4).assert("success", 4, None);
}

/// Offers from a pool that only the session holds, and cancels, so that the engine drops `owner`.
fn leave_to_the_engine(engine: &Engine, owner: impl Send + Sync + 'static) {
    let spec = PoolSpec::new(1, BLOCK_TOKENS);
    let mut memory = vec![0_u8; spec.bytes(engine.model(), engine.shard()).unwrap() as usize];
    let base = memory.as_mut_ptr();
    // SAFETY: the vector has the spec's size, and the pool now owns it.
    let pool = unsafe {
        engine.register(&spec, (memory, owner), |at| (base.add(at.offset as usize), at.strides))
    };
    let offer = engine.offer("r", Blocks::new(&pool.unwrap(), ["a"], [0])).unwrap();
    offer.cancel();
    offer.wait();
}

#[test]
fn a_pools_owner_that_blocks_as_it_is_dropped_holds_up_no_transfer() {
    struct Owner;
    impl Drop for Owner {
        fn drop(&mut self) {
            block();
        }
    }
    let mut source = Setup::new(Way::Mapped).start();
    source.run(|local| leave_to_the_engine(local.engine(), Owner));
    assert_serves_while_blocked(&mut source);
}

#[test]
fn a_subscriber_that_blocks_holds_up_no_transfer() {
    let mut source = Setup::new(Way::Mapped).start();
    source.run(|_| warnings::collect_with(|_| block()));
    TcpStream::connect(source.address).unwrap().write_all(b"not a handshake").unwrap();
    assert_serves_while_blocked(&mut source);
}

#[test]
fn a_waker_that_blocks_is_logged_and_counted_as_one_stall() {
    Process::spawn(&[], &[]).run(|local| {
        warnings::collect();
        let setup = Setup::new(Way::BuiltInTcp);
        local.start(&setup, setup.config());
        let mut offer = local.engine().offer("r", local.filled(0..1)).unwrap();
        let waker = Waker::from(Arc::new(Blocking));
        assert!(Pin::new(&mut offer).poll(&mut Context::from_waker(&waker)).is_pending());
        assert_eq!(local.engine().stats().stalls, 0);
        offer.cancel();
        until(|| !warnings::containing("has stalled").is_empty());
        RELEASE.wait();
        until(|| !warnings::containing("running again").is_empty());
        assert_eq!((local.engine().stats().stalls, warnings::containing("").len()), (1, 2));
    });
}

#[test]
fn a_request_sees_an_offer_that_is_queued_behind_many_other_commands() {
    let (mut source, mut target) = Setup::new(Way::Mapped).pair();
    source.offer("first", 0..1);
    target.fetch("first", &[source.address], 0..1).assert("success", 1, None);
    source.run(|local| {
        local.engine().set_pin_provider(|request| request.refuse("no offer was seen")).unwrap();
        let mut offer = local.engine().offer("stall", local.filled(1..2)).unwrap();
        let waker = Waker::from(Arc::new(Blocking));
        assert!(Pin::new(&mut offer).poll(&mut Context::from_waker(&waker)).is_pending());
        offer.cancel();
        until(|| IS_BLOCKED.load(SeqCst));
        (0..2000).for_each(|_| local.engine().renew("another").unwrap());
    });
    source.offer("last", 2..4);
    target.deliver("last", &[source.address], 2..4);
    // The engine runs commands in order, so the request has left once a later one has its outcome.
    target.run(|local| {
        let offer = local.engine().offer("later", local.filled(5..6)).unwrap();
        offer.cancel();
        offer.wait();
    });
    source.run(|_| _ = RELEASE.wait());
    target.outcome("last").assert("success", 2, None);
}
