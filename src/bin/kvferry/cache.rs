//! Makes up a cache's contents and checks them, with none of the code that moves them.
//!
//! Every element is a hash of its key, component, layer, part, head, token and position, so one
//! that lands in the wrong place is caught as surely as one that is damaged.

use std::ops::Range;

use kvferry::{Error, Plane, Pool};

const POISON: u8 = 0xA5;

/// What one slot should hold: for each row, the [`hash`] of its key and token, or else poison.
pub(crate) type Rows<'a> = &'a dyn Fn(u32) -> Option<u64>;

pub(crate) const POISONED: Rows<'static> = &|_| None;

pub(crate) fn hash(parts: impl IntoIterator<Item = u64>) -> u64 {
    parts.into_iter().fold(0, |state, part| mix(state ^ mix(part)))
}

pub(crate) fn fill(pool: &Pool, component: &str, slot: u32, rows: Rows<'_>) -> Result<(), Error> {
    let mut guard = pool.write(component, slot)?;
    for plane in pool.planes().iter().filter(|plane| plane.component == component) {
        let bytes = guard.plane_mut(plane.layer, plane.part.name())?;
        for_each_group(plane, rows, |place, expected, _| bytes[place].copy_from_slice(expected));
    }
    Ok(())
}

/// Describes the first place where the slot differs from `rows`, if there is one.
pub(crate) fn find_fault(
    pool: &Pool,
    component: &str,
    slot: u32,
    rows: Rows<'_>,
) -> Result<Option<String>, Error> {
    let guard = pool.read(component, slot)?;
    for plane in pool.planes().iter().filter(|plane| plane.component == component) {
        let (layer, part, mut fault) = (plane.layer, plane.part.name(), None);
        let bytes = guard.plane(layer, part)?;
        for_each_group(plane, rows, |place, expected, at| {
            if bytes[place] != *expected {
                fault.get_or_insert(at);
            }
        });
        if let Some((head, row)) = fault {
            let what = if rows(row).is_some() { "is wrong" } else { "should be untouched" };
            return Ok(Some(format!(
                "`{component}` slot {slot}, layer {layer}, `{part}` head {head}, row {row} {what}"
            )));
        }
    }
    Ok(None)
}

/// Visits each contiguous group of elements with its place in the slot, its right bytes, and its
/// head and row.
fn for_each_group(
    plane: &Plane,
    rows: Rows<'_>,
    mut visit: impl FnMut(Range<usize>, &[u8], (u32, u32)),
) {
    let (strides, head_bytes) = (plane.strides, plane.part.head_bytes() as usize);
    let group_bytes = strides.group_elements.map(|count| count * plane.part.dtype().bytes());
    let group_bytes = group_bytes.map_or(head_bytes, |bytes| bytes as usize);
    let names = plane.component.bytes().chain([0]).chain(plane.part.name().bytes());
    let of_plane = hash(names.map(u64::from).chain([plane.layer.into()]));
    let mut words = vec![[0; 8]; head_bytes.div_ceil(8)];
    for row in 0..plane.rows {
        let of_row = rows(row).map(|of_row| mix(of_plane ^ of_row));
        for (local, head) in (0..).zip(plane.heads.clone()) {
            match of_row.map(|of_row| of_row.wrapping_add(u64::from(head) << 32)) {
                Some(seed) => (0..).zip(&mut words).for_each(|(position, word)| {
                    *word = mix(seed.wrapping_add(position)).to_le_bytes();
                }),
                None => words.fill([POISON; 8]),
            }
            let first = local * strides.head + u64::from(row) * strides.token;
            for (index, group) in (0..).zip(words.as_flattened()[..head_bytes].chunks(group_bytes))
            {
                let start = (first + index * strides.group) as usize;
                visit(start..start + group.len(), group, (head, row));
            }
        }
    }
}

/// A bijection that spreads each bit over all the others.
fn mix(value: u64) -> u64 {
    const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
    let value = (value ^ value >> 32).wrapping_add(1).wrapping_mul(ODD);
    let value = (value ^ value >> 29).wrapping_mul(ODD);
    value ^ value >> 32
}
