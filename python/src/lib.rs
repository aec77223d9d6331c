//! `tensmith._native`: the part of the Python package that has to be Rust.
//!
//! Invariant: it binds and does not decide. Whatever takes time runs without the GIL, and Ctrl-C ends it.

#![cfg(feature = "extension")]

mod builder;
mod dim;
mod dlpack;
mod error;
mod interrupt;
mod model;
mod options;
mod ort;
mod program;
mod resident;
mod tensor;
mod weights;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::builder::Builder;
    #[pymodule_export]
    use crate::dim::{Dim, is_at_most, maximum, minimum};
    #[pymodule_export]
    use crate::dlpack::as_bfloat16;
    #[pymodule_export]
    use crate::model::{Model, download};
    #[pymodule_export]
    use crate::options::ThreadPool;
    #[pymodule_export]
    use crate::ort::Link;
    #[pymodule_export]
    use crate::program::{Explanation, Instance, Program, compile};
    #[pymodule_export]
    use crate::resident::{Resident, open_gpu};
    #[pymodule_export]
    use crate::tensor::Tensor;
    #[pymodule_export]
    use crate::weights::{Watch, Weight};

    /// Runs the `tensmith` command, and returns its exit status.
    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| tensmith_cli::run(arguments))
    }

    #[pymodule_init]
    fn add_version(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
