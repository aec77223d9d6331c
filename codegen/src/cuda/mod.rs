//! Writes the steps of a schedule as CUDA C, for NVRTC and GPUs from Ampere on. No GPU is needed.
//!
//! Every step but a matmul of one dtype becomes one function. Its parameters are all 8 bytes wide: the buffers,
//! the sizes, and, if it has checks, the place for a fault and the step's position.
//!
//! Invariant: a function is right for every value of its sizes, so a new shape compiles nothing. It
//! needs its buffers aligned to [`ALIGNMENT_BYTES`], and [`OPTIONS`]. It waits for the launch before it
//! itself, so it may be started early.

mod attention;
mod kernel;
mod mapping;
mod matmul;
mod narrow;
mod scalar;
mod sort;

use std::fmt::Write;

pub use matmul::{MatMulParts, TILE};
use tensmith_ir::schedule::{Action, BufferId, Step};
use tensmith_ir::{DType, Dim, Kernel, Schedule};

/// The files that functions include, by name. They include no others, so NVRTC alone can compile them.
pub const HEADERS: &[(&str, &str)] = &[
    ("elements.cuh", include_str!("elements.cuh")),
    ("lanes.cuh", include_str!("lanes.cuh")),
    ("narrow.cuh", include_str!("narrow.cuh")),
    ("attention.cuh", include_str!("attention.cuh")),
    ("matmul.cuh", include_str!("matmul.cuh")),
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
    /// Whether it takes a place for a fault, and a step's position.
    pub has_checks: bool,
}

/// A function with its arguments.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Call {
    pub function: Function,
    pub buffers: Vec<BufferId>,
    pub sizes: Vec<Dim>,
    /// The size of the grid, which has one axis.
    pub blocks: Dim,
}

impl Call {
    /// The call that does `step`, unless that is a matmul of one dtype or is not a computation.
    pub fn of_step(schedule: &Schedule, step: &Step) -> Option<Call> {
        match &step.action {
            Action::Kernel(launch) => {
                Some(Call::of_kernel(&schedule.kernels[launch.kernel.0], launch.buffers.clone()))
            }
            Action::MatMul(call) => narrow::call(call, schedule),
            Action::Attention(call) => attention::call(call, schedule),
            Action::ArgSort { keys, order, indices } => {
                let kernel = sort::kernel(keys, schedule.buffers[keys.buffer.0].dtype, *order, indices);
                Some(Call::of_kernel(&kernel, vec![keys.buffer, indices.buffer]))
            }
            _ => None,
        }
    }

    /// An epilogue is given a product of zero.
    fn of_kernel(kernel: &Kernel, buffers: Vec<BufferId>) -> Call {
        let (function, blocks) = kernel::function(kernel);
        Call { function, buffers, sizes: kernel.size_arguments(), blocks }
    }
}

impl Function {
    /// The name in [`Function::source`].
    pub const NAME: &str = "kernel";

    /// A whole source file.
    pub fn source(&self) -> String {
        format!("#include \"{}\"\n{}", self.header, self.definition(Function::NAME))
    }

    fn definition(&self, name: &str) -> String {
        format!("KERNEL({}) {name}{}", self.block_threads, self.text)
    }
}

/// One source file with the distinct functions that the wanted steps on GPUs launch, nested ones included.
/// It is empty if there are none.
pub fn listing(schedule: &Schedule, is_wanted: &dyn Fn(&Step) -> bool) -> String {
    let (mut functions, mut pending, mut definitions) = (Vec::new(), vec![schedule], String::new());
    while let Some(schedule) = pending.pop() {
        pending.extend(schedule.nested());
        for step in
            schedule.all_steps().filter(|step| schedule.targets[step.device.0].is_gpu() && is_wanted(step))
        {
            let launched = match (Call::of_step(schedule, step), &step.action) {
                (None, Action::MatMul(call)) => {
                    MatMulParts::of(call, schedule).map_or_else(Vec::new, MatMulParts::usual)
                }
                (call, _) => Vec::from_iter(call.map(|call| call.function)),
            };
            for function in launched {
                if !functions.contains(&function) {
                    let definition = function.definition(&format!("{}{}", Function::NAME, functions.len()));
                    let _ = write!(definitions, "\n// {}\n{definition}", step.ops.join(", "));
                    functions.push(function);
                }
            }
        }
    }
    let used = HEADERS.iter().filter(|(name, _)| functions.iter().any(|function| function.header == *name));
    used.map(|(name, _)| format!("#include \"{name}\"\n")).chain([definitions]).collect()
}

/// Writes dims as C: a constant as itself, and any other by the name of its parameter.
struct SizeNames(Vec<Dim>);

impl SizeNames {
    /// A parameter for each distinct dim that is not a constant.
    fn among(dims: impl Iterator<Item = Dim>) -> SizeNames {
        let mut seen = std::collections::HashSet::new();
        SizeNames(dims.filter(|&dim| dim.as_const().is_none() && seen.insert(dim)).collect())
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
