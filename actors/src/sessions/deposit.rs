//! The actor of a deposit, which keeps a pool's slots pinned while the store copies them.

use actix::{Actor, ActorContext, ActorFutureExt, Handler, WrapFuture};

use super::delivery::TargetContext;
use super::responder::Responder;
use super::table::{GRACE, Registration};
use crate::Cause;
use crate::actor::{Context, LocalActor, Mailbox, Spawner};
use crate::formatter::Extent;
use crate::ledger::Point;
use crate::peers::Inbox;
use crate::pool::Lease;
use crate::store::{Clearing, Pending, Report, Running};
use crate::trace::Event;

/// The job comes first, so that it has left the pool before its pins go (S4).
pub(crate) struct Deposit {
    pub(crate) job: Running,
    pub(crate) pins: Lease,
    pub(crate) responder: Responder,
    /// Why the windows and state that the caller named are not stored, if they are not.
    pub(crate) dropped: Option<Cause>,
    pub(crate) clearing: Clearing,
    /// The deposit's tokens.
    pub(crate) usable: (Extent, Usable),
}

/// Which of a deposit's tokens a lookup can give afterwards.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Usable {
    AnyPrefix,
    AllOrNone,
    None,
}

impl Deposit {
    /// Drops a deposit that will not run. Its pins and its outcome wait for the job's workers (S4).
    pub(crate) fn discard(self) {
        self.job.cancel_keeping((self.pins, self.responder));
    }
}

pub(crate) enum DepositInput {
    Stop(Cause),
    Finished(Box<Report>),
    Overdue(Cause),
}

impl actix::Message for DepositInput {
    type Result = ();
}

pub(crate) struct DepositSession {
    /// It is `None` once the deposit has its outcome.
    deposit: Option<Deposit>,
    is_stopping: bool,
    _registration: Registration,
}

impl DepositSession {
    pub(crate) fn launch(services: &TargetContext, mut deposit: Deposit, job: Pending) {
        let TargetContext { actors, sessions, gpus, .. } = services;
        let (context, event) = (Spawner::new(actors).context(), deposit.responder.after.take());
        let _registration = sessions.add(&deposit.responder, Some(context.address()));
        let session = Self { deposit: Some(deposit), is_stopping: false, _registration };
        context.notify_after(job.report(), |report| DepositInput::Finished(Box::new(report)));
        if event.is_some() {
            context.spawn(gpus.after(event).into_actor(&session).map(
                |happened, session, context| match happened {
                    Ok(()) => session.deposit.iter().for_each(|deposit| deposit.job.proceed()),
                    Err(cause) => context.notify(DepositInput::Stop(cause)),
                },
            ));
        }
        context.run(session);
    }
}

fn conclude(deposit: Deposit, report: Report) {
    let Deposit { job, pins, mut responder, dropped, clearing, usable: (extent, usable) } = deposit;
    drop((job, pins));
    let Report { done, cause, stats, during, .. } = report;
    responder.record.stamp_at(Point::Ready, during.start);
    responder.record.stamp_at(Point::Transmitted, during.end);
    if stats.deposit.blocks > 0 {
        responder.record.moved(during);
    }
    responder.trace(|record| record.local_bytes = stats.deposit.bytes);
    responder.store = Some(Box::new(stats));
    let (blocks, cause) = match clearing.has_happened() {
        true => (0, Some(Cause::Refused("the store was cleared during the deposit".into()))),
        false => (done.len() as u32, cause.or(dropped)),
    };
    let is_usable = usable == Usable::AnyPrefix || (usable == Usable::AllOrNone && cause.is_none());
    responder.answer(blocks, cause, |outcome| {
        outcome.bytes = stats.deposit.bytes;
        outcome.usable_tokens =
            if is_usable { extent.tokens_of(0..blocks).len() as u32 } else { 0 };
    });
}

/// A GPU that has stalled must not keep a deposit from ending (S8). Its kernel may still read the
/// slots, so they stay pinned, and are reported as in quarantine until it has finished (S4).
fn give_up(Deposit { job, pins, mut responder, .. }: Deposit, cause: Cause) {
    let quarantine = responder.quarantine(&pins);
    job.cancel_keeping((pins, quarantine));
    responder.answer(0, Some(cause), |_| {});
}

impl Actor for DepositSession {
    type Context = Context<Self>;
}

impl LocalActor for DepositSession {
    type Input = DepositInput;
}

impl Handler<DepositInput> for DepositSession {
    type Result = ();

    fn handle(&mut self, input: DepositInput, context: &mut Context<Self>) {
        let Some(mut deposit) = self.deposit.take() else { return };
        match input {
            DepositInput::Finished(report) => conclude(deposit, *report),
            DepositInput::Overdue(cause) => give_up(deposit, cause),
            DepositInput::Stop(cause) => {
                if !std::mem::replace(&mut self.is_stopping, true) {
                    deposit.responder.note(|| Event::Stopped(cause.clone()));
                    deposit.job.cancel(cause.clone());
                    context.notify_later(DepositInput::Overdue(cause), 2 * GRACE);
                }
                self.deposit = Some(deposit);
                return;
            }
        }
        context.stop();
    }
}

impl Inbox<Cause> for Mailbox<DepositSession> {
    fn tell(&self, cause: Cause) {
        self.send(DepositInput::Stop(cause));
    }
}
