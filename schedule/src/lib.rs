//! A compiled program as plain data: buffers, and the kernels and contractions that fill them.
//! The optimizer writes it, asking each [`Backend`] what it can do, and the runtime follows it.
//!
//! Invariant: steps run in order, and each reads only what earlier steps wrote. Once `checks` pass,
//! every access that does not go through a checked index lies inside its buffer.

#![forbid(unsafe_code)]

mod access;
mod backend;
mod contraction;
pub mod cost;
mod display;
mod encoding;
pub mod kernel;
mod layout;
mod plan;
mod target;
mod verify;
mod work;

use std::sync::Arc;

pub use access::Stages;
pub use backend::{AtMost, Backend, Candidate, Choice, Method, Query};
pub use contraction::{Attention, Contraction, Gate, KeyBound, Kind, Load, Product, Weighting, Windows};
pub use cost::Costs;
pub use encoding::{Encoding, Levels, Scaling};
pub use kernel::Kernel;
pub use layout::{Matrices, Need};
pub use plan::{ALIGNMENT_BYTES, Arena, Footprint, MemoryPlan, Residents, Slot, padded_bytes};
pub use target::Target;
use tensmith_ir::{Constant, DType, Dim, DimCheck, Input, Layer, Numerics, Origins, SortOrder, Symbol, Type};
pub use verify::Malformed;
pub use work::Work;

use crate::kernel::Reg;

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
    /// What methods may do to the numbers.
    pub numerics: Numerics,
    /// Whether devices time each contraction's rivals, and keep their choices and their code on disk.
    pub is_tuned: bool,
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

impl Buffer {
    /// The size of its elements together.
    pub fn size_bytes(&self) -> Dim {
        self.len * self.dtype.size_bytes()
    }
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
    Contraction(Box<Contraction>),
    /// Writes the `i64` indices that sort each row of `keys`, whose last axis is the one to sort.
    ArgSort {
        keys: Operand,
        order: SortOrder,
        indices: Operand,
        /// How many indices at the start of each row are read. The others need not be written.
        count: Dim,
        /// Bytes for the back end's own use during the step, if it asked for any.
        scratch: Option<BufferId>,
    },
    Suppress(Box<Suppression>),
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

/// [`tensmith_ir::Op::Suppress`], on row-major operands.
#[derive(Clone, Debug)]
pub struct Suppression {
    /// The boxes, the scores, the candidates and the limit.
    pub inputs: [Operand; 4],
    /// The result.
    pub picks: Operand,
}

impl Suppression {
    /// The inputs and then the result.
    pub fn operands(&self) -> Vec<Operand> {
        self.inputs.iter().chain([&self.picks]).cloned().collect()
    }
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

/// A row-major tensor that fills a host buffer, on its way into or out of a nested schedule.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Port {
    pub buffer: BufferId,
    pub ty: Type,
}

/// [`tensmith_ir::Op::If`]. The results' sizes bind `binds` before their buffers are placed.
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

/// [`tensmith_ir::Op::Loop`]. The results' sizes bind `binds` before their buffers are placed.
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
