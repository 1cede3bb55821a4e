//! A request's keys, laid end to end.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use foldhash::{HashSet, HashSetExt};
use smallvec::{SmallVec, smallvec};

use crate::errors::check_limit;
use crate::{Error, limits};

/// The keys of a small request fit in these without an allocation.
pub(crate) type KeyBytes = SmallVec<[u8; 128]>;
pub(crate) type KeyLengths = SmallVec<[u16; 16]>;

/// An ordered list of opaque keys.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Keys {
    pub(crate) bytes: KeyBytes,
    pub(crate) lengths: KeyLengths,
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

    pub(crate) fn footprint(&self) -> usize {
        self.bytes.len() + size_of_val(&self.lengths[..])
    }

    pub(crate) fn starts_with(&self, earlier: &Self) -> bool {
        self.lengths.starts_with(&earlier.lengths) && self.bytes.starts_with(&earlier.bytes)
    }

    /// Where `stretch` starts, if its keys all follow one another here.
    pub(crate) fn position_of(&self, stretch: &Self) -> Option<usize> {
        let first = stretch.iter().next()?;
        let index = self.iter().position(|key| key == first)?;
        let (before, lengths) = self.lengths.split_at(index);
        let bytes = self.bytes.get(before.iter().map(|&len| usize::from(len)).sum()..)?;
        (lengths.starts_with(&stretch.lengths) && bytes.starts_with(&stretch.bytes))
            .then_some(index)
    }

    pub(crate) fn check_bounds(&self) -> Result<(), Error> {
        check_limit("keys a request", self.len(), limits::BLOCKS)?;
        check_limit("bytes of keys a request", self.bytes.len(), limits::ALL_KEY_BYTES)?;
        // No early exit, so that the usual case runs on vector instructions.
        let lengths = || self.lengths.iter().copied();
        let (shortest, longest) = (lengths().fold(1, u16::min), lengths().fold(0, u16::max));
        let total = lengths().map(u32::from).fold(0, u32::wrapping_add);
        let (bad, problem) = match (shortest, usize::from(longest)) {
            (0, _) => (shortest, "empty"),
            (_, len) if len > limits::KEY_BYTES => (longest, "too long"),
            _ if total as usize == self.bytes.len() => return Ok(()),
            _ => return Err(Error::Blocks("the keys' lengths do not add up".into())),
        };
        Err(Error::Key {
            index: self.lengths.iter().take_while(|&&len| len != bad).count(),
            problem,
        })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.check_bounds()?;
        if self.len() < 2 || self.plainly_distinct() {
            return Ok(());
        }
        let mut seen = HashSet::with_capacity(self.len());
        let repeat = self.iter().position(|key| !seen.insert(key));
        repeat.map_or(Ok(()), |index| {
            Err(Error::Key { index, problem: "the same as an earlier one" })
        })
    }

    /// A table of fingerprints is several times faster than a set of keys.
    /// It never accepts a list with a repeat, and rarely rejects one without.
    fn plainly_distinct(&self) -> bool {
        let mut table: SmallVec<[u32; 64]> = smallvec![0; (4 * self.len()).next_power_of_two()];
        let (state, mask, table) = (RandomState::default(), table.len() - 1, &mut table[..]);
        self.iter().all(|key| {
            let mut hasher = state.build_hasher();
            hasher.write(key);
            let hash = hasher.finish();
            let (mut at, print) = (hash as usize & mask, (hash >> 32) as u32 | 1);
            while table[at] != 0 && table[at] != print {
                at = (at + 1) & mask;
            }
            std::mem::replace(&mut table[at], print) == 0
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_key_is_found_among_many() {
        let with = |last: &[u8]| {
            let good = (0..5000).map(|n: u32| n.to_string().into_bytes());
            Keys::from_iter(good.chain([last.to_vec()])).check()
        };
        assert!(with(&[7; 256]).is_ok());
        for bad in [&b"0"[..], b"2500", b"4999", b"", &[7; 257]] {
            assert!(matches!(with(bad), Err(Error::Key { index: 5000, .. })), "{bad:?}");
        }
    }

    #[test]
    fn a_stretch_must_have_the_same_boundaries() {
        let held = Keys::from_iter(["a", "bb", "cd", "e"]);
        let position = |keys: &[&str]| held.position_of(&keys.iter().collect());
        assert_eq!(position(&["bb", "cd"]), Some(1));
        assert_eq!(position(&["bb", "c", "de"]), None);
        assert_eq!(position(&["bb", "dc"]), None);
        assert_eq!(position(&["e", "f"]), None);
    }
}
