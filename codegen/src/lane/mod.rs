//! The lane program: a kernel's arithmetic and addressing on one element, in a few primitive
//! operations on four machine types. Math functions are expanded into it, once for every vector width.
//!
//! Invariants:
//! - A node's operands come before it, and equal pure nodes are one node.
//! - Integers narrower than 32 bits are held extended by their signedness, half floats as their bits,
//!   and `bool` as 0 or all ones, each in a [`Ty::I32`].
//! - A kernel has one *lane loop*, its innermost. Only nodes that are [`Node::per_lane`] run inside it.

mod cast;
mod derived;
mod double;
pub(crate) mod half;
pub(crate) mod library;
mod math;
mod pointwise;
pub(crate) mod spaced;
mod value;

use std::cell::{Ref, RefCell};

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{Arrange, DType};

pub(crate) use cast::{bitcast, cast, from_memory, literal, to_memory};
pub(crate) use pointwise::{binary, combiner, compare, unary};
pub(crate) use value::Val;

/// The position of a node in its program.
pub(crate) type Id = usize;

/// The type of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Ty {
    F32,
    F64,
    I32,
    I64,
}

impl Ty {
    /// The type that holds a `dtype`.
    pub fn of(dtype: DType) -> Ty {
        match dtype {
            DType::F32 => Ty::F32,
            DType::F64 => Ty::F64,
            DType::I64 | DType::U64 => Ty::I64,
            _ => Ty::I32,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Ty::F32 | Ty::F64)
    }

    pub fn bytes(self) -> usize {
        if matches!(self, Ty::F32 | Ty::I32) { 4 } else { 8 }
    }
}

/// The form of a value in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Storage {
    U8,
    I8,
    U16,
    I16,
    /// As in a register.
    Whole(Ty),
}

impl Storage {
    pub fn of(dtype: DType) -> Storage {
        match dtype {
            DType::U8 | DType::Bool => Storage::U8,
            DType::I8 => Storage::I8,
            DType::U16 | DType::F16 | DType::BF16 => Storage::U16,
            DType::I16 => Storage::I16,
            _ => Storage::Whole(Ty::of(dtype)),
        }
    }

    pub fn ty(self) -> Ty {
        if let Storage::Whole(ty) = self { ty } else { Ty::I32 }
    }

    pub fn bytes(self) -> usize {
        match self {
            Storage::U8 | Storage::I8 => 1,
            Storage::U16 | Storage::I16 => 2,
            Storage::Whole(ty) => ty.bytes(),
        }
    }
}

/// An operation on one value. Conversions give the type of their node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Un {
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    Nearest,
    Bitcast,
    /// Between the float types, or from `I64` to `I32`, or back with the sign.
    Resize,
    ZeroExtend,
    FromSigned,
    FromUnsigned,
    /// `F32` to `I32`, toward zero. The result is unspecified for NaN and from 2³¹ up.
    ToInt,
    ToSignedSaturating,
    ToUnsignedSaturating,
    /// From the bits of an `f16`.
    FromHalf,
    ToHalf,
    Shift(Shift, u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shift {
    Left,
    RightSigned,
    RightUnsigned,
}

/// An operation on two values of one type. Integers are signed unless the name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Bin {
    Add,
    Sub,
    Mul,
    /// Integer division and remainder must not be given a divisor that traps.
    Div,
    Rem,
    DivUnsigned,
    RemUnsigned,
    And,
    Or,
    Xor,
    /// `if a > b { a } else { b }`, so a NaN in `b` passes.
    Max,
    /// `if a < b { a } else { b }`.
    Min,
    MaxUnsigned,
    MinUnsigned,
    /// The greater float: NaN if either is, and either zero if both are zeros.
    Greatest,
    Least,
    /// By a count that is less than the width.
    Shift(Shift),
}

impl Bin {
    /// The bits of the value that changes no other, for an operation that reductions use.
    pub fn identity(self, ty: Ty) -> u64 {
        let float =
            |value: f64| if ty == Ty::F32 { (value as f32).to_bits().into() } else { value.to_bits() };
        let all_ones = u64::MAX >> (64 - 8 * ty.bytes());
        match self {
            Bin::Mul if ty.is_float() => float(1.0),
            Bin::Mul => 1,
            Bin::Greatest => float(f64::NEG_INFINITY),
            Bin::Least => float(f64::INFINITY),
            Bin::Max => all_ones / 2 + 1,
            Bin::Min => all_ones / 2,
            Bin::MinUnsigned => all_ones,
            _ => 0,
        }
    }
}

/// A comparison, which gives 0 or all ones. Integers have only `Eq` and a signed `Lt`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cmp {
    Eq,
    Lt,
    Le,
    Unordered,
}

/// What a node does. Its operands are listed in brackets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Const(u64),
    /// A value that the loop nest supplies, such as a counter.
    Given(usize),
    /// The counter of the lane loop. As an `I32` it wraps, and fits vectors.
    Lane,
    /// `[pointer]`: the word at this offset, in memory that does not change during the call.
    Field(i32),
    /// `[base]`: the element at the lane's position from `base`, which is the same for every lane.
    Load(Storage),
    /// `[base, value]`.
    Store(Storage),
    /// `[base]`: the 32-bit element at this multiple of the lane's position from `base`.
    LoadEvery(i8),
    /// `[base]`: the first or the second of the lane's two 32-bit elements. Both may be read.
    LoadOfPair(u8),
    /// `[base, values..]`: each lane writes its 32-bit values side by side, after those of the lane before.
    Interleave,
    /// `[address]`.
    LoadAt(Storage),
    /// `[address]`: a load that sees the stores of earlier lanes.
    Reload(Storage),
    /// `[address, value]`.
    StoreAt(Storage),
    /// `[index, size]`: the index counted from the start, or the call fails at the numbered instruction.
    CheckIndex(usize),
    /// `[divisor]`: the divisor, or if it is 0 the call fails at the numbered instruction.
    CheckDivisor(usize),
    /// `[value]`: combines the value into the numbered total.
    Fold(usize, Bin),
    /// `[value]`: as `Fold`, and gives the total so far.
    Scan(usize, Bin),
    Un(Un),
    Bin(Bin),
    Cmp(Cmp),
    /// `[a, b, c]`: `a · b + c`, rounded once.
    Fma,
    /// `[a, b, c]`: `c - a · b`, rounded once.
    Fnma,
    /// `[mask, then, otherwise]`.
    Select,
    /// `[mask, otherwise, arguments..]`: calls the named function of the [`library`] if the mask is set.
    CallIf(&'static str),
}

impl Op {
    /// Whether the node matters by what it does, so that it can be neither merged nor moved.
    pub fn is_ordered(self) -> bool {
        self.is_store() || matches!(self, Op::Reload(_) | Op::Fold(..) | Op::Scan(..))
    }

    pub fn is_store(self) -> bool {
        matches!(self, Op::Store(_) | Op::Interleave | Op::StoreAt(_))
    }

    /// Whether it is an access whose first operand is the base that the lanes count from.
    pub fn counts_from_base(self) -> bool {
        matches!(self, Op::Load(_) | Op::LoadEvery(_) | Op::LoadOfPair(_) | Op::Store(_) | Op::Interleave)
    }
}

/// One operation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub op: Op,
    pub ty: Ty,
    pub args: Vec<Id>,
    /// Whether it has to run again for each lane.
    pub per_lane: bool,
}

/// Whether math functions may use a fused multiply-add.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MultiplyAdd {
    Fused,
    Separate,
}

/// A program under construction. [`Val`]s add to it.
pub(crate) struct Program {
    nodes: RefCell<Vec<Node>>,
    known: RefCell<FxHashMap<Node, Id>>,
    multiply_add: MultiplyAdd,
}

impl Program {
    pub fn new(multiply_add: MultiplyAdd) -> Program {
        Program { nodes: RefCell::default(), known: RefCell::default(), multiply_add }
    }

    pub fn nodes(&self) -> Ref<'_, Vec<Node>> {
        self.nodes.borrow()
    }

    pub fn node(&self, op: Op, ty: Ty, args: &[Val]) -> Val<'_> {
        let mut nodes = self.nodes.borrow_mut();
        let args: Vec<Id> = args.iter().map(|arg| arg.id).collect();
        let per_lane = op.is_ordered()
            || matches!(op, Op::Lane | Op::Load(_) | Op::LoadEvery(_) | Op::LoadOfPair(_))
            || args.iter().any(|&arg| nodes[arg].per_lane);
        let node = Node { op, ty, args, per_lane };
        let fresh = nodes.len();
        let id = if op.is_ordered() {
            fresh
        } else {
            *self.known.borrow_mut().entry(node.clone()).or_insert(fresh)
        };
        if id == fresh {
            nodes.push(node);
        }
        Val { program: self, id }
    }

    /// The constant with the low bits of `bits`.
    pub fn constant(&self, ty: Ty, bits: u64) -> Val<'_> {
        self.node(Op::Const(bits & u64::MAX >> (64 - 8 * ty.bytes())), ty, &[])
    }

    /// An `I64` constant.
    pub fn index(&self, value: i64) -> Val<'_> {
        self.constant(Ty::I64, value as u64)
    }

    /// A new value for the loop nest to supply.
    pub fn given(&self, ty: Ty) -> Val<'_> {
        let number = self.nodes().len();
        self.node(Op::Given(number), ty, &[])
    }
}

/// The nodes that `roots` need, in order, without those that `skip` picks and all behind them.
pub(crate) fn cone(nodes: &[Node], roots: &[Id], skip: &dyn Fn(Id) -> bool) -> Vec<Id> {
    let mut seen = FxHashSet::default();
    let mut found = Vec::new();
    let mut pending = roots.to_vec();
    while let Some(id) = pending.pop() {
        if !skip(id) && seen.insert(id) {
            found.push(id);
            pending.extend(&nodes[id].args);
        }
    }
    found.arrange();
    found
}
