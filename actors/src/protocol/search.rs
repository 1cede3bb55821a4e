//! Chooses, among the groups that a directory has named, the one to ask next.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::limits;

/// A group that is said to hold a prefix of a request's keys.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Candidate {
    /// Its ranks, as a hint names them.
    pub sources: Arc<[SocketAddr]>,
    /// The engines that said so. Any other at those addresses is not asked.
    pub incarnations: Vec<u64>,
    /// The length of the prefix.
    pub keys: u32,
    /// Whether it has the checkpoint at the last of all the keys.
    pub has_state: bool,
}

/// The candidates that have not been asked, with the best one last.
#[derive(Debug, Default)]
pub(crate) struct Candidates {
    untried: Vec<Candidate>,
    wants_state: bool,
    tried: usize,
}

impl Candidates {
    /// Equal candidates are asked in the order of `found`. `own` is this engine's incarnation.
    pub(crate) fn new(mut found: Vec<Candidate>, wants_state: bool, own: u64) -> Self {
        found.retain(|it| it.keys > 0 && !it.incarnations.contains(&own));
        found.reverse();
        found.sort_by_key(|it| (it.keys, wants_state && it.has_state));
        Self { untried: found, wants_state, tried: 0 }
    }

    /// The best one that can add to the `received` keys, of which there are `keys` in all.
    pub(crate) fn next(&mut self, received: u32, keys: u32) -> Option<Candidate> {
        let best = self.untried.pop().filter(|_| self.tried < limits::HOLDERS_TRIED)?;
        self.tried += 1;
        let adds_state = self.wants_state && best.has_state && received == keys;
        (best.keys > received || adds_state).then_some(best)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(found: &[(u32, bool)], wants_state: bool, received: u32) -> Vec<u64> {
        let found = (0..).zip(found).map(|(name, &(keys, has_state))| Candidate {
            sources: Arc::default(),
            incarnations: vec![name],
            keys,
            has_state,
        });
        let mut candidates = Candidates::new(found.collect(), wants_state, 0);
        std::iter::from_fn(|| candidates.next(received, 8)).map(|it| it.incarnations[0]).collect()
    }

    #[test]
    fn the_longest_goes_first_and_none_is_asked_in_vain() {
        let found = [(8, true), (3, false), (8, false), (8, true), (0, false), (5, false)];
        assert_eq!(order(&found, false, 0), [2, 3, 5, 1]);
        assert_eq!(order(&found, true, 0), [3, 2, 5, 1]);
        assert_eq!(order(&found, false, 5), [2, 3]);
        assert_eq!(order(&found, true, 8), [3]);
        assert_eq!(order(&[(8, false); 9], false, 0).len(), limits::HOLDERS_TRIED);
    }
}
