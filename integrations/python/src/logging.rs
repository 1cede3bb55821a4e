//! Passes the library's warnings to Python's logger `kvferry`.

use std::fmt::{Debug, Write};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::process::attach_unless_exiting;

struct PythonLogger;

/// This module has its own copy of `tracing`, so no other subscriber is displaced.
pub(crate) fn install() {
    let _ = tracing::subscriber::set_global_default(PythonLogger);
}

impl Subscriber for PythonLogger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?} "),
                name => write!(text, "{name}={value:?} "),
            };
        });
        let method = if *event.metadata().level() == Level::ERROR { "error" } else { "warning" };
        attach_unless_exiting(|py| {
            let logger =
                py.import("logging").and_then(|it| it.call_method1("getLogger", ("kvferry",)));
            if let Err(error) = logger.and_then(|it| it.call_method1(method, (text.trim_end(),))) {
                error.write_unraisable(py, None);
            }
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
