//! Models before they are compiled.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::error::raise;
use crate::interrupt::abandoning;

/// The path in the Hugging Face cache of `OWNER/REPO/FILE`.
#[pyfunction]
pub fn download(py: Python<'_>, address: String) -> PyResult<PathBuf> {
    abandoning(py, move || tensmith::hub::download_model(&address))?.map_err(raise)
}

#[pyclass(frozen, module = "tensmith._native")]
pub struct Model(pub tensmith::Model);

#[pymethods]
impl Model {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Model> {
        py.detach(|| tensmith::Model::open(path)).map(Model).map_err(raise)
    }

    #[staticmethod]
    fn map(py: Python<'_>, path: PathBuf) -> PyResult<Model> {
        // SAFETY: only `map_weights` leads here, whose user undertakes to leave the files alone.
        py.detach(|| unsafe { tensmith::Model::map(path) }).map(Model).map_err(raise)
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

    fn metadata(&self) -> Vec<(String, String)> {
        self.0.metadata().to_vec()
    }

    fn select_outputs(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Model> {
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        py.detach(|| self.0.select_outputs(&names)).map(Model).map_err(raise)
    }

    /// The contents of each file by location, the main one first.
    fn files<'py>(&self, py: Python<'py>) -> PyResult<Vec<(String, Bound<'py, PyBytes>)>> {
        let read = |(location, file): (String, tensmith::Tensor)| {
            let fill = |into: &mut [u8]| py.detach(|| file.read_bytes(0, into)).map_err(raise);
            Ok((location, PyBytes::new_with(py, file.size_bytes(), fill)?))
        };
        self.0.files().map_err(raise)?.into_iter().map(read).collect()
    }
}
