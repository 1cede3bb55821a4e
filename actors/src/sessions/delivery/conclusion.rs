//! From the sources' verdict to an outcome, and to giving the slots back (S1, S2, S3).
//!
//! Besides its sources, a delivery may have two writers in this process: the store, and a GPU that
//! scatters packed chunks. The verdict waits for both. That of a fetch waits for the store to enter
//! its blocks.

use super::{GRACE, TargetInput, TargetSession};
use crate::actor::Context;
use crate::formatter::Cost;
use crate::ledger::Point;
use crate::protocol::Verdict;
use crate::sessions::join::Joined;
use crate::store::{Entered, Report};
use crate::trace::{Event, Sequel};
use crate::wire::Message;
use crate::{Cause, Transmission};

impl TargetSession {
    pub(super) fn abort(&mut self, cause: Cause, context: &Context<Self>) {
        // Where the time went on a source that could not be reached, that is the true cause.
        let connecting = self.hint.as_ref().filter(|_| cause == Cause::Deadline);
        let delay = connecting.and_then(|hint| self.services.router.delay_at(hint));
        let cause = delay.unwrap_or(cause);
        self.stop_search(&cause);
        self.join.iter().for_each(|join| join.cancel(&cause));
        if self.join.is_some() || self.gpu.is_some() {
            // By then the sources' own grace is over too.
            context.notify_later(TargetInput::Overdue(cause.clone()), 2 * GRACE);
        }
        self.machine.abort(cause);
    }

    fn stop_search(&mut self, cause: &Cause) {
        self.search.iter_mut().for_each(|it| _ = it.stopped.get_or_insert_with(|| cause.clone()));
    }

    fn goes_on(&self) -> bool {
        self.search.as_ref().is_some_and(|search| search.goes_on)
    }

    pub(super) fn postprocess(&mut self, remote: Verdict, context: &Context<Self>) {
        self.stores = None;
        let remote = self.end_attempt(remote);
        if let Some(gpu) = &self.gpu {
            let scattered = gpu.scatter_queue.borrow().fence(self.since).passed();
            context.notify_after(scattered, |it| TargetInput::Scattered(it.err().map(Cause::from)));
        }
        let is_last = !self.goes_on();
        let join = self.join.as_mut().filter(|_| is_last);
        join.iter().for_each(|join| join.stop_if_needless(&remote));
        let Some(entering) = join.and_then(|join| join.enter(&remote)) else {
            self.deferred = Some(remote);
            return self.settle(context);
        };
        self.entering = true;
        context
            .notify_after(entering, |entered| TargetInput::Entered(entered.map(Box::new), remote));
    }

    pub(super) fn entered(
        &mut self,
        entered: Option<Entered>,
        mut remote: Verdict,
        context: &Context<Self>,
    ) {
        if let Some(join) = &mut self.join {
            join.entered(entered, &mut remote);
        }
        (self.entering, self.deferred) = (false, Some(remote));
        self.settle(context);
    }

    pub(super) fn copied(&mut self, report: Report, context: &Context<Self>) {
        if let Some(join) = &mut self.join {
            join.copied(report);
            // An offer is taken all the same, or its pins would wait for its deadline.
            if join.makes_peers_needless() && self.responder.stored && !self.table.keys.is_empty() {
                self.stop_search(&Cause::Cancelled);
                self.machine.abort(Cause::Cancelled);
            }
        }
        self.settle(context);
    }

    pub(super) fn scattered(&mut self, failure: Option<Cause>, context: &Context<Self>) {
        self.gpu = None;
        if let Some(verdict) = self.deferred.as_mut().filter(|_| failure.is_some()) {
            (verdict.blocks, verdict.cause) = (0, failure);
            self.search.iter_mut().for_each(|search| search.goes_on = false);
        }
        self.settle(context);
    }

    /// A GPU that has stalled must not keep a delivery from ending (S8). Nothing is known to be in
    /// place, and anything may still be written.
    pub(super) fn give_up(&mut self, cause: Cause) {
        if self.deferred.take().is_some() {
            let verdict = Verdict { blocks: 0, cause: Some(cause), quarantine: true };
            self.conclude(Joined { verdict, remote_blocks: 0 });
        }
    }

    /// Takes the next step, if this process has stopped writing to the slots.
    pub(super) fn settle(&mut self, context: &Context<Self>) {
        let copying = self.join.as_ref().is_some_and(|join| join.is_copying());
        if self.gpu.is_some() || copying || self.entering {
            return;
        }
        if let Some(remote) = self.deferred.take() {
            if self.goes_on() {
                return self.leave_attempt(&remote, context);
            }
            let remote = Verdict { quarantine: self.machine.is_exposed(), ..remote };
            let joined = match &self.join {
                Some(join) => join.join(remote),
                None => Joined { remote_blocks: remote.blocks, verdict: remote },
            };
            self.conclude(joined);
        } else if self.lease.is_some() && !self.machine.is_exposed() {
            self.lift_quarantine();
        }
    }

    fn conclude(&mut self, Joined { verdict, remote_blocks }: Joined) {
        let Verdict { blocks, cause, quarantine } = verdict;
        let Some(mut lease) = self.lease.take() else { return };
        self.responder.record.end_transmission();
        self.responder.note(|| Event::JoinComplete);
        if cause.is_some() {
            self.registration.remember_sources();
        }
        let (whole, is_fetch) =
            (cause.is_none(), self.join.as_ref().is_some_and(|join| join.is_fetch()));
        let of_peers = self.search.as_ref().map_or(&self.table, |search| &search.table);
        let table = self.join.as_ref().map_or(of_peers, |join| &join.table);
        let of_peers = of_peers.extent(self.extent.target_block);
        let usable = !is_fetch && lease.pool().is_usable(table, whole);
        let tokens = table.extent(self.extent.target_block).tokens_of(0..blocks);
        if quarantine {
            // A fetch leases only the slots that peers write.
            lease.quarantine_after(if is_fetch { remote_blocks } else { blocks } as usize);
            self.quarantine = Some(self.responder.quarantine(&lease));
            self.lease = Some(lease);
        } else {
            drop(lease);
        }
        let received = self.cost().bytes(&of_peers, remote_blocks, whole);
        let local = self.join.as_mut().map_or(0, |join| {
            let tokens = [tokens.clone(), of_peers.tokens_of(0..remote_blocks)];
            join.commit(&mut self.responder, (blocks, tokens, whole), (remote_blocks, received))
        });
        self.join.take_if(|_| !quarantine);
        let transmissions: Vec<_> = self.transmissions().collect();
        let written = transmissions.iter().fold(0, |sum, it| it.bytes.saturating_add(sum));
        self.responder.answer(blocks, cause, |outcome| {
            outcome.transmissions = transmissions;
            (outcome.bytes, outcome.discarded_bytes) =
                (received + local, written.saturating_sub(received));
            outcome.usable_tokens = if usable { tokens.len() as u32 } else { 0 };
            outcome.payload = if whole { std::mem::take(&mut self.payload.1) } else { Vec::new() };
        });
    }

    /// Those of every attempt.
    pub(super) fn transmissions(&self) -> impl Iterator<Item = Transmission> {
        let earlier = self.search.iter().flat_map(|search| &search.earlier.transmissions);
        let ready = self.responder.record.at(Point::Ready);
        earlier.cloned().chain(self.legs.iter().map(move |leg| {
            let (blocks, bytes, last) = leg.reported;
            let duration = last.zip(ready).map(|(end, start)| end - start).unwrap_or_default();
            Transmission { blocks, bytes, duration, ..leg.source.connection.transmission(leg.lane) }
        }))
    }

    /// What all the sources together send. It is the same in every attempt that has planned its legs.
    pub(super) fn cost(&self) -> Cost {
        let mut latest = Cost::default();
        self.legs.iter().for_each(|leg| latest += &leg.cost);
        let search = self.search.as_ref().filter(|_| latest == Cost::default());
        search.map_or(latest, |search| search.earlier.cost.clone())
    }

    fn lift_quarantine(&mut self) {
        let Some(quarantine) = self.quarantine.take() else { return };
        (self.lease, self.join) = (None, None);
        self.responder.end_quarantine(Sequel::Quiesced);
        drop(quarantine);
    }
}

impl Drop for TargetSession {
    fn drop(&mut self) {
        for connection in self.connections().filter(|_| self.lease.is_some()) {
            connection.send(&Message::Probe { session: self.id, cause: Cause::Cancelled });
        }
        self.remove_routes();
        let scattering = self.gpu.as_ref().is_some_and(|gpu| gpu.scatter_queue.borrow().is_busy());
        let job = self.join.as_mut().and_then(|join| join.take_job());
        let written_here = scattering || job.is_some();
        let unproven = self.machine.is_exposed() || written_here || self.quarantine.is_some();
        job.into_iter().for_each(|job| job.cancel_keeping(()));
        // A shutdown has cut the session short, and no proof can come any more. The slots, and with
        // them the pool's memory, are kept for ever (S3).
        if let Some(mut lease) = self.lease.take().filter(|_| unproven) {
            let quarantine = self.quarantine.take().unwrap_or_else(|| {
                lease.quarantine_after(0);
                self.responder.quarantine(&lease)
            });
            self.responder.end_quarantine(Sequel::Unresolved);
            std::mem::forget((lease, self.join.take(), quarantine));
        }
    }
}
