//! Groups the ops of a decomposed graph into kernels and contractions.
//!
//! A value is either *inlined*, and computed wherever it is read, or *anchored* in exactly one group.
//! A group has a *domain*, its loop nest, and each member has a *placement*: the view that says which
//! of its elements each point of the domain computes. A value joins a group if it reads the group's
//! members at just their placements, so that nothing has to pass through memory.
//!
//! Invariant: `Grouping::groups` is in an order in which every group follows those that it reads.

mod anchors;
mod dag;
mod grouping;
mod reads;

pub(crate) use anchors::count_uses;
pub(crate) use reads::{Piece, pieces};
use tensmith_ir::{Dim, Op, Value, View};

use crate::decompose::Placed;

/// Whether ops may share a kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fusion {
    /// As many as can.
    #[default]
    On,
    /// Each primitive gets a kernel of its own.
    Off,
}

/// How an op takes part in fusion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Already in memory.
    Source,
    /// Made from loop counters and literals.
    Generated,
    View,
    /// One element from a few elements: pointwise ops and gathers.
    Element,
    /// Runs along serial loops: reductions and scans.
    Row,
    /// Writes its operands into parts of one buffer.
    Assembly,
    /// A product or a sort, which reads its operands from memory.
    Call,
    /// Runs in the executor.
    Control,
}

impl Class {
    pub fn of(op: &Op) -> Class {
        match op {
            Op::Input(_) | Op::Constant(_) => Class::Source,
            Op::Scalar(_) | Op::Iota(_) | Op::Size(_) => Class::Generated,
            Op::View(_) => Class::View,
            Op::Gather { .. } => Class::Element,
            op if op.is_pointwise() => Class::Element,
            Op::Reduce { .. } | Op::Scan { .. } => Class::Row,
            Op::Concat { .. } | Op::Pad { .. } | Op::Update { .. } | Op::Scatter { .. } => Class::Assembly,
            Op::BindDim(_) | Op::If(_) | Op::Loop(_) | Op::Result { .. } => Class::Control,
            _ => Class::Call,
        }
    }

    /// Whether an op reads its operand at `position` from memory, and not element by element.
    pub fn reads_memory(op: &Op, position: usize) -> bool {
        matches!(Class::of(op), Class::Call | Class::Control)
            || (matches!(op, Op::Gather { .. }) && position == 0)
    }
}

/// What is decided about each value before grouping.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// How many operands and results read it, through views. 0 means that it is dead.
    pub uses: u32,
    /// Computed in `prepare`.
    pub constant: bool,
    /// Computed wherever it is read.
    pub inlined: bool,
    /// Needs a place in memory.
    pub stored: bool,
    /// The concat or pad into whose buffer it is written, and which of its operands it is.
    pub home: Option<(Value, usize)>,
}

/// Values that are computed together.
#[derive(Debug)]
pub(crate) struct Group {
    /// The extents of the loops.
    pub domain: Vec<Dim>,
    /// The axes of the domain that reductions or a scan run along.
    pub serial: Vec<usize>,
    /// In order. The first decides what kind of step this is.
    pub members: Vec<Member>,
    /// What it loads from memory, and how many elements of each at most.
    pub loads: Vec<(Value, Dim)>,
    /// The simple instructions that it runs: how many times, and how many each time.
    pub work: Vec<(Dim, u64)>,
    /// The number of ops in it, inlined ones included.
    size: usize,
}

#[derive(Debug)]
pub(crate) struct Member {
    pub value: Value,
    /// From the domain to the value's elements.
    pub placement: View,
    /// From the domain to the elements of the value's operands. It differs for a reduction.
    pub frame: View,
}

impl Group {
    pub fn leader(&self) -> Value {
        self.members[0].value
    }
}

/// How the values of a graph are computed.
pub(crate) struct Grouping {
    pub usage: Vec<Usage>,
    pub groups: Vec<Group>,
}

/// Whether the epilogue of `leader`, a convolution on the CPU, would divide each column's index to store through
/// `placement`, as for the phases of a transposed one. A kernel of its own is several times faster there.
fn scatters_columns(placed: &Placed<'_>, leader: Value, placement: &View) -> bool {
    let node = &placed.graph[leader];
    let splits_columns = || {
        let (_, part_of) = placement.split_until_affine()?;
        Some(part_of.iter().filter(|&&axis| axis + 1 == node.ty.rank()).count() > 1)
    };
    matches!(node.op, Op::Conv(_)) && !placed.target(leader).is_gpu() && splits_columns() == Some(true)
}

pub(crate) fn plan(placed: &Placed<'_>, fusion: Fusion) -> Grouping {
    grouping::group(placed, anchors::choose(placed, fusion), fusion)
}
