//! Models before they are compiled.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::error::raise;

#[pyclass(frozen, module = "tensmith._native")]
pub struct Model(pub tensmith::Model);

#[pymethods]
impl Model {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Model> {
        py.detach(|| tensmith::Model::open(path)).map(Model).map_err(raise)
    }

    /// The weights stay in `contents`.
    #[staticmethod]
    fn from_bytes(py: Python<'_>, contents: PyBackedBytes) -> PyResult<Model> {
        py.detach(|| tensmith::Model::from_bytes(contents)).map(Model).map_err(raise)
    }

    #[staticmethod]
    fn parse(py: Python<'_>, text: &str) -> PyResult<Model> {
        py.detach(|| tensmith::Model::parse(text)).map(Model).map_err(raise)
    }

    fn external_files(&self) -> Vec<&str> {
        self.0.external_files()
    }
}
