//! What a traced session remembers besides its outcome, and who is told of it.

use std::any::Any;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::Outcome;
use crate::Cause;
pub use crate::vocabulary::TraceContext;

/// Keeps a span's events under OpenTelemetry's default limit of 128.
const MAX_MINOR_EVENTS: usize = 100;

/// How much an engine traces.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum TraceLevel {
    /// No spans, no exported metrics, and no thread for them.
    #[default]
    Off,
    /// A span for each session, phase and peer, with their events.
    Low,
    /// Also the formatter, each peer's address and path, and the `write_done`s before the last.
    Medium,
}

/// A moment in a session. A `peer` indexes the outcome's transmissions.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub enum Event {
    HintSubmitted,
    PinTaken,
    WriteFinished {
        peer: usize,
    },
    WriteDoneReceived {
        peer: usize,
        blocks: u32,
        last: bool,
    },
    JoinComplete,
    /// The session was told to stop, or found that it must.
    Stopped(Cause),
}

/// The identifiers that link a transmission to the peer's record of it.
#[derive(Debug, Clone)]
pub struct Counterpart {
    /// The peer's incarnation.
    pub incarnation: u64,
    /// The delivery's incarnation and counter.
    pub session: [u64; 2],
    /// At a source, the delivery's span.
    pub context: Option<TraceContext>,
}

/// The rest of a traced session's record.
#[derive(Default)]
pub struct TraceRecord {
    /// The events, oldest first.
    pub events: Vec<(Instant, Event)>,
    /// One for each of the outcome's transmissions.
    pub counterparts: Vec<Counterpart>,
    /// At a source, a delivery that had nothing to get from this replica.
    pub bystander: Option<TraceContext>,
    /// At a source, the offer's own `traceparent`.
    pub parent: Option<TraceContext>,
    /// At a target, what [`Observer::delivery_began`] returned.
    pub span: Option<Box<dyn Any + Send>>,
    /// When the formatter ran.
    pub formatter: Option<Range<Instant>>,
    /// The outcome's bytes that went between a pool and this rank's store.
    pub local_bytes: u64,
    pub(crate) level: TraceLevel,
}

impl TraceRecord {
    pub(crate) fn note(&mut self, event: Event) {
        let minor = matches!(event, Event::WriteDoneReceived { last: false, .. });
        let repeated = || self.events.iter().any(|(_, noted)| matches!(noted, Event::Stopped(_)));
        let wanted = match event {
            Event::Stopped(_) => !repeated(),
            _ => {
                !minor || (self.level >= TraceLevel::Medium && self.events.len() < MAX_MINOR_EVENTS)
            }
        };
        if wanted {
            self.events.push((Instant::now(), event));
        }
    }
}

/// What happens to a traced delivery after its outcome.
#[derive(Debug, Clone)]
pub enum Sequel {
    /// The caller took the outcome.
    Observed,
    /// The quarantine of this many slots was lifted.
    Quiesced(usize),
    /// The engine stopped with this many slots still in quarantine.
    Unresolved(usize),
}

/// Hears of every session, mostly in the engine's loop, so it must not block.
pub trait Observer: Send + Sync {
    /// Starts the span of any session but a source's, whose id may have to cross the wire. The span
    /// itself is returned only if it is sampled.
    fn delivery_began(
        &self,
        role: super::Role,
        parent: Option<TraceContext>,
        at: Instant,
    ) -> (Option<TraceContext>, Option<Box<dyn Any + Send>>);
    /// A session has its outcome.
    fn session_ended(&self, outcome: &Outcome, trace_record: Option<Box<TraceRecord>>);
    /// `during` runs from the delivery's outcome to its sequel.
    fn sequel(&self, delivery: TraceContext, sequel: Sequel, during: Range<Instant>);
    /// The loop has seen a timer this late. It looks once a second.
    fn loop_delayed(&self, delay: Duration);
}
