//! A compiled program as plain data: buffers, and the steps that fill them.
//!
//! Invariant: steps run in order, and each reads only what earlier steps wrote. Once `checks` pass,
//! every access that does not go through a checked index lies inside its buffer.

mod access;
mod calls;
mod display;
mod matrices;
mod plan;
mod work;

use std::sync::Arc;

pub use access::Stages;
pub use matrices::Matrices;
pub use plan::{ALIGNMENT_BYTES, Arena, Footprint, MemoryPlan, Residents, Slot, padded_bytes};
pub use work::Work;

use crate::kernel::Reg;
use crate::{
    AttentionSpec, Constant, ConvSpec, DType, Dim, DimCheck, Input, Kernel, Layer, Numerics, Origins, Real,
    SortOrder, Symbol, Target, Type, UnaryOp,
};

/// A position in [`Schedule::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub usize);

/// A position in [`Schedule::kernels`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KernelId(pub usize);

/// A position in [`Schedule::targets`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(pub usize);

impl DeviceId {
    /// The host, which every schedule lists first.
    pub const HOST: DeviceId = DeviceId(0);
}

/// Everything that a run does.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// The host, then any other devices.
    pub targets: Vec<Target>,
    /// What library calls may do to the numbers.
    pub numerics: Numerics,
    /// The inputs in order, each with its buffer.
    pub inputs: Vec<(Arc<Input>, BufferId)>,
    /// The outputs in order. Each has a row-major buffer of its own.
    pub outputs: Vec<ScheduledOutput>,
    /// Conditions on sizes. Each is tested as soon as all of its symbols are bound.
    pub checks: Vec<DimCheck>,
    /// All memory that steps touch.
    pub buffers: Vec<Buffer>,
    /// The distinct generated kernels.
    pub kernels: Vec<Kernel>,
    /// Work on constants alone, done once before the first run. It mentions no symbol.
    pub prepare: Vec<Step>,
    /// The work of each run.
    pub steps: Vec<Step>,
}

/// An output of a schedule.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct ScheduledOutput {
    pub name: String,
    pub ty: Type,
    pub buffer: BufferId,
}

/// A run of elements on one device.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Buffer {
    pub dtype: DType,
    /// The number of elements.
    pub len: Dim,
    pub device: DeviceId,
    pub role: Role,
}

/// Who provides a buffer's memory, and how long it lives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// The caller's input at this position. Never written.
    Input(usize),
    /// The output at this position.
    Output(usize),
    /// The state at this position of the inputs: it keeps its contents between runs, and steps update it.
    State(usize),
    /// A constant of the program. Never written.
    Weight(Constant),
    /// Written by `prepare`, and only read afterwards.
    Prepared,
    /// Lives within one run.
    Workspace,
}

/// One launch or call.
#[derive(Clone, Debug)]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// Where it runs.
    pub device: DeviceId,
    /// The user's nodes whose work it does.
    pub origins: Origins,
    /// The names of the ops that it does, in order, views left out.
    pub ops: Vec<&'static str>,
}

/// The kinds of step.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Action {
    Kernel(Launch),
    MatMul(Box<MatMulCall>),
    Conv(Box<ConvCall>),
    Attention(Box<AttentionCall>),
    /// Writes the `i64` indices that sort each row of `keys`, whose last axis is the one to sort.
    ArgSort {
        keys: Operand,
        order: SortOrder,
        indices: Operand,
    },
    /// Copies a whole buffer to one of the same length, on any device.
    Copy {
        from: BufferId,
        to: BufferId,
    },
    /// Gives `symbol` the value of the one `i64` in a host buffer.
    BindDim {
        symbol: Symbol,
        value: BufferId,
    },
    If(Box<IfCall>),
    Loop(Box<LoopCall>),
}

/// A kernel with its buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Launch {
    pub kernel: KernelId,
    pub buffers: Vec<BufferId>,
    /// Each of the kernel's checks, with the user's node that is at fault if it fails.
    pub checks: Vec<(Reg, Arc<str>)>,
}

/// A strided tensor in a buffer. An axis of size 1 has stride 0; a stride may be negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Operand {
    pub buffer: BufferId,
    pub layout: Layer,
}

/// Where the result of a matmul or convolution goes.
#[derive(Clone, Debug)]
pub enum Destination {
    /// To row-major memory. With [`crate::Epilogues::Fused`] it has the accumulator's dtype.
    Memory(Operand),
    /// Block by block through a kernel, which does the stores.
    Epilogue(Launch),
}

/// `out[.., m, n] = activation(alpha · a[.., m, k] @ b[.., k, n] + beta · bias[.., m, n])`.
///
/// All have the same leading axes. Floats accumulate in `f32`, and 8-bit integers in `i32`.
/// If `a` is float and `b` is `u8`, each column of `b` is a run of quantized blocks, they follow each
/// other without gaps, and they are constant. [`crate::BlockFormat::of_row`] tells their format.
/// With [`crate::Epilogues::Fused`], `alpha` is 1 and there is no bias and no activation.
/// With [`crate::Epilogues::Library`], each operand's layout is one of [`Matrices`].
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct MatMulCall {
    pub a: Operand,
    pub b: Operand,
    pub alpha: Real,
    /// The bias, and a `beta` that is not 0.
    pub bias: Option<(Operand, Real)>,
    pub activation: Option<UnaryOp>,
    pub out: Destination,
}

/// [`crate::Op::Conv`] on a row-major `x` and a strided `weights`. Its rows are `[n, spatial..]`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct ConvCall {
    pub x: Operand,
    pub weights: Operand,
    pub spec: ConvSpec,
    pub out: Destination,
}

/// [`crate::Op::Attention`]. The last axis of `q`, `k`, `v` and `out` has stride 1, or size 1.
/// `k` and `v` may be narrower than `q`; if they are `u8`, their rows are blocks in [`crate::BlockFormat::Q8_0`].
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct AttentionCall {
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub mask: Option<Operand>,
    pub spec: AttentionSpec,
    pub out: Operand,
}

/// A row-major tensor that fills a host buffer, on its way into or out of a nested schedule.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Port {
    pub buffer: BufferId,
    pub ty: Type,
}

/// [`crate::Op::If`]. The results' sizes bind `binds` before their buffers are placed.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct IfCall {
    pub condition: BufferId,
    pub captured: Vec<Port>,
    pub then: Schedule,
    pub otherwise: Schedule,
    pub results: Vec<Port>,
    pub binds: Vec<Symbol>,
}

/// [`crate::Op::Loop`]. The results' sizes bind `binds` before their buffers are placed.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct LoopCall {
    pub trip_count: BufferId,
    pub condition: BufferId,
    pub carried: Vec<Port>,
    pub captured: Vec<Port>,
    pub body: Schedule,
    pub results: Vec<Port>,
    pub binds: Vec<Symbol>,
}
