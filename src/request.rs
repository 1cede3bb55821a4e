//! A request's id and options.

use std::sync::Arc;
use std::time::Duration;

use kvferry_actors::engine::RequestOptions;

/// The id by which an offer and a delivery find each other, with options. A string converts to one.
///
/// An id is only a label, of up to 1,024 bytes. It may be reused: keys decide what is sent, and
/// nothing from an earlier attempt can touch a later one.
#[derive(Debug, Clone)]
#[must_use]
pub struct Request(RequestOptions, Option<Arc<str>>);

impl Request {
    /// A request with the engine's default timeout and priority 0.
    pub fn new(id: impl Into<String>) -> Self {
        Self(RequestOptions { request_id: id.into(), ..RequestOptions::default() }, None)
    }

    /// How long this end may take, from the call that submits it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(RequestOptions { timeout: Some(timeout), ..self.0 }, self.1)
    }

    /// A source sends higher priorities first, and equal ones mostly in order of deadline. The
    /// priorities of the offer and the delivery add up.
    pub fn priority(self, priority: i8) -> Self {
        Self(RequestOptions { priority, ..self.0 }, self.1)
    }

    /// Asks the hinted sources for what they hold now, in their stores or through their pin
    /// providers, instead of waiting for an offer. An offer that is already there still serves it.
    pub fn stored(self) -> Self {
        Self(RequestOptions { stored: true, ..self.0 }, self.1)
    }

    /// Makes a delivery, and its sources' sessions, a part of the caller's trace. Give every target
    /// rank the same W3C `traceparent`. One that is not valid is ignored, as the standard says.
    pub fn traceparent(self, header: &str) -> Self {
        Self(
            RequestOptions { trace: crate::telemetry::parse_traceparent(header), ..self.0 },
            self.1,
        )
    }

    /// The W3C `tracestate` that goes with the [`traceparent`](Self::traceparent), for the spans of
    /// both ends. One that is not valid is ignored, and its members past 512 bytes are left out.
    pub fn tracestate(self, header: &str) -> Self {
        Self(self.0, crate::telemetry::parse_tracestate(header))
    }

    pub(crate) fn into_options(self) -> RequestOptions {
        let Self(mut options, state) = self;
        if let Some(trace) = &mut options.trace {
            trace.state = state;
        }
        options
    }
}

impl From<&str> for Request {
    fn from(id: &str) -> Self {
        Self::new(id)
    }
}

impl From<&String> for Request {
    fn from(id: &String) -> Self {
        Self::new(id)
    }
}

impl From<String> for Request {
    fn from(id: String) -> Self {
        Self::new(id)
    }
}
