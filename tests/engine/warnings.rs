//! Collects the warnings that a rank logs.

use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static SAID: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Is called with each warning, its fields joined by spaces, before that is kept.
struct Warnings<F>(F);

/// Call it once, in a rank's process.
pub(crate) fn collect() {
    collect_with(|_| {});
}

pub(crate) fn collect_with(hook: impl Fn(&str) + Send + Sync + 'static) {
    tracing::subscriber::set_global_default(Warnings(hook)).unwrap();
}

/// The warnings so far that hold `words`.
pub(crate) fn containing(words: &str) -> Vec<String> {
    SAID.lock().unwrap().iter().filter(|said| said.contains(words)).cloned().collect()
}

impl<F: Fn(&str) + 'static> Subscriber for Warnings<F> {
    fn enabled(&self, event: &Metadata<'_>) -> bool {
        *event.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut said = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| said += &format!("{value:?} "));
        self.0(&said);
        SAID.lock().unwrap().push(said);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
