//! What the engine's loop and its callers both see.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use kvferry_transports::memory::cuda::Device;

use super::alarm::Alarm;
use super::command::Command;
use super::health::Condition;
use crate::lanes::{NewRings, RingKind};
use crate::peers::Pools;
use crate::sessions::Accounting;
use crate::settings::Settings;
use crate::store::Store;
use crate::{Address, Stats};

pub(super) struct Shared {
    pub(super) accounting: Arc<Accounting>,
    pub(super) incarnation: u64,
    /// Where it listens.
    pub(super) address: SocketAddr,
    /// Where peers are told that it listens.
    pub(super) advertised: Address,
    pub(super) condition: Arc<Condition>,
    pub(super) store: Arc<OnceLock<Arc<Store>>>,
    pub(super) alarm: Arc<Alarm>,
    /// The limit on sessions bounds its length, apart from commands that end at once. It is `None`
    /// once the engine has stopped.
    commands: Mutex<Option<VecDeque<Command>>>,
    commands_sent: AtomicU64,
    /// A hint can be dropped before its command is taken, so their number has a bound of its own.
    pub(super) queued_hints: AtomicUsize,
    pub(super) pools: Arc<Pools>,
    pub(super) rings: Arc<NewRings>,
    /// The rings that have been made, or that could not be.
    pub(super) ring_kinds: Mutex<Vec<RingKind>>,
    /// Whether an adapter reaches each GPU that has been tried, by its ordinal.
    pub(super) rdma_reaches: Mutex<BTreeMap<u32, bool>>,
    /// The GPUs that the loop has been given.
    pub(super) devices: Mutex<Vec<u32>>,
    /// UCX looks for a current context, so this device's is current wherever the loop runs.
    pub(super) first_device: OnceLock<&'static Device>,
}

impl Shared {
    pub(super) fn new(
        settings: Settings,
        incarnation: u64,
        (address, advertised): (SocketAddr, Address),
    ) -> Self {
        let (store, commands_sent, queued_hints, pools, devices, first_device) = Default::default();
        let (rings, ring_kinds, rdma_reaches) = Default::default();
        Self {
            alarm: Arc::new(Alarm::new(settings.progress)),
            accounting: Arc::new(Accounting::new(settings)),
            incarnation,
            address,
            advertised,
            condition: Arc::default(),
            store,
            commands: Mutex::new(Some(VecDeque::new())),
            commands_sent,
            queued_hints,
            pools,
            rings,
            ring_kinds,
            rdma_reaches,
            devices,
            first_device,
        }
    }

    /// After the engine has stopped, the command is dropped, which ends any session in it.
    pub(super) fn send(&self, command: Command) {
        let submitted = command.starts_a_session().then(Instant::now);
        {
            let mut commands = self.commands();
            let Some(commands) = commands.as_mut() else { return };
            commands.push_back(command);
            self.commands_sent.store(self.commands_sent.load(Acquire) + 1, Release);
        }
        self.alarm.ring_if(|handover| {
            submitted.into_iter().for_each(|now| handover.note_submit(now));
            handover.work_arrived()
        });
    }

    pub(super) fn commands_sent(&self) -> u64 {
        self.commands_sent.load(Acquire)
    }

    /// Swaps the commands that have been sent for an `empty` queue.
    pub(super) fn take_commands(&self, empty: &mut VecDeque<Command>) {
        self.commands().iter_mut().for_each(|commands| std::mem::swap(commands, empty));
    }

    /// Takes the last commands, and refuses all later ones.
    pub(super) fn close_commands(&self) -> VecDeque<Command> {
        self.commands().take().unwrap_or_default()
    }

    pub(super) fn stats(&self) -> Stats {
        // These are read first, so that the totals include every session that is not counted.
        let (sessions, unused_hints) = self.accounting.admission().counts(Instant::now());
        let store = self.store.get().map(|store| store.totals()).unwrap_or_default();
        let oldest = self.accounting.ledger.quarantines().first().map(|(began, _)| began.elapsed());
        let oldest_quarantine = oldest.unwrap_or_default();
        Stats {
            sessions,
            unused_hints,
            store,
            oldest_quarantine,
            ..self.accounting.ledger.stats().clone()
        }
    }

    fn commands(&self) -> MutexGuard<'_, Option<VecDeque<Command>>> {
        self.commands.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
