//! Sessions that bring blocks into the store: a deposit, and the first half of a fetch.

use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc::unbounded_channel;
use tokio::task::spawn_local;

use super::Hint;
use super::command::{Command, Delivery};
use super::driver::Core;
use super::handle::Shared;
use super::join::Join;
use super::roster::Session;
use super::target::{GRACE, TargetSession};
use super::ticket::Ticket;
use crate::formatter::{BlockTable, Retention};
use crate::ledger::Point;
use crate::pool::{Access, Lease, PoolCore};
use crate::store::{Claim, Done, Pending, Report, Running};
use crate::trace::Event;
use crate::{Cause, Error, Quarantine};

/// The job comes first, so that it has left the pool before its pins go (S4).
pub(super) struct Stocking {
    pub(super) job: Running,
    pub(super) purpose: Purpose,
    pub(super) ticket: Ticket,
}

pub(super) enum Purpose {
    Deposit(Lease),
    Fetch { sources: Option<Arc<Hint>>, table: BlockTable, host: Arc<PoolCore>, claim: Claim },
}

/// Takes a session off the engine's list when it ends, however it does.
struct Listed(Rc<Core>, u64);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.remove_session(self.1);
    }
}

pub(super) fn launch(core: &Rc<Core>, mut stocking: Stocking, pending: Pending) {
    let (abort, mut aborts) = unbounded_channel();
    core.roster.add(stocking.ticket.id, Session::Store(abort), stocking.ticket.deadline);
    let (core, listed) = (Rc::clone(core), Listed(Rc::clone(core), stocking.ticket.id));
    spawn_local(async move {
        let (mut report, mut stopped) = (std::pin::pin!(pending.report()), None);
        let mut awaits_event = stocking.ticket.after.is_some();
        let mut event = std::pin::pin!(core.after(stocking.ticket.after.take()));
        let mut report = loop {
            let cause = tokio::select! {
                biased;
                report = &mut report => break report,
                happened = &mut event, if awaits_event => {
                    awaits_event = false;
                    let Err(cause) = happened.map(|()| stocking.job.proceed()) else { continue };
                    cause
                }
                Some(cause) = aborts.recv(), if stopped.is_none() => cause,
                () = tokio::time::sleep(2 * GRACE), if stopped.is_some() => return give_up(&core, stocking, stopped),
            };
            stocking.ticket.note(|| Event::Stopped(cause.clone()));
            stocking.job.cancel(stopped.insert(cause).clone());
        };
        drop(listed);
        let Stocking { job, purpose, mut ticket } = stocking;
        drop(job);
        match purpose {
            Purpose::Deposit(pins) => {
                drop(pins);
                conclude_deposit(&mut ticket, report);
            }
            Purpose::Fetch { sources, table, host, claim } => {
                let stopped = stopped.or(aborts.try_recv().ok());
                if stopped.is_some() {
                    (report.hold, report.cause) = (None, stopped);
                }
                ask_peers(&core, (sources, table, &host, claim), report, ticket);
            }
        }
    });
}

/// Drops a command that the engine will not run. If it has a store job, its slots and its outcome
/// wait until no worker is in its pool (S3, S4).
pub(super) fn discard(command: Command) {
    match command {
        Command::Deliver(mut delivery) => {
            if let Some(job) = delivery.join.as_mut().and_then(|join| join.take_job()) {
                job.cancel_keeping(delivery);
            }
        }
        Command::Stock(stocking, _) => {
            let Stocking { job, purpose, ticket } = *stocking;
            job.cancel_keeping((purpose, ticket));
        }
        _ => {}
    }
}

/// A GPU that has stalled must not keep a deposit from ending (S8). Its kernel may still read the
/// slots, so they stay pinned, and are reported as in quarantine until it has finished (S4).
fn give_up(core: &Core, Stocking { job, purpose, mut ticket }: Stocking, cause: Option<Cause>) {
    if let Purpose::Deposit(pins) = purpose {
        let held = Quarantine { slots: pins.named_slots().into(), lifted: Arc::default() };
        core.shared.ledger.stats().quarantined_slots += held.len();
        ticket.quarantine = Some(held.clone());
        job.cancel_keeping((pins, LiftOnDrop(Arc::clone(&core.shared), held)));
    }
    ticket.answer(0, cause, |_| {});
}

struct LiftOnDrop(Arc<Shared>, Quarantine);

impl Drop for LiftOnDrop {
    fn drop(&mut self) {
        self.0.ledger.stats().quarantined_slots -= self.1.len();
        self.1.lifted.keep(());
    }
}

fn conclude_deposit(ticket: &mut Ticket, Report { done, cause, stats, during, .. }: Report) {
    ticket.record.stamp_at(Point::Ready, during.start);
    ticket.record.stamp_at(Point::Transmitted, during.end);
    if stats.deposit.blocks > 0 {
        ticket.record.moved(during);
    }
    ticket.trace(|trail| trail.local_bytes = stats.deposit.bytes);
    ticket.store = Some(Box::new(stats));
    ticket.answer(done.len() as u32, cause, |outcome| outcome.bytes = stats.deposit.bytes);
}

/// Goes on as a delivery into the host slots that the store has found.
fn ask_peers(
    core: &Rc<Core>,
    (sources, table, host, claim): (Option<Arc<Hint>>, BlockTable, &Arc<PoolCore>, Claim),
    mut report: Report,
    mut ticket: Ticket,
) {
    ticket.store = Some(Box::new(report.stats));
    let Some(hold) = report.hold.take() else {
        return ticket.answer(0, report.cause.or(Some(Cause::Cancelled)), |_| {});
    };
    let held_slot =
        |done: &Done| if let Done::InHeldSlot(slot) = *done { Some(slot) } else { None };
    let slots: Vec<_> =
        report.done.iter().map(|done| held_slot(done).unwrap_or_default()).collect();
    let vacant: Vec<_> = report.done.iter().map(|done| held_slot(done).is_some()).collect();
    let table = in_host_slots(&table, host, &slots);
    let (join, remote) = Join::fetch((host, table), &vacant, (report, hold), claim);
    let sources = sources.filter(|_| !(ticket.stored && remote.keys.is_empty()));
    let lease: Result<_, Error> = host.lease_table(&remote, None, Access::Deliver);
    match lease {
        Ok(lease) => {
            let table = Arc::new(remote);
            TargetSession::launch(
                core,
                Delivery { sources, table, join: Some(join), lease, ticket },
            );
        }
        Err(error) => ticket.answer(0, Some(Cause::Internal(error.to_string())), |_| {}),
    }
}

/// The first keys of `table`, one for each of these slots of the store's pool.
pub(super) fn in_host_slots(table: &BlockTable, host: &PoolCore, slots: &[u32]) -> BlockTable {
    let start = table.tokens.start - table.tokens.start % table.key_tokens;
    let paged = host.model.components().iter().map(|it| it.retention() == Retention::Paged);
    BlockTable {
        keys: table.keys.iter().take(slots.len()).collect(),
        key_tokens: table.key_tokens,
        tokens: start..table.tokens.end.min(start + slots.len() as u32 * table.key_tokens),
        slots: paged.map(|paged| paged.then(|| slots.to_vec())).collect(),
    }
}
