//! The graph builder, with every op called by its name in the text form.
//!
//! Invariant: a mistake raises at once and leaves the builder usable, so a caller can try an op.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString};
use tensmith::{DType, Datum, Expr, Scalar, Value};

use crate::dim::{Dim, Size};
use crate::error::{ModelError, UnsupportedError, raise};
use crate::model::Model;
use crate::weights::Weight;

/// Python refers to a value by its position in `values`.
#[pyclass(frozen, module = "tensmith._native")]
#[derive(Default)]
pub struct Builder(Mutex<State>);

#[derive(Default)]
struct State {
    graph: tensmith::Builder,
    values: Vec<Value>,
}

#[pymethods]
impl Builder {
    #[new]
    fn new() -> Builder {
        Builder::default()
    }

    fn input(
        &self,
        name: &str,
        dtype: &str,
        shape: Vec<Size>,
        strides: Option<Vec<Size>>,
    ) -> PyResult<usize> {
        let (dtype, shape) = (dtype_named(dtype)?, dims(shape));
        self.add(&[], |g, _| match strides {
            Some(strides) => Ok(g.strided_input(name, dtype, &shape, &dims(strides))),
            None => Ok(g.input(name, dtype, shape)),
        })
    }

    fn weight(&self, name: &str, weight: &Weight) -> PyResult<usize> {
        self.add(&[], |g, _| Ok(g.weight(name, weight.0.clone())))
    }

    /// A number, converted to `dtype` as the `cast` op would convert it.
    fn scalar(&self, dtype: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
        let exact = match value.cast::<PyFloat>() {
            Ok(float) => Scalar::from_f64(DType::F64, float.value()),
            Err(_) => {
                let integer: i128 = value.extract()?;
                Scalar::from_int(if integer < 0 { DType::I64 } else { DType::U64 }, integer)
            }
        };
        let dtype = dtype_named(dtype)?;
        self.add(&[], |g, _| Ok(g.literal(exact.cast(dtype))))
    }

    fn call(&self, name: &str, operands: Vec<usize>, attributes: Vec<Bound<'_, PyAny>>) -> PyResult<usize> {
        let attributes = attributes.iter().map(datum).collect::<PyResult<Vec<_>>>()?;
        self.add(&operands, |g, operands| Ok(g.call(name, operands, &attributes)))
    }

    fn type_of(&self, value: usize) -> (&'static str, Vec<Size>) {
        let state = self.lock();
        let ty = state.graph.expr(state.values[value]).ty();
        (ty.dtype.name(), ty.shape.into_iter().map(Size).collect())
    }

    fn set_origin(&self, name: &str) {
        self.lock().graph.set_origin(name);
    }

    fn output(&self, name: &str, value: usize) {
        let state = self.lock();
        state.graph.output(name, state.graph.expr(state.values[value]));
    }

    fn update_state(&self, input: usize, next: usize) {
        let state = self.lock();
        let [input, next] = [input, next].map(|value| state.graph.expr(state.values[value]));
        state.graph.update_state(input, next);
    }

    fn finish(&self) -> PyResult<Model> {
        Ok(Model(self.lock().graph.finish().map_err(raise)?.into()))
    }
}

impl Builder {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(
        &self,
        operands: &[usize],
        build: impl for<'g> FnOnce(&'g tensmith::Builder, &[Expr<'g>]) -> Result<Expr<'g>, String>,
    ) -> PyResult<usize> {
        let State { graph, values } = &mut *self.lock();
        let operands: Vec<Expr<'_>> = operands.iter().map(|&operand| graph.expr(values[operand])).collect();
        let built = build(graph, &operands);
        let built = graph.take_error().map_or(built, |mistake| Err(mistake.cause().to_owned()));
        values.push(built.map_err(ModelError::new_err)?.value().expect("only a mistake gives no value"));
        Ok(values.len() - 1)
    }
}

fn dims(sizes: Vec<Size>) -> Vec<tensmith::Dim> {
    sizes.into_iter().map(|size| size.0).collect()
}

fn dtype_named(name: &str) -> PyResult<DType> {
    DType::from_name(name).ok_or_else(|| UnsupportedError::new_err(format!("there is no dtype `{name}`")))
}

fn datum(value: &Bound<'_, PyAny>) -> PyResult<Datum> {
    Ok(if value.is_none() {
        Datum::Absent
    } else if value.is_instance_of::<PyBool>() {
        Datum::Bool(value.extract()?)
    } else if value.is_instance_of::<PyInt>() {
        Datum::Integer(value.extract()?)
    } else if let Ok(float) = value.cast::<PyFloat>() {
        float.value().into()
    } else if let Ok(dim) = value.cast::<Dim>() {
        dim.get().0.into()
    } else if value.is_instance_of::<PyString>() {
        let name: String = value.extract()?;
        DType::from_name(&name).map_or(Datum::Name(name), Datum::DType)
    } else {
        let items: Vec<Bound<'_, PyAny>> = value
            .extract()
            .map_err(|_| UnsupportedError::new_err("an attribute is known only at run time"))?;
        Datum::List(items.iter().map(datum).collect::<PyResult<_>>()?)
    })
}
