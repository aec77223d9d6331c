//! The versions of a model whose structure depends on its inputs: on the value of one that sets a shape,
//! on an undeclared shape, or on whether one with a default is given.
//!
//! Invariant: a version runs only on inputs that agree with everything that it was compiled for, and
//! the number of versions kept is bounded.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use tensmith_ir::fork::Lock;
use tensmith_ir::{Tensor, TensorRef};
use tensmith_onnx::ImportOptions;
use tensmith_runtime::Executable;

use crate::model::ImportFailure;
use crate::plan::{Plan, Planner};
use crate::{Error, ErrorKind, Inputs, Model, Result};

const COMPILED_FOR_SHAPES: &str = "the sizes of some inputs did not fit the general program, and each such set of shapes is compiled by itself";

/// One compiled form of a model.
pub(crate) struct Version {
    pub(crate) assumed: ImportOptions,
    pub(crate) plan: Arc<Plan>,
    pub(crate) executable: Executable,
}

/// Which shapes of the inputs a version is compiled for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shapes {
    /// The declared ones, as far as the importer can do with them.
    Declared,
    Given,
}

impl Version {
    fn has_fixed_shapes(&self) -> bool {
        self.plan.source.signature().all(|input| input.ty.shape.iter().all(|size| size.as_const().is_some()))
    }

    fn serves(&self, inputs: Inputs<'_>, given_defaults: &BTreeSet<String>) -> bool {
        let has_shape =
            |(name, shape): (&String, &Vec<usize>)| find(inputs, name).is_some_and(|x| x.shape() == shape);
        let has_value = |(name, value): (&String, &Tensor)| {
            find(inputs, name)
                .is_some_and(|x| x.shape() == value.shape() && x.to_tensor().is_ok_and(|x| x == *value))
        };
        self.assumed.given_defaults == *given_defaults
            && self.assumed.input_shapes.iter().all(has_shape)
            && self.assumed.input_values.iter().all(has_value)
    }

    /// Calls `run` on those of `inputs` that did not become constants.
    pub(crate) fn with_inputs<T>(&self, inputs: Inputs<'_>, run: impl FnOnce(Inputs<'_>) -> T) -> T {
        if self.assumed.input_values.is_empty() {
            return run(inputs);
        }
        let is_live = |(name, _): &(&str, TensorRef<'_>)| !self.assumed.input_values.contains_key(*name);
        run(&inputs.iter().copied().filter(is_live).collect::<Vec<_>>())
    }
}

/// The versions compiled for past runs, the last used first.
#[derive(Default)]
pub(crate) struct Versions(Lock<VecDeque<Arc<Version>>>);

impl Versions {
    /// The version for `inputs`, which is planned and then made by `load` if there is none yet.
    pub(crate) fn select(
        &self,
        planner: &Planner,
        inputs: Inputs<'_>,
        shapes: Shapes,
        load: impl FnOnce(ImportOptions, Plan) -> Result<Arc<Version>>,
    ) -> Result<Arc<Version>> {
        let given = given_defaults(&planner.model, inputs);
        let mut versions = self.0.lock();
        let found = versions.iter().position(|version| {
            version.serves(inputs, &given) && (shapes == Shapes::Declared || version.has_fixed_shapes())
        });
        let version = match found.and_then(|position| versions.remove(position)) {
            Some(version) => version,
            None => {
                // Other threads go on running the versions that exist while this one compiles.
                drop(versions);
                let (assumed, plan) = specialize(planner, inputs, shapes)?;
                let version = load(assumed, plan)?;
                versions = self.0.lock();
                versions.retain(|other| other.assumed != version.assumed);
                version
            }
        };
        versions.push_front(version.clone());
        versions.truncate(planner.options.max_specializations);
        Ok(version)
    }

    pub(crate) fn all(&self) -> Vec<Arc<Version>> {
        self.0.lock().iter().cloned().collect()
    }
}

/// Plans the model, showing the importer as little of `inputs` as it asks for.
pub(crate) fn specialize(
    planner: &Planner,
    inputs: Inputs<'_>,
    shapes: Shapes,
) -> Result<(ImportOptions, Plan)> {
    let mut assumed = planner.import_options();
    assumed.given_defaults = given_defaults(&planner.model, inputs);
    if shapes == Shapes::Given {
        let declared = planner.model.inputs().iter().map(|input| input.name());
        assumed.input_shapes =
            declared.filter_map(|name| Some((name.into(), find(inputs, name)?.shape().to_vec()))).collect();
    }
    loop {
        let (values, shapes, error) = match planner.plan(&assumed) {
            Ok(mut plan) => {
                plan.notes.extend((shapes == Shapes::Given).then(|| COMPILED_FOR_SHAPES.into()));
                return Ok((assumed, plan));
            }
            Err(ImportFailure::Failed(error)) => return Err(error),
            Err(ImportFailure::Needs { values, shapes, error }) => (values, shapes, error),
        };
        let known_before = assumed.input_values.len() + assumed.input_shapes.len();
        for name in values {
            let value = find(inputs, &name).ok_or_else(|| error.clone())?;
            check_declaration(&planner.model, &name, value)?;
            assumed.input_values.insert(name, value.to_tensor()?);
        }
        for name in shapes {
            let value = find(inputs, &name).ok_or_else(|| error.clone())?;
            check_declaration(&planner.model, &name, value)?;
            assumed.input_shapes.insert(name, value.shape().to_vec());
        }
        if assumed.input_values.len() + assumed.input_shapes.len() == known_before {
            return Err(error);
        }
    }
}

/// The importer replaces the declaration with what it is shown, so no run would test it.
fn check_declaration(model: &Model, name: &str, value: TensorRef<'_>) -> Result<()> {
    let Some(declared) = model.inputs().iter().find(|input| input.name() == name) else { return Ok(()) };
    let fits = |shape: &[tensmith_ir::Dim]| {
        shape.len() == value.shape().len()
            && shape
                .iter()
                .zip(value.shape())
                .all(|(dim, &size)| dim.as_const().is_none() || *dim == size.into())
    };
    if declared.dtype().is_none_or(|dtype| dtype == value.dtype()) && declared.shape().is_none_or(fits) {
        return Ok(());
    }
    let given = format!("{}{:?}", value.dtype(), value.shape());
    Err(Error::new(
        ErrorKind::Input,
        format!("input `{name}` is {given}, but the model declares `{declared}`"),
    ))
}

fn given_defaults(model: &Model, inputs: Inputs<'_>) -> BTreeSet<String> {
    let optional = model.inputs().iter().filter(|input| input.default().is_some());
    optional
        .filter(|input| find(inputs, input.name()).is_some())
        .map(|input| input.name().to_owned())
        .collect()
}

pub(crate) fn find<'a>(inputs: Inputs<'a>, name: &str) -> Option<TensorRef<'a>> {
    inputs.iter().find(|(given, _)| *given == name).map(|&(_, tensor)| tensor)
}
