//! Checks a caller's tensors against a rank's planes, and registers them as a pool.

use std::collections::BTreeMap;

use kvferry::{Engine, Part, Plane, PoolSpec, Retention, Strides};
use pyo3::prelude::*;

use crate::dlpack::{self, View};
use crate::errors::{PoolError, exception};
use crate::process::Owner;

/// A component's name, a layer and a part's name.
pub(crate) type PlaneName = (String, u32, String);

pub(crate) fn register(
    py: Python<'_>,
    engine: &Engine,
    tensors: BTreeMap<PlaneName, Bound<'_, PyAny>>,
    (block_tokens, shared_slots): (Option<u32>, bool),
) -> PyResult<kvferry::Pool> {
    let (mut views, mut owner) = (BTreeMap::new(), Owner(Vec::new()));
    for (name, tensor) in tensors {
        let (view, capsule) = dlpack::import(&tensor)?;
        views.insert(name, view);
        owner.0.push(capsule);
    }
    let (spec, places) = describe(engine, views, block_tokens)?;
    let spec = if shared_slots { spec.shared_slots() } else { spec };
    let locate = |plane: &Plane| {
        let (address, strides) =
            places[&(plane.component.clone(), plane.layer, plane.part.name().into())];
        (std::ptr::with_exposed_provenance_mut(address), strides)
    };
    // SAFETY: each plane has the shape and strides of a writable tensor, so its bytes lie in that
    // tensor's storage, which the owner keeps alive. Python cannot enforce the rules on who touches
    // a slot, so the manual states them.
    py.detach(|| unsafe { engine.register(&spec, owner, locate) }).map_err(exception)
}

type Places = BTreeMap<PlaneName, (usize, Strides)>;

fn describe(
    engine: &Engine,
    mut views: BTreeMap<PlaneName, View>,
    mut block_tokens: Option<u32>,
) -> PyResult<(PoolSpec, Places)> {
    let (shard, device) = (engine.shard(), views.values().next().and_then(|view| view.device));
    let (mut places, mut slots) = (Places::new(), BTreeMap::new());
    let no_block =
        || PoolError::new_err("no tensor shows the tokens in a block; give `block_tokens`");
    // A compressed tensor does not show them, so the others come first.
    let mut components: Vec<_> = engine.model().components().iter().collect();
    components.sort_by_key(|component| component.retention().row_tokens());
    for component in components {
        let layers = component.layers().iter().filter(|layer| shard.layers().contains(layer));
        for (&layer, part) in
            layers.flat_map(|layer| component.parts().iter().map(move |it| (layer, it)))
        {
            let name = (component.name().to_owned(), layer, part.name().to_owned());
            let refuse =
                |problem: String| PoolError::new_err(format!("the tensor of {name:?} {problem}"));
            let view = views.remove(&name).ok_or_else(|| refuse("is missing".into()))?;
            let length =
                |axis: usize| view.shape.get(axis).and_then(|&it| it.try_into().ok()).unwrap_or(0);
            let rows = match component.retention() {
                Retention::State { rows } => rows,
                Retention::Compressed { tokens } => {
                    block_tokens.ok_or_else(no_block)?.div_ceil(tokens)
                }
                _ => *block_tokens.get_or_insert(length(2)),
            };
            let counts = [
                *slots.entry(component.name()).or_insert(length(0)),
                shard.heads_in(component.retention(), part).len() as u32,
                rows,
            ];
            if view.device != device {
                return Err(refuse("is on another device than the others".into()));
            }
            let strides = strides_of(&view, part, counts).map_err(refuse)?;
            places.insert(name, (view.address, strides));
        }
    }
    if let Some(name) = views.keys().next() {
        return Err(PoolError::new_err(format!(
            "this rank holds no plane {name:?}; leave its tensor out"
        )));
    }
    let most = slots.values().copied().max().unwrap_or(1);
    let mut spec = PoolSpec::new(most, block_tokens.ok_or_else(no_block)?);
    for name in engine.model().components().iter().map(|component| component.name()) {
        spec = spec.component_slots(name, slots.get(name).copied().unwrap_or(most));
    }
    Ok((device.into_iter().fold(spec, PoolSpec::device), places))
}

/// `counts` are the slots, heads and rows that the tensor must have.
fn strides_of(view: &View, part: &Part, counts: [u32; 3]) -> Result<Strides, String> {
    let (size, heads, dim) = (u64::from(part.dtype().bytes()), counts[1], part.head_dim());
    let fits = matches!(view.shape.len(), 4 | 5)
        && view.shape[..3] == counts.map(i64::from)
        && view.shape[3..].iter().product::<i64>() == i64::from(dim);
    if !fits {
        return Err(format!(
            "has the shape {:?}; permute or reshape it to (slots, heads, tokens, head_dim), with \
             {heads} heads of {dim}, and the same slots and tokens in every tensor",
            view.shape
        ));
    }
    if !view.can_hold(part.dtype()) {
        return Err(format!("needs elements of {}, or integers of that size", part.dtype()));
    }
    let bytes = |&stride: &i64| u64::try_from(stride).ok()?.checked_mul(size);
    let steps: Option<Vec<_>> = view.strides.iter().map(bytes).collect();
    let steps = steps.ok_or("has a negative stride")?;
    let strides = Strides::new(steps[0], steps[1], steps[2]);
    match (&view.shape[3..], &steps[3..]) {
        ([1], _) => Ok(strides),
        (_, &[step]) => Ok(if step == size { strides } else { strides.grouped(1, step) }),
        (&[_, elements], &[group, step]) if step == size || elements == 1 => {
            Ok(strides.grouped(elements as u32, group))
        }
        _ => Err("needs the last of its five axes to be contiguous".into()),
    }
}
