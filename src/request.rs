//! A request's id and options.

use std::time::Duration;

use kvferry_actors::engine::RequestOptions;

/// The id by which an offer and a delivery find each other, with options. A string converts to one.
///
/// An id is only a label, of up to 1,024 bytes. It may be reused: keys decide what is sent, and
/// nothing from an earlier attempt can touch a later one.
#[derive(Debug, Clone)]
#[must_use]
pub struct Request(pub(crate) RequestOptions);

impl Request {
    /// A request with the engine's default timeout and priority 0.
    pub fn new(id: impl Into<String>) -> Self {
        Self(RequestOptions { request_id: id.into(), ..RequestOptions::default() })
    }

    /// How long this end may take, from the call that submits it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(RequestOptions { timeout: Some(timeout), ..self.0 })
    }

    /// A source sends higher priorities first, and equal ones mostly in order of deadline. The
    /// priorities of the offer and the delivery add up.
    pub fn priority(self, priority: i8) -> Self {
        Self(RequestOptions { priority, ..self.0 })
    }

    /// Asks the hinted sources for what they hold now, in their stores or through their pin
    /// providers, instead of waiting for an offer. An offer that is already there still serves it.
    pub fn stored(self) -> Self {
        Self(RequestOptions { stored: true, ..self.0 })
    }

    /// Makes a delivery, and its sources' sessions, a part of the caller's trace. Give every target
    /// rank the same W3C `traceparent`. One that is not valid is ignored, as the standard says.
    pub fn traceparent(self, header: &str) -> Self {
        Self(RequestOptions { trace: crate::telemetry::parse_traceparent(header), ..self.0 })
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
