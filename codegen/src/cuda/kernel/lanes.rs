//! Finds how each value of a kernel differs between a thread's lanes.
//!
//! Positions that take divisions mostly go on in steps of one for longer than a vector. Those are found too, so that
//! a thread divides once, and moves its vector whole.

use tensmith_ir::{BinaryOp, DType, Dim};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Affine, InstrKind, Reg};

use crate::cuda::mapping::Mapping;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lanes {
    /// One value serves them all.
    Same,
    /// The same, and it is a multiple of the vector's length.
    Multiple,
    /// Such a multiple, plus the lane's number. A `Counter` is also known not to be negative.
    Ramp,
    Counter,
    Any,
}

impl Lanes {
    pub fn differ(self) -> bool {
        !matches!(self, Lanes::Same | Lanes::Multiple)
    }

    pub fn are_adjacent(self) -> bool {
        matches!(self, Lanes::Ramp | Lanes::Counter)
    }

    /// For each value of `kernel`.
    pub fn of(kernel: &Kernel, mapping: &Mapping) -> Vec<Lanes> {
        // What is worked out from the first lane alone must be in range, so that lane must be live.
        let has_one_live_vector =
            mapping.width() == mapping.vector && kernel.serial.is_empty() && !mapping.works_in_blocks(kernel);
        let constant = |value: Reg| match kernel.body[value.0].kind {
            InstrKind::Const(number) => number.as_int(),
            _ => None,
        };
        let mut all: Vec<Lanes> = Vec::with_capacity(kernel.body.len());
        for instr in &kernel.body {
            let is_position = has_one_live_vector && matches!(instr.dtype, DType::I64 | DType::U32);
            let differs = match instr.kind {
                InstrKind::Reduce(..) => !mapping.spreads_a_row(kernel),
                InstrKind::Scan(..) => mapping.team > 1 || !mapping.spreads_a_row(kernel),
                InstrKind::Tile => true,
                ref kind => {
                    let moves =
                        kind.affine().is_some_and(|affine| affine.strides[mapping.spread] != Dim::ZERO);
                    moves || kind.operands().iter().any(|operand| all[operand.0].differ())
                }
            };
            let known = match instr.kind {
                _ if !is_position => None,
                InstrKind::Index(ref affine) => Lanes::of_index(affine, mapping),
                InstrKind::Const(number) => number
                    .as_int()
                    .filter(|number| number % mapping.vector as i128 == 0)
                    .map(|_| Lanes::Multiple),
                InstrKind::Binary(op, a, b) => Lanes::of_binary(op, all[a.0], all[b.0], constant(b)),
                InstrKind::Cast(x) => Some(all[x.0]),
                _ => None,
            };
            all.push(match known {
                Some(Lanes::Ramp) if instr.dtype == DType::U32 => Lanes::Counter,
                Some(known) => known,
                None if differs => Lanes::Any,
                None => Lanes::Same,
            });
        }
        all
    }

    fn of_index(affine: &Affine, mapping: &Mapping) -> Option<Lanes> {
        let is_natural = affine.strides.iter().chain([&affine.offset]).all(|step| step.at_least(0).is_yes());
        match affine.strides[mapping.spread] {
            _ if !mapping.is_aligned(affine) => None,
            Dim::ZERO => Some(Lanes::Multiple),
            Dim::ONE => Some(if is_natural { Lanes::Counter } else { Lanes::Ramp }),
            _ => None,
        }
    }

    fn of_binary(op: BinaryOp, a: Lanes, b: Lanes, constant_b: Option<i128>) -> Option<Lanes> {
        use Lanes::{Counter, Multiple, Ramp, Same};
        match (op, a, b) {
            (BinaryOp::Div, Counter, Multiple) if constant_b.is_some_and(|divisor| divisor > 0) => Some(Same),
            (BinaryOp::Mul, Ramp | Counter, _) if constant_b == Some(1) => Some(a),
            (BinaryOp::Mul, Same | Multiple, Multiple) | (BinaryOp::Mul, Multiple, Same) => Some(Multiple),
            (BinaryOp::Add | BinaryOp::Sub, Multiple, Multiple) => Some(Multiple),
            (BinaryOp::Add | BinaryOp::Sub, Ramp | Counter, Multiple)
            | (BinaryOp::Add, Multiple, Ramp | Counter) => Some(Ramp),
            _ => None,
        }
    }
}
