//! What one hash id of a trace stands for.

use super::line::Key;
use crate::cache;

/// The tokens that one hash id stands for.
pub(super) const BLOCK_TOKENS: u32 = 512;

pub(super) fn contents(key: &Key) -> impl Fn(u32) -> Option<u64> + use<> {
    let of_key = cache::hash(key.map(u64::from));
    move |row| Some(cache::hash([of_key, row.into()]))
}
