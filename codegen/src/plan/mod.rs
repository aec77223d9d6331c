//! Turns a kernel into loops around lane programs, for any processor.
//!
//! One loop, the *lane loop*, is made innermost and is vectorised. A run of it is a *sweep*. What
//! vectors cannot do (64-bit values, strides, gathers, calls) is done by scalar *stages* of the sweep,
//! which pass values to the vector stages through *strips* of scratch memory. On x86 a scalar stage
//! that has only 64-bit values against it still runs in vectors, of half as many lanes.
//!
//! Invariants:
//! - Every loop runs at least once; an [`Stmt::If`] guards those that might not.
//! - Each point's loads come before its stores, so a kernel may overwrite the elements that it reads.
//! - The order of a reduction depends on the serial loops alone, never on the box.

mod cost;
mod frame;
mod lower;
mod nest;
mod reduce;
mod stage;

use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::Analysis;

use crate::call::Needs;
use crate::lane::{Id, MultiplyAdd, Node, Program, Storage};
pub(crate) use stage::{Caching, LaneStage, Width};

/// A kernel, ready to be emitted.
pub(crate) struct LoopPlan {
    pub nodes: Vec<Node>,
    /// The node that stands for the address of the [`crate::KernelArgs`].
    pub arguments: Id,
    pub body: Vec<Stmt>,
    pub needs: Needs,
}

/// A counter that takes the values `start`, `start + step`, and so on, below `end`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Range {
    pub counter: Id,
    pub start: Id,
    pub end: Id,
    /// It may depend on the counter.
    pub step: Id,
}

/// One step of a plan. A value is computed outside as many loops as it can be, but never outside an `If`.
#[derive(Clone, Debug)]
pub(crate) enum Stmt {
    Loop(Range, Vec<Stmt>),
    If(Id, Vec<Stmt>),
    /// Stores that happen once.
    Effects(Vec<Id>),
    /// Starts some totals, runs statements that fold into them, and then supplies their results.
    Accumulate(Vec<Total>, Vec<Stmt>),
    Sweep(Sweep),
    Transpose(Transpose),
}

/// The state of a reduction or scan along the lanes. It may be wider than what is folded into it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Total {
    pub initial: Id,
    /// The node that stands for the final value. Its id is the total's number.
    pub result: Id,
}

/// Runs `stage` for the lanes `start..end`, at each point of `nest`, on which they do not depend.
/// There may be no lanes.
#[derive(Clone, Debug)]
pub(crate) struct Sweep {
    pub nest: Vec<Range>,
    pub start: Id,
    pub end: Id,
    /// A bound on the number of lanes.
    pub longest: usize,
    pub stage: LaneStage,
}

/// `to[column][row] = from[row][column]`, with the strides of the first index in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transpose {
    pub storage: Storage,
    pub direction: Direction,
    pub from: Id,
    pub from_stride: Id,
    pub to: Id,
    pub to_stride: Id,
    pub rows: Id,
    pub columns: Id,
}

/// Whether a copy goes into a tile, or out of it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Direction {
    In,
    Out,
}

impl LoopPlan {
    pub fn new(kernel: &Kernel, multiply_add: MultiplyAdd) -> LoopPlan {
        let program = Program::new(multiply_add);
        let facts = Analysis::new(kernel);
        let mut frame = frame::Frame::new(&program, kernel, &facts);
        let body = nest::whole_box(&mut frame);
        LoopPlan { nodes: program.nodes().clone(), arguments: frame.arguments.id, body, needs: frame.needs() }
    }
}

impl Stmt {
    /// Adds the nodes that the statement is sure to use.
    pub fn uses(&self, uses: &mut Vec<Id>) {
        let bounds = |range: &Range| [range.start, range.end, range.step];
        match self {
            Stmt::Loop(range, body) => {
                uses.extend(bounds(range));
                body.iter().for_each(|stmt| stmt.uses(uses));
            }
            Stmt::If(condition, _) => uses.push(*condition),
            Stmt::Effects(effects) => uses.extend(effects),
            Stmt::Accumulate(_, body) => body.iter().for_each(|stmt| stmt.uses(uses)),
            Stmt::Sweep(sweep) => {
                uses.extend(sweep.nest.iter().flat_map(bounds).chain([sweep.start, sweep.end]));
                uses.extend(&sweep.stage.inputs);
            }
            Stmt::Transpose(copy) => {
                uses.extend([copy.from, copy.from_stride, copy.to, copy.to_stride, copy.rows, copy.columns])
            }
        }
    }
}
