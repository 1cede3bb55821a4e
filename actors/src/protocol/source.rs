//! The source's state machine: one offer, and a leg for each target rank that asks for it.

use std::collections::VecDeque;
use std::ops::Range;

use super::by_layer::ByLayer;
use super::matcher::{LegEvent, OfferEvent};
use super::watermarks::Watermarks;
use crate::formatter::Slice;
use crate::wire::Ending;
use crate::{Cause, Lane};

/// What one target rank wants of this source.
#[derive(Debug, Clone)]
pub(crate) struct Demand {
    pub(crate) layers: Range<u32>,
    pub(crate) blocks: u32,
    pub(crate) state: bool,
    /// Whether puts must wait for the target's grant (S3).
    pub(crate) needs_grant: bool,
}

/// What the offer can give one leg so far.
#[derive(Debug, Clone, Default)]
pub(crate) struct Supply {
    /// Target blocks that are ready, for each of the demand's layers.
    pub(crate) blocks: ByLayer,
    pub(crate) state: bool,
    /// Nothing more will come.
    pub(crate) finished: bool,
    /// The most blocks in a slice, and so between two `write_done`s, and the most layers.
    pub(crate) largest_slice: [u32; 2],
    /// The payload is so large that the last `write_done` must wait for room on the link (S8).
    pub(crate) needs_room: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum SourceAction {
    /// Plan the leg, then call `formatted`.
    Format(usize),
    /// Find the leg's keys, then call `supply`.
    Preprocess(usize),
    /// Ask the leg's target for the right to write.
    AskForGrant(usize),
    /// Move some of the leg's `slice`, then call `transmitted`.
    Transmit(usize),
    /// Flush the leg's puts, then call `flushed` if that succeeds, and `stop_leg` if not.
    Flush(usize),
    /// Call `has_room` once the leg's link is not congested.
    AwaitRoom(usize),
    /// The slice has been written whole. This comes before the `Report` that covers it.
    Written(usize, Slice),
    /// Send a `write_done`.
    Report { leg: usize, completed_count: u32, bytes: u64, ends_burst: bool, last: Option<Ending> },
    /// The leg's oldest burst has reached the target, or never will.
    BurstOver(usize),
    /// Release the pins (S4). This comes exactly once, and last.
    Postprocess,
}

#[derive(Debug, Clone, PartialEq)]
enum Stage {
    Formatting,
    Waiting,
    AwaitingGrant,
    Sending(Slice),
    Flushing(Slice),
    /// Everything is written, and only the last `write_done` is left.
    AwaitingRoom {
        after_slice: bool,
    },
    Ended,
}

#[derive(Debug)]
struct Leg {
    demand: Demand,
    lane: Lane,
    stage: Stage,
    supply: Supply,
    sent: Watermarks,
    bytes: u64,
    /// It is present if the target reads the leg's chunks for itself.
    reads: Option<Box<Reads>>,
    receipts_due: u32,
    cause: Option<Cause>,
    /// Its request was a leftover, so it does not decide the offer's outcome.
    discarded: bool,
}

/// A chunk counts as sent only once the target says that it has read it, and only while the leg
/// runs. So no `write_done` covers a byte that was read after the pins were released (S4).
#[derive(Debug)]
struct Reads {
    announced: Watermarks,
    /// Each chunk has its bytes, and the slice that it ends, if any.
    unread: VecDeque<(u64, Option<Slice>)>,
    read: u64,
}

#[derive(Debug, Default)]
pub(crate) struct SourceMachine {
    legs: Vec<Leg>,
    /// Whether every rank that was going to ask has asked.
    all_claimed: bool,
    aborted: Option<Cause>,
    ended: bool,
    actions: VecDeque<SourceAction>,
}

impl SourceMachine {
    pub(crate) fn next_action(&mut self) -> Option<SourceAction> {
        self.actions.pop_front()
    }

    /// Takes over the memory of a machine that is done with, unless this one has its own.
    pub(crate) fn reuse(&mut self, mut old: Self) {
        if self.legs.is_empty() && self.actions.is_empty() {
            old.legs.clear();
            old.actions.clear();
            (self.legs, self.actions) = (old.legs, old.actions);
        }
    }

    /// Adds the next leg. Legs are numbered from 0 in the order of these calls.
    pub(crate) fn add_leg(&mut self, demand: Demand) {
        debug_assert!(!self.ended);
        self.actions.push_back(SourceAction::Format(self.legs.len()));
        let sent = Watermarks::new(&demand.layers, demand.blocks);
        let (stage, supply) = (Stage::Formatting, Supply::default());
        self.legs.push(Leg {
            demand,
            lane: Lane::Packed,
            stage,
            supply,
            sent,
            bytes: 0,
            reads: None,
            receipts_due: 0,
            cause: None,
            discarded: false,
        });
    }

    pub(crate) fn handle(&mut self, event: OfferEvent) {
        match event {
            OfferEvent::AllClaimed => self.all_claimed = true,
            OfferEvent::Stop(cause) => self.abort(cause),
            OfferEvent::Leg(leg, LegEvent::Received) => self.received(leg),
            OfferEvent::Leg(leg, LegEvent::Granted) => self.granted(leg),
            OfferEvent::Leg(leg, LegEvent::Read(chunks)) => self.read(leg, chunks),
            OfferEvent::Leg(leg, LegEvent::Stop(cause)) => self.stop_leg(leg, cause),
            OfferEvent::Leg(leg, LegEvent::Discard(cause)) => {
                self.legs[leg].discarded = true;
                self.stop_leg(leg, cause);
            }
        }
        self.end_if_done();
    }

    /// `lane` is the one whose rules the leg's writes follow.
    pub(crate) fn formatted(&mut self, leg: usize, lane: Lane) {
        if self.legs[leg].stage == Stage::Formatting {
            let state = &mut self.legs[leg];
            let reads =
                || Reads { announced: state.sent.clone(), unread: VecDeque::new(), read: 0 };
            state.reads = (lane == Lane::Read).then(reads).map(Box::new);
            (state.stage, state.lane) = (Stage::Waiting, lane);
            self.actions.push_back(SourceAction::Preprocess(leg));
        }
    }

    /// Call this again whenever a streamed offer grows.
    pub(crate) fn supply(&mut self, leg: usize, supply: Supply) {
        self.legs[leg].supply = supply;
        if self.legs[leg].stage == Stage::Waiting {
            self.proceed(leg, None);
        }
    }

    /// What the leg should be moving. After `None`, it must not write (S3).
    pub(crate) fn slice(&self, leg: usize) -> Option<&Slice> {
        if let Stage::Sending(slice) = &self.legs[leg].stage { Some(slice) } else { None }
    }

    /// `slice_over` promises that a packed slice is out of the pool (S4), that a mapped one is
    /// visible (S2), or that all of its puts or chunks to read are posted.
    /// A turn that moves bytes or ends a slice announces one such chunk.
    pub(crate) fn transmitted(&mut self, leg: usize, bytes: u64, slice_over: bool) {
        let state = &mut self.legs[leg];
        let Stage::Sending(slice) = state.stage.clone() else { return };
        match &mut state.reads {
            Some(reads) if slice_over => {
                reads.announced.record(&slice);
                reads.unread.push_back((bytes, Some(slice.clone())));
            }
            Some(reads) => reads.unread.extend((bytes > 0).then_some((bytes, None))),
            None => state.bytes += bytes,
        }
        match (slice_over, state.lane) {
            (false, _) => self.actions.push_back(SourceAction::Transmit(leg)),
            (true, Lane::Read) => {
                state.stage = Stage::Waiting;
                self.proceed(leg, None);
            }
            (true, Lane::Put) => {
                state.stage = Stage::Flushing(slice);
                self.actions.push_back(SourceAction::Flush(leg));
            }
            (true, _) => self.record(leg, slice),
        }
    }

    /// A put counts only after this (S2).
    pub(crate) fn flushed(&mut self, leg: usize) {
        if let Stage::Flushing(slice) = self.legs[leg].stage.clone() {
            self.record(leg, slice);
        }
    }

    pub(crate) fn has_room(&mut self, leg: usize) {
        if let Stage::AwaitingRoom { .. } = self.legs[leg].stage {
            self.end_leg(leg, None, false);
            self.end_if_done();
        }
    }

    fn granted(&mut self, leg: usize) {
        if self.legs[leg].stage == Stage::AwaitingGrant {
            (self.legs[leg].stage, self.legs[leg].demand.needs_grant) = (Stage::Waiting, false);
            self.proceed(leg, None);
        }
    }

    fn read(&mut self, leg: usize, chunks: u64) {
        let Leg { reads: Some(reads), sent, bytes, stage, .. } = &mut self.legs[leg] else {
            return;
        };
        let (completed_before, read_before) = (sent.completed(), reads.read);
        while *stage != Stage::Ended
            && let Some((len, ended)) = reads.unread.pop_front_if(|_| reads.read < chunks)
        {
            (*bytes, reads.read) = (*bytes + len, reads.read + 1);
            ended.iter().for_each(|slice| sent.record(slice));
            self.actions.extend(ended.map(|slice| SourceAction::Written(leg, slice)));
        }
        if reads.read > read_before && reads.unread.is_empty() && *stage == Stage::Waiting {
            self.proceed(leg, Some(completed_before));
        } else if sent.completed() > completed_before {
            self.report(leg, false, None);
        }
    }

    fn received(&mut self, leg: usize) {
        if let Some(due) = self.legs[leg].receipts_due.checked_sub(1) {
            self.legs[leg].receipts_due = due;
            self.actions.push_back(SourceAction::BurstOver(leg));
            self.end_if_done();
        }
    }

    /// Ends one leg now, without waiting to hear from its target again.
    pub(crate) fn stop_leg(&mut self, leg: usize, cause: Cause) {
        if self.legs[leg].stage != Stage::Ended {
            self.end_leg(leg, Some(cause), false);
        } else if self.legs[leg].receipts_due > 0 {
            self.legs[leg].cause.get_or_insert(cause);
        }
        while self.legs[leg].receipts_due > 0 {
            self.received(leg);
        }
        self.end_if_done();
    }

    fn abort(&mut self, cause: Cause) {
        if !self.all_claimed {
            (self.all_claimed, self.aborted) = (true, Some(cause.clone()));
        }
        (0..self.legs.len()).for_each(|leg| self.stop_leg(leg, cause.clone()));
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended
    }

    /// Whether every leg has sent all that it was asked for, so that no link still reads the pool.
    pub(crate) fn has_ended_cleanly(&self) -> bool {
        self.ended && self.legs.iter().all(|leg| leg.cause.is_none())
    }

    /// Blocks and bytes that a leg has written.
    pub(crate) fn written(&self, leg: usize) -> (u32, u64) {
        (self.legs[leg].sent.completed(), self.legs[leg].bytes)
    }

    /// The chunks that a running leg has announced and its target has yet to read, and their bytes.
    pub(crate) fn unread(&self, leg: usize) -> (usize, u64) {
        let reads = self.legs[leg].reads.iter().filter(|_| self.legs[leg].stage != Stage::Ended);
        let unread = reads.flat_map(|reads| &reads.unread);
        unread.fold((0, 0), |(chunks, all), (bytes, _)| (chunks + 1, all + bytes))
    }

    /// Whether the leg counts towards the offer's outcome.
    pub(crate) fn counts(&self, leg: usize) -> bool {
        !self.legs[leg].discarded
    }

    pub(crate) fn cause(&self) -> Option<&Cause> {
        let mut counted = self.legs.iter().filter(|leg| !leg.discarded);
        counted.find_map(|leg| leg.cause.as_ref()).or(self.aborted.as_ref())
    }

    fn record(&mut self, leg: usize, slice: Slice) {
        let completed_before = self.legs[leg].sent.completed();
        self.legs[leg].sent.record(&slice);
        self.legs[leg].stage = Stage::Waiting;
        self.actions.push_back(SourceAction::Written(leg, slice));
        self.proceed(leg, Some(completed_before));
    }

    /// `completed_before` is the count before the slice that has just ended, if one has.
    fn proceed(&mut self, leg: usize, completed_before: Option<u32>) {
        let Leg { demand, supply, sent, lane, reads, .. } = &self.legs[leg];
        let sent = reads.as_ref().map_or(sent, |reads| &reads.announced);
        let whole = sent.completed() == demand.blocks;
        let state_lacking = demand.state && !sent.has_state();
        let state_next = supply.finished && whole && state_lacking && supply.state;
        let paged = sent.next_slice(&supply.blocks, supply.largest_slice);
        match paged.or(state_next.then_some(Slice::State)) {
            Some(_) if demand.needs_grant && *lane == Lane::Put => {
                self.legs[leg].stage = Stage::AwaitingGrant;
                self.actions.push_back(SourceAction::AskForGrant(leg));
            }
            Some(slice) => {
                if completed_before.is_some_and(|before| sent.completed() > before) {
                    self.report(leg, false, None);
                }
                self.legs[leg].stage = Stage::Sending(slice);
                self.actions.push_back(SourceAction::Transmit(leg));
            }
            None if self.unread(leg).0 > 0 => {}
            None if supply.finished && whole && !state_lacking && supply.needs_room => {
                let after_slice = completed_before.is_some();
                self.legs[leg].stage = Stage::AwaitingRoom { after_slice };
                self.actions.push_back(SourceAction::AwaitRoom(leg));
            }
            None if supply.finished => {
                let lacking = state_lacking.then_some(Cause::StateMissing);
                let cause = if whole { lacking } else { Some(Cause::NotFound) };
                self.end_leg(leg, cause, completed_before.is_some());
                self.end_if_done();
            }
            None if completed_before.is_some() => self.report(leg, true, None),
            None => {}
        }
    }

    fn end_leg(&mut self, leg: usize, cause: Option<Cause>, after_slice: bool) {
        let (has_unread, state) = (self.unread(leg).0 > 0, &mut self.legs[leg]);
        let mid_slice = has_unread || matches!(state.stage, Stage::Sending(_) | Stage::Flushing(_));
        let after_slice = after_slice || state.stage == Stage::AwaitingRoom { after_slice: true };
        (state.stage, state.cause) = (Stage::Ended, cause.clone());
        // Only puts can still be on their way. The target then asks again, with a probe (S3).
        let quiesced = !(mid_slice && state.lane == Lane::Put);
        let last = Ending { quiesced, state: state.sent.has_state(), cause };
        self.report(leg, mid_slice || after_slice, Some(last));
    }

    fn report(&mut self, leg: usize, ends_burst: bool, last: Option<Ending>) {
        let (completed_count, bytes) = self.written(leg);
        self.actions.push_back(SourceAction::Report {
            leg,
            completed_count,
            bytes,
            ends_burst,
            last,
        });
        match (ends_burst, self.legs[leg].lane) {
            (false, _) => {}
            // Bytes in a socket's buffer have not moved yet.
            (true, Lane::Packed) => self.legs[leg].receipts_due += 1,
            (true, Lane::Mapped | Lane::Put | Lane::Read | Lane::Staged) => {
                self.actions.push_back(SourceAction::BurstOver(leg))
            }
        }
    }

    fn end_if_done(&mut self) {
        let settled = |leg: &Leg| leg.stage == Stage::Ended && leg.receipts_due == 0;
        if !self.ended && self.all_claimed && self.legs.iter().all(settled) {
            self.ended = true;
            self.actions.push_back(SourceAction::Postprocess);
        }
    }
}
