//! W3C trace context, and a root span for callers that have no tracer of their own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use kvferry_actors::limits::TRACE_STATE_BYTES;
use kvferry_actors::trace::TraceContext;
use opentelemetry::Context;
use opentelemetry::global::BoxedSpan;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span, SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState,
};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use super::backlog::{Backlog, Entry};
use crate::Clock;

/// The root of one request's trace, from [`Engine::trace_request`](crate::Engine::trace_request).
/// It ends when it is dropped.
#[must_use = "the span ends when this is dropped"]
pub struct RequestSpan {
    pub(super) span: Option<BoxedSpan>,
    pub(super) backlog: Arc<Backlog>,
    pub(super) clock: Clock,
}

impl RequestSpan {
    /// What every target rank should give to [`Request::traceparent`](crate::Request::traceparent).
    pub fn traceparent(&self) -> String {
        let span = self.span.as_ref().map_or(&SpanContext::NONE, Span::span_context).clone();
        format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), u8::from(span.is_sampled()))
    }

    /// What they should give to [`Request::tracestate`](crate::Request::tracestate). It may be empty.
    pub fn tracestate(&self) -> String {
        self.span
            .as_ref()
            .map(|span| span.span_context().trace_state().header())
            .unwrap_or_default()
    }
}

impl std::fmt::Debug for RequestSpan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RequestSpan").field(&self.traceparent()).finish()
    }
}

impl Drop for RequestSpan {
    fn drop(&mut self) {
        let ended = self.clock.at(Instant::now());
        if let Some(span) = self.span.take() {
            self.backlog.push(Entry::Request(span, ended));
        }
    }
}

pub(crate) fn parse_traceparent(header: &str) -> Option<TraceContext> {
    let headers = HashMap::from([("traceparent".to_owned(), header.to_owned())]);
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
    to_wire(context.span().span_context())
}

pub(crate) fn parse_tracestate(header: &str) -> Option<Arc<str>> {
    let (members, mut len) = (header.split(',').map(str::trim).filter(|it| !it.is_empty()), 0);
    let kept = members.take_while(|member| {
        len += member.len() + 1;
        len <= TRACE_STATE_BYTES + 1
    });
    let state: TraceState = Vec::from_iter(kept).join(",").parse().ok()?;
    Some(state.header()).filter(|it| !it.is_empty()).map(Into::into)
}

pub(super) fn to_wire(span: &SpanContext) -> Option<TraceContext> {
    let (trace_id, span_id) = (span.trace_id().to_bytes(), span.span_id().to_bytes());
    let state = parse_tracestate(&span.trace_state().header());
    span.is_valid().then_some(TraceContext { trace_id, span_id, sampled: span.is_sampled(), state })
}

pub(super) fn from_wire(context: &TraceContext, remote: bool) -> SpanContext {
    let (trace, span) =
        (TraceId::from_bytes(context.trace_id), SpanId::from_bytes(context.span_id));
    let flags = TraceFlags::default().with_sampled(context.sampled);
    let state = context.state.as_ref().and_then(|state| state.parse().ok());
    SpanContext::new(trace, span, flags, remote, state.unwrap_or_default())
}

/// A context for the children of `span`, or for a new trace.
pub(super) fn under(span: Option<SpanContext>) -> Context {
    span.map_or_else(Context::new, |span| Context::new().with_remote_span_context(span))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_traceparent_is_joined() {
        let header = |flags| format!("00-{}-{}-{flags}", "ab".repeat(16), "cd".repeat(8));
        let expected = |sampled| {
            Some(TraceContext { trace_id: [0xAB; 16], span_id: [0xCD; 8], sampled, state: None })
        };
        assert_eq!(parse_traceparent(&header("01")), expected(true));
        assert_eq!(parse_traceparent(&header("00")), expected(false));
        for bad in ["", "nonsense", &header("01").replace("ab", "00"), &header("é")] {
            assert_eq!(parse_traceparent(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_tracestate_keeps_the_whole_members_that_fit() {
        assert_eq!(parse_tracestate("a=1 , ,b=2").as_deref(), Some("a=1,b=2"));
        let long = format!("a={0},b={0},c=1", "x".repeat(253));
        assert_eq!(parse_tracestate(&long).as_deref(), long.strip_suffix(",c=1"));
        assert_eq!(["", "no member", "É=1"].map(parse_tracestate), [None, None, None]);
    }
}
