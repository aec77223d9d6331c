//! Symbolic sizes, with Python's arithmetic.
//!
//! Invariant: a size that depends on no symbol reaches Python as an `int`, so `==` on shapes works.

use std::convert::Infallible;

use pyo3::prelude::*;
use tensmith::Symbol;

/// A size that depends on a symbol. `==` says whether two are spelled alike; there is no order.
#[pyclass(frozen, eq, hash, module = "tensmith._native")]
#[derive(PartialEq, Eq, Hash)]
pub struct Dim(pub tensmith::Dim);

/// An `int` or a [`Dim`].
#[derive(Clone, Copy)]
pub struct Size(pub tensmith::Dim);

impl<'a, 'py> FromPyObject<'a, 'py> for Size {
    type Error = PyErr;

    fn extract(value: Borrowed<'a, 'py, PyAny>) -> PyResult<Size> {
        match value.cast::<Dim>() {
            Ok(dim) => Ok(Size(dim.get().0)),
            Err(_) => Ok(Size(value.extract::<i64>()?.into())),
        }
    }
}

impl<'py> IntoPyObject<'py> for Size {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self.0.as_const() {
            Some(value) => {
                value.into_pyobject(py).map(Bound::into_any).map_err(|never: Infallible| match never {})
            }
            None => Bound::new(py, Dim(self.0)).map(Bound::into_any),
        }
    }
}

#[pymethods]
impl Dim {
    #[new]
    fn new(name: &str, least: i64, greatest: i64) -> Dim {
        Dim(Symbol::ranged(name, least, greatest).into())
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }

    fn __neg__(&self) -> Size {
        Size(-self.0)
    }

    fn __add__(&self, other: Size) -> Size {
        Size(self.0 + other.0)
    }

    fn __radd__(&self, other: Size) -> Size {
        Size(other.0 + self.0)
    }

    fn __sub__(&self, other: Size) -> Size {
        Size(self.0 - other.0)
    }

    fn __rsub__(&self, other: Size) -> Size {
        Size(other.0 - self.0)
    }

    fn __mul__(&self, other: Size) -> Size {
        Size(self.0 * other.0)
    }

    fn __rmul__(&self, other: Size) -> Size {
        Size(other.0 * self.0)
    }

    fn __floordiv__(&self, other: Size) -> Size {
        Size(self.0.floor_div(other.0))
    }

    fn __rfloordiv__(&self, other: Size) -> Size {
        Size(other.0.floor_div(self.0))
    }

    fn __mod__(&self, other: Size) -> Size {
        Size(self.0.modulo(other.0))
    }

    fn __rmod__(&self, other: Size) -> Size {
        Size(other.0.modulo(self.0))
    }
}

#[pyfunction]
pub fn minimum(a: Size, b: Size) -> Size {
    Size(a.0.minimum(b.0))
}

#[pyfunction]
pub fn maximum(a: Size, b: Size) -> Size {
    Size(a.0.maximum(b.0))
}

/// Whether `a <= b` can be proved.
#[pyfunction]
pub fn is_at_most(a: Size, b: Size) -> bool {
    a.0.at_most(b.0).is_yes()
}
