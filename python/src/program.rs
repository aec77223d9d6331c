//! Compiling, running and explaining.
//!
//! Invariant: a run never writes to memory that it also reads, or writes twice.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyCapsule, PyDict};
use tensmith::{Inputs, Listing, Processor, RunOptions, TensorMut, TensorRef, Tensors, ValueInfo};

use crate::dim::Size;
use crate::dlpack::Lent;
use crate::error::{InputError, OptionsError, raise};
use crate::interrupt::{abandoning, cancelling};
use crate::model::Model;
use crate::tensor::Tensor;

type Capsules<'py> = Vec<(PyBackedStr, Bound<'py, PyCapsule>)>;
type Described = (String, Option<&'static str>, Option<Vec<Size>>);

#[pyfunction]
pub fn compile(py: Python<'_>, model: &Model, options: &Bound<'_, PyDict>) -> PyResult<Program> {
    let (model, options) = (model.0.clone(), crate::options::read(options)?);
    abandoning(py, move || tensmith::compile(model, &options))?.map(Program).map_err(raise)
}

#[pyclass(frozen, module = "tensmith._native")]
pub struct Program(pub tensmith::Program);

#[pymethods]
impl Program {
    fn inputs(&self) -> Vec<Described> {
        self.0.inputs().iter().map(describe).collect()
    }

    fn outputs(&self) -> Vec<Described> {
        self.0.outputs().iter().map(describe).collect()
    }

    fn notes(&self) -> Vec<String> {
        self.0.notes()
    }

    /// Writes the outputs that have a place, and returns the others.
    fn run(
        &self,
        py: Python<'_>,
        inputs: Capsules<'_>,
        outputs: Capsules<'_>,
        dims: Vec<(PyBackedStr, usize)>,
    ) -> PyResult<Vec<(String, Tensor)>> {
        run(py, &inputs, &outputs, &dims, |read, places, options| self.0.run_with(read, places, options))
    }

    fn instance(&self) -> PyResult<Instance> {
        Ok(Instance(Mutex::new(self.0.instance().map_err(raise)?)))
    }

    #[pyo3(signature = (inputs = None))]
    fn explain(&self, py: Python<'_>, inputs: Option<Capsules<'_>>) -> PyResult<Explanation> {
        let Some(inputs) = inputs else { return self.0.explain().map(Explanation).map_err(raise) };
        let lent = borrow("input", &inputs)?;
        let inputs = as_inputs(&lent)?;
        py.detach(|| self.0.explain_for(&inputs)).map(Explanation).map_err(raise)
    }
}

#[pyclass(frozen, module = "tensmith._native")]
pub struct Instance(Mutex<tensmith::Instance>);

#[pymethods]
impl Instance {
    fn run(
        &self,
        py: Python<'_>,
        inputs: Capsules<'_>,
        outputs: Capsules<'_>,
        dims: Vec<(PyBackedStr, usize)>,
    ) -> PyResult<Vec<(String, Tensor)>> {
        run(py, &inputs, &outputs, &dims, |read, places, options| self.lock().run_with(read, places, options))
    }

    fn reset(&self, py: Python<'_>) {
        py.detach(|| self.lock().reset_state());
    }
}

impl Instance {
    /// Only without the GIL, which the thread that has the lock may be waiting for.
    fn lock(&self) -> MutexGuard<'_, tensmith::Instance> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn run(
    py: Python<'_>,
    inputs: &Capsules<'_>,
    outputs: &Capsules<'_>,
    dims: &[(PyBackedStr, usize)],
    run_with: impl FnOnce(Inputs<'_>, &mut [(&str, TensorMut<'_>)], &RunOptions<'_>) -> tensmith::Result<Tensors>
    + Send,
) -> PyResult<Vec<(String, Tensor)>> {
    let (read, written) = (borrow("input", inputs)?, borrow("output", outputs)?);
    check_apart(&read, &written)?;
    let mut places = Vec::with_capacity(written.len());
    for (name, place) in &written {
        // SAFETY: `check_apart` found that no other tensor of this run shares its memory.
        let place = unsafe { place.as_mut() }.map_err(|cause| unusable("output", name, &cause))?;
        places.push((*name, place));
    }
    let read = as_inputs(&read)?;
    let options = dims.iter().fold(RunOptions::new(), |options, (name, size)| options.dim(name, *size));
    let made = cancelling(py, |token| run_with(&read, &mut places, &options.cancel(token)))?;
    Ok(made.map_err(raise)?.into_iter().map(|(name, tensor)| (name, tensor.into())).collect())
}

fn describe(info: &ValueInfo) -> Described {
    let shape = info.shape().map(|shape| shape.iter().copied().map(Size).collect());
    (info.name().to_owned(), info.dtype().map(|dtype| dtype.name()), shape)
}

fn unusable(role: &str, name: &str, cause: &str) -> PyErr {
    InputError::new_err(format!("{role} `{name}` {cause}"))
}

fn borrow<'a>(role: &str, capsules: &'a Capsules<'_>) -> PyResult<Vec<(&'a str, Lent)>> {
    let borrow = |(name, capsule): &'a (PyBackedStr, Bound<'_, PyCapsule>)| {
        Ok((&**name, Lent::new(capsule).map_err(|cause| unusable(role, name, &cause))?))
    };
    capsules.iter().map(borrow).collect()
}

fn as_inputs<'a>(lent: &'a [(&'a str, Lent)]) -> PyResult<Vec<(&'a str, TensorRef<'a>)>> {
    lent.iter().map(|(name, tensor)| Ok((*name, tensor.as_ref().map_err(raise)?))).collect()
}

fn check_apart(read: &[(&str, Lent)], written: &[(&str, Lent)]) -> PyResult<()> {
    for (position, (name, place)) in written.iter().enumerate() {
        if let Some((other, _)) =
            read.iter().chain(&written[..position]).find(|(_, other)| place.overlaps(other))
        {
            return Err(unusable(
                "output",
                name,
                &format!("shares memory with `{other}`\nhelp: give it its own array"),
            ));
        }
    }
    Ok(())
}

#[pyclass(frozen, module = "tensmith._native")]
pub struct Explanation(tensmith::Explanation);

#[pymethods]
impl Explanation {
    fn report(&self) -> String {
        self.0.to_string()
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn to_html(&self) -> String {
        self.0.to_html()
    }

    fn listing(&self, stage: &str) -> PyResult<String> {
        let listing = match stage {
            "ir" => Listing::Ir,
            "optimized" => Listing::Optimized,
            "schedule" => Listing::Schedule,
            "kernels" => Listing::Kernels,
            "clif" => Listing::Clif(Processor::host().map_err(raise)?),
            "asm" => Listing::Asm(Processor::host().map_err(raise)?),
            "cuda" => Listing::Cuda,
            _ => {
                let help = "help: use ir, optimized, schedule, kernels, clif, asm or cuda";
                return Err(OptionsError::new_err(format!("there is no stage named `{stage}`\n{help}")));
            }
        };
        self.0.listing(listing).map_err(raise)
    }
}
