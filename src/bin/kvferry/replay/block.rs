//! What one hash id of a trace stands for: a key that names its whole prefix, and that key's bytes.

use std::collections::HashMap;

use sha2::{Digest, Sha256};

use crate::cache;

/// It depends on nothing outside the prompt, so a disk tier serves any later replay.
pub(super) type Key = [u8; 16];

/// Turns the digests of a prompt's ids into keys. Some traces hash each block by its own tokens alone,
/// so one id may follow different prefixes.
pub(super) enum Naming {
    Chained,
    /// The first release kept each block under its id's digest. In its folders, that stays the key
    /// after the first prefix that the id follows, which this remembers.
    Unchained(HashMap<Key, Key>),
}

impl Naming {
    pub(super) fn name(&mut self, ids: &mut [Key]) {
        let mut parent = Key::default();
        for id in ids {
            let keeps_id = match self {
                Self::Chained => false,
                Self::Unchained(parents) => *parents.entry(*id).or_insert(parent) == parent,
            };
            if !keeps_id {
                *id = digest([parent, *id].as_flattened());
            }
            parent = *id;
        }
    }
}

pub(super) fn digest(bytes: &[u8]) -> Key {
    let digest = Sha256::digest(bytes);
    std::array::from_fn(|at| digest[at])
}

pub(super) fn contents(key: &Key) -> impl Fn(u32) -> Option<u64> + use<> {
    let of_key = cache::hash(key.map(u64::from));
    move |row| Some(cache::hash([of_key, row.into()]))
}
