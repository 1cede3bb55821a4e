//! A `TransferSet` under an async runtime, a bare waker and `epoll`.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use kvferry::{Error, Outcome, Status, Transfer, TransferSet};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::process::PATIENCE;
use crate::rank::{Local, Rank, Setup, Way};

const BLOCKS: u32 = 12;

/// A source that offers block `n` as request `n`, and a target.
fn pair() -> (Rank, Rank) {
    let (mut source, target) = Setup::new(Way::Mapped).pair();
    (0..BLOCKS).for_each(|block| source.offer(&block.to_string(), block..block + 1));
    (source, target)
}

/// With `block` at [`BLOCKS`] or above, nothing is offered, so this runs until it is cancelled.
fn deliver(local: &Local, source: SocketAddr, block: u32) -> Transfer {
    let id = block.to_string();
    local.engine().hint(&id, &[source]).unwrap();
    local.engine().deliver(&*id, local.wanted(block..block + 1)).unwrap()
}

fn tags(ended: Vec<(u32, Outcome)>) -> Vec<u32> {
    ended.into_iter().map(|(tag, _)| tag).collect()
}

struct Epoll(OwnedFd);

impl Epoll {
    fn watch(set: &TransferSet<u32>, flags: EventFlags) -> Self {
        let epoll = epoll::create(CreateFlags::CLOEXEC).unwrap();
        epoll::add(&epoll, set.descriptor().unwrap(), EventData::new_u64(0), flags).unwrap();
        Self(epoll)
    }

    fn fires_within(&self, timeout: Duration) -> bool {
        let (mut events, timeout) = (Vec::with_capacity(1), timeout.try_into().unwrap());
        let wait = || epoll::wait(&self.0, spare_capacity(&mut events), Some(&timeout));
        rustix::io::retry_on_intr(wait).unwrap() > 0
    }
}

struct ChannelWaker(mpsc::Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

#[test]
fn a_spawned_task_awaits_every_outcome_once() {
    let (source, mut target) = pair();
    target.with(source.address, |local, source| {
        let mut set = TransferSet::new();
        (0..BLOCKS).for_each(|block| set.insert(block, deliver(local, source, block)));
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let task = runtime.spawn(async move {
            let mut delivered = Vec::new();
            while !set.is_empty() {
                let ended = set.wait_async().await;
                assert!(!ended.is_empty());
                assert!(ended.iter().all(|(_, outcome)| outcome.status == Status::Success));
                delivered.extend(tags(ended));
            }
            assert!(set.wait_async().await.is_empty());
            delivered
        });
        let mut delivered = runtime.block_on(task).unwrap();
        delivered.sort();
        assert_eq!(delivered, Vec::from_iter(0..BLOCKS));
    });
    target.assert_holds_only(0..BLOCKS);
}

#[test]
fn the_latest_waker_is_woken_and_a_dropped_future_loses_nothing() {
    let (source, mut target) = pair();
    target.with(source.address, |local, source| {
        let poll_once = |set: &mut TransferSet<u32>, waker: &Waker| {
            pin!(set.wait_async()).poll(&mut Context::from_waker(waker)).map(tags)
        };
        let (mut set, (wakes, woken)) = (TransferSet::new(), mpsc::channel());
        assert_eq!(poll_once(&mut set, Waker::noop()), Poll::Ready(vec![]));

        set.insert(BLOCKS, deliver(local, source, BLOCKS));
        assert_eq!(poll_once(&mut set, Waker::noop()), Poll::Pending);
        assert_eq!(poll_once(&mut set, &Arc::new(ChannelWaker(wakes)).into()), Poll::Pending);
        set.cancel(|_| true);
        woken.recv_timeout(PATIENCE).unwrap();
        drop(set.wait_async());
        assert_eq!(poll_once(&mut set, Waker::noop()), Poll::Ready(vec![BLOCKS]));
    });
}

#[test]
fn the_descriptor_is_readable_exactly_while_outcomes_wait() {
    let (source, mut target) = pair();
    target.with(source.address, |local, source| {
        let (mut set, early) = (TransferSet::new(), deliver(local, source, 0));
        assert!(early.wait_timeout(PATIENCE));
        set.insert(0, early);
        set.insert(BLOCKS, deliver(local, source, BLOCKS));

        let epoll = Epoll::watch(&set, EventFlags::IN);
        assert!(epoll.fires_within(Duration::ZERO) && epoll.fires_within(Duration::ZERO));
        assert_eq!(tags(set.poll()), [0]);
        assert!(!epoll.fires_within(Duration::ZERO));

        set.cancel(|_| true);
        assert!(epoll.fires_within(PATIENCE));
        assert_eq!(tags(set.wait(Duration::ZERO)), [BLOCKS]);
        assert!(!epoll.fires_within(Duration::ZERO));
    });
}

#[test]
fn an_edge_triggered_loop_sees_every_outcome() {
    let (source, mut target) = pair();
    target.with(source.address, |local, source| {
        let (mut set, mut delivered) = (TransferSet::new(), Vec::new());
        let epoll = Epoll::watch(&set, EventFlags::IN | EventFlags::ET);
        for first in (0..BLOCKS).step_by(3) {
            (first..first + 3).for_each(|block| set.insert(block, deliver(local, source, block)));
            while !set.is_empty() {
                assert!(epoll.fires_within(PATIENCE));
                let ended = tags(set.poll());
                assert!(!ended.is_empty());
                delivered.extend(ended);
            }
        }
        delivered.sort();
        assert_eq!(delivered, Vec::from_iter(0..BLOCKS));
    });
    target.assert_holds_only(0..BLOCKS);
}

#[test]
fn the_descriptor_is_made_on_request_and_closed_with_the_set() {
    // With no peer, the engine opens and closes no descriptor meanwhile.
    Setup::new(Way::BuiltInTcp).start().run(|local| {
        let open = || fs::read_dir("/proc/self/fd").unwrap().count();
        let (before, mut set) = (open(), TransferSet::new());
        set.insert(0, local.engine().offer("unclaimed", local.filled(0..1)).unwrap());
        assert!(set.poll().is_empty());
        assert_eq!(open(), before);

        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        let refused = set.descriptor().unwrap_err();
        setrlimit(Resource::Nofile, limit).unwrap();
        assert!(matches!(refused, Error::System(_)) && refused.to_string().contains("ulimit -n"));

        let [first, second] = [(); 2].map(|()| set.descriptor().unwrap().as_raw_fd());
        assert_eq!((first, open()), (second, before + 1));
        drop(set);
        assert_eq!(open(), before);
    });
}
