//! Everything that exists in one run. Things name each other by index, and are never removed.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;
use std::ops::Range;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::Situation;
use crate::formatter::Slice;
use crate::protocol::{Admission, Matcher, OfferEvent, PinQuery, ProofStep, RequestKey, Scheduler};
use crate::protocol::{Buffer, RingBuffers, SourceMachine, TargetMachine, Verdict, Watermarks};
use crate::wire::{Message, SessionId};
use crate::{Cause, Lane};

pub(super) const SOURCE: usize = 0;
pub(super) const TARGET: usize = 1;
pub(super) const MAX_LAYERS: usize = 6;
/// No run lasts this long, so a deadline passes only when the schedule says so.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct World {
    pub(super) rng: Rng,
    pub(super) tracing: bool,
    pub(super) epoch: Instant,
    pub(super) steps: u64,
    /// It has a bit for each `Situation`.
    pub(super) reached: u64,
    /// No fault is injected and no id is reused, so every outcome is known in advance.
    pub(super) calm: bool,
    pub(super) version: u16,
    pub(super) max_sessions: usize,
    pub(super) has_provider: bool,
    /// The lane of each stage of the sources' pipeline. Every stage feeds every target.
    pub(super) lanes: Vec<Lane>,
    /// Source ranks in each stage, of which one sends.
    pub(super) replicas: usize,
    pub(super) layers_a_stage: u32,
    /// The process that listens at each rank's address, for sources and for targets.
    pub(super) ranks: [Vec<usize>; 2],
    /// The index is the incarnation.
    pub(super) processes: Vec<Process>,
    pub(super) prompts: Vec<Prompt>,
    /// Offers and deliveries that callers have yet to submit.
    pub(super) calls: Vec<Call>,
    pub(super) retries: u32,
    pub(super) connections: Vec<Connection>,
    pub(super) offers: Vec<Offer>,
    pub(super) deliveries: Vec<Delivery>,
    pub(super) staged: Vec<StagedChunk>,
    pub(super) ring_puts: Vec<RingPut>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Health {
    Running,
    Stalled,
    Dead,
}

pub(super) struct Process {
    pub(super) rank: usize,
    pub(super) health: Health,
    /// Whether its peers can tell that it is dead, by a pidfd or from their callers.
    pub(super) known_dead: bool,
    pub(super) admission: Admission<()>,
    pub(super) matcher: Matcher<Asker, usize>,
    /// A turn names an offer and its leg, and a link is a connection.
    pub(super) scheduler: Scheduler<usize, (usize, usize)>,
    /// Queries that the pin provider has yet to answer.
    pub(super) queries: Vec<PinQuery>,
    pub(super) aborted: Vec<String>,
    pub(super) slots: Vec<Slot>,
    /// A waiter is a staged chunk, and a holder a connection.
    pub(super) ring: RingBuffers<usize>,
    pub(super) ring_memory: BTreeMap<RingPlace, Content>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Offer,
    Provider,
    Store,
}

#[derive(Debug)]
pub(super) struct Prompt {
    pub(super) request_id: String,
    pub(super) origin: Origin,
    pub(super) blocks: u32,
    pub(super) wants_state: bool,
    /// The blocks that each stage holds, and whether it holds the state.
    pub(super) held: Vec<(u32, bool)>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Call {
    pub(super) side: usize,
    pub(super) rank: usize,
    pub(super) prompt: usize,
}

#[derive(Default)]
pub(super) struct Slot {
    /// The delivery that holds it, quarantined or not. Otherwise it is the caller's.
    pub(super) holder: Option<usize>,
    pub(super) layers: [Option<Content>; MAX_LAYERS],
}

/// One layer of one block. The state counts as the block after the last.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Cell {
    pub(super) block: u32,
    pub(super) layer: u32,
}

/// Stands for a cell's bytes, and says where they came from.
#[derive(Debug, Clone, Copy)]
pub(super) struct Content {
    pub(super) prompt: usize,
    pub(super) cell: Cell,
    pub(super) pinned: bool,
    pub(super) produced: bool,
}

#[derive(Debug, Clone)]
pub(super) enum Frame {
    Message(Message),
    Chunk(SessionId, Slice, Payload),
    Readable(SessionId, Read),
}

/// A chunk that a target reads out of an offer's pool.
#[derive(Debug, Clone)]
pub(super) struct Read {
    pub(super) offer: usize,
    pub(super) slice: Slice,
    /// The cells of the slice that are still to be read.
    pub(super) cells: Range<usize>,
    pub(super) ends_slice: bool,
    /// It is present if the chunk comes through the target's ring instead.
    pub(super) staged: Option<usize>,
}

/// A ring's generation, a buffer, and a cell of that.
pub(super) type RingPlace = (u64, usize, usize);

pub(super) struct StagedChunk {
    pub(super) connection: usize,
    pub(super) delivery: usize,
    /// The offer, and its leg.
    pub(super) source_leg: (usize, usize),
    pub(super) cells: Vec<Cell>,
    pub(super) state: StagedState,
    /// The source has posted its put, and has yet to answer.
    pub(super) is_flushing: bool,
}

/// What a target knows of a staged chunk.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum StagedState {
    Waiting,
    Lent(Buffer),
    Filled(Buffer),
    Withheld,
    Done,
}

/// One cell of a put into a ring.
pub(super) struct RingPut {
    pub(super) chunk: usize,
    pub(super) place: RingPlace,
    pub(super) content: Content,
}

/// A link reads a chunk out of the pool some time after it was queued (S4).
#[derive(Debug, Clone, Copy)]
pub(super) enum Payload {
    Unread(usize, Cell),
    Read(Content),
}

/// A put reads the source's pool as late as it can, which is when it lands.
pub(super) struct Put {
    pub(super) number: u64,
    pub(super) offer: usize,
    pub(super) delivery: usize,
    pub(super) cell: Cell,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum LinkState {
    #[default]
    Open,
    /// It neither sends nor receives, but puts still land.
    Closing,
    Gone,
}

#[derive(Default)]
pub(super) struct End {
    pub(super) process: usize,
    pub(super) state: LinkState,
    /// Frames on their way here, in order, and whether each has arrived.
    pub(super) inbound: VecDeque<(Frame, bool)>,
    /// The peer actor's mailbox. `None` says that the link has closed.
    pub(super) mailbox: VecDeque<Option<Frame>>,
}

#[derive(Default)]
pub(super) struct Connection {
    pub(super) ends: [End; 2],
    /// Nothing sent from now on arrives, and each end finds that out in its own time.
    pub(super) broken: bool,
    pub(super) puts: Vec<Put>,
    pub(super) puts_posted: u64,
    pub(super) routes: Vec<Route>,
    /// Answers to probes that wait until this many puts have landed.
    pub(super) vouchers: Vec<(u64, Message)>,
}

pub(super) struct Route {
    pub(super) delivery: usize,
    pub(super) leg: usize,
    /// What is placed, and how many cells of the slice after that.
    pub(super) receiver: Option<(Watermarks, usize)>,
    pub(super) owes_confirmation: bool,
}

/// The target of a request, as the matcher carries it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Asker {
    pub(super) connection: usize,
    pub(super) delivery: usize,
    /// The step at which the request arrived.
    pub(super) arrived: u64,
}

#[derive(Debug)]
pub(super) enum SourceInput {
    RequestInfo,
    Format(usize),
    Preprocess(usize),
    Transmit(usize),
    Flushed(usize),
    Uncongested(usize),
    Postprocess,
    /// Prefill has written more: one layer up to a block, or else everything.
    Update(Option<(u32, u32)>),
    Event(OfferEvent),
}

#[derive(Default)]
pub(super) struct Offer {
    pub(super) process: usize,
    pub(super) prompt: usize,
    /// The step at which it was made.
    pub(super) made: u64,
    pub(super) is_dedicated: bool,
    /// Its caller or its deadline has stopped it.
    pub(super) stopped: bool,
    pub(super) machine: SourceMachine,
    pub(super) mailbox: VecDeque<SourceInput>,
    /// Every request that it has been given, silent ones included.
    pub(super) served: Vec<Asker>,
    /// Requests that the session has yet to make legs of.
    pub(super) requests: Vec<(RequestKey, Asker)>,
    pub(super) legs: Vec<SourceLeg>,
    /// Blocks written in each layer of a streamed offer.
    pub(super) ready: [u32; MAX_LAYERS],
    pub(super) finished: bool,
    /// Whether the caller has more to add.
    pub(super) streaming: bool,
    pub(super) releases: u32,
}

pub(super) struct SourceLeg {
    pub(super) key: RequestKey,
    pub(super) asker: Asker,
    pub(super) lane: Option<Lane>,
    /// Cells of the current slice that are posted.
    pub(super) cursor: usize,
    pub(super) bytes: u64,
    /// The number of puts that a flush in progress covers.
    pub(super) flush: Option<u64>,
    pub(super) said_last: bool,
}

#[derive(Debug)]
pub(super) enum TargetInput {
    Routed,
    Message(usize, Message),
    PeerLost(usize),
    Seek(usize),
    /// The chunk has the slice that it ends, if any.
    ChunkRead(usize, Option<Slice>),
    ReadsStopped(usize),
    Stop(Cause),
    GraceOver,
}

pub(super) struct Delivery {
    pub(super) process: usize,
    pub(super) prompt: usize,
    pub(super) machine: TargetMachine,
    pub(super) mailbox: VecDeque<TargetInput>,
    /// It has one slot for each block, then one for any state.
    pub(super) slots: Vec<usize>,
    /// It has one leg for each stage, then one for each replica that sends nothing.
    pub(super) legs: Vec<TargetLeg>,
    pub(super) deadline_set: bool,
    pub(super) grace_set: bool,
    /// Its grace ran out or a connection was lost, so a source may not have heard of its end.
    pub(super) unheard: bool,
    /// The steps at which its caller cancelled it, and at which it gave its outcome.
    pub(super) cancelled: Option<u64>,
    pub(super) outcome: Option<(u64, Verdict)>,
    pub(super) stopped: bool,
}

pub(super) struct TargetLeg {
    /// The incarnation that was asked.
    pub(super) source: usize,
    pub(super) connection: usize,
    pub(super) lane: Lane,
    pub(super) reported: (u32, u64),
    /// The bytes in the first last `write_done`, if that came from the source's own leg.
    pub(super) last_bytes: Option<u64>,
    pub(super) was_ready_to_write: bool,
    pub(super) search: Option<ProofStep<usize>>,
    /// The chunks that the target's threads have yet to finish.
    pub(super) reads: VecDeque<Read>,
    pub(super) chunks_read: u64,
    pub(super) is_stopping_reads: bool,
}

impl Connection {
    pub(super) fn is_open(&self, side: usize) -> bool {
        self.ends[side].state == LinkState::Open
    }

    /// How a flush of the first `puts` has ended, if it has.
    pub(super) fn flushed(&self, puts: u64) -> Option<bool> {
        let landed = self.puts.iter().all(|put| put.number >= puts);
        if self.is_open(SOURCE) { landed.then_some(true) } else { Some(false) }
    }
}

pub(super) fn lost() -> Cause {
    Cause::PeerLost(String::new())
}

impl World {
    /// Each step takes a microsecond.
    pub(super) fn now(&self) -> Instant {
        self.epoch + Duration::from_micros(self.steps)
    }

    /// A delivery's index is its counter.
    pub(super) fn session(&self, delivery: usize) -> SessionId {
        SessionId {
            incarnation: self.deliveries[delivery].process as u64,
            counter: delivery as u64,
        }
    }

    pub(super) fn stage_of(&self, process: usize) -> usize {
        self.processes[process].rank / self.replicas
    }

    pub(super) fn layers_of(&self, stage: usize) -> Range<u32> {
        stage as u32 * self.layers_a_stage..(stage as u32 + 1) * self.layers_a_stage
    }

    pub(super) fn runs(&self, process: usize) -> bool {
        self.processes[process].health == Health::Running
    }

    pub(super) fn is_dead(&self, process: usize) -> bool {
        self.processes[process].health == Health::Dead
    }

    pub(super) fn has_aborted(&self, process: usize, prompt: usize) -> bool {
        self.processes[process].aborted.contains(&self.prompts[prompt].request_id)
    }

    pub(super) fn note(&mut self, situation: Situation, holds: bool) {
        self.reached |= u64::from(holds) << situation as u32;
    }

    pub(super) fn trace(&self, what: &str, detail: impl Debug) {
        if self.tracing {
            println!("{:>5} {what} {detail:?}", self.steps);
        }
    }
}
