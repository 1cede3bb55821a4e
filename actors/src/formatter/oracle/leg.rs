//! Moves one source's share in each way that a session can, and notes where the bytes land.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;
use kvferry_transports::memory::{CopyPool, Region, Stores, Strided, cuda};

use super::Rank;
use super::draw::pick;
use crate::formatter::{Cursor, Extent, Model, Plan, Share, Slice, SlotTable};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Way {
    /// From pool to pool, by a cursor's boxes.
    Copy,
    /// Through dense chunks.
    Pack,
    /// From pool to pool, by boxes that a kernel repeats for each slot.
    Kernel,
}

pub(super) struct Landed {
    pub(super) region: Region,
    pub(super) writes: Vec<u8>,
    /// For each box, the largest power of two up to 16 that divides all of its addresses.
    pub(super) alignments: BTreeSet<usize>,
}

impl Landed {
    pub(super) fn new(region: Region) -> Self {
        Self { writes: vec![0; region.spans()[0].len], region, alignments: BTreeSet::new() }
    }

    fn note<const N: usize>(&mut self, boxes: &[Strided<N>]) {
        let mut dense = 0;
        for runs in boxes {
            let packed_at = if N == 1 { dense } else { 0 };
            self.note_box(runs, packed_at, 0);
            dense += runs.window.len();
        }
    }

    /// `steps` has the bits of whatever else is added to the box's addresses, and `shift` is the
    /// part of that which moves it in this region.
    fn note_box<const N: usize>(&mut self, runs: &Strided<N>, steps: usize, shift: usize) {
        runs.for_each_run(|at, len| {
            self.writes[shift + at[N - 1]..][..len].iter_mut().for_each(|n| *n += 1)
        });
        let places = runs.places.iter().flat_map(|at| at.strides.into_iter().chain([at.offset]));
        let own = 16 | steps | runs.run | runs.window.start | runs.window.end;
        self.alignments.insert(1 << places.fold(own, |all, step| all | step).trailing_zeros());
    }
}

/// One source's part in a delivery, driven as the sessions drive it.
pub(super) struct Leg<'a> {
    pub(super) model: &'a Model,
    pub(super) share: &'a Share,
    pub(super) ends: [&'a Rank; 2],
    pub(super) from: &'a Region,
}

impl Leg<'_> {
    pub(super) fn run(&self, rng: &mut Rng, way: Way, landed: &mut Landed) {
        let Self { model, share, ends: [source, target], .. } = *self;
        let extent = target.table.extent(target.pool.layout.block_tokens);
        let found = source.table.find(&target.table, model, share);
        let blocks = found.blocks(&source.table, &extent, u32::MAX);
        let state = found.state && target.table.wants_state(model, share);
        let mut slices = Vec::from_iter(state.then_some(Slice::State));
        for layers in halves(rng, &share.layers) {
            let slice = |blocks| Slice::Paged { layers: layers.clone(), blocks };
            slices.extend(halves(rng, &(0..blocks)).map(slice));
        }

        let (sides, wanted) = (self.ends.map(Rank::side), &target.table.slots);
        let (mut moved, cost) = (0, Plan::between(model, share, sides).cost(&extent, wanted));
        assert_eq!(Plan::packing(model, share, sides).cost(&extent, wanted), cost);
        assert_eq!(Plan::unpacking(model, share, sides[1]).cost(&extent, wanted), cost);
        let charged = cost.bytes(&extent, blocks, state) as usize;
        let most = pick(rng, &[charged / 40 + 1, charged / 3 + 1, usize::MAX, usize::MAX]);
        for slice in slices {
            let budget = &mut || rng.usize(1..=most);
            moved += match way {
                Way::Copy => self.copy(&extent, &found.slots, slice, budget, landed),
                Way::Pack => self.pack(&extent, &found.slots, slice, budget, landed),
                Way::Kernel => self.run_kernel(&extent, &found.slots, &slice, landed),
            };
        }
        assert_eq!(moved, charged);
    }

    fn copy(
        &self,
        extent: &Extent,
        slots: &SlotTable,
        slice: Slice,
        budget: &mut dyn FnMut() -> usize,
        landed: &mut Landed,
    ) -> usize {
        let plan = Plan::between(self.model, self.share, self.ends.map(Rank::side)).fused();
        let (mut cursor, mut boxes, mut moved) = (Cursor::new(slice), Vec::new(), 0);
        loop {
            let (tables, budget) = ([slots, &self.ends[1].table.slots], budget());
            let (len, over) = cursor.advance(&plan, extent, tables, budget, &mut boxes);
            assert!(len <= budget && (len > 0 || over));
            boxes.iter_mut().for_each(|runs| self.flatten(runs));
            let regions = [self.from, &landed.region];
            match self.from.device() {
                Some(_) => cuda::copy(regions, &boxes).unwrap(),
                None => CopyPool::new(1).copy(regions, &boxes, Stores::Cached, None).unwrap(),
            }
            landed.note(&boxes);
            moved += len;
            if over {
                return moved;
            }
        }
    }

    fn run_kernel(
        &self,
        extent: &Extent,
        slots: &SlotTable,
        slice: &Slice,
        landed: &mut Landed,
    ) -> usize {
        let plan = Plan::between(self.model, self.share, self.ends.map(Rank::side)).fused();
        let mut moved = 0;
        for mut repeated in plan.kernel_args(extent, [slots, &self.ends[1].table.slots], slice) {
            repeated.boxes.iter_mut().for_each(|(runs, _)| self.flatten(runs));
            cuda::copy_repeated([self.from, &landed.region], &repeated).unwrap();
            for (runs, [from_stride, to_stride]) in &repeated.boxes {
                for &[_, slot] in &repeated.slots {
                    landed.note_box(runs, from_stride | to_stride, slot as usize * to_stride);
                }
            }
            moved += repeated.bytes();
        }
        moved
    }

    fn flatten(&self, runs: &mut Strided<2>) {
        self.ends.iter().zip(&mut runs.places).for_each(|(end, place)| end.flatten(place));
    }

    fn pack(
        &self,
        extent: &Extent,
        slots: &SlotTable,
        slice: Slice,
        budget: &mut dyn FnMut() -> usize,
        landed: &mut Landed,
    ) -> usize {
        let [source, target] = self.ends;
        let packing = Plan::packing(self.model, self.share, self.ends.map(Rank::side));
        let unpacking = Plan::unpacking(self.model, self.share, target.side());
        let (mut reader, mut writer) = (Cursor::new(slice.clone()), Cursor::new(slice));
        let (mut boxes, mut moved) = (Vec::new(), 0);
        loop {
            let (mut chunk, budget) = (Vec::new(), budget());
            let (len, sent) = reader.advance(&packing, extent, [slots], budget, &mut boxes);
            assert!(len <= budget && (len > 0 || sent));
            boxes.iter_mut().for_each(|runs| source.flatten(&mut runs.places[0]));
            cuda::download(self.from, &boxes, &mut chunk).unwrap();

            let tables = [&target.table.slots];
            let placed = writer.advance(&unpacking, extent, tables, chunk.len(), &mut boxes);
            assert_eq!(placed, (len, sent));
            boxes.iter_mut().for_each(|runs| target.flatten(&mut runs.places[0]));
            cuda::upload(&chunk, &landed.region, &boxes).unwrap();
            landed.note(&boxes);
            moved += len;
            if sent {
                return moved;
            }
        }
    }
}

fn halves(rng: &mut Rng, range: &Range<u32>) -> [Range<u32>; 2] {
    let middle = if rng.bool() { range.end } else { rng.u32(range.start..=range.end) };
    [range.start..middle, middle..range.end]
}
