//! The bytes that this end writes to a delivery's slots itself, and the sums of all of them.

use std::sync::Arc;

use kvferry_transports::TransportError;
use kvferry_transports::memory::cuda::Fence;
use kvferry_transports::memory::{Stores, Strided};
use kvferry_transports::reads::RingChunk;

use super::{Leg, TargetInput, TargetSession};
use crate::actor::{Context, Mailbox};
use crate::formatter::Slice;
use crate::lanes::{Destination, Receiver};
use crate::peers::{Connection, DeliveryInbox, FromSource};
use crate::wire::{Message, Readable};
use crate::{Cause, Lane};

impl DeliveryInbox for Mailbox<TargetSession> {
    fn tell(&self, leg: usize, event: FromSource) {
        self.send(TargetInput::Source(leg, event));
    }

    fn place(
        &self,
        (leg, from): (usize, &Connection),
        slice: Slice,
        body: &[u8],
    ) -> Result<(), TransportError> {
        let placed = self.visit(|session| {
            session.with_receiver(leg, |receiver, to| receiver.place(to, &from.link, slice, body))
        });
        placed.flatten().unwrap_or(Ok(()))
    }

    fn read(
        &self,
        (leg, from): (usize, &Connection),
        chunk: Readable,
    ) -> Result<(), TransportError> {
        let Readable { slice, bytes, boxes: theirs, staged, .. } = chunk;
        let started = self.visit(|session| {
            let may_read = session.machine.begin_reading(leg);
            if may_read && staged.is_some() {
                session.legs[leg].lane = Lane::Staged;
            }
            let read = |receiver: &mut Receiver, to: Destination<'_>| {
                let (pool, gpu) = (to.region, to.gpu.cloned());
                receiver.read(to, (slice, bytes), |ours, has_checksums| {
                    let Some(number) = staged else {
                        return from.reads.read(ours, &theirs, has_checksums);
                    };
                    let chunk = RingChunk::new(ours, has_checksums);
                    let state = chunk.chunk();
                    (bytes > 0)
                        .then(|| from.inbox.receive((number, chunk), pool, gpu))
                        .transpose()?;
                    Ok(state)
                })
            };
            let started = may_read.then(|| session.with_receiver(leg, read))??;
            Some(started.map(|chunk| self.send(TargetInput::Reading(leg, chunk))))
        });
        started.flatten().unwrap_or_else(|| from.reads.discard(bytes))
    }
}

impl TargetSession {
    /// Does nothing once the delivery has its verdict, when some slots are the caller's again (S3).
    fn with_receiver<T>(
        &mut self,
        leg: usize,
        call: impl FnOnce(&mut Receiver, Destination<'_>) -> T,
    ) -> Option<T> {
        let (stores, lease): (Stores, _) = (self.stores?, self.lease.as_ref()?);
        let Leg { plan, receiver, .. } = self.legs.get_mut(leg)?;
        let boxes: &mut Vec<Strided<1>> = &mut self.services.boxes.borrow_mut();
        let (extent, slots, region) = (&self.extent, &self.table.slots, &lease.pool().region);
        let (plan, gpu) = (plan.as_deref()?, self.gpu.as_ref());
        Some(call(receiver, Destination { plan, extent, slots, region, stores, gpu, boxes }))
    }

    /// What a leg's next checksum has to wait for, if kernels have yet to sum its slice.
    pub(super) fn summing(&self, leg: usize) -> Option<Fence> {
        let gpu = self
            .gpu
            .as_ref()
            .filter(|_| self.legs.get(leg).is_some_and(|it| it.receiver.is_summing()))?;
        Some(gpu.scatter_queue.borrow().fence(self.since))
    }

    pub(super) fn check(&mut self, leg: usize, slice: &Slice, expected: u32) {
        if self.with_receiver(leg, |receiver, to| receiver.check(to, slice, expected))
            == Some(false)
        {
            self.machine.abort(Cause::Corrupt);
        }
    }

    /// Tells the source how many chunks have been read.
    pub(super) fn chunk_read(&mut self, leg: usize) {
        let Leg { source, receiver, lane, .. } = &mut self.legs[leg];
        let connection = &source.connection;
        match receiver.finish_reads() {
            _ if !self.machine.may_read(leg) => {}
            Ok(None) => {}
            Ok(Some(chunks)) => {
                connection.reads.note_success();
                connection.send(&Message::Read { session: self.id, chunks });
            }
            Err(TransportError::Cuda(error)) => self.machine.abort(error.into()),
            // The source will say why, or else the connection has ended.
            Err(TransportError::Unfilled) => {}
            Err(error @ TransportError::NoBuffer) => {
                self.machine.abort(Cause::Refused(error.to_string()))
            }
            Err(error) if *lane == Lane::Staged => {
                self.machine.abort(Cause::Internal(format!("a chunk was not scattered: {error}")));
            }
            // The source has exited, or a stream has failed.
            Err(error) if *lane != Lane::Read || matches!(error, TransportError::Closed) => {
                self.machine
                    .abort(Cause::PeerLost(format!("{}: {error}", connection.peer.address)));
            }
            Err(error) => {
                let outlook = match connection.reads.note_failure(&error) {
                    true => "a retry takes the packed lane",
                    false => "the source may have ended the request and freed its pool",
                };
                self.machine.abort(Cause::Refused(format!("this rank {error}; {outlook}")));
            }
        }
    }

    pub(super) fn stop_reading(&mut self, leg: usize, context: &Context<Self>) {
        match self.legs[leg].receiver.gate().filter(|gate| !gate.close()) {
            Some(gate) => {
                context.notify_after(Arc::clone(gate).emptied(), move |()| {
                    TargetInput::ReadsStopped(leg)
                });
            }
            None => self.machine.reads_stopped(leg),
        }
    }
}
