//! Where each element of a rank lies, found by counting through its memory one element at a time.

use fastrand::Rng;

use super::draw::{Group, pick};
use crate::{Component, Layout, Model, Packing, Part, Retention, Strides};

/// One element of a pool. Layers and heads count over the whole model.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Element {
    pub(super) component: usize,
    pub(super) layer: u32,
    pub(super) part: usize,
    pub(super) slot: u32,
    pub(super) head: u32,
    pub(super) row: u32,
    pub(super) index: u32,
    pub(super) address: usize,
}

#[derive(Default)]
pub(super) struct Memory {
    pub(super) elements: Vec<Element>,
    pub(super) len: usize,
    /// For strides of no named layout, what a caller would register: by component, layer and part.
    pub(super) registered: Vec<(u64, Strides)>,
}

impl Memory {
    pub(super) fn new(
        rng: &mut Rng,
        model: &Model,
        group: &Group,
        rank: u32,
        slots: &[u32],
    ) -> Self {
        let mut memory = Self::default();
        for (index, component) in model.components().iter().enumerate() {
            let tensor = Tensor {
                parts: component.parts(),
                layers: group.layers(rank, component),
                heads: component
                    .parts()
                    .iter()
                    .map(|part| group.heads(rank, component, part))
                    .collect(),
                slots: slots[index],
                rows: group.rows(component),
            };
            let first = Element { component: index, ..Element::default() };
            match group.layout {
                Some(layout) => {
                    memory.len = memory.len.next_multiple_of(4096);
                    memory.count(&tensor, axes(layout, component), first);
                }
                None => memory.scramble(rng, &tensor, first),
            }
        }
        memory
    }

    /// Nested loops over `axes`, which hand out consecutive addresses.
    fn count(&mut self, tensor: &Tensor, axes: &str, at: Element) {
        let part = &tensor.parts[at.part];
        let Some(axis) = axes.chars().next() else {
            self.elements.push(Element { address: self.len, ..at });
            self.len += part.dtype().bytes() as usize;
            return;
        };
        let x = if at.part == 0 { 16 / part.dtype().bytes() } else { 1 };
        let mut inner = |at| self.count(tensor, &axes[1..], at);
        match axis {
            'L' => tensor.layers.iter().for_each(|&layer| inner(Element { layer, ..at })),
            '2' => (0..tensor.parts.len()).for_each(|part| inner(Element { part, ..at })),
            'B' => (0..tensor.slots).for_each(|slot| inner(Element { slot, ..at })),
            'H' => tensor.heads[at.part].iter().for_each(|&head| inner(Element { head, ..at })),
            'T' => (0..tensor.rows).for_each(|row| inner(Element { row, ..at })),
            'D' => (0..part.head_dim()).for_each(|index| inner(Element { index, ..at })),
            '/' => (0..part.head_dim() / x).for_each(|n| inner(Element { index: n * x, ..at })),
            'x' => (0..x).for_each(|n| inner(Element { index: at.index + n, ..at })),
            _ => unreachable!("no axis is called {axis}"),
        }
    }

    /// Gives each plane an order of axes, padding and groups of its own, and a shuffled place.
    fn scramble(&mut self, rng: &mut Rng, tensor: &Tensor, first: Element) {
        let parts = tensor.parts.len();
        let mut planes: Vec<usize> = (0..tensor.layers.len() * parts).collect();
        let earlier = self.registered.len();
        self.registered.resize(earlier + planes.len(), (0, Strides::new(0, 0, 0)));
        rng.shuffle(&mut planes);
        for plane in planes {
            let (layer, part) = (tensor.layers[plane / parts], plane % parts);
            let (heads, dim) = (&tensor.heads[part], tensor.parts[part].head_dim());
            let size = tensor.parts[part].dtype().bytes();
            let group = pick(rng, &[dim, dim, 1, 2, 4]);
            let group = if dim % group == 0 { group } else { dim };
            let counts = [tensor.slots, heads.len() as u32, tensor.rows, dim / group];
            let (mut order, mut steps, mut extent) = ([0, 1, 2, 3], [0; 4], group * size);
            rng.shuffle(&mut order);
            for axis in order {
                steps[axis] = extent + pick(rng, &[0, 0, 0, 3]);
                extent = steps[axis] * counts[axis];
            }
            let base = self.len + rng.usize(..5);
            for slot in 0..tensor.slots {
                for (local, &head) in (0..).zip(heads) {
                    for (row, index) in (0..tensor.rows * dim).map(|n| (n / dim, n % dim)) {
                        let outer = slot * steps[0] + local * steps[1] + row * steps[2];
                        let inner = index / group * steps[3] + index % group * size;
                        let address = base + (outer + inner) as usize;
                        let at = Element { layer, part, slot, head, row, index, address, ..first };
                        self.elements.push(at);
                    }
                }
            }
            let [slot, head, token, stride] = steps.map(u64::from);
            let strides = Strides::new(slot, head, token);
            let strides = if group == dim { strides } else { strides.grouped(group, stride) };
            self.registered[earlier + plane] = (base as u64, strides);
            self.len = base + extent as usize;
        }
    }
}

/// One rank's part of a component.
struct Tensor<'a> {
    parts: &'a [Part],
    layers: Vec<u32>,
    heads: Vec<Vec<u32>>,
    slots: u32,
    rows: u32,
}

/// The shapes that the serving stacks give their tensors, outermost first. `2` is K or V, and a
/// tensor for each layer counts as a leading `L`.
fn axes(layout: Layout, component: &Component) -> &'static str {
    let attention = match layout {
        Layout::Nhd => "L2BTHD",
        Layout::Hnd => "L2BHTD",
        Layout::FlashInferNhd => "LB2THD",
        Layout::FlashInferHnd => "LB2HTD",
        Layout::CrossLayerNhd => "BL2THD",
        Layout::CrossLayerHnd => "BHL2TD",
        Layout::CrossLayerFlashInferHnd => "B2HLTD",
        Layout::PackedNhd => "LBTH2D",
        Layout::PackedHnd => "LBHT2D",
        Layout::Sglang => "2LBTHD",
        Layout::TrtLlm => "BL2HTD",
        Layout::Candle => "L2BH/Tx",
    };
    let one_tensor = attention.starts_with('B');
    let grows = matches!(component.retention(), Retention::Paged | Retention::Compressed { .. });
    let two_tensors = layout == Layout::Candle && grows;
    match component.packing() {
        Packing::Attention => attention,
        Packing::Row if two_tensors => "L2BTHD",
        Packing::Row if one_tensor => "BLT2HD",
        Packing::Row => "LBT2HD",
        Packing::Block if one_tensor => "BL2THD",
        Packing::Block => "LB2THD",
    }
}
