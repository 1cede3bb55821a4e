//! A request's keys, in one allocation.

use foldhash::{HashSet, HashSetExt};
use serde::{Deserialize, Serialize};

use crate::errors::check_limit;
use crate::{Error, limits};

/// An ordered list of opaque keys.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    lengths: Vec<u16>,
}

impl<K: AsRef<[u8]>> FromIterator<K> for Keys {
    /// Stops a little past the limits, which the engine then reports.
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> Self {
        let mut list = Self::default();
        for key in keys.into_iter().take(limits::BLOCKS + 1) {
            let key = key.as_ref();
            let kept = &key[..key.len().min(limits::KEY_BYTES + 1)];
            list.bytes.extend_from_slice(kept);
            list.lengths.push(kept.len() as u16);
        }
        list
    }
}

impl Keys {
    /// How many keys there are.
    pub fn len(&self) -> usize {
        self.lengths.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    /// The keys, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        let mut rest = &self.bytes[..];
        self.lengths.iter().map(move |&len| rest.split_off(..usize::from(len)).unwrap_or_default())
    }

    pub(crate) fn starts_with(&self, earlier: &Self) -> bool {
        self.lengths.starts_with(&earlier.lengths) && self.bytes.starts_with(&earlier.bytes)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_limit("keys a request", self.len(), limits::BLOCKS)?;
        check_limit("bytes of keys a request", self.bytes.len(), limits::ALL_KEY_BYTES)?;
        let mut seen = HashSet::with_capacity(self.len());
        for (index, key) in self.iter().enumerate() {
            let problem = match key.len() {
                0 => "empty",
                len if len > limits::KEY_BYTES => "too long",
                _ if !seen.insert(key) => "the same as an earlier one",
                _ => continue,
            };
            return Err(Error::Key { index, problem });
        }
        Ok(())
    }
}
