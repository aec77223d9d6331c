//! PyTorch's tensors as weights, and a watch for writes to them.
//!
//! Invariant: every graph that is given one [`Weight`] holds the same storage, which is how the runtime knows
//! that they can share its packed form.

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dlpack::Lent;
use crate::error::{UnsupportedError, raise};

#[pyclass(frozen, module = "tensmith._native")]
pub struct Weight(pub tensmith::Tensor);

#[pymethods]
impl Weight {
    #[new]
    fn new(capsule: &Bound<'_, PyCapsule>) -> PyResult<Weight> {
        borrow(capsule)?.into_shared().map(Weight).map_err(raise)
    }
}

/// Pieces of memory, each with a copy of what it held at first.
#[pyclass(frozen, module = "tensmith._native")]
pub struct Watch(Vec<(Lent, Vec<u8>)>);

#[pymethods]
impl Watch {
    /// Each piece is a vector, or a matrix whose rows are contiguous.
    #[new]
    fn new(pieces: Vec<Bound<'_, PyCapsule>>) -> PyResult<Watch> {
        let watched = pieces.iter().map(|capsule| {
            let piece = borrow(capsule)?;
            let copy = piece.rows().collect::<Vec<_>>().concat();
            Ok((piece, copy))
        });
        watched.collect::<PyResult<_>>().map(Watch)
    }

    fn has_changed(&self) -> bool {
        self.0.iter().any(|(piece, copy)| {
            let mut rest = &copy[..];
            piece.rows().any(|row| rest.split_off(..row.len()) != Some(row))
        })
    }
}

fn borrow(capsule: &Bound<'_, PyCapsule>) -> PyResult<Lent> {
    Lent::new(capsule).map_err(|cause| UnsupportedError::new_err(format!("a weight {cause}")))
}
