//! Shows the library's warnings as notes on stderr, each once for a whole group of ranks.

use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard, PoisonError};

use kvferry::Group;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::Failure;
use crate::failure::say;

/// Notes are limited, since anyone who can reach a port can cause warnings, and many would hide the
/// first.
const MAX_NOTES: usize = 20;

static NOTES: Mutex<Notes> = Mutex::new(Notes { is_reporter: true, all: Vec::new() });

struct Notes {
    /// Whether this rank prints its notes. If not, they are kept until the reporting rank gathers
    /// them.
    is_reporter: bool,
    all: Vec<String>,
}

pub(crate) fn listen() {
    // Only a second subscriber is refused.
    let _ = tracing::subscriber::set_global_default(Warnings);
}

pub(crate) fn set_reporter(is_reporter: bool) {
    notes().is_reporter = is_reporter;
}

pub(crate) fn add(note: String) {
    let mut notes = notes();
    if notes.all.len() < MAX_NOTES && !notes.all.contains(&note) {
        if notes.is_reporter {
            say(format_args!("note: {note}"));
        }
        notes.all.push(note);
    }
}

/// Sends every rank's notes to the reporting rank, which prints them.
pub(crate) fn gather(group: &mut Group) -> Result<(), Failure> {
    let own = notes().all.clone();
    group.all_gather(&own)?.into_iter().flatten().for_each(add);
    Ok(())
}

/// Prints the last notes, once every engine has shut down.
pub(crate) fn finish(group: &mut Group, dropped_telemetry: u64) -> Result<(), Failure> {
    gather(group)?;
    add_dropped(dropped_telemetry);
    Ok(())
}

pub(crate) fn add_dropped(telemetry: u64) {
    let is_said = notes().all.iter().any(|note| note.starts_with("telemetry is being dropped"));
    if telemetry > 0 && !is_said {
        add(format!("a collector or a disk did not take {telemetry} items of telemetry"));
    }
}

fn notes() -> MutexGuard<'static, Notes> {
    NOTES.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Warnings;

impl Subscriber for Warnings {
    /// UCX's own log messages are left out: those that matter are part of an error.
    fn enabled(&self, event: &Metadata<'_>) -> bool {
        let is_ours = event.target().starts_with("kvferry") && event.target() != "kvferry::ucx";
        is_ours && event.is_event() && *event.level() <= Level::WARN
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    /// Leaves out fields such as a peer's port, which would make each repeated warning look new.
    fn event(&self, event: &Event<'_>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => parts.insert(0, format!("{value:?}")),
            "reason" | "cause" | "error" => parts.push(format!("{value:?}")),
            _ => {}
        });
        add(parts.join(": "));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
