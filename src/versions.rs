//! The versions of a model whose structure depends on its inputs: on the value of one that sets a shape,
//! on an undeclared shape, on whether one with a default is given, or on a size that is not an ordinary one.
//!
//! Invariant: a version runs only on inputs that agree with everything that it was compiled for, and
//! the number of versions kept is bounded.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use smallvec::SmallVec;
use tensmith_ir::fork::Lock;
use tensmith_ir::{Bindings, DimError, Tensor, TensorRef};
use tensmith_onnx::{ImportOptions, RANDOM_KEYS};
use tensmith_runtime::{Executable, RunError};

use crate::model::ImportFailure;
use crate::plan::{Compilation, Planner};
use crate::random::RunKeys;
use crate::{Error, ErrorKind, Inputs, Model, Result};

const COMPILED_FOR_SHAPES: &str = "the sizes of some inputs did not fit the general program, and each such set of shapes is compiled by itself";

/// A run with this many inputs lists them without allocating.
const LISTED_INPUTS: usize = 16;

/// One compiled form of a model.
pub(crate) struct Version {
    pub(crate) assumed: ImportOptions,
    pub(crate) plan: Arc<Compilation>,
    pub(crate) executable: Executable,
    /// Whether it takes [`RANDOM_KEYS`].
    pub(crate) draws: bool,
    /// Whether it has branches or loops, whose checks are their own.
    has_regions: bool,
}

/// Which shapes of the inputs a version is compiled for.
#[derive(Clone, Copy, Default, PartialEq)]
enum Shapes {
    /// The declared ones, as far as the importer can do with them.
    #[default]
    Declared,
    Given,
    /// The given ones, and any size that data decides may be 1 and broadcast.
    GivenWithLateOnes,
}

/// What a run has found out that it needs of a version. By default, that is nothing.
///
/// The fastest version assumes that sizes are ordinary: that two which share a name or meet in a broadcast are
/// equal, for one. ONNX allows more, so a run that breaks an assumption goes on to a version without it.
#[derive(Default)]
pub(crate) struct Needs {
    shapes: Shapes,
    /// The named sizes that are 1, and may broadcast. The others stay symbols.
    ones: BTreeSet<String>,
    wrong_guesses: BTreeSet<String>,
}

/// What was learned from a run's failure.
#[derive(PartialEq)]
pub(crate) enum Lesson {
    WrongGuess,
    UnusualSizes,
}

impl Needs {
    /// Asks for more, if another version could run where `version` failed. Each need is added only once.
    pub(crate) fn learn(
        &mut self,
        model: &Model,
        version: &Version,
        inputs: Inputs<'_>,
        failure: &RunError,
    ) -> Option<Lesson> {
        let graph = &version.plan.source;
        if !graph.updates.is_empty() {
            return None;
        }
        if let RunError::Dim(DimError::CheckFailed { node, .. }) = failure
            && version.plan.guesses.contains(node)
            && self.wrong_guesses.insert(node.clone())
        {
            return Some(Lesson::WrongGuess);
        }
        match failure {
            _ if !model.is_onnx() => return None,
            RunError::Dim(DimError::CheckFailed { .. }) => {}
            // The expression for a size has grown too large to keep. With fixed shapes it is a number.
            RunError::Dim(DimError::Overflow(size)) if !size.is_valid() => {}
            RunError::Mismatch { .. }
                if self.shapes == Shapes::Declared && has_two_sizes_of_one_name(model, inputs) => {}
            _ => return None,
        }
        let ones = ones_behind(failure, version, inputs);
        self.shapes = match self.shapes {
            Shapes::Declared if !ones.is_subset(&self.ones) => {
                self.ones.extend(ones);
                Shapes::Declared
            }
            Shapes::Declared if !version.has_fixed_shapes() => Shapes::Given,
            Shapes::Declared | Shapes::Given if !graph.symbols().is_empty() => Shapes::GivenWithLateOnes,
            _ => return None,
        };
        // With other shapes, other things are guessed.
        self.wrong_guesses.clear();
        Some(Lesson::UnusualSizes)
    }

    fn are_met_by(&self, planner: &Planner, version: &Version) -> bool {
        let ones =
            version.assumed.fixed_dims.keys().filter(|&name| !planner.options.fixed_dims.contains_key(name));
        (self.shapes == Shapes::Declared || version.has_fixed_shapes())
            && ones.eq(&self.ones)
            && version.assumed.broadcasts_at_run_time == (self.shapes == Shapes::GivenWithLateOnes)
            && version.assumed.wrong_guesses == self.wrong_guesses
    }
}

/// The named sizes that are 1 in `inputs`, among those that the node which failed has a check on.
fn ones_behind(failure: &RunError, version: &Version, inputs: Inputs<'_>) -> BTreeSet<String> {
    let RunError::Dim(DimError::CheckFailed { node, .. }) = failure else { return BTreeSet::new() };
    let schedule = &version.plan.schedule;
    let checks = schedule.checks.iter().filter(|check| *check.node == **node);
    let checked: Vec<_> =
        checks.flat_map(|check| check.left.symbols().iter().chain(check.right.symbols())).collect();
    let mut ones = BTreeSet::new();
    for (input, _) in &schedule.inputs {
        let given = find(inputs, &input.name).map_or(&[][..], |tensor| tensor.shape());
        let symbols = input
            .ty
            .shape
            .iter()
            .zip(given)
            .filter(|(_, size)| **size == 1)
            .filter_map(|(dim, _)| dim.as_symbol());
        ones.extend(
            symbols.filter(|symbol| checked.contains(&symbol)).map(|symbol| symbol.name().to_owned()),
        );
    }
    ones
}

/// The standard forbids this, but exporters write it and ONNX Runtime runs it.
fn has_two_sizes_of_one_name(model: &Model, inputs: Inputs<'_>) -> bool {
    let mut sizes = Bindings::new();
    for declared in model.inputs() {
        let given = find(inputs, declared.name()).map_or(&[][..], |tensor| tensor.shape());
        for (dim, &size) in declared.shape().unwrap_or_default().iter().zip(given) {
            let Some(symbol) = dim.as_symbol() else { continue };
            let size = crate::options::signed(size);
            if sizes.get(symbol).is_some_and(|earlier| earlier != size) {
                return true;
            }
            // A size outside its limits is reported by the run.
            let _ = sizes.bind(symbol, size);
        }
    }
    false
}

impl Version {
    pub(crate) fn new(assumed: ImportOptions, plan: Arc<Compilation>, executable: Executable) -> Version {
        let draws = plan.source.signature().any(|input| input.name == RANDOM_KEYS);
        let has_regions = plan.source.nodes().any(|(_, node)| !node.op.regions().is_empty());
        Version { assumed, plan, executable, draws, has_regions }
    }

    /// A workspace, with the state at zero and nothing in what is carried.
    pub(crate) fn instance(&self) -> Result<tensmith_runtime::Instance, RunError> {
        let mut instance = self.executable.instance()?;
        self.empty_carried(&mut instance)?;
        Ok(instance)
    }

    pub(crate) fn empty_carried(&self, instance: &mut tensmith_runtime::Instance) -> Result<(), RunError> {
        self.plan.lengths.iter().try_for_each(|(length, _)| instance.set_dim(length.name(), 0))
    }

    /// Makes what a run has just added to the carried values a part of the next run's inputs.
    pub(crate) fn advance(&self, instance: &mut tensmith_runtime::Instance) -> Result<(), RunError> {
        for &(length, next) in &self.plan.lengths {
            instance.set_dim(length.name(), instance.last_size(next)?)?;
        }
        Ok(())
    }

    fn has_fixed_shapes(&self) -> bool {
        self.plan.source.signature().all(|input| input.ty.shape.iter().all(|size| size.as_const().is_some()))
    }

    /// None unless `inputs` alone settle every check, so that a run will not go on to another version.
    pub(crate) fn output_shapes(&self, inputs: Inputs<'_>) -> Option<Vec<Vec<usize>>> {
        let schedule = &self.plan.schedule;
        let mut sizes = Bindings::new();
        let declared =
            schedule.inputs.iter().map(|(input, _)| input).filter(|input| input.name != RANDOM_KEYS);
        for input in declared.clone() {
            for (dim, &size) in input.ty.shape.iter().zip(find(inputs, &input.name)?.shape()) {
                if let Some(symbol) = dim.as_symbol() {
                    sizes.bind(symbol, crate::options::signed(size)).ok()?;
                }
            }
        }
        for input in declared {
            if sizes.eval_shape(&input.ty.shape).ok()? != find(inputs, &input.name)?.shape() {
                return None;
            }
        }
        if self.has_regions || schedule.checks.iter().any(|check| check.test(&sizes).is_err()) {
            return None;
        }
        schedule.outputs.iter().map(|output| sizes.eval_shape(&output.ty.shape).ok()).collect()
    }

    fn serves(&self, inputs: Inputs<'_>, given_defaults: &BTreeSet<String>) -> bool {
        let has_shape =
            |(name, shape): (&String, &Vec<usize>)| find(inputs, name).is_some_and(|x| x.shape() == shape);
        let has_value = |(name, value): (&String, &Tensor)| {
            find(inputs, name)
                .is_some_and(|x| x.shape() == value.shape() && x.to_tensor().is_ok_and(|x| x == *value))
        };
        self.assumed.given_defaults == *given_defaults
            && (self.assumed.inlines_switches || inputs.is_empty())
            && self.assumed.input_shapes.iter().all(has_shape)
            && self.assumed.input_values.iter().all(has_value)
    }

    /// Calls `run` on those of `inputs` that did not become constants, and on the keys if it takes them.
    pub(crate) fn with_inputs<T>(
        &self,
        inputs: Inputs<'_>,
        keys: &RunKeys<'_>,
        run: impl FnOnce(Inputs<'_>) -> T,
    ) -> T {
        if self.assumed.input_values.is_empty() && !self.draws {
            return run(inputs);
        }
        let mut taken = SmallVec::<[(&str, TensorRef<'_>); LISTED_INPUTS]>::new();
        for &(name, tensor) in
            inputs.iter().filter(|(name, _)| !self.assumed.input_values.contains_key(*name))
        {
            taken.push((name, tensor));
        }
        if self.draws {
            taken.push((RANDOM_KEYS, keys.tensor()));
        }
        run(&taken)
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
        needs: &Needs,
        load: impl FnOnce(ImportOptions, Compilation) -> Result<Arc<Version>>,
    ) -> Result<Arc<Version>> {
        let given = given_defaults(&planner.model, inputs);
        let mut versions = self.0.lock();
        let found = versions
            .iter()
            .position(|version| version.serves(inputs, &given) && needs.are_met_by(planner, version));
        let version = match found.and_then(|position| versions.remove(position)) {
            Some(version) => version,
            None => {
                // Other threads go on running the versions that exist while this one compiles.
                drop(versions);
                let (assumed, plan) = specialize(planner, inputs, needs)?;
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
    needs: &Needs,
) -> Result<(ImportOptions, Compilation)> {
    let mut assumed = planner.import_options();
    assumed.given_defaults = given_defaults(&planner.model, inputs);
    assumed.fixed_dims.extend(needs.ones.iter().map(|name| (name.clone(), 1)));
    assumed.wrong_guesses = needs.wrong_guesses.clone();
    assumed.broadcasts_at_run_time = needs.shapes == Shapes::GivenWithLateOnes;
    // With no inputs to look at, an `If` keeps both of its branches.
    assumed.inlines_switches = !inputs.is_empty();
    if needs.shapes != Shapes::Declared {
        let declared = planner.model.inputs().iter().map(|input| input.name());
        assumed.input_shapes =
            declared.filter_map(|name| Some((name.into(), find(inputs, name)?.shape().to_vec()))).collect();
    }
    loop {
        let (values, shapes, error) = match planner.plan(&assumed) {
            Ok(mut plan) => {
                plan.notes.extend((needs.shapes != Shapes::Declared).then(|| COMPILED_FOR_SHAPES.into()));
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
