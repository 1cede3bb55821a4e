//! Makes a session's spans from its record. `docs/observability.md` lists every name used here.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use kvferry_actors::trace::{Event, Sequel, TraceContext, TraceRecord};
use opentelemetry::global::{BoxedSpan, BoxedTracer};
use opentelemetry::trace::{Link, Span, SpanBuilder, SpanKind, Status as SpanStatus, Tracer};
use opentelemetry::{Context, KeyValue, Value};
use sha2::{Digest, Sha256};

use super::context::{from_wire, to_wire, under};
use crate::{Cause, Clock, Outcome, Role, Tier, TierStats, TraceLevel};

const PHASE_SPANS: [&str; 5] = [
    "kvferry.request_info",
    "kvferry.preparation",
    "kvferry.preprocess",
    "kvferry.transmission",
    "kvferry.postprocess",
];
const TRANSMISSION: usize = 3;

pub(super) struct Spans {
    pub(super) tracer: Arc<BoxedTracer>,
    pub(super) clock: Clock,
    pub(super) level: TraceLevel,
    /// The attributes that say which engine this is.
    pub(super) engine: [KeyValue; 2],
}

impl Spans {
    pub(super) fn begin_request(
        &self,
        request_id: &str,
        parent: Option<TraceContext>,
    ) -> BoxedSpan {
        let parent = under(parent.as_ref().map(|parent| from_wire(parent, true)));
        let mut span = self.start("kvferry.request", SpanKind::Internal, Instant::now(), &parent);
        span.set_attributes(identify(request_id));
        span
    }

    pub(super) fn begin_delivery(
        &self,
        role: Role,
        parent: Option<TraceContext>,
        at: Instant,
    ) -> (Option<TraceContext>, Option<Box<dyn Any + Send>>) {
        let context = under(parent.as_ref().map(|parent| from_wire(parent, true)));
        let (name, kind) = match role {
            Role::Deposit => ("kvferry.deposit", SpanKind::Internal),
            Role::Fetch => ("kvferry.fetch", SpanKind::Client),
            _ => ("kvferry.deliver", SpanKind::Client),
        };
        let span = self.start(name, kind, at, &context);
        let own = to_wire(span.span_context()).or(parent);
        (own, span.is_recording().then(|| Box::new(span) as _))
    }

    pub(super) fn session(&self, outcome: &Outcome, mut trace_record: TraceRecord) {
        if outcome.role != Role::Source {
            let span = trace_record.span.take().and_then(|span| span.downcast::<BoxedSpan>().ok());
            return span.map_or((), |span| self.fill(*span, outcome, &trace_record, |_| true));
        }
        // Targets with no common `traceparent` have separate traces, and this session appears in
        // each.
        let mut parents: Vec<_> =
            trace_record.counterparts.iter().map(|peer| &peer.context).collect();
        let trace_of =
            |context: &Option<TraceContext>| context.as_ref().map(|context| context.trace_id);
        parents.sort_by_key(|parent| trace_of(parent));
        if parents.is_empty() {
            parents.push(&trace_record.bystander);
        }
        for alike in parents.chunk_by(|a, b| trace_of(a) == trace_of(b)) {
            let mut related = alike
                .iter()
                .copied()
                .chain([&trace_record.parent])
                .flatten()
                .map(|it| from_wire(it, true));
            let parent = under(related.next());
            let span = self.builder("kvferry.serve", SpanKind::Server, outcome.started);
            let span = span.with_links(related.map(Link::with_context).collect());
            let span = self.tracer.build_with_context(span, &parent);
            let in_trace = |peer: usize| {
                trace_of(&trace_record.counterparts[peer].context) == trace_of(alike[0])
            };
            if span.is_recording() {
                self.fill(span, outcome, &trace_record, in_trace);
            }
        }
    }

    pub(super) fn sequel(&self, delivery: TraceContext, sequel: &Sequel, during: Range<Instant>) {
        let (name, event, slots) = match *sequel {
            Sequel::Observed => ("kvferry.completion", "caller.observed", None),
            Sequel::Quiesced(slots) => ("kvferry.quarantine", "quiesced", Some(slots)),
            Sequel::Unresolved(slots) => ("kvferry.quarantine", "shutdown.unresolved", Some(slots)),
        };
        let parent = under(Some(from_wire(&delivery, false)));
        let mut span = self.start(name, SpanKind::Internal, during.start, &parent);
        span.set_attributes(slots.map(|slots| count("kvferry.slots", slots as u64)));
        let unresolved = matches!(sequel, Sequel::Unresolved(_)).then_some(&Cause::Shutdown);
        self.mark(&mut span, event, during.end, unresolved.map(explain).into_iter().flatten());
        span.end_with_timestamp(self.clock.at(during.end));
    }

    fn fill(
        &self,
        mut span: BoxedSpan,
        outcome: &Outcome,
        trace_record: &TraceRecord,
        in_trace: impl Fn(usize) -> bool,
    ) {
        let (session, whole) =
            (children_of(&span), outcome.started..outcome.started + outcome.duration);
        let (mut at, mut moving) = (whole.start, None);
        for (phase, length) in outcome.phases.intervals().into_iter().enumerate() {
            let Some(length) = length else { continue };
            let mut child = self.start(PHASE_SPANS[phase], SpanKind::Internal, at, &session);
            if phase == TRANSMISSION {
                moving = Some((children_of(&child), at..at + length));
            }
            at += length;
            child.end_with_timestamp(self.clock.at(at));
        }
        if let Some(during) =
            trace_record.formatter.as_ref().filter(|_| self.level >= TraceLevel::Medium)
        {
            let mut formatter =
                self.start("kvferry.formatter", SpanKind::Internal, during.start, &session);
            formatter.end_with_timestamp(self.clock.at(during.end));
        }
        let (parent, during) = moving.unwrap_or((session.clone(), whole.clone()));
        // A session that panicked has no transmissions.
        let peers = (0..trace_record.counterparts.len().min(outcome.transmissions.len()))
            .filter(|&peer| in_trace(peer));
        peers.for_each(|peer| self.peer(outcome, trace_record, peer, (&parent, &during)));

        for (tier, used) in outcome.store().into_iter().flat_map(|store| store.tiers()) {
            let mut child = self.start("kvferry.tier", SpanKind::Internal, whole.start, &session);
            child.set_attributes(tier_amounts(tier, &used));
            child.end_with_timestamp(self.clock.at(whole.end));
        }

        span.set_attributes(identify(&outcome.request_id).into_iter().chain(self.engine.clone()));
        span.set_attributes(amounts(outcome, trace_record));
        for (at, event) in &trace_record.events {
            match event {
                Event::HintSubmitted => self.hint(*at..whole.start, &session),
                Event::PinTaken => self.mark(&mut span, "pin.taken", *at, []),
                Event::JoinComplete => self.mark(&mut span, "join.complete", *at, []),
                Event::Stopped(cause) => self.mark(&mut span, "stopped", *at, explain(cause)),
                Event::WriteFinished { .. } | Event::WriteDoneReceived { .. } => {}
            }
        }
        let why = || outcome.cause.iter().flat_map(explain);
        if outcome.quarantine.is_some() {
            self.mark(&mut span, "quarantined", whole.end, why());
        }
        self.mark(&mut span, "completion.queued", whole.end, []);
        span.set_attributes(why());
        let ordinary = |cause: &&Cause| {
            matches!(
                cause,
                Cause::NotFound | Cause::StateMissing | Cause::Cancelled | Cause::StoreFull
            )
        };
        if let Some(cause) = outcome.cause.as_ref().filter(|cause| !ordinary(cause)) {
            span.set_status(SpanStatus::error(cause.to_string()));
        }
        span.end_with_timestamp(self.clock.at(whole.end));
    }

    fn hint(&self, during: Range<Instant>, session: &Context) {
        let mut span = self.start("kvferry.hint", SpanKind::Internal, during.start, session);
        self.mark(&mut span, "hint.submitted", during.start, []);
        self.mark(&mut span, "hint.used", during.end, []);
        span.end_with_timestamp(self.clock.at(during.end));
    }

    fn peer(
        &self,
        outcome: &Outcome,
        trace_record: &TraceRecord,
        peer: usize,
        (parent, phase): (&Context, &Range<Instant>),
    ) {
        let (sent, counterpart) = (&outcome.transmissions[peer], &trace_record.counterparts[peer]);
        let start = phase.start + sent.delay;
        let mut span = self.start("kvferry.peer", SpanKind::Internal, start, parent);
        let mut known = outcome.role == Role::Source;
        for (at, event) in &trace_record.events {
            match *event {
                Event::WriteFinished { peer: own } if own == peer => {
                    self.mark(&mut span, "write.finished", *at, []);
                }
                Event::WriteDoneReceived { peer: own, blocks, last } if own == peer => {
                    let said =
                        [count("kvferry.blocks", blocks), KeyValue::new("kvferry.last", last)];
                    self.mark(&mut span, "write_done.received", *at, said);
                    known = true;
                }
                _ => {}
            }
        }
        let [incarnation, counter] = counterpart.session;
        span.set_attributes([
            KeyValue::new("kvferry.session", format!("{incarnation:016x}:{counter}")),
            KeyValue::new("kvferry.peer.engine", format!("{:016x}", counterpart.incarnation)),
            count("kvferry.peer.rank", sent.peer_rank),
            KeyValue::new("kvferry.lane", sent.lane.to_string()),
        ]);
        // A target that never heard from this source does not know what it wrote.
        if known || sent.bytes > 0 {
            span.set_attributes([
                count("kvferry.blocks", sent.blocks),
                count("kvferry.bytes", sent.bytes),
            ]);
        }
        if self.level >= TraceLevel::Medium {
            span.set_attributes([
                KeyValue::new("network.peer.address", sent.peer.ip().to_string()),
                count("network.peer.port", sent.peer.port()),
                KeyValue::new("kvferry.transport", sent.transport.to_string()),
                KeyValue::new("kvferry.route", sent.route.clone()),
            ]);
        }
        let end = if sent.duration.is_zero() { phase.end } else { start + sent.duration };
        span.end_with_timestamp(self.clock.at(end));
    }

    fn builder(&self, name: &'static str, kind: SpanKind, at: Instant) -> SpanBuilder {
        SpanBuilder::from_name(name).with_kind(kind).with_start_time(self.clock.at(at))
    }

    fn start(
        &self,
        name: &'static str,
        kind: SpanKind,
        at: Instant,
        parent: &Context,
    ) -> BoxedSpan {
        self.tracer.build_with_context(self.builder(name, kind, at), parent)
    }

    fn mark(
        &self,
        span: &mut BoxedSpan,
        name: &'static str,
        at: Instant,
        with: impl IntoIterator<Item = KeyValue>,
    ) {
        span.add_event_with_timestamp(name, self.clock.at(at), with.into_iter().collect());
    }
}

pub(super) fn count(name: &'static str, value: impl Into<u64>) -> KeyValue {
    KeyValue::new(name, Value::I64(value.into().try_into().unwrap_or(i64::MAX)))
}

fn children_of(span: &BoxedSpan) -> Context {
    under(Some(span.span_context().clone()))
}

/// The hash lets a reader see that an id has been cut or changed on its way.
fn identify(request_id: &str) -> [KeyValue; 2] {
    let hash = format!("{:.16x}", Sha256::digest(request_id));
    [
        KeyValue::new("kvferry.request.id", request_id.to_owned()),
        KeyValue::new("kvferry.request.hash", hash),
    ]
}

fn explain(cause: &Cause) -> [KeyValue; 2] {
    [
        KeyValue::new("kvferry.cause", cause.name()),
        KeyValue::new("kvferry.cause.detail", cause.to_string()),
    ]
}

fn amounts(outcome: &Outcome, trace_record: &TraceRecord) -> Vec<KeyValue> {
    let status = KeyValue::new("kvferry.status", outcome.status.to_string());
    let peers = outcome.transmissions.len();
    let mut amounts =
        vec![status, count("kvferry.bytes", outcome.bytes), count("kvferry.peers", peers as u64)];
    // An offer that nobody claimed was never told how many blocks were wanted.
    if outcome.role != Role::Source || !outcome.transmissions.is_empty() {
        amounts.push(count("kvferry.blocks.requested", outcome.requested_blocks));
        amounts.push(count("kvferry.blocks", outcome.committed_blocks));
    }
    if let Some(store) = outcome.store() {
        amounts.push(count("kvferry.store.misses", store.misses));
        amounts.push(count("kvferry.bytes.local", trace_record.local_bytes));
    }
    if matches!(outcome.role, Role::Target | Role::Fetch) {
        // A count of zero is reported only if every source sent its final count.
        let last =
            |(_, event): &&(_, Event)| matches!(event, Event::WriteDoneReceived { last: true, .. });
        let known =
            outcome.discarded_bytes > 0 || trace_record.events.iter().filter(last).count() == peers;
        amounts.extend(known.then(|| count("kvferry.bytes.discarded", outcome.discarded_bytes)));
        amounts.push(count("kvferry.tokens.usable", outcome.usable_tokens));
    }
    amounts
}

fn tier_amounts(tier: Tier, used: &TierStats) -> [KeyValue; 11] {
    [
        KeyValue::new("kvferry.tier", tier.to_string()),
        count("kvferry.hits", used.hits),
        count("kvferry.evictions", used.evictions),
        count("kvferry.lost", used.lost),
        count("kvferry.occupancy", used.blocks),
        count("kvferry.read.blocks", used.read.blocks),
        count("kvferry.read.bytes", used.read.bytes),
        count("kvferry.read.time_ns", used.read.time.as_nanos() as u64),
        count("kvferry.written.blocks", used.written.blocks),
        count("kvferry.written.bytes", used.written.bytes),
        count("kvferry.written.time_ns", used.written.time.as_nanos() as u64),
    ]
}
