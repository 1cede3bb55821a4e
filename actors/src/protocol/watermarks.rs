//! How far each layer of a share has come. Both ends keep this, and must agree (S1).

use std::ops::Range;

use super::by_layer::ByLayer;
use crate::formatter::Slice;

#[derive(Debug, Clone)]
pub(crate) struct Watermarks {
    first_layer: u32,
    /// Blocks done, by layer.
    blocks: ByLayer,
    requested: u32,
    state: bool,
}

impl Watermarks {
    pub(crate) fn new(layers: &Range<u32>, requested: u32) -> Self {
        Self {
            first_layer: layers.start,
            blocks: ByLayer::same(layers.len(), 0),
            requested,
            state: false,
        }
    }

    /// Blocks that are done in every layer.
    pub(crate) fn completed(&self) -> u32 {
        self.blocks.min()
    }

    pub(crate) fn has_state(&self) -> bool {
        self.state
    }

    /// Whether `slice` lies inside the request and starts exactly where its layers stand.
    pub(crate) fn admits(&self, slice: &Slice) -> bool {
        let Slice::Paged { layers, blocks } = slice else { return !self.state };
        let indices = self.indices(layers).filter(|indices| indices.end <= self.blocks.len());
        let marks = indices.map(|indices| self.blocks.iter().take(indices.end).skip(indices.start));
        let inside = !layers.is_empty() && !blocks.is_empty() && blocks.end <= self.requested;
        inside && marks.is_some_and(|mut marks| marks.all(|mark| mark == blocks.start))
    }

    pub(crate) fn record(&mut self, slice: &Slice) {
        match slice {
            Slice::Paged { layers, blocks } => {
                self.indices(layers).into_iter().for_each(|it| self.blocks.fill(it, blocks.end));
            }
            Slice::State => self.state = true,
        }
    }

    /// The next slice of at most `most` blocks and layers, given how many are `ready` in each layer. The
    /// layers furthest behind go first, since they hold back the prefix.
    pub(crate) fn next_slice(&self, ready: &ByLayer, most: [u32; 2]) -> Option<Slice> {
        let layers = (self.first_layer..).zip(self.blocks.iter().zip(ready.iter()));
        let behind = layers.clone().filter(|(_, (done, ready))| done < ready);
        let (first, (start, _)) = behind.min_by_key(|&(_, (done, _))| done)?;
        let alike = (layers.skip_while(|&(layer, _)| layer < first))
            .map_while(|(_, (done, ready))| (done == start && ready > start).then_some(ready))
            .take(most[1] as usize);
        let end = alike.clone().fold(start.saturating_add(most[0]), u32::min);
        Some(Slice::Paged { layers: first..first + alike.count() as u32, blocks: start..end })
    }

    fn indices(&self, layers: &Range<u32>) -> Option<Range<usize>> {
        let index = |layer: u32| Some(layer.checked_sub(self.first_layer)? as usize);
        Some(index(layers.start)?..index(layers.end)?)
    }
}
