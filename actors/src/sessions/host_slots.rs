//! Names blocks that lie in the store's host memory as a session names those of any pool.

use crate::formatter::BlockTable;
use crate::pool::PoolCore;

/// The first keys of `table`, one for each of these slots of the store's pool.
pub(crate) fn in_host_slots(table: &BlockTable, host: &PoolCore, slots: &[u32]) -> BlockTable {
    let start = table.tokens.start - table.tokens.start % table.key_tokens;
    let paged = host.model.components().iter().map(|it| it.retention().is_paged());
    BlockTable {
        windows_from: 0,
        keys: table.keys.iter().take(slots.len()).collect(),
        key_tokens: table.key_tokens,
        tokens: start..table.tokens.end.min(start + slots.len() as u32 * table.key_tokens),
        slots: paged.map(|paged| paged.then(|| slots.into())).collect(),
    }
}
