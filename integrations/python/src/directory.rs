//! A directory's settings, and a router's way to ask it.

use pyo3::prelude::*;

use crate::arguments::{BytesOrText, seconds};
use crate::errors::exception;
use crate::model::Model;
use crate::process::Local;
use crate::results;
use crate::tls::TlsConfig;

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct DirectoryConfig(pub(crate) kvferry::DirectoryConfig);

#[pymethods]
impl DirectoryConfig {
    #[new]
    #[pyo3(signature = (
        url, *, tenant = "", group = None, lease = None, timeout = None, holder_timeout = None, tls = None
    ))]
    fn new(
        url: &str,
        tenant: &str,
        group: Option<&str>,
        lease: Option<f64>,
        timeout: Option<f64>,
        holder_timeout: Option<f64>,
        tls: Option<&TlsConfig>,
    ) -> PyResult<Self> {
        type Native = kvferry::DirectoryConfig;
        let mut config = group.into_iter().fold(Native::new(url).tenant(tenant), Native::group);
        config = lease.map(seconds).transpose()?.into_iter().fold(config, Native::lease);
        config = timeout.map(seconds).transpose()?.into_iter().fold(config, Native::timeout);
        config = tls.map(|it| it.0.clone()).into_iter().fold(config, Native::tls);
        let holder_timeout = holder_timeout.map(seconds).transpose()?;
        Ok(Self(holder_timeout.into_iter().fold(config, Native::holder_timeout)))
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Directory(Local<kvferry::Directory>);

#[pymethods]
impl Directory {
    #[new]
    fn new(config: &DirectoryConfig, model: &Model, block_tokens: u32) -> PyResult<Self> {
        let directory = kvferry::Directory::new(&config.0, &model.0, block_tokens);
        Ok(Self(Local::new(directory.map_err(exception)?)))
    }

    fn lookup<'py>(
        &self,
        py: Python<'py>,
        keys: Vec<BytesOrText>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let directory = self.0.get()?;
        let holders = py.detach(|| directory.lookup(&keys)).map_err(exception)?;
        holders.iter().map(|holder| results::holder(py, holder)).collect()
    }
}
