//! Compiled programs, and the ways to run one.
//!
//! Invariant: a program is immutable, but for the sequence that its random ops draw from. Whatever else a
//! run changes belongs to an [`Instance`].

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use tensmith_ir::{DimError, Graph, Tensor, TensorMut, TensorRef};
use tensmith_onnx::ImportOptions;
use tensmith_passes::cost::packed_bytes;
use tensmith_runtime::library::host_isa;
use tensmith_runtime::pool::Pool;
use tensmith_runtime::{CancelToken, CpuDevice, Executable, Limits, RunError};
use tensmith_schedule::{MemoryPlan, Schedule};

use crate::device::Purpose;
use crate::model::{ImportFailure, signature};
use crate::options::signed;
use crate::plan::{Compilation, Planner};
use crate::random::{KeySource, RunKeys};
use crate::versions::{Lesson, Needs, Version, Versions, specialize};
use crate::{Error, ErrorKind, Explanation, Instance, Model, Options, Result, Stream, Tensors, ValueInfo};

/// The inputs of a run, by name and in any order.
pub type Inputs<'a> = &'a [(&'a str, TensorRef<'a>)];

/// Compiles a model.
///
/// If an ONNX model's structure depends on its inputs, as where one is the target of a reshape, the work
/// is left to the first run with each value of those inputs.
pub fn compile(model: impl Into<Model>, options: &Options) -> Result<Program> {
    Program::new(Arc::new(Planner::new(model.into(), options, Purpose::Run)?), None)
}

/// A compiled model. It runs from any number of threads at once, and cloning is cheap.
#[derive(Clone)]
pub struct Program(pub(crate) Arc<Compiled>);

pub(crate) struct Compiled {
    pub(crate) planner: Arc<Planner>,
    pub(crate) pool: Arc<Pool>,
    devices: Vec<Arc<dyn tensmith_runtime::Device>>,
    /// The version for runs that give no optional input, or why there can be none.
    general: Result<Arc<Version>>,
    specialized: Versions,
    pub(crate) keys: KeySource,
    optional_inputs: HashSet<String>,
    inputs: Vec<ValueInfo>,
    outputs: Arc<[ValueInfo]>,
}

impl Program {
    /// `planned` is the plan of the general version, if that has been made.
    pub(crate) fn new(planner: Arc<Planner>, planned: Option<Arc<Compilation>>) -> Result<Program> {
        let pool = planner.options.threads.start()?;
        let devices = open_devices(&planner, &pool)?;
        let assumed = planner.import_options();
        let mut room = None;
        let mut make_room = |graph: &Graph| {
            if planner.machine.memory_bytes.iter().all(Option::is_none) {
                room = devices[planner.machine.first()].make_room(packed_bytes(graph));
            }
        };
        let general =
            match planned.map_or_else(|| planner.plan_after(&assumed, &mut make_room).map(Arc::new), Ok) {
                Ok(plan) => Ok(load(&planner, &devices, assumed, plan)?),
                Err(ImportFailure::Needs { error, .. }) => Err(error),
                Err(ImportFailure::Failed(error)) => return Err(error),
            };
        drop(room);

        let optional = || planner.model.inputs().iter().filter(|input| input.default().is_some());
        let (inputs, outputs) = match general.as_ref().map(|version| signature(&version.plan.source)) {
            Ok((inputs, outputs)) => (inputs.iter().cloned().chain(optional().cloned()).collect(), outputs),
            Err(_) => (planner.model.inputs().to_vec(), planner.model.outputs().into()),
        };
        let optional_inputs: HashSet<String> = optional().map(|input| input.name().to_owned()).collect();
        // Runs will compile this model again, and must find its weights whatever has become of the files.
        if general.is_err() || !optional_inputs.is_empty() {
            planner.model.keep_files()?;
        }
        let specialized = Versions::default();
        let keys = KeySource::new(planner.options.seed);
        Ok(Program(Arc::new(Compiled {
            planner,
            pool,
            devices,
            general,
            specialized,
            keys,
            optional_inputs,
            inputs,
            outputs,
        })))
    }

    /// What a run takes.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.0.inputs
    }

    /// What a run gives.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.0.outputs
    }

    /// What a user should be told: ops that left the requested device, the device that was chosen, limits
    /// that were hit. Versions compiled by runs add theirs.
    pub fn notes(&self) -> Vec<String> {
        let (mut seen, versions) = (HashSet::new(), self.versions());
        let notes = versions.iter().flat_map(|version| &version.plan.notes);
        notes.filter(|note| seen.insert(*note)).cloned().collect()
    }

    /// Runs the program on borrowed inputs, and returns its outputs.
    pub fn run(&self, inputs: Inputs<'_>) -> Result<Tensors> {
        self.run_with(inputs, &mut [], &RunOptions::new())
    }

    /// Runs the program into the caller's memory, which must have a place for each output. Once the
    /// program has run at these sizes, this allocates nothing.
    pub fn run_into(&self, inputs: Inputs<'_>, outputs: &mut [(&str, TensorMut<'_>)]) -> Result<()> {
        all_placed(self.run_with(inputs, outputs, &RunOptions::new())?)
    }

    /// Runs the program with options. It writes the outputs that have a place, and returns the others.
    ///
    /// A place with the name of a [state](crate::Builder::update_state) is that state, and is updated where it
    /// lies. If every state has one, the program needs no [`Instance`].
    pub fn run_with(
        &self,
        inputs: Inputs<'_>,
        outputs: &mut [(&str, TensorMut<'_>)],
        options: &RunOptions<'_>,
    ) -> Result<Tensors> {
        let (version, made) = self.run_version(inputs, &self.0.keys.for_run(), |version, inputs| {
            version.executable.run(inputs, outputs, &options.lowered())
        })?;
        Ok(name_outputs(&version.plan.schedule, outputs, made))
    }

    /// The shape of each of the [outputs](Program::outputs) of a run on `inputs`, so that a caller can make
    /// places for them. It is `None` if only the run can tell, as where data decides a size, or if the
    /// inputs do not fit.
    pub fn output_shapes(&self, inputs: Inputs<'_>) -> Option<Vec<Vec<usize>>> {
        self.version(inputs).ok()?.output_shapes(inputs)
    }

    /// A private workspace, with the program's state at zero. It holds the state from run to run.
    pub fn instance(&self) -> Result<Instance> {
        Instance::new(self.clone(), self.0.general.clone().ok())
    }

    /// What the compiler did. It fails if that depends on the inputs: use [`Program::explain_for`] then.
    pub fn explain(&self) -> Result<Explanation> {
        let version = self.version(&[])?;
        Ok(Explanation::new(&self.0.planner, &version.assumed, version.plan.clone()))
    }

    /// What the compiler did for runs on `inputs`.
    pub fn explain_for(&self, inputs: Inputs<'_>) -> Result<Explanation> {
        let version = self.version(inputs)?;
        Ok(Explanation::new(&self.0.planner, &version.assumed, version.plan.clone()))
    }

    /// Seeded random inputs, with integers that are valid as indices and each named size at its
    /// [typical value](Options::typical_dim).
    pub fn sample_inputs(&self, seed: u64) -> Result<Tensors> {
        let limit_bytes =
            self.0.planner.machine.memory_bytes[0].unwrap_or_else(|| self.0.devices[0].capacity_bytes());
        let plan = match &self.0.general {
            Ok(general) => general.plan.clone(),
            Err(_) => Arc::new(specialize(&self.0.planner, &[], &Needs::default())?.1),
        };
        crate::verify::sample_inputs(&plan, seed, limit_bytes)
    }

    /// The bytes of workspace that are being kept for later runs.
    pub fn idle_bytes(&self) -> u64 {
        self.versions().iter().map(|version| version.executable.idle_bytes()).sum()
    }

    /// Frees the workspace that is being kept for later runs.
    pub fn release_idle(&self) {
        self.versions().iter().for_each(|version| version.executable.release_idle());
    }

    pub(crate) fn first_device(&self) -> &Arc<dyn tensmith_runtime::Device> {
        &self.0.devices[self.0.planner.machine.first()]
    }

    fn versions(&self) -> Vec<Arc<Version>> {
        self.0.general.iter().cloned().chain(self.0.specialized.all()).collect()
    }

    /// Calls `run` on the version for `inputs`, and on the inputs that it takes. If that fails by one of the
    /// version's assumptions, the run is made again with a version that [needs less](Needs).
    pub(crate) fn run_version<T>(
        &self,
        inputs: Inputs<'_>,
        keys: &RunKeys<'_>,
        mut run: impl FnMut(&Arc<Version>, Inputs<'_>) -> Result<T, RunError>,
    ) -> Result<(Cow<'_, Arc<Version>>, T)> {
        let mut version = self.version(inputs)?;
        let mut needs = Needs::default();
        let mut earlier: Option<RunError> = None;
        loop {
            let failure = match version.with_inputs(inputs, keys, |inputs| run(&version, inputs)) {
                Ok(result) => return Ok((version, result)),
                Err(failure) => failure,
            };
            let lesson = needs.learn(&self.0.planner.model, &version, inputs, &failure);
            // Of two failures at one node, the first is in the model's own terms.
            let is_repeat = |earlier: &RunError| {
                failed_node(earlier).is_some_and(|node| failed_node(&failure) == Some(node))
            };
            let failure = earlier.filter(is_repeat).unwrap_or(failure);
            let Some(lesson) = lesson else { return Err(failure.into()) };
            version = match self.specialized(inputs, &needs) {
                Ok(next) => Cow::Owned(next),
                Err(error) if lesson == Lesson::WrongGuess => return Err(error),
                Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::OutOfMemory) => {
                    return Err(error);
                }
                Err(_) => return Err(failure.into()),
            };
            earlier = Some(failure);
        }
    }

    fn specialized(&self, inputs: Inputs<'_>, needs: &Needs) -> Result<Arc<Version>> {
        let Compiled { planner, devices, specialized, .. } = &*self.0;
        specialized
            .select(planner, inputs, needs, |assumed, plan| load(planner, devices, assumed, Arc::new(plan)))
    }

    pub(crate) fn version(&self, inputs: Inputs<'_>) -> Result<Cow<'_, Arc<Version>>> {
        let Compiled { general, optional_inputs, .. } = &*self.0;
        match general {
            Ok(general) if inputs.iter().all(|(name, _)| !optional_inputs.contains(*name)) => {
                Ok(Cow::Borrowed(general))
            }
            _ => self.specialized(inputs, &Needs::default()).map(Cow::Owned),
        }
    }

    /// Loads another of the planner's schedules on the program's devices.
    pub(crate) fn load(&self, schedule: Schedule, memory: MemoryPlan) -> Result<Executable> {
        load_planned(Arc::new(schedule), memory, &self.0.devices, &limits(&self.0.planner))
    }
}

/// The node whose check on sizes failed.
fn failed_node(failure: &RunError) -> Option<&str> {
    if let RunError::Dim(DimError::CheckFailed { node, .. }) = failure { Some(node) } else { None }
}

pub(crate) fn open_devices(
    planner: &Planner,
    pool: &Arc<Pool>,
) -> Result<Vec<Arc<dyn tensmith_runtime::Device>>> {
    let isa = host_isa().map_err(|cause| Error::new(ErrorKind::Options, cause))?;
    planner.machine.open(&Arc::new(CpuDevice::new(isa, pool.clone())?))
}

fn load(
    planner: &Planner,
    devices: &[Arc<dyn tensmith_runtime::Device>],
    assumed: ImportOptions,
    plan: Arc<Compilation>,
) -> Result<Arc<Version>> {
    let executable = load_planned(plan.schedule.clone(), plan.memory.clone(), devices, &limits(planner))?;
    Ok(Arc::new(Version::new(assumed, plan, executable)))
}

/// Loads what [`Planner::schedule`] gave. Nothing else in this crate makes a schedule.
#[allow(unsafe_code)]
pub(crate) fn load_planned(
    schedule: Arc<Schedule>,
    memory: MemoryPlan,
    devices: &[Arc<dyn tensmith_runtime::Device>],
    limits: &Limits,
) -> Result<Executable> {
    // SAFETY: the planner verifies each graph before it lowers it, and lowering keeps the invariant.
    Ok(unsafe { Executable::load(schedule, memory, devices, limits) }?)
}

fn limits(planner: &Planner) -> Limits {
    let idle_bytes = planner.options.idle_bytes.unwrap_or(Limits::default().idle_bytes);
    Limits {
        memory_bytes: planner.machine.memory_bytes.clone(),
        idle_bytes,
        shares_equal_weights: planner.options.shares_equal_weights,
    }
}

/// `made` holds the outputs that had no place, in the order of the schedule.
pub(crate) fn name_outputs(
    schedule: &Schedule,
    places: &[(&str, TensorMut<'_>)],
    made: Vec<Tensor>,
) -> Tensors {
    if made.is_empty() {
        return Tensors::new();
    }
    let names = schedule.outputs.iter().map(|output| output.name.as_str());
    names.filter(|name| places.iter().all(|(placed, _)| placed != name)).zip(made).collect()
}

pub(crate) fn all_placed(unplaced: Tensors) -> Result<()> {
    let Some((name, _)) = unplaced.iter().next() else { return Ok(()) };
    let help = "help: give it one, or leave it out with `Model::select_outputs`";
    Err(Error::new(ErrorKind::Input, format!("output `{name}` has no place to go\n{help}")))
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("inputs", &self.inputs()).field("outputs", &self.outputs()).finish()
    }
}

/// The settings of one run.
#[derive(Clone, Default)]
#[must_use]
pub struct RunOptions<'a> {
    dims: Vec<(&'a str, i64)>,
    cancel: Option<&'a CancelToken>,
    deadline: Option<Instant>,
    pub(crate) stream: Option<Stream>,
}

impl<'a> RunOptions<'a> {
    /// No deadline, and no way to cancel.
    pub fn new() -> RunOptions<'a> {
        RunOptions::default()
    }

    /// Ends the run with [`ErrorKind::DeadlinePassed`] at the first step that would start after `deadline`.
    pub fn deadline(self, deadline: Instant) -> RunOptions<'a> {
        RunOptions { deadline: Some(deadline), ..self }
    }

    /// Ends the run with [`ErrorKind::Cancelled`] at the first step after `token` is cancelled.
    pub fn cancel(self, token: &'a CancelToken) -> RunOptions<'a> {
        RunOptions { cancel: Some(token), ..self }
    }

    /// Has [`Instance::run_on_device`] put its work on `stream`, and return without waiting for it.
    ///
    /// A run still waits if it has indices or divisors to check or needs the host, unless the stream is being captured.
    pub fn stream(self, stream: Stream) -> RunOptions<'a> {
        RunOptions { stream: Some(stream), ..self }
    }

    /// Gives a value to a named size that no input's shape sets.
    pub fn dim(mut self, name: &'a str, size: usize) -> RunOptions<'a> {
        self.dims.push((name, signed(size)));
        self
    }

    pub(crate) fn lowered(&self) -> tensmith_runtime::RunOptions<'_> {
        tensmith_runtime::RunOptions { dims: &self.dims, cancel: self.cancel, deadline: self.deadline }
    }
}
