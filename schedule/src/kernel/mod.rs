//! A fused kernel as plain data: a loop nest around straight-line arithmetic on single elements.
//!
//! Invariants:
//! - A *row* is one point of the parallel loops. Rows touch disjoint memory with their stores, so
//!   they can run in any order, on any thread.
//! - A kernel holds no names and no buffer identities, so equal work gives equal kernels.
//! - Half floats are only loaded, stored, cast, bitcast and selected. Arithmetic is on `f32`.
//! - A load reads memory as it was before the kernel ran, except in a combining store. A point may
//!   store to an element that it alone loads.

mod analysis;
mod display;
mod verify;

pub use analysis::{Analysis, LoopSet};

use tensmith_ir::{BinaryOp, CompareOp, DType, Dim, ReduceOp, Scalar, UnaryOp};

/// The host's vectors load 32-bit elements that lie this far apart at most, and interleave this many stores.
pub const WIDEST_LANE_STEP: i64 = 4;

/// A loop nest and its body.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The extents of the outer loops, outermost first. There is at least one.
    pub parallel: Vec<Dim>,
    /// The extents of the loops inside each row, over which reductions, scans and scatters run.
    /// They may be 0, and a reduction then gives its identity.
    pub serial: Vec<Dim>,
    /// The dtype of each buffer that a launch passes.
    pub buffers: Vec<DType>,
    /// The instructions; each reads only earlier ones.
    pub body: Vec<Instr>,
    /// The writes.
    pub stores: Vec<Store>,
}

/// The result of the instruction at this position of [`Kernel::body`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reg(pub usize);

/// `offset + Σ strides[i] · loop[i]`, over the parallel loops and then the serial ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Affine {
    pub strides: Vec<Dim>,
    pub offset: Dim,
}

/// An element of a buffer. Buffers need not be aligned.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// A position in [`Kernel::buffers`].
    pub buffer: usize,
    /// The part of the position, in elements, that is linear in the loops.
    pub affine: Affine,
    /// A further `i64` to add: a gathered index, or the digits of a view that is not affine.
    pub indirect: Option<Reg>,
}

/// One value of the body.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Instr {
    pub dtype: DType,
    pub kind: InstrKind,
}

/// How a value is computed. The pointwise kinds mean what the ops of the same names do, but they never
/// fail: an integer division or remainder by 0 gives 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum InstrKind {
    Const(Scalar),
    /// An `i64` made of loop counters and sizes.
    Index(Affine),
    Load(Address),
    /// A contraction's sum at this point. Such a kernel has no serial loops. In an epilogue the last loop
    /// runs over the result's columns, and the others, flattened, over its rows.
    Tile,
    Unary(UnaryOp, Reg),
    Binary(BinaryOp, Reg, Reg),
    Compare(CompareOp, Reg, Reg),
    Select(Reg, Reg, Reg),
    Cast(Reg),
    Bitcast(Reg),
    /// An `i64` index, counted from the end if negative. Outside `-size..size` the launch fails with
    /// an error, and nothing is read or written through it (`size` may be 0).
    CheckedIndex {
        index: Reg,
        size: Dim,
    },
    /// The integer as it is. If it is 0, the launch fails with an error.
    CheckedDivisor(Reg),
    /// The combination over all the serial loops: one value for the row.
    Reduce(ReduceOp, Reg),
    /// The combination over the serial loops up to and including this point.
    Scan(ReduceOp, Reg),
}

/// A write. It happens at each point of the serial loops if its address or its value varies along any
/// of them, or if the kernel has no reduction and no scan. Otherwise it happens once for the row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    /// Where to write.
    pub address: Address,
    /// What to write; it has the buffer's dtype.
    pub value: Reg,
    /// How to combine the value with what is there, instead of replacing it.
    pub combine: Option<ReduceOp>,
    /// Whether the points of a row that write to one element follow each other, so that others may run beside them.
    pub is_sorted: bool,
}

impl InstrKind {
    /// The values that the instruction reads.
    pub fn operands(&self) -> Vec<Reg> {
        match *self {
            Self::Const(_) | Self::Index(_) | Self::Tile => Vec::new(),
            Self::Load(ref address) => address.indirect.into_iter().collect(),
            Self::Unary(_, x) | Self::Cast(x) | Self::Bitcast(x) | Self::Reduce(_, x) | Self::Scan(_, x) => {
                vec![x]
            }
            Self::CheckedIndex { index, .. } => vec![index],
            Self::CheckedDivisor(divisor) => vec![divisor],
            Self::Binary(_, a, b) | Self::Compare(_, a, b) => vec![a, b],
            Self::Select(condition, a, b) => vec![condition, a, b],
        }
    }

    /// The same instruction, reading `new(operand)` for each operand.
    pub fn with_operands(&self, new: &dyn Fn(Reg) -> Reg) -> InstrKind {
        match *self {
            Self::Const(_) | Self::Index(_) | Self::Tile => self.clone(),
            Self::Load(ref address) => {
                Self::Load(Address { indirect: address.indirect.map(new), ..address.clone() })
            }
            Self::Unary(op, x) => Self::Unary(op, new(x)),
            Self::Binary(op, a, b) => Self::Binary(op, new(a), new(b)),
            Self::Compare(op, a, b) => Self::Compare(op, new(a), new(b)),
            Self::Select(condition, a, b) => Self::Select(new(condition), new(a), new(b)),
            Self::Cast(x) => Self::Cast(new(x)),
            Self::Bitcast(x) => Self::Bitcast(new(x)),
            Self::CheckedIndex { index, size } => Self::CheckedIndex { index: new(index), size },
            Self::CheckedDivisor(divisor) => Self::CheckedDivisor(new(divisor)),
            Self::Reduce(op, x) => Self::Reduce(op, new(x)),
            Self::Scan(op, x) => Self::Scan(op, new(x)),
        }
    }

    /// Whether the instruction can fail the launch.
    pub fn is_check(&self) -> bool {
        matches!(self, Self::CheckedIndex { .. } | Self::CheckedDivisor(_))
    }

    /// The instruction's linear function of the loops, if it has one.
    pub fn affine(&self) -> Option<&Affine> {
        match self {
            Self::Index(affine) | Self::Load(Address { affine, .. }) => Some(affine),
            _ => None,
        }
    }
}

impl Kernel {
    /// The extents of all loops, outermost first.
    pub fn extents(&self) -> impl Iterator<Item = Dim> + '_ {
        self.parallel.iter().chain(&self.serial).copied()
    }

    /// The addresses that the body loads from.
    pub fn loads(&self) -> impl Iterator<Item = &Address> {
        self.body.iter().filter_map(|instr| match &instr.kind {
            InstrKind::Load(address) => Some(address),
            _ => None,
        })
    }

    /// Whether a launch can end in an error.
    pub fn can_fault(&self) -> bool {
        self.body.iter().any(|instr| instr.kind.is_check())
    }

    /// Whether the kernel works on a contraction's sums.
    pub fn is_epilogue(&self) -> bool {
        self.body.iter().any(|instr| instr.kind == InstrKind::Tile)
    }

    /// The distinct dims that are not constants, in the order in which a launch passes their values.
    pub fn size_arguments(&self) -> Vec<Dim> {
        let mut sizes: Vec<Dim> = self.extents().collect();
        let stored = self.stores.iter().map(|store| &store.address.affine);
        for affine in self.body.iter().filter_map(|instr| instr.kind.affine()).chain(stored) {
            sizes.extend(affine.strides.iter().chain([&affine.offset]));
        }
        for instr in &self.body {
            if let InstrKind::CheckedIndex { size, .. } = instr.kind {
                sizes.push(size);
            }
        }
        let distinct: indexmap::IndexSet<Dim> =
            sizes.into_iter().filter(|dim| dim.as_const().is_none()).collect();
        distinct.into_iter().collect()
    }
}
