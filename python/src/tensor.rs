//! A run's output, whose memory numpy takes over through the array interface.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tensmith::DType;

#[pyclass(frozen, module = "tensmith._native")]
pub struct Tensor {
    /// Never read or cloned again, since Python may write to it.
    tensor: tensmith::Tensor,
    address: usize,
}

impl From<tensmith::Tensor> for Tensor {
    fn from(mut tensor: tensmith::Tensor) -> Tensor {
        let address = tensor.bytes_mut().as_mut_ptr().expose_provenance();
        Tensor { tensor, address }
    }
}

#[pymethods]
impl Tensor {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.tensor.dtype().name()
    }

    /// numpy has no code for `bf16`, which therefore shows as `u16`.
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dtype = self.tensor.dtype();
        let kind = match dtype {
            DType::Bool => 'b',
            DType::F16 | DType::F32 | DType::F64 => 'f',
            _ if dtype.is_signed() => 'i',
            _ => 'u',
        };
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, self.tensor.shape())?)?;
        interface.set_item("typestr", format!("<{kind}{}", dtype.size_bytes()))?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }
}
