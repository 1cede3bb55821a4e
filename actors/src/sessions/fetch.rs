//! The actor of a fetch while the store does its part. A delivery then brings the rest from peers.

use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, ActorContext, Handler};

use super::delivery::{Delivery, TargetContext, TargetSession};
use super::host_slots::in_host_slots;
use super::join::Join;
use super::responder::Responder;
use super::table::{GRACE, Registration};
use crate::Cause;
use crate::actor::{Context, LocalActor, Mailbox, Spawner};
use crate::formatter::BlockTable;
use crate::peers::{Hint, Inbox};
use crate::pool::{Access, PoolCore};
use crate::store::{Claim, Done, Pending, Report, Running};
use crate::trace::Event;

pub(crate) struct Fetch {
    pub(crate) job: Running,
    pub(crate) sources: Option<Arc<Hint>>,
    pub(crate) table: BlockTable,
    /// The store's host tier.
    pub(crate) host: Arc<PoolCore>,
    pub(crate) claim: Claim,
    pub(crate) responder: Responder,
}

pub(crate) enum FetchInput {
    Stop(Cause),
    Finished(Box<Report>),
    /// Half of the timeout has passed, perhaps in waiting for another fetch that has stalled.
    StopWaiting,
    /// The store has not answered a stop in time, as with a hung disk (S8).
    Overdue,
}

impl actix::Message for FetchInput {
    type Result = ();
}

pub(crate) struct FetchSession {
    targets: Rc<TargetContext>,
    /// It is `None` once the fetch has ended or become a delivery.
    running: Option<(Fetch, Registration)>,
    stopped: Option<Cause>,
}

impl FetchSession {
    pub(crate) fn launch(
        targets: &Rc<TargetContext>,
        fetch: Fetch,
        job: Pending,
        stopped: Option<Cause>,
    ) {
        let context = Spawner::new(&targets.actors).context();
        let (inbox, hint) = (context.address(), fetch.sources.as_deref());
        stopped.into_iter().for_each(|cause| inbox.send(FetchInput::Stop(cause)));
        context.notify_later(FetchInput::StopWaiting, fetch.responder.timeout / 2);
        let registration = targets.sessions.add_request(&fetch.responder, inbox, hint);
        let session = Self {
            targets: Rc::clone(targets),
            running: Some((fetch, registration)),
            stopped: None,
        };
        // The mailbox is emptied earlier in the same turn, so no stop is left behind in it.
        context.notify_after(job.report(), |report| FetchInput::Finished(Box::new(report)));
        context.run(session);
    }

    fn stop(&mut self, cause: Cause, context: &mut Context<Self>) {
        let (Some((fetch, _)), None) = (&mut self.running, &self.stopped) else { return };
        fetch.responder.note(|| Event::Stopped(cause.clone()));
        fetch.job.cancel(self.stopped.insert(cause).clone());
        context.notify_later(FetchInput::Overdue, 2 * GRACE);
    }

    fn finish(&mut self, mut report: Option<Report>) {
        let Some((fetch, registration)) = self.running.take() else { return };
        let Fetch { job, sources, table, host, claim, mut responder } = fetch;
        drop(job);
        responder.store = report.as_ref().map(|report| Box::new(report.stats));
        let hold = report
            .as_mut()
            .and_then(|report| report.hold.take())
            .filter(|_| self.stopped.is_none());
        let (report, hold) = match (report, hold) {
            (Some(report), Some(hold)) => (report, hold),
            (report, _) => {
                registration.remember_sources();
                let cause = self.stopped.take().or(report.and_then(|report| report.cause));
                return responder.answer(0, cause.or(Some(Cause::Cancelled)), |_| {});
            }
        };
        // The delivery takes the session's place in the table.
        drop(registration);
        let vacancy =
            |done: &Done| if let Done::InHeldSlot(slot) = *done { Some(slot) } else { None };
        let slots: Vec<_> = report.done.iter().map(|it| vacancy(it).unwrap_or_default()).collect();
        let vacant: Vec<_> = report.done.iter().map(|it| vacancy(it).is_some()).collect();
        let table = in_host_slots(&table, &host, &slots);
        let (join, remote) = Join::fetch((&host, table), &vacant, (report, hold), claim);
        let sources = sources.filter(|_| !(responder.stored && remote.keys.is_empty()));
        match host.lease_table(&remote, None, Access::Deliver) {
            Ok(lease) => {
                let (table, join) = (Arc::new(remote), Some(join));
                TargetSession::launch(
                    &self.targets,
                    Delivery { sources, table, join, lease, responder },
                    None,
                );
            }
            Err(error) => responder.answer(0, Some(Cause::Internal(error.to_string())), |_| {}),
        }
    }
}

impl Actor for FetchSession {
    type Context = Context<Self>;
}

impl LocalActor for FetchSession {
    type Input = FetchInput;
}

impl Handler<FetchInput> for FetchSession {
    type Result = ();

    fn handle(&mut self, input: FetchInput, context: &mut Context<Self>) {
        match input {
            FetchInput::Stop(cause) => return self.stop(cause, context),
            FetchInput::StopWaiting => {
                return self.running.iter().for_each(|(fetch, _)| fetch.job.stop_waiting());
            }
            FetchInput::Finished(report) => self.finish(Some(*report)),
            FetchInput::Overdue => self.finish(None),
        }
        context.stop();
    }
}

impl Inbox<Cause> for Mailbox<FetchSession> {
    fn tell(&self, cause: Cause) {
        self.send(FetchInput::Stop(cause));
    }
}
