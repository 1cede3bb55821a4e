//! The comparison that keeps different models apart (S6).

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::{Component, Model};

/// The first field in which a peer differs from this engine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("`{field}` is `{ours}` here and `{theirs}` at the peer; start both with the same value")]
#[non_exhaustive]
pub struct Mismatch {
    /// The field's name.
    pub field: String,
    /// Its value at this engine.
    pub ours: String,
    /// Its value at the peer.
    pub theirs: String,
}

impl Mismatch {
    pub(crate) fn check<T: PartialEq + Display>(
        field: &str,
        ours: T,
        theirs: T,
    ) -> Result<(), Self> {
        if ours == theirs {
            return Ok(());
        }
        Err(Self { field: field.into(), ours: ours.to_string(), theirs: theirs.to_string() })
    }
}

pub(crate) fn first_difference(ours: &Model, theirs: &Model) -> Result<(), Mismatch> {
    Mismatch::check("model", ours.name(), theirs.name())?;
    Mismatch::check("revision", ours.revision(), theirs.revision())?;
    Mismatch::check("layers", ours.layers(), theirs.layers())?;
    let names = |model: &Model| listed(model.components().iter().map(Component::name));
    Mismatch::check("components", names(ours), names(theirs))?;
    Mismatch::check("components", ours.components().len(), theirs.components().len())?;
    ours.components().iter().zip(theirs.components()).try_for_each(compare_components)
}

fn compare_components((ours, theirs): (&Component, &Component)) -> Result<(), Mismatch> {
    let compare = |field: &str, describe: &dyn Fn(&Component) -> String| {
        Mismatch::check(&format!("{} {field}", ours.name()), describe(ours), describe(theirs))
    };
    compare("retention", &|c| format!("{:?}", c.retention()))?;
    compare("layers", &|c| listed(c.layers()))?;
    compare("parts", &|c| listed(c.parts().iter().map(|p| p.name())))?;
    compare("dtype", &|c| listed(c.parts().iter().map(|p| p.dtype())))?;
    compare("heads", &|c| listed(c.parts().iter().map(|p| p.heads())))?;
    compare("head_dim", &|c| listed(c.parts().iter().map(|p| p.head_dim())))
}

fn listed(values: impl IntoIterator<Item = impl Display>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}
