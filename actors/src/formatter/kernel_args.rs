//! A slice as a few boxes and lists of slots, from which a GPU works out every address.

use std::collections::{BTreeMap, VecDeque};

use kvferry_transports::memory::cuda::Repeated;

use super::plan::Origin;
use super::{Extent, Plan, Slice, SlotTable};

impl Plan<2> {
    /// The same bytes as a [`Cursor`](super::Cursor) gives for `slice`, in another order.
    pub(crate) fn kernel_args(
        &self,
        extent: &Extent,
        slots: [&SlotTable; 2],
        slice: &Slice,
    ) -> VecDeque<Repeated> {
        let mut args = VecDeque::new();
        for (index, component) in self.components.iter().enumerate() {
            let ([Some(from), Some(to)], Some((rows, planes))) =
                (slots.map(|table| table[index].as_deref()), component.part_in(slice, extent))
            else {
                continue;
            };
            // Pieces that differ only in their slots, by their rows and length.
            let mut alike = BTreeMap::<_, Vec<_>>::new();
            for piece in component.selection.pieces(rows, component.blocks(extent)) {
                let origins = component.origins(extent, [from, to], piece);
                let shape = (origins.map(|at| Origin { slot: 0, ..at }), piece.count);
                alike.entry(shape).or_default().push(origins.map(|at| at.slot));
            }
            for ((origins, count), slots) in alike {
                for planes in planes.chunks(Repeated::LIMITS.0) {
                    let boxes = planes.iter().map(|it| (it.piece(origins, count), it.slot_strides));
                    let repeated = |slots: &[_]| Repeated {
                        boxes: boxes.clone().collect(),
                        slots: slots.to_vec(),
                    };
                    args.extend(slots.chunks(Repeated::LIMITS.1).map(repeated));
                }
            }
        }
        args
    }
}
