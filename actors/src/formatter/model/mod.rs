//! What a model keeps in its cache.

mod component;
mod config;
mod dtype;
mod identity;
mod presets;
mod shapes;

use serde::{Deserialize, Deserializer, Serialize};

use crate::ModelError;
pub use component::{Component, Packing, Part, Retention};
pub use dtype::Dtype;
pub use identity::Mismatch;
pub(crate) use identity::first_difference;

const MAX_LAYERS: u32 = 4096;
const MAX_COMPONENTS: usize = 64;
const MAX_NAME_BYTES: usize = 256;

/// The shape of a model's cache, and the identity that peers must share.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Model {
    pub(crate) name: String,
    pub(crate) revision: String,
    pub(crate) layers: u32,
    pub(crate) components: Vec<Component>,
    #[serde(skip)]
    pub(crate) kv_dtype: KvDtype,
}

/// The KV dtype that a model was read with, and where that came from.
#[derive(Debug, Clone, Default, Eq)]
pub(crate) struct KvDtype(Option<(Dtype, String)>);

/// The components alone decide whether two models are the same.
impl PartialEq for KvDtype {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl KvDtype {
    const GIVEN: &str = "given";
}

/// A model as it was read, from a peer or a user's file.
#[derive(Deserialize)]
struct Unchecked {
    name: String,
    revision: String,
    layers: u32,
    components: Vec<Component>,
}

impl Unchecked {
    fn checked(self) -> Result<Model, ModelError> {
        let Self { name, revision, layers, components } = self;
        let model = Model { name, revision, layers, components, kv_dtype: KvDtype::default() };
        model.check().map(|()| model)
    }
}

impl<'de> Deserialize<'de> for Model {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Unchecked::deserialize(deserializer)?.checked().map_err(serde::de::Error::custom)
    }
}

impl Model {
    /// Describes a cache by hand. `layers` counts every layer, also those that keep nothing.
    pub fn new(
        name: impl Into<String>,
        layers: u32,
        components: impl IntoIterator<Item = Component>,
    ) -> Result<Self, ModelError> {
        let (components, kv_dtype) = (components.into_iter().collect(), KvDtype::default());
        let model =
            Self { name: name.into(), revision: String::new(), layers, components, kv_dtype };
        model.check()?;
        Ok(model)
    }

    /// Names the weights, by a commit hash for example. Peers whose revisions differ refuse each
    /// other, so a rolling update cannot mix caches. Empty by default.
    #[must_use]
    pub fn with_revision(mut self, revision: impl Into<String>) -> Self {
        self.revision = revision.into();
        self
    }

    /// The architecture's name: `model_type` for a model read from a `config.json`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What [`with_revision`](Self::with_revision) set.
    pub fn revision(&self) -> &str {
        &self.revision
    }

    /// How many layers the model has.
    pub fn layers(&self) -> u32 {
        self.layers
    }

    /// The kinds of state that the model keeps.
    pub fn components(&self) -> &[Component] {
        &self.components
    }

    /// For a preset or a config, the dtype of K and V and where it came from: `given`, a default, or
    /// the name of a field.
    pub fn kv_dtype(&self) -> Option<(Dtype, &str)> {
        self.kv_dtype.0.as_ref().map(|(dtype, source)| (*dtype, source.as_str()))
    }

    /// Bytes a token, in one whole copy of the components that grow with the prompt. A compressed
    /// component counts with its mean, rounded up.
    pub fn bytes_per_token(&self) -> u64 {
        let paged = self.components.iter().filter(|c| c.retention().is_paged());
        paged.map(|c| c.row_bytes().div_ceil(c.retention().row_tokens().into())).sum()
    }

    /// Bytes a request, in one whole copy of the full windows and chunks and the recurrent state.
    pub fn state_bytes(&self) -> u64 {
        let rows = |component: &Component| component.retention().most_rows().unwrap_or(0);
        self.components.iter().map(|c| u64::from(rows(c)) * c.row_bytes()).sum()
    }

    /// Also run on every model that an engine starts with, since its revision is set later.
    pub(crate) fn check(&self) -> Result<(), ModelError> {
        check_name("name", &self.name)?;
        require(self.revision.len() <= MAX_NAME_BYTES, "revision", "at most 256 bytes long")?;
        require((1..=MAX_LAYERS).contains(&self.layers), "layers", "between 1 and 4096")?;
        let count = self.components.len();
        require((1..=MAX_COMPONENTS).contains(&count), "components", "between 1 and 64")?;
        for (index, component) in self.components.iter().enumerate() {
            component.check(self.layers)?;
            let unique = self.components[..index].iter().all(|c| c.name() != component.name());
            require(unique, component.name(), "the name of only one component")?;
        }
        Ok(())
    }
}

fn require(holds: bool, field: &str, expected: &str) -> Result<(), ModelError> {
    if holds {
        return Ok(());
    }
    Err(ModelError::Invalid { field: field.into(), expected: expected.into() })
}

fn check_name(field: &str, name: &str) -> Result<(), ModelError> {
    require((1..=MAX_NAME_BYTES).contains(&name.len()), field, "1 to 256 bytes long")
}
