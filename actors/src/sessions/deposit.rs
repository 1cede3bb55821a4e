//! Sessions that bring blocks into the store: a deposit, and the first half of a fetch.

use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::mpsc::unbounded_channel;
use tokio::task::spawn_local;

use super::delivery::{GRACE, TargetSession};
use super::join::Join;
use super::responder::Responder;
use super::table::Session;
use crate::engine::Hint;
use crate::engine::command::{Command, Delivery};
use crate::engine::event_loop::Core;
use crate::engine::handle::Shared;
use crate::formatter::{BlockTable, Retention};
use crate::ledger::Point;
use crate::pool::{Access, Lease, PoolCore};
use crate::store::{Claim, Done, Pending, Report, Running};
use crate::trace::Event;
use crate::{Cause, Error, Quarantine};

/// The job comes first, so that it has left the pool before its pins go (S4).
pub(crate) struct StoreSession {
    pub(crate) job: Running,
    pub(crate) purpose: Purpose,
    pub(crate) responder: Responder,
}

pub(crate) enum Purpose {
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

pub(crate) fn launch(core: &Rc<Core>, mut session: StoreSession, pending: Pending) {
    let (abort, mut aborts) = unbounded_channel();
    core.sessions.add(session.responder.id, Session::Store(abort), session.responder.deadline);
    let (core, listed) = (Rc::clone(core), Listed(Rc::clone(core), session.responder.id));
    spawn_local(async move {
        let (mut report, mut stopped) = (std::pin::pin!(pending.report()), None);
        let mut awaits_event = session.responder.after.is_some();
        let mut event = std::pin::pin!(core.after(session.responder.after.take()));
        let mut report = loop {
            let cause = tokio::select! {
                biased;
                report = &mut report => break report,
                happened = &mut event, if awaits_event => {
                    awaits_event = false;
                    let Err(cause) = happened.map(|()| session.job.proceed()) else { continue };
                    cause
                }
                Some(cause) = aborts.recv(), if stopped.is_none() => cause,
                () = tokio::time::sleep(2 * GRACE), if stopped.is_some() => return give_up(&core, session, stopped),
            };
            session.responder.note(|| Event::Stopped(cause.clone()));
            session.job.cancel(stopped.insert(cause).clone());
        };
        drop(listed);
        let StoreSession { job, purpose, mut responder } = session;
        drop(job);
        match purpose {
            Purpose::Deposit(pins) => {
                drop(pins);
                conclude_deposit(&mut responder, report);
            }
            Purpose::Fetch { sources, table, host, claim } => {
                let stopped = stopped.or(aborts.try_recv().ok());
                if stopped.is_some() {
                    (report.hold, report.cause) = (None, stopped);
                }
                ask_peers(&core, (sources, table, &host, claim), report, responder);
            }
        }
    });
}

/// Drops a command that the engine will not run. If it has a store job, its slots and its outcome
/// wait until no worker is in its pool (S3, S4).
pub(crate) fn discard(command: Command) {
    match command {
        Command::Deliver(mut delivery) => {
            if let Some(job) = delivery.join.as_mut().and_then(|join| join.take_job()) {
                job.cancel_keeping(delivery);
            }
        }
        Command::Stock(session, _) => {
            let StoreSession { job, purpose, responder } = *session;
            job.cancel_keeping((purpose, responder));
        }
        _ => {}
    }
}

/// A GPU that has stalled must not keep a deposit from ending (S8). Its kernel may still read the
/// slots, so they stay pinned, and are reported as in quarantine until it has finished (S4).
fn give_up(
    core: &Core,
    StoreSession { job, purpose, mut responder }: StoreSession,
    cause: Option<Cause>,
) {
    if let Purpose::Deposit(pins) = purpose {
        let held = Quarantine { slots: pins.named_slots().into(), lifted: Arc::default() };
        core.shared.ledger.stats().quarantined_slots += held.len();
        responder.quarantine = Some(held.clone());
        job.cancel_keeping((pins, LiftOnDrop(Arc::clone(&core.shared), held)));
    }
    responder.answer(0, cause, |_| {});
}

struct LiftOnDrop(Arc<Shared>, Quarantine);

impl Drop for LiftOnDrop {
    fn drop(&mut self) {
        self.0.ledger.stats().quarantined_slots -= self.1.len();
        self.1.lifted.set(());
    }
}

fn conclude_deposit(responder: &mut Responder, Report { done, cause, stats, during, .. }: Report) {
    responder.record.stamp_at(Point::Ready, during.start);
    responder.record.stamp_at(Point::Transmitted, during.end);
    if stats.deposit.blocks > 0 {
        responder.record.moved(during);
    }
    responder.trace(|trace_record| trace_record.local_bytes = stats.deposit.bytes);
    responder.store = Some(Box::new(stats));
    responder.answer(done.len() as u32, cause, |outcome| outcome.bytes = stats.deposit.bytes);
}

/// Goes on as a delivery into the host slots that the store has found.
fn ask_peers(
    core: &Rc<Core>,
    (sources, table, host, claim): (Option<Arc<Hint>>, BlockTable, &Arc<PoolCore>, Claim),
    mut report: Report,
    mut responder: Responder,
) {
    responder.store = Some(Box::new(report.stats));
    let Some(hold) = report.hold.take() else {
        return responder.answer(0, report.cause.or(Some(Cause::Cancelled)), |_| {});
    };
    let held_slot =
        |done: &Done| if let Done::InHeldSlot(slot) = *done { Some(slot) } else { None };
    let slots: Vec<_> =
        report.done.iter().map(|done| held_slot(done).unwrap_or_default()).collect();
    let vacant: Vec<_> = report.done.iter().map(|done| held_slot(done).is_some()).collect();
    let table = in_host_slots(&table, host, &slots);
    let (join, remote) = Join::fetch((host, table), &vacant, (report, hold), claim);
    let sources = sources.filter(|_| !(responder.stored && remote.keys.is_empty()));
    let lease: Result<_, Error> = host.lease_table(&remote, None, Access::Deliver);
    match lease {
        Ok(lease) => {
            let table = Arc::new(remote);
            TargetSession::launch(
                core,
                Delivery { sources, table, join: Some(join), lease, responder },
            );
        }
        Err(error) => responder.answer(0, Some(Cause::Internal(error.to_string())), |_| {}),
    }
}

/// The first keys of `table`, one for each of these slots of the store's pool.
pub(crate) fn in_host_slots(table: &BlockTable, host: &PoolCore, slots: &[u32]) -> BlockTable {
    let start = table.tokens.start - table.tokens.start % table.key_tokens;
    let paged = host.model.components().iter().map(|it| it.retention() == Retention::Paged);
    BlockTable {
        keys: table.keys.iter().take(slots.len()).collect(),
        key_tokens: table.key_tokens,
        tokens: start..table.tokens.end.min(start + slots.len() as u32 * table.key_tokens),
        slots: paged.map(|paged| paged.then(|| slots.to_vec())).collect(),
    }
}
