//! How far each layer of a share has come. Both ends keep this, and must agree (S1).

use std::ops::Range;

use crate::formatter::Slice;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Watermarks {
    first_layer: u32,
    /// Blocks done, by layer.
    blocks: Vec<u32>,
    requested: u32,
    state: bool,
}

impl Watermarks {
    pub(crate) fn new(layers: &Range<u32>, requested: u32) -> Self {
        Self { first_layer: layers.start, blocks: vec![0; layers.len()], requested, state: false }
    }

    /// Blocks that are done in every layer.
    pub(crate) fn completed(&self) -> u32 {
        self.blocks.iter().copied().min().unwrap_or(0)
    }

    pub(crate) fn has_state(&self) -> bool {
        self.state
    }

    /// Whether `slice` lies inside the request and starts exactly where its layers stand.
    pub(crate) fn admits(&self, slice: &Slice) -> bool {
        let Slice::Paged { layers, blocks } = slice else { return !self.state };
        let marks = self.indices(layers).and_then(|indices| self.blocks.get(indices));
        let inside = !layers.is_empty() && !blocks.is_empty() && blocks.end <= self.requested;
        inside && marks.is_some_and(|marks| marks.iter().all(|&mark| mark == blocks.start))
    }

    pub(crate) fn record(&mut self, slice: &Slice) {
        match slice {
            Slice::Paged { layers, blocks } => {
                let marks = self.indices(layers).and_then(|indices| self.blocks.get_mut(indices));
                marks.unwrap_or_default().fill(blocks.end);
            }
            Slice::State => self.state = true,
        }
    }

    /// The next slice of at most `most` blocks, given how many are `ready` in each layer. The
    /// layers furthest behind go first, since they hold back the prefix.
    pub(crate) fn next_slice(&self, ready: &[u32], most: u32) -> Option<Slice> {
        let layers = (self.first_layer..).zip(self.blocks.iter().zip(ready));
        let behind = layers.clone().filter(|(_, (done, ready))| done < ready);
        let (first, (&start, _)) = behind.min_by_key(|&(_, (done, _))| done)?;
        let alike = (layers.skip_while(|&(layer, _)| layer < first))
            .map_while(|(_, (&done, &ready))| (done == start && ready > start).then_some(ready));
        let end = alike.clone().fold(start.saturating_add(most), u32::min);
        Some(Slice::Paged { layers: first..first + alike.count() as u32, blocks: start..end })
    }

    fn indices(&self, layers: &Range<u32>) -> Option<Range<usize>> {
        let index = |layer: u32| Some(layer.checked_sub(self.first_layer)? as usize);
        Some(index(layers.start)?..index(layers.end)?)
    }
}
