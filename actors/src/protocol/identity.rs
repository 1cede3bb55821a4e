//! Which attempt, and which run of an engine, a message speaks for (S5).

/// Whether the engine that now answers at a lost source's address may say that the source has
/// stopped writing. Another incarnation may not: the old one could merely be stalled.
pub(crate) fn can_vouch(lost: u64, answering: u64) -> bool {
    lost == answering
}
