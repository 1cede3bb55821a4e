//! A count of blocks for each layer, which takes no memory while all of them are equal.

use std::ops::Range;

#[derive(Debug, Clone, Default)]
pub(crate) struct ByLayer {
    layers: usize,
    /// The count of every layer, unless `each` has them.
    same: u32,
    each: Vec<u32>,
}

impl ByLayer {
    pub(crate) fn same(layers: usize, count: u32) -> Self {
        Self { layers, same: count, each: Vec::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.layers
    }

    pub(super) fn min(&self) -> u32 {
        let same = if self.layers == 0 { 0 } else { self.same };
        self.each.iter().copied().min().unwrap_or(same)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = u32> + Clone {
        (0..self.layers).map(|layer| self.each.get(layer).copied().unwrap_or(self.same))
    }

    /// Does nothing unless `layers` are among ours.
    pub(super) fn fill(&mut self, layers: Range<usize>, count: u32) {
        if layers == (0..self.layers) {
            self.same = count;
            return self.each.clear();
        }
        self.each.resize(self.layers, self.same);
        self.each.get_mut(layers).unwrap_or_default().fill(count);
    }
}

impl FromIterator<u32> for ByLayer {
    fn from_iter<I: IntoIterator<Item = u32>>(counts: I) -> Self {
        let each: Vec<_> = counts.into_iter().collect();
        Self { layers: each.len(), same: 0, each }
    }
}
