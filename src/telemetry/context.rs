//! W3C trace context, and a root span for callers that have no tracer of their own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use kvferry_actors::trace::TraceContext;
use opentelemetry::Context;
use opentelemetry::global::BoxedSpan;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId};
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

pub(super) fn to_wire(span: &SpanContext) -> Option<TraceContext> {
    let (trace_id, span_id) = (span.trace_id().to_bytes(), span.span_id().to_bytes());
    span.is_valid().then_some(TraceContext { trace_id, span_id, sampled: span.is_sampled() })
}

pub(super) fn from_wire(context: TraceContext, remote: bool) -> SpanContext {
    let (trace, span) =
        (TraceId::from_bytes(context.trace_id), SpanId::from_bytes(context.span_id));
    let flags = TraceFlags::default().with_sampled(context.sampled);
    SpanContext::new(trace, span, flags, remote, Default::default())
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
        let expected =
            |sampled| Some(TraceContext { trace_id: [0xAB; 16], span_id: [0xCD; 8], sampled });
        assert_eq!(parse_traceparent(&header("01")), expected(true));
        assert_eq!(parse_traceparent(&header("00")), expected(false));
        for bad in ["", "nonsense", &header("01").replace("ab", "00"), &header("é")] {
            assert_eq!(parse_traceparent(bad), None, "{bad}");
        }
    }
}
