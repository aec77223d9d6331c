//! Writes the steps of a schedule as CUDA C, for NVRTC and GPUs from Ampere on. No GPU is needed.
//!
//! A function's parameters are its tensor maps, and then values of 8 bytes: the buffers, the sizes (or their
//! addresses, see [`Positions`]), whether [`Call::fetched_early`] is ready, if it has that, and, if it has checks,
//! the place for a fault and the step's position.
//!
//! Invariant: a function is right for every value of its sizes that its method's guards allow, so a new shape
//! compiles nothing. It needs its buffers aligned to [`ALIGNMENT_BYTES`], and [`OPTIONS`]. It waits for the
//! launch before it itself, so it may be started early (programmatic dependent launch).

mod attention;
mod backend;
mod fragment;
mod kernel;
mod library;
mod mapping;
mod positions;
mod product;
mod scalar;
mod signature;
mod sort;

use std::fmt::Write;

pub use backend::CudaBackend;
pub use library::{Addend, LibraryCall, MatrixBatch};
pub use positions::Positions;
use tensmith_ir::{DType, Dim};
use tensmith_schedule::{Action, AtMost, BufferId, Choice, Contraction, Kind, Schedule, Step};

/// The files that functions include, by name. They include no others, so NVRTC alone can compile them.
pub const HEADERS: &[(&str, &str)] = &[
    ("elements.cuh", include_str!("elements.cuh")),
    ("lanes.cuh", include_str!("kernel/lanes.cuh")),
    ("blocks.cuh", include_str!("kernel/blocks.cuh")),
    ("scan.cuh", include_str!("kernel/scan.cuh")),
    ("sort.cuh", include_str!("sort.cuh")),
    ("encodings.cuh", include_str!("encodings.cuh")),
    ("tensor_cores.cuh", include_str!("tensor_cores.cuh")),
    ("hopper.cuh", include_str!("hopper.cuh")),
    ("operands.cuh", include_str!("product/operands.cuh")),
    ("tiles.cuh", include_str!("product/tiles.cuh")),
    ("staged.cuh", include_str!("product/staged.cuh")),
    ("ring.cuh", include_str!("product/ring.cuh")),
    ("relayed.cuh", include_str!("product/relayed.cuh")),
    ("specialized.cuh", include_str!("product/specialized.cuh")),
    ("few_rows.cuh", include_str!("product/few_rows.cuh")),
    ("pieces.cuh", include_str!("product/pieces.cuh")),
    ("streamed.cuh", include_str!("product/streamed.cuh")),
    ("integers.cuh", include_str!("product/integers.cuh")),
    ("halved.cuh", include_str!("product/halved.cuh")),
    ("direct.cuh", include_str!("product/direct.cuh")),
    ("sliding.cuh", include_str!("product/sliding.cuh")),
    ("unpadded.cuh", include_str!("product/unpadded.cuh")),
    ("attention/problem.cuh", include_str!("attention/problem.cuh")),
    ("attention/softmax.cuh", include_str!("attention/softmax.cuh")),
    ("attention/finish.cuh", include_str!("attention/finish.cuh")),
    ("attention/staging.cuh", include_str!("attention/staging.cuh")),
    ("attention/multiply.cuh", include_str!("attention/multiply.cuh")),
    ("attention/warps.cuh", include_str!("attention/warps.cuh")),
    ("attention/split.cuh", include_str!("attention/split.cuh")),
    ("attention/wgmma.cuh", include_str!("attention/wgmma.cuh")),
    ("attention/warpgroups.cuh", include_str!("attention/warpgroups.cuh")),
];

/// For NVRTC. Kernels never contract a product and a sum; the headers ask for that by name.
pub const OPTIONS: &[&str] = &["--std=c++17", "--fmad=false", "--device-as-default-execution-space"];

/// The width of the widest access.
pub const ALIGNMENT_BYTES: u64 = 16;

/// A `__global__` function with no name yet, so that equal work gives equal functions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    header: &'static str,
    /// From the list of parameters on.
    text: String,
    /// The size of a block.
    pub block_threads: u32,
    /// The dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// The blocks in a cluster.
    pub cluster_blocks: u32,
    /// How many blocks must fit on a multiprocessor, or 0.
    resident_blocks: u32,
    /// Whether it takes a place for a fault, and a step's position.
    pub has_checks: bool,
    /// Whether the next launch may start before this one has waited for those before.
    pub is_early: bool,
}

/// A function with its arguments.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Call {
    pub function: Function,
    pub tensor_maps: Vec<TensorMap>,
    pub buffers: Vec<BufferId>,
    pub sizes: Vec<Dim>,
    /// A buffer that it starts to fetch before it waits, if it is told that no running launch writes there.
    pub fetched_early: Option<BufferId>,
    /// The size of the grid, which has one axis. If it is 0, nothing is launched.
    pub blocks: Dim,
}

/// A tensor as TMA copies it: in boxes whose rows of 32, 64 or 128 bytes are swizzled, with zeros for what lies outside it.
/// The axes are listed from the innermost, whose stride is 1. There are at most five, and none is empty.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// Where it is.
    pub buffer: BufferId,
    /// The buffer's.
    pub dtype: DType,
    /// In elements. This and the strides are multiples of 16 bytes.
    pub offset: Dim,
    /// The size of each axis.
    pub shape: Vec<Dim>,
    /// Of each axis but the first, in elements.
    pub strides: Vec<Dim>,
    /// The size of a box along each axis, or in im2col mode its channels and its windows.
    pub box_shape: Vec<u32>,
    /// The windows, if boxes are of one tap of a convolution.
    pub im2col: Option<Im2col>,
}

/// Where the windows of a convolution start, along each spatial axis from the innermost.
#[derive(Clone, Debug, Default)]
pub struct Im2col {
    /// The start of the first.
    pub lower_corner: Vec<i32>,
    /// The last place where one may start, counted from the last element.
    pub upper_corner: Vec<i32>,
    /// From one to the next.
    pub strides: Vec<u32>,
}

/// One way in which a step is done.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Routine {
    /// Generated functions, one after the other.
    Calls(Vec<Call>),
    Library(Box<LibraryCall>),
}

impl Routine {
    /// The ways to do `step`, of which the first whose guards hold is used. There are none if it is no
    /// computation, or was planned for another kind of device.
    pub fn of_step(schedule: &Schedule, step: &Step) -> Option<Vec<(Vec<AtMost>, Routine)>> {
        let calls = match &step.action {
            Action::Kernel(launch) => vec![kernel::call(&schedule.kernels[launch.kernel.0], &launch.buffers)],
            Action::ArgSort { keys, order, indices, count, scratch } => {
                sort::calls(schedule, keys, *order, indices, *count, *scratch)
            }
            Action::Contraction(contraction) => {
                let guarded = |choice: &Choice| {
                    Some((choice.guards.clone(), Routine::of_choice(schedule, contraction, choice)?))
                };
                return contraction.methods.iter().map(guarded).collect();
            }
            _ => return None,
        };
        Some(vec![(Vec::new(), Routine::Calls(calls))])
    }

    /// What one of a contraction's methods or rivals launches.
    pub fn of_choice(schedule: &Schedule, contraction: &Contraction, choice: &Choice) -> Option<Routine> {
        match contraction.product.kind {
            Kind::Attention(_) => attention::call(schedule, contraction, &choice.method).map(Routine::Calls),
            _ => product::routine(schedule, contraction, choice.method.downcast()?),
        }
    }

    /// For one of the [`early_steps`].
    pub fn let_next_start_early(&mut self) {
        if let Routine::Calls(calls) = self {
            calls.iter_mut().for_each(|call| call.function.let_next_start_early());
        }
    }

    /// The generated functions that it launches.
    pub fn calls(&self) -> &[Call] {
        match self {
            Routine::Calls(calls) => calls,
            Routine::Library(_) => &[],
        }
    }
}

/// For each of [`Schedule::all_steps`], whether the next step may stream its weights, and so should be started
/// as soon as can be. Memory would be idle otherwise.
pub fn early_steps(schedule: &Schedule) -> Vec<bool> {
    let streams = |step: &Step| step.action.contraction().is_some_and(product::may_stream_early);
    // A convolution's later launches rely on its first having waited.
    let is_convolution = |step: &Step| {
        step.action.contraction().is_some_and(|x| matches!(x.product.kind, Kind::Convolution(_)))
    };
    let next_steps = schedule.all_steps().skip(1).map(Some).chain([None]);
    schedule
        .all_steps()
        .zip(next_steps)
        .map(|(step, next)| next.is_some_and(streams) && !is_convolution(step))
        .collect()
}

impl Function {
    /// The name in [`Function::source`].
    pub const NAME: &str = "kernel";

    /// The height of a grid that tells a function not to wait for the launches before it.
    pub const ROWS_BESIDE: u32 = 2;

    /// Puts a statement before all others.
    fn prepend(&mut self, statement: &str) {
        let body = self.text.find('\n').expect("the parameters have a line") + 1;
        self.text.insert_str(body, &format!("  {statement}\n"));
    }

    fn let_next_start_early(&mut self) {
        if !std::mem::replace(&mut self.is_early, true) {
            self.prepend("let_next_launch_start();");
        }
    }

    /// A whole source file.
    pub fn source(&self) -> String {
        format!("#include \"{}\"\n{}", self.header, self.definition(Function::NAME))
    }

    fn definition(&self, name: &str) -> String {
        match self.resident_blocks {
            0 => format!("KERNEL({}) {name}{}", self.block_threads, self.text),
            blocks => format!("KERNEL({}, {blocks}) {name}{}", self.block_threads, self.text),
        }
    }
}

/// One source file with the distinct functions that the wanted steps on GPUs launch, nested ones included.
/// It is empty if there are none.
pub fn listing(schedule: &Schedule, is_wanted: &dyn Fn(&Step) -> bool) -> String {
    // Each with its ops, and whether every step that calls it is done once.
    let mut functions: Vec<(Function, String, bool)> = Vec::new();
    let mut pending = vec![schedule];
    while let Some(schedule) = pending.pop() {
        pending.extend(schedule.nested());
        let positions = Positions::of(schedule);
        let early = early_steps(schedule);
        let is_listed = |step: &Step| schedule.targets[step.device.0].is_gpu() && is_wanted(step);
        for (position, step) in schedule.all_steps().enumerate().filter(|(_, step)| is_listed(step)) {
            let mut routines = Routine::of_step(schedule, step).unwrap_or_default();
            if early[position] {
                routines.iter_mut().for_each(|(_, routine)| routine.let_next_start_early());
            }
            for mut call in routines.iter().flat_map(|(_, routine)| routine.calls()).cloned() {
                positions.load_in(&mut call);
                let function = &call.function;
                let known = functions.iter().position(|(other, ..)| other == function);
                let number = known.unwrap_or_else(|| {
                    functions.push((function.clone(), step.ops.join(", "), true));
                    functions.len() - 1
                });
                functions[number].2 &= position < schedule.prepare.len();
            }
        }
    }
    let mut definitions = String::new();
    for (number, (function, ops, is_once)) in functions.iter().enumerate() {
        let mark = if *is_once { "once: " } else { "" };
        let definition = function.definition(&format!("{}{number}", Function::NAME));
        let _ = write!(definitions, "\n// {mark}{ops}\n{definition}");
    }
    let used =
        HEADERS.iter().filter(|(name, _)| functions.iter().any(|(function, ..)| function.header == *name));
    used.map(|(name, _)| format!("#include \"{name}\"\n")).chain([definitions]).collect()
}

/// Writes dims as C: a constant as itself, and any other by the name of its parameter.
#[derive(Default)]
struct SizeNames(Vec<Dim>);

impl SizeNames {
    /// Gives `dim` a parameter, unless it is a constant or has one.
    fn add(&mut self, dim: Dim) {
        if dim.as_const().is_none() && !self.0.contains(&dim) {
            self.0.push(dim);
        }
    }

    fn of(&self, dim: Dim) -> String {
        match (dim.as_const(), self.0.iter().position(|&size| size == dim)) {
            (_, Some(position)) => format!("n{position}"),
            (value, None) => scalar::integer(value.expect("every size that is not constant is an argument")),
        }
    }

    /// `offset + Σ counter · stride`, without the terms that are zero.
    fn sum(&self, offset: Dim, terms: impl IntoIterator<Item = (String, Dim)>) -> String {
        let term = |(counter, stride): (String, Dim)| {
            if stride == Dim::ONE { counter } else { format!("{counter} * {}", self.of(stride)) }
        };
        let mut terms: Vec<String> =
            terms.into_iter().filter(|&(_, stride)| stride != Dim::ZERO).map(term).collect();
        terms.extend((offset != Dim::ZERO || terms.is_empty()).then(|| self.of(offset)));
        terms.join(" + ")
    }

    /// The parameters: buffers, each with whether it is written, and then the sizes.
    /// None is `__restrict__`, which would let a load move above the wait for the launch before.
    fn parameters(&self, buffers: impl Iterator<Item = (DType, bool)>) -> Vec<String> {
        let buffer = |(position, (dtype, is_written)): (usize, (DType, bool))| {
            format!("{}{}* b{position}", if is_written { "" } else { "const " }, scalar::type_name(dtype))
        };
        buffers
            .enumerate()
            .map(buffer)
            .chain((0..self.0.len()).map(|position| format!("i64 n{position}")))
            .collect()
    }
}

fn div_ceil(count: Dim, by: usize) -> Dim {
    if by == 1 { count } else { (count + (by - 1)).floor_div(by) }
}
