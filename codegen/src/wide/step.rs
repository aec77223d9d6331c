//! Vector instructions on values that have no registers yet.
//!
//! Invariant: a [`Value::Local`] is defined once, before its uses, within one straight run of steps.

use iced_x86::{Code, MemoryOperand, Register};

/// The contents of a vector register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Value {
    Local(usize),
    /// These bits in every lane.
    Splat(u32),
    /// These bits in every 64-bit lane.
    Double(u64),
    /// This number in the first lane, and one more in each of the others.
    Counting(usize),
    /// The same in 64-bit lanes.
    CountingDoubles(usize),
    /// The `vpshufb` control that gathers this many low bytes of each lane, within each 128 bits.
    LowBytes(usize),
    /// The `vpermd` control that then joins the halves.
    JoinHalves(usize),
    /// The position of a lane in each lane, with 4 bits for each.
    Places(u64),
    /// The same in two vectors. The lanes whose bits are set take from the second.
    PlacesInTwo(u64, u16),
    /// All ones in the lanes whose bits are set.
    Lanes(u16),
    /// The stage's input at this position, in every lane.
    Input(usize),
    /// All ones in the lanes of the last, partial vector.
    TailMask,
    /// What one copy of the body has so far of one fold. It always has a register.
    Partial {
        fold: usize,
        copy: usize,
    },
}

impl Value {
    /// A constant of a type of this many bytes.
    pub fn constant(bits: u64, bytes: usize) -> Value {
        if bytes == 8 { Value::Double(bits) } else { Value::Splat(bits as u32) }
    }
}

/// The elements of one copy of the body in the memory that an input points to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Elements {
    pub input: usize,
    pub size: usize,
    /// How many elements each step of the loop's counter moves.
    pub step: i64,
    /// How many elements after the counter's own the first one is.
    pub ahead: i64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Operand {
    /// A result, with the bytes that it has for each lane.
    Def(Value, usize),
    /// A value in a register, likewise.
    Use(Value, usize),
    /// A whole value, in a register or in memory.
    Any(Value),
    Elements(Elements),
    /// The stack slot through which narrow elements pass in a tail.
    Staging,
    Register(Register),
    Memory(MemoryOperand),
    Immediate(i32),
}

/// Which lanes an AVX-512 instruction writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Masking {
    None,
    Merge(Register),
    Zero(Register),
}

#[derive(Clone, Debug)]
pub(super) enum WideStep {
    Plain(Code, Vec<Operand>, Masking),
    /// `[result, a, b]`, where `a` and `b` may change places.
    Commutative(Code, [Value; 3]),
    /// `[result, a, b, c]`, with the encodings that overwrite the first of `a · mem + c`,
    /// `a · b + mem` and `c + a · mem`.
    MultiplyAdd([Code; 3], [Value; 4]),
    /// `[result, a, b, c]`, for an instruction that writes over `a`. `c` may be in memory.
    Overwriting(Code, [Value; 4]),
    /// Copies the elements of a tail to the staging slot.
    LaneStage(Elements),
    /// Copies them back.
    Unstage(Elements),
}

impl WideStep {
    pub fn uses(&self) -> Vec<Value> {
        match self {
            WideStep::Plain(_, operands, _) => operands
                .iter()
                .filter_map(|operand| {
                    if let Operand::Use(value, _) | Operand::Any(value) = operand {
                        Some(*value)
                    } else {
                        None
                    }
                })
                .collect(),
            WideStep::Commutative(_, [_, uses @ ..]) => uses.to_vec(),
            WideStep::MultiplyAdd(_, [_, uses @ ..]) | WideStep::Overwriting(_, [_, uses @ ..]) => {
                uses.to_vec()
            }
            WideStep::LaneStage(_) | WideStep::Unstage(_) => Vec::new(),
        }
    }
}

/// The most locals that are alive at once.
pub(super) fn pressure(steps: &[WideStep]) -> usize {
    let mut alive = std::collections::BTreeSet::new();
    let mut most = 1;
    for step in steps.iter().rev() {
        match step {
            WideStep::Plain(_, operands, _) => {
                if let Some(Operand::Def(result, _)) = operands.first() {
                    alive.remove(result);
                }
            }
            WideStep::Commutative(_, [result, ..])
            | WideStep::MultiplyAdd(_, [result, ..])
            | WideStep::Overwriting(_, [result, ..]) => _ = alive.remove(result),
            WideStep::LaneStage(_) | WideStep::Unstage(_) => {}
        }
        alive.extend(step.uses().into_iter().filter(|value| matches!(value, Value::Local(_))));
        most = most.max(alive.len());
    }
    most
}
