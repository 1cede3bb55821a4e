//! Many equal runs of bytes, described by strides.

use std::ops::Range;

use super::Region;
use crate::TransportError;

/// Axes of a [`Strided`]: heads, tokens, and two for a head that is split into groups.
pub const AXES: usize = 4;

/// Where the runs of a [`Strided`] lie in one region.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Place {
    /// Which of the region's spans.
    pub span: usize,
    /// The first run's offset in that span.
    pub offset: usize,
    /// Bytes between neighbours on each axis.
    pub strides: [usize; AXES],
}

/// A box of runs that lies in `N` regions: one to gather or scatter, two to copy.
///
/// Laid end to end, outermost axis first, the runs make the box's dense bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Strided<const N: usize> {
    /// Contiguous bytes in a run.
    pub run: usize,
    /// The length of each axis.
    pub counts: [usize; AXES],
    /// The box's position in each region.
    pub places: [Place; N],
    /// The dense bytes to move, so that a box can be cut anywhere.
    pub window: Range<usize>,
}

/// Cuts `boxes` into lists of `bytes` each, of which the last may have fewer.
pub(crate) fn split<const N: usize>(boxes: &[Strided<N>], bytes: usize) -> Vec<Vec<Strided<N>>> {
    let (mut parts, mut room): (Vec<Vec<_>>, _) = (Vec::new(), 0);
    for strided in boxes {
        let mut start = strided.window.start;
        while start < strided.window.end {
            if room == 0 {
                parts.push(Vec::new());
                room = bytes;
            }
            let len = room.min(strided.window.end - start);
            let window = start..start + len;
            parts
                .last_mut()
                .into_iter()
                .for_each(|part| part.push(Strided { window: window.clone(), ..*strided }));
            (start, room) = (window.end, room - len);
        }
    }
    parts
}

/// Runs along the innermost axis, or a part of one run.
pub(super) struct Row<const N: usize> {
    pub(super) offsets: [usize; N],
    pub(super) run: usize,
    pub(super) count: usize,
}

impl<const N: usize> Strided<N> {
    /// The whole of a box, with axes merged wherever they are contiguous in every place.
    pub fn new(run: usize, counts: [usize; AXES], places: [Place; N]) -> Self {
        let window = 0..run * counts.iter().product::<usize>();
        let bare = places.map(|place| Place { strides: [0; AXES], ..place });
        let mut merged = Self { run, counts: [1; AXES], places: bare, window };
        let mut inner = AXES;
        for axis in (0..AXES).rev().filter(|&axis| counts[axis] != 1) {
            let follows = |side: usize| {
                let extent = match merged.places[side].strides.get(inner) {
                    Some(stride) => stride * merged.counts[inner],
                    None => merged.run,
                };
                places[side].strides[axis] == extent
            };
            if (0..N).all(follows) {
                *merged.counts.get_mut(inner).unwrap_or(&mut merged.run) *= counts[axis];
            } else {
                inner -= 1;
                merged.counts[inner] = counts[axis];
                for (kept, given) in merged.places.iter_mut().zip(&places) {
                    kept.strides[inner] = given.strides[axis];
                }
            }
        }
        merged
    }

    /// Calls `visit` with the offset in each place, and the length, of every run in the window.
    pub fn for_each_run(&self, mut visit: impl FnMut([usize; N], usize)) {
        self.for_each_row(self.window.clone(), |row| {
            for index in 0..row.count {
                let offset = |side: usize| row.offsets[side] + index * self.row_stride(side);
                visit(std::array::from_fn(offset), row.run);
            }
        });
    }

    pub(super) fn row_stride(&self, side: usize) -> usize {
        self.places[side].strides[AXES - 1]
    }

    /// The start of the host span that holds this box on `side`, once the box is known to fit it (M2).
    pub(super) fn base(&self, side: usize, region: &Region) -> Result<*mut u8, TransportError> {
        if region.device().is_some() {
            return Err(TransportError::OutOfReach);
        }
        let span = region.spans().get(self.places[side].span).ok_or(TransportError::OutOfBounds)?;
        self.check(side, Some(span.len)).map(|()| span.start.as_ptr())
    }

    /// Whether the box fits, on `side`, a span of this length.
    pub(crate) fn check(&self, side: usize, span: Option<usize>) -> Result<(), TransportError> {
        let place = &self.places[side];
        let checked = || {
            let (mut end, mut dense) = (place.offset.checked_add(self.run)?, self.run);
            for (count, stride) in self.counts.into_iter().zip(place.strides) {
                end = end.checked_add(count.checked_sub(1)?.checked_mul(stride)?)?;
                dense = dense.checked_mul(count)?;
            }
            let window_fits = self.window.start <= self.window.end && self.window.end <= dense;
            (end <= span? && window_fits).then_some(())
        };
        checked().ok_or(TransportError::OutOfBounds)
    }

    /// Visits the dense range `bytes` in order.
    #[inline]
    pub(super) fn for_each_row(&self, bytes: Range<usize>, mut visit: impl FnMut(Row<N>)) {
        if bytes.is_empty() {
            return;
        }
        let (mut index, mut skip) = ([0; AXES], 0);
        if bytes.start > 0 {
            let mut runs = bytes.start / self.run;
            skip = bytes.start % self.run;
            for axis in (0..AXES).rev() {
                (index[axis], runs) = (runs % self.counts[axis], runs / self.counts[axis]);
            }
        }
        let mut left = bytes.len();
        while left > 0 {
            let offsets = self.places.map(|place| {
                let along = index.iter().zip(place.strides).map(|(index, stride)| index * stride);
                place.offset + skip + along.sum::<usize>()
            });
            let row_left = self.counts[AXES - 1] - index[AXES - 1];
            let (run, count) = if skip > 0 || left < self.run {
                ((self.run - skip).min(left), 1)
            } else if row_left * self.run <= left {
                (self.run, row_left)
            } else {
                (self.run, left / self.run)
            };
            visit(Row { offsets, run, count });
            (left, skip) = (left - run * count, 0);
            index[AXES - 1] += count;
            for axis in (1..AXES).rev() {
                if index[axis] == self.counts[axis] {
                    index[axis] = 0;
                    index[axis - 1] += 1;
                }
            }
        }
    }
}
