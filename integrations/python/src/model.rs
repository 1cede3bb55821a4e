//! The description of a model's cache.

use std::path::PathBuf;

use kvferry::{Dtype, Packing, Retention};
use pyo3::prelude::*;

use crate::errors::{ModelError, exception};

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Part(kvferry::Part);

#[pymethods]
impl Part {
    #[new]
    fn new(name: &str, heads: u32, head_dim: u32, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(kvferry::Part::new(name, heads, head_dim, dtype_of(dtype)?)))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Component(kvferry::Component);

#[pymethods]
impl Component {
    #[new]
    #[pyo3(signature = (name, layers, parts, *, window = None, chunk = None, tokens_per_row = None, state_rows = None, packing = "row"))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        name: &str,
        layers: Vec<u32>,
        parts: Vec<PyRef<'_, Part>>,
        window: Option<u32>,
        chunk: Option<u32>,
        tokens_per_row: Option<u32>,
        state_rows: Option<u32>,
        packing: &str,
    ) -> PyResult<Self> {
        let retention = match (window, chunk, tokens_per_row, state_rows) {
            (None, None, None, None) => Retention::Paged,
            (Some(tokens), None, None, None) => Retention::Window { tokens },
            (None, Some(tokens), None, None) => Retention::Chunk { tokens },
            (None, None, Some(tokens), None) => Retention::Compressed { tokens },
            (None, None, None, Some(rows)) => Retention::State { rows },
            _ => {
                let kinds = "`window`, `chunk`, `tokens_per_row` and `state_rows`";
                return Err(ModelError::new_err(format!("give only one of {kinds}")));
            }
        };
        let packing = match packing {
            "attention" => Packing::Attention,
            "row" => Packing::Row,
            "block" => Packing::Block,
            _ => return Err(ModelError::new_err("`packing` must be attention, row or block")),
        };
        let parts = parts.iter().map(|part| part.0.clone());
        Ok(Self(kvferry::Component::new(name, retention, layers, packing, parts)))
    }

    #[staticmethod]
    fn attention(
        layers: Vec<u32>,
        kv_heads: u32,
        head_dim: u32,
        dtype: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        Ok(Self(kvferry::Component::attention(layers, kv_heads, head_dim, dtype_of(dtype)?)))
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Model(pub(crate) kvferry::Model);

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (name, layers, components, *, revision = ""))]
    fn new(
        name: &str,
        layers: u32,
        components: Vec<PyRef<'_, Component>>,
        revision: &str,
    ) -> PyResult<Self> {
        let model = kvferry::Model::new(name, layers, components.iter().map(|it| it.0.clone()));
        Ok(Self(model.map_err(exception)?.with_revision(revision)))
    }

    #[staticmethod]
    #[pyo3(signature = (name_or_path, *, kv_dtype = None, revision = ""))]
    fn load(
        name_or_path: PathBuf,
        kv_dtype: Option<&Bound<'_, PyAny>>,
        revision: &str,
    ) -> PyResult<Self> {
        let model = kvferry::Model::load(name_or_path, kv_dtype.map(dtype_of).transpose()?);
        Ok(Self(model.map_err(exception)?.with_revision(revision)))
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn layers(&self) -> u32 {
        self.0.layers()
    }

    #[getter]
    fn components(&self) -> Vec<Component> {
        self.0.components().iter().cloned().map(Component).collect()
    }

    #[getter]
    fn kv_dtype(&self) -> Option<(String, &str)> {
        self.0.kv_dtype().map(|(dtype, source)| (dtype.to_string(), source))
    }

    #[getter]
    fn bytes_per_token(&self) -> u64 {
        self.0.bytes_per_token()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// The dtypes of PyTorch and NumPy print as names that the library reads.
fn dtype_of(dtype: &Bound<'_, PyAny>) -> PyResult<Dtype> {
    // `numpy.float16` is a class, so its name is taken instead.
    let name = dtype.getattr_opt("__name__")?.unwrap_or_else(|| dtype.clone());
    name.to_string().parse().map_err(exception)
}
