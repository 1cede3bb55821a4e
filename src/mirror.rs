//! A host copy of one slot of a pool on a device, through which guards work there too.

use std::ops::Range;

use kvferry_actors::errors;
use kvferry_transports::memory::{AXES, Place, Region, Span, Strided, cuda};

use crate::Error;

#[derive(Debug)]
pub(crate) struct Mirror {
    /// Disjoint ranges of device addresses, rising, with where each starts in `bytes`.
    ranges: Vec<(Range<usize>, usize)>,
    bytes: Vec<u8>,
    /// The ranges that have been borrowed for writing.
    written: Vec<Range<usize>>,
}

impl Mirror {
    pub(crate) fn download(region: &Region, mut planes: Vec<Range<usize>>) -> Result<Self, Error> {
        join_overlaps(&mut planes);
        let mut bytes = Vec::new();
        cuda::download(region, &boxes(region, &planes), &mut bytes).map_err(errors::device)?;
        let placed = |at: &mut usize, range: Range<usize>| {
            Some((range.clone(), std::mem::replace(at, *at + range.len())))
        };
        Ok(Self {
            ranges: planes.into_iter().scan(0, placed).collect(),
            bytes,
            written: Vec::new(),
        })
    }

    /// `plane` must be one of the ranges that were downloaded.
    pub(crate) fn get(&self, plane: &Range<usize>) -> &[u8] {
        &self.bytes[self.locate(plane)]
    }

    pub(crate) fn get_mut(&mut self, plane: Range<usize>) -> &mut [u8] {
        let bytes = self.locate(&plane);
        self.written.push(plane);
        &mut self.bytes[bytes]
    }

    /// Copies back only what may have changed, since a stream may be sending the other layers.
    pub(crate) fn upload(&mut self, region: &Region) -> Result<(), Error> {
        let mut written = std::mem::take(&mut self.written);
        join_overlaps(&mut written);
        let dense = written.iter().map(|plane| self.get(plane)).collect::<Vec<_>>().concat();
        cuda::upload(&dense, region, &boxes(region, &written)).map_err(errors::device)
    }

    fn locate(&self, plane: &Range<usize>) -> Range<usize> {
        let (range, at) =
            &self.ranges[self.ranges.partition_point(|(range, _)| range.end <= plane.start)];
        at + (plane.start - range.start)..at + (plane.end - range.start)
    }
}

fn join_overlaps(ranges: &mut Vec<Range<usize>>) {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, range| {
        let overlaps = next.start < range.end;
        if overlaps {
            range.end = range.end.max(next.end);
        }
        overlaps
    });
}

fn boxes(region: &Region, ranges: &[Range<usize>]) -> Vec<Strided<1>> {
    let (spans, start) = (region.spans(), |span: &Span| span.start.addr().get());
    let whole = |range: &Range<usize>| {
        let span = spans.partition_point(|span| start(span) <= range.start).saturating_sub(1);
        Strided::new(
            range.len(),
            [1; AXES],
            [Place { span, offset: range.start - start(&spans[span]), ..Place::default() }],
        )
    };
    ranges.iter().map(whole).collect()
}
