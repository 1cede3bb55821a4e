//! A pool, its planes as tensors, and memory for the caller's own.

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::dlpack::{self, View};
use crate::errors::{PoolError, exception};
use crate::process::Local;

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Pool(pub(crate) Local<kvferry::Pool>);

#[pymethods]
impl Pool {
    #[getter]
    fn block_tokens(&self) -> PyResult<u32> {
        Ok(self.0.get()?.block_tokens())
    }

    #[getter]
    fn key_tokens(&self) -> PyResult<u32> {
        Ok(self.0.get()?.key_tokens())
    }

    #[getter]
    fn device(&self) -> PyResult<Option<u32>> {
        Ok(self.0.get()?.device())
    }

    #[getter]
    fn planes(&self) -> PyResult<Vec<(&str, u32, &str)>> {
        Ok(self
            .0
            .get()?
            .planes()
            .iter()
            .map(|it| (&*it.component, it.layer, it.part.name()))
            .collect())
    }

    fn tensor(&self, component: &str, layer: u32, part: &str) -> PyResult<PlaneTensor> {
        let pool = self.0.get()?;
        let address = pool.address(component, layer, part).map_err(exception)?.expose_provenance();
        let index = self.planes()?.iter().position(|&name| name == (component, layer, part));
        let plane = &pool.planes()[index.ok_or_else(|| PoolError::new_err("no such plane"))?];
        let (strides, dim, dtype) = (plane.strides, plane.part.head_dim(), plane.part.dtype());
        let (size, heads) = (u64::from(dtype.bytes()), plane.heads.len() as u32);
        let mut axes =
            vec![(plane.slots, strides.slot), (heads, strides.head), (plane.rows, strides.token)];
        axes.extend(match strides.group_elements {
            None => vec![(dim, size)],
            Some(1) => vec![(dim, strides.group)],
            Some(elements) => vec![(dim / elements, strides.group), (elements, size)],
        });
        if axes.iter().any(|&(_, stride)| stride % size != 0) {
            return Err(PoolError::new_err(
                "the plane's strides are not whole elements; use another layout",
            ));
        }
        let (shape, strides) =
            axes.iter().map(|&(count, stride)| (i64::from(count), (stride / size) as i64)).unzip();
        let view =
            View { address, device: pool.device(), dtype: dlpack::code_of(dtype), shape, strides };
        Ok(PlaneTensor { view, pool: Local::new(pool.clone()) })
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct PlaneTensor {
    view: View,
    pool: Local<kvferry::Pool>,
}

#[pymethods]
impl PlaneTensor {
    fn __dlpack_device__(&self) -> (i32, i32) {
        self.view.dlpack_device()
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // An outcome comes only after its writes, so no stream has anything to wait for.
        let _ = stream;
        check_export(&self.view, max_version, dl_device, copy)?;
        dlpack::export(py, self.view.clone(), Local::new(self.pool.get()?.clone()))
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct SharedBuffer(pub(crate) Local<kvferry::SharedBuffer>);

impl SharedBuffer {
    fn view(&self) -> PyResult<View> {
        let buffer = self.0.get()?;
        let (address, shape) = (buffer.as_ptr().expose_provenance(), vec![buffer.len() as i64]);
        Ok(View { address, device: None, dtype: dlpack::BYTE, shape, strides: vec![1] })
    }
}

#[pymethods]
impl SharedBuffer {
    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        Ok(self.view()?.dlpack_device())
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (view, _) = (self.view()?, stream);
        check_export(&view, max_version, dl_device, copy)?;
        dlpack::export(py, view, Local::new(self.0.get()?.clone()))
    }
}

fn check_export(
    view: &View,
    max_version: Option<(u32, u32)>,
    dl_device: Option<(i32, i32)>,
    copy: Option<bool>,
) -> PyResult<()> {
    if max_version.is_none_or(|(major, _)| major < 1) {
        return Err(PyBufferError::new_err("this needs DLPack 1, as in NumPy 2.1 or PyTorch 2.9"));
    }
    if copy == Some(true) || dl_device.is_some_and(|it| it != view.dlpack_device()) {
        return Err(PyBufferError::new_err(
            "the memory is shared in place; copy the result instead",
        ));
    }
    Ok(())
}
