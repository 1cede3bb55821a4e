//! Whether an engine is alive, and whether it takes new work.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// What an orchestrator's probes ask of an engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineHealth {
    /// False if only a restart may help: the engine's loop has stalled for a second, or has failed.
    pub live: bool,
    /// Whether it is live and takes new work.
    pub ready: bool,
    /// `running`, `stalled`, `draining`, `drained` or `failed`.
    pub state: &'static str,
}

/// Reading it takes no lock, since a stalled loop may hold any.
#[derive(Debug, Default)]
pub(super) struct Condition {
    pub(super) is_stalled: AtomicBool,
    pub(super) is_asked_to_stop: AtomicBool,
    pub(super) is_drained: AtomicBool,
    pub(super) has_failed: AtomicBool,
}

impl Condition {
    pub(super) fn health(&self) -> EngineHealth {
        let flags = [&self.has_failed, &self.is_drained, &self.is_stalled, &self.is_asked_to_stop];
        let (live, state) = match flags.map(|flag| flag.load(Relaxed)) {
            [true, ..] => (false, "failed"),
            [_, true, ..] => (true, "drained"),
            [.., true, _] => (false, "stalled"),
            [.., true] => (true, "draining"),
            _ => (true, "running"),
        };
        EngineHealth { live, ready: state == "running", state }
    }
}
