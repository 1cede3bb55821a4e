//! Gathers, scatters and shared copies, compared with a byte-by-byte model.

use proptest::prelude::*;

use super::{
    AXES, Checksum, CopyPool, Place, Region, RegionPermit, Stores, Strided, gather, scatter,
};

fn whole(len: usize) -> [Strided<1>; 1] {
    [Strided::new(len, [1; AXES], [Place::default()])]
}

fn zeroed(len: usize) -> Region {
    // SAFETY: each test makes one copy at a time, and never within one region (M3).
    Region::private(len, unsafe { RegionPermit::new() }).unwrap()
}

fn region_of(bytes: &[u8]) -> Region {
    let region = zeroed(bytes.len());
    scatter(bytes, &region, &whole(bytes.len()), Stores::Cached).unwrap();
    region
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = Vec::new();
    gather(region, &whole(region.spans()[0].len), &mut bytes).unwrap();
    bytes
}

/// A place with `gaps` after each axis, and every byte's offset in dense order.
fn nested(run: usize, counts: [usize; AXES], gaps: [usize; AXES]) -> (Place, Vec<usize>) {
    let mut place = Place { span: 0, offset: gaps[0] * 7, strides: [0; AXES] };
    let mut offsets: Vec<_> = (place.offset..place.offset + run).collect();
    let mut extent = run;
    for axis in (0..AXES).rev() {
        let stride = extent + gaps[axis];
        let shifted = |index| offsets.iter().map(move |offset| offset + index * stride);
        offsets = (0..counts[axis]).flat_map(shifted).collect();
        (place.strides[axis], extent) = (stride, stride * counts[axis]);
    }
    (place, offsets)
}

proptest! {
    #[test]
    fn copies_move_exactly_the_window(
        run in prop_oneof![1..18_usize, 120..700_usize],
        counts in prop::array::uniform4(1..4_usize),
        gaps in prop::array::uniform2(prop::array::uniform4(0..3_usize)),
        cuts in any::<[prop::sample::Index; 2]>(),
        stores in prop_oneof![Just(Stores::Cached), Just(Stores::Streaming)],
    ) {
        let [(from, reads), (to, writes)] = gaps.map(|gaps| nested(run, counts, gaps));
        let [a, b] = cuts.map(|cut| cut.index(reads.len() + 1));
        let window = a.min(b)..a.max(b);
        let before: Vec<_> = (0..=reads[reads.len() - 1]).map(|at| (at % 251) as u8).collect();
        let blank = vec![255; writes[writes.len() - 1] + 9];
        let mut expected = blank.clone();
        window.clone().for_each(|at| expected[writes[at]] = before[reads[at]]);
        let (source, copied, scattered) = (region_of(&before), region_of(&blank), region_of(&blank));

        let pair = Strided { window: window.clone(), ..Strided::new(run, counts, [from, to]) };
        let mut sum = Checksum::new();
        CopyPool::new(1).copy([&source, &copied], &[pair], stores, Some(&mut sum)).unwrap();
        prop_assert_eq!(&contents(&copied), &expected);

        let side = |place| [Strided { window: window.clone(), ..Strided::new(run, counts, [place]) }];
        let mut dense = Vec::new();
        gather(&source, &side(from), &mut dense).unwrap();
        prop_assert_eq!(sum.finalize(), crc32fast::hash(&dense));
        scatter(&dense, &scattered, &side(to), stores).unwrap();
        prop_assert_eq!(&contents(&scattered), &expected);
    }
}

#[test]
fn a_box_that_leaves_its_span_is_refused() {
    let region = zeroed(100);
    let strides = [0, 0, 0, 30];
    let fitting = Strided::new(10, [1, 1, 1, 4], [Place { span: 0, offset: 0, strides }]);
    let changes: [fn(&mut Strided<1>); 5] = [
        |runs| runs.places[0].offset = 1,
        |runs| runs.places[0].span = 1,
        |runs| runs.places[0].strides[3] = usize::MAX,
        |runs| runs.counts[0] = 0,
        |runs| runs.window.end += 1,
    ];
    assert!(gather(&region, std::slice::from_ref(&fitting), &mut Vec::new()).is_ok());
    for change in changes {
        let mut runs = fitting.clone();
        change(&mut runs);
        assert!(gather(&region, &[runs], &mut Vec::new()).is_err());
    }
}

#[test]
fn helpers_share_a_large_copy() {
    let before: Vec<_> = (0..4_usize << 20).map(|at| (at % 251) as u8).collect();
    let (source, mut copy_pool) = (region_of(&before), CopyPool::new(3));
    let pages: Vec<_> = (0..1024)
        .map(|page| Place { offset: page * 4096, ..Place::default() })
        .map(|place| Strided::new(4096, [1; AXES], [place; 2]))
        .collect();
    for _ in 0..20 {
        let target = zeroed(before.len());
        let mut sum = Checksum::new();
        copy_pool.copy([&source, &target], &pages, Stores::Streaming, Some(&mut sum)).unwrap();
        assert_eq!(sum.finalize(), crc32fast::hash(&before));
        assert!(contents(&target) == before);
    }
}
