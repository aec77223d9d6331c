//! Runs on tensors that are in a GPU's memory, in the order of a stream of the caller's.
//!
//! Invariant: only `tensmith.pytorch` calls this, and it describes nothing but PyTorch's live tensors.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tensmith::{DType, Device, DeviceTensor, RunOptions, Stream};

use crate::error::{InputError, raise};
use crate::program::Program;

/// A name, an address, a dtype, a shape and its strides.
type Described = (PyBackedStr, u64, PyBackedStr, Vec<usize>, Vec<usize>);

/// Raises, with the reason, unless programs can run on the CUDA GPU with this number.
#[pyfunction]
pub fn open_gpu(py: Python<'_>, ordinal: usize) -> PyResult<()> {
    py.detach(|| Device::cuda(ordinal).usable_bytes()).map(drop).map_err(raise)
}

/// An instance of a program that was compiled with `tensors_on_device`.
#[pyclass(frozen, module = "tensmith._native")]
pub struct Resident(Mutex<tensmith::Instance>);

#[pymethods]
impl Resident {
    #[new]
    fn new(program: &Program) -> PyResult<Resident> {
        Ok(Resident(Mutex::new(program.0.instance().map_err(raise)?)))
    }

    fn run(
        &self,
        py: Python<'_>,
        inputs: Vec<Described>,
        outputs: Vec<Described>,
        workspace: (u64, usize),
        stream: usize,
    ) -> PyResult<()> {
        let (address, bytes) = workspace;
        // SAFETY: this is the module's invariant, and the workspace is a new tensor.
        let mut workspace = unsafe { DeviceTensor::from_raw(address, DType::U8, &[bytes], None) };
        let (read, mut written) = (borrow(&inputs)?, borrow(&outputs)?);
        let read: Vec<_> = read.iter().map(|(name, tensor)| (*name, tensor)).collect();
        let mut written: Vec<_> = written.iter_mut().map(|(name, tensor)| (*name, tensor)).collect();
        // SAFETY: it is PyTorch's current stream, in whose order PyTorch uses and frees tensors. The
        // caller never runs an instance that was captured at sizes for which it would have to grow.
        let options = RunOptions::new().stream(unsafe { Stream::from_raw(stream) });
        py.detach(|| self.instance().run_in_workspace(&read, &mut written, &mut workspace, &options))
            .map_err(raise)
    }

    fn workspace_bytes(&self, py: Python<'_>, inputs: Vec<Described>) -> PyResult<u64> {
        let read = borrow(&inputs)?;
        let read: Vec<_> = read.iter().map(|(name, tensor)| (*name, tensor)).collect();
        py.detach(|| self.instance().workspace_bytes(&read, &RunOptions::new())).map_err(raise)
    }
}

impl Resident {
    fn instance(&self) -> MutexGuard<'_, tensmith::Instance> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn borrow(tensors: &[Described]) -> PyResult<Vec<(&str, DeviceTensor)>> {
    let borrowed = tensors.iter().map(|(name, address, dtype, shape, strides)| {
        let dtype = DType::from_name(dtype).filter(|_| shape.len() == strides.len());
        let dtype = dtype.ok_or_else(|| InputError::new_err(format!("`{name}` is described wrongly")))?;
        // SAFETY: this is the module's invariant, and each output is a new tensor.
        Ok((&**name, unsafe { DeviceTensor::from_raw(*address, dtype, shape, Some(strides)) }))
    });
    borrowed.collect()
}
