//! Finds the small integers and the scales that an operand of a matmul is computed from, however a model spells
//! that, so that the product can read those, and the floats are never written out.
//!
//! The form is `(codes - zero) * scale`, or `table[codes] * scale`, under any views and exact casts. The codes
//! are any expression that is seen to take at most 256 values. The scale and the zero point must be seen to
//! repeat within groups along the sum.

use tensmith_ir::builder::round_to_scaled_bytes;
use tensmith_ir::{BinaryOp, DType, Dim, Expr, Numerics, Op, View};
use tensmith_schedule::{Encoding, Levels, Scaling};

use super::integers::{Range, packed, range, splat};
use super::{Decomposer, under_view};

/// Fewer weights stay in the cache as floats.
const FEWEST_WEIGHTS: i64 = 1024;
const CODE_BITS: [usize; 3] = [2, 4, 8];
const TABLE_BITS: usize = 4;

/// An operand as the values that its load reads.
pub(super) struct Coded<'g> {
    pub codes: Expr<'g>,
    pub encoding: Encoding,
    pub scaling: Scaling<Expr<'g>>,
}

impl<'g> Decomposer<'g, '_> {
    /// Constant weights `[n, k]` as unsigned codes.
    pub(super) fn coded_weights(&self, weights: Expr<'g>) -> Option<Coded<'g>> {
        // Blocks have a main loop of their own.
        let is_in_blocks = self.blocks_under(weights).is_some();
        let (&[cols, depth], false) = (&weights.shape()[..], is_in_blocks) else { return None };
        let is_large = cols.as_const()?.saturating_mul(depth.as_const()?) >= FEWEST_WEIGHTS;
        if !self.target.expands_on_load || !is_large || !self.is_constant(weights) {
            return None;
        }
        let Factors { level, scale, group } = self.factors(weights)?;
        let Level { codes, range, zero, table } = self.level(level)?;
        // Either is a multiple of the other.
        let group = zero.map_or(Some(group), group_of)?.min(group);
        let scales = for_each_group(scale, group);
        let (bits, lowest, levels) = if let Some(table) = table {
            (TABLE_BITS, 0, Levels::Table(table))
        } else {
            let bits = CODE_BITS.into_iter().find(|bits| range.high - range.low < 1 << bits)?;
            // Codes that fit as they are can be read where they lie.
            let lowest = if range.low >= 0 && range.high < 1 << bits { 0 } else { range.low };
            (bits, lowest, zero_points(zero, lowest, group)?)
        };
        let codes = packed(codes, lowest, bits);
        Some(Coded { codes, encoding: Encoding::Codes { bits }, scaling: Scaling { group, scales, levels } })
    }

    /// Activations `[.., k]` as signed bytes, if they are such, or may be rounded to such.
    pub(super) fn scaled_bytes(&self, x: Expr<'g>) -> Option<Coded<'g>> {
        let as_bytes = |x: Expr<'g>| {
            let Factors { level, scale, group } = self.factors(x)?;
            let Level { codes, zero: None, table: None, .. } = self.level(level)? else { return None };
            (codes.dtype() == DType::I8 && group.is_multiple_of(Scaling::BYTES_GROUP))
                .then_some((codes, scale))
        };
        let may_round =
            self.numerics >= Numerics::Approximate && x.dim(-1).exact_div(Scaling::BYTES_GROUP).is_some();
        let rounded = || may_round.then(|| round_to_scaled_bytes(x.widen()));
        let (codes, scale) = as_bytes(x).or_else(|| as_bytes(rounded()?))?;
        let scales = for_each_group(scale, Scaling::BYTES_GROUP).cast(DType::F32);
        let scaling = Scaling { group: Scaling::BYTES_GROUP, scales, levels: Levels::Zero(0) };
        Some(Coded { codes, encoding: Encoding::ScaledBytes, scaling })
    }

    fn factors(&self, x: Expr<'g>) -> Option<Factors<'g>> {
        if !self.is_as_good_as_f32(x) {
            return None;
        }
        let (base, view) = under_view(x);
        match base.definition()? {
            (Op::Cast(_), operands) if operands[0].dtype().is_float() => self.factors(operands[0].view(view)),
            (Op::Cast(_) | Op::Gather { .. } | Op::Binary(BinaryOp::Sub), _) => {
                Factors::new(x, x.scalar_like(1.0).broadcast(x.shape()))
            }
            (Op::Binary(BinaryOp::Mul), operands) => {
                let [left, right] = [0, 1].map(|position| operands[position].view(view.clone()));
                Factors::new(left, right).or_else(|| Factors::new(right, left))
            }
            _ => None,
        }
    }

    /// A step computes in `f32`, and so leaves out any rounding to half floats.
    fn is_as_good_as_f32(&self, x: Expr<'g>) -> bool {
        x.dtype() == DType::F32 || (x.dtype().is_half() && self.numerics > Numerics::Exact)
    }

    pub(super) fn level(&self, x: Expr<'g>) -> Option<Level<'g>> {
        if x.dtype().is_float() && !self.is_as_good_as_f32(x) {
            return None;
        }
        let (base, view) = under_view(x);
        let (op, operands) = base.definition()?;
        let operand = |position: usize| operands[position].view(view.clone());
        let beneath = || match op {
            Op::Cast(dtype) => {
                let is_exact = match operands[0].dtype().is_float() {
                    true => dtype.is_float(),
                    false => range(operands[0])?.fits(dtype),
                };
                is_exact.then(|| self.level(operand(0)))?
            }
            Op::Binary(BinaryOp::Sub) => {
                // A difference of integers that could wrap is itself the codes.
                let is_exact =
                    x.dtype().is_float() || range(operands[0])?.minus(range(operands[1])?).fits(x.dtype());
                let level =
                    self.level(operand(0)).filter(|level| level.zero.is_none() && level.table.is_none())?;
                is_exact.then(|| Level { zero: Some(operand(1)), ..level })
            }
            Op::Gather { .. } => {
                let (table, range) = (table(operands[0])?, range(operands[1])?);
                let is_inside = range.low >= 0 && range.high < table.len() as i128;
                is_inside.then(|| Level { codes: operand(1), range, zero: None, table: Some(table) })
            }
            _ => None,
        };
        beneath().or_else(|| Some(Level { codes: x, range: range(x)?, zero: None, table: None }))
    }
}

/// `level * scale`, where the scale repeats within groups.
struct Factors<'g> {
    level: Expr<'g>,
    scale: Expr<'g>,
    group: usize,
}

impl<'g> Factors<'g> {
    fn new(level: Expr<'g>, scale: Expr<'g>) -> Option<Factors<'g>> {
        Some(Factors { level, scale, group: group_of(scale)? })
    }
}

/// `codes - zero`, or `table[codes]`.
pub(super) struct Level<'g> {
    pub codes: Expr<'g>,
    pub range: Range,
    pub zero: Option<Expr<'g>>,
    pub table: Option<[u32; 16]>,
}

/// The bits of the entries of a list of 16 literal floats.
fn table(x: Expr<'_>) -> Option<[u32; 16]> {
    let (Op::Constant(constant), _) = x.definition()? else { return None };
    let entries = constant.tensor();
    let is_table = entries.shape() == [1 << TABLE_BITS] && entries.dtype() == DType::F32;
    is_table.then(|| std::array::from_fn(|code| entries.at(code).bits() as u32))
}

/// What is taken from codes that have had `lowest` taken from them already.
fn zero_points(zero: Option<Expr<'_>>, lowest: i128, group: usize) -> Option<Levels<Expr<'_>>> {
    /// An `f32` holds the difference of two integers up to this size.
    const LARGEST: i128 = 1 << 22;
    let is_small = |range: Range| -LARGEST <= range.low && range.high <= LARGEST;
    if lowest.abs() > LARGEST || zero.and_then(range).is_some_and(|range| !is_small(range)) {
        return None;
    }
    let Some(zero) = zero else { return Some(Levels::Zero(-lowest as i32)) };
    if let Some(uniform) = splat(zero).filter(|zero| zero.fract() == 0.0 && zero.abs() <= LARGEST as f64) {
        return Some(Levels::Zero((uniform as i128 - lowest) as i32));
    }
    let zeros = for_each_group(zero, group).cast(DType::F32);
    let is_whole = zero.dtype().is_integer()
        || matches!(under_view(zero).0.definition(), Some((Op::Cast(_), from)) if from[0].dtype().is_integer());
    match lowest {
        0 => Some(Levels::Zeros(zeros)),
        // Moving a zero point with a fraction would round it.
        _ => is_whole.then(|| Levels::Zeros(zeros - lowest as f64)),
    }
}

/// The group within which `parameter` is seen to repeat along its last axis: all of that, or a power of two.
fn group_of(parameter: Expr<'_>) -> Option<usize> {
    let depth = parameter.dim(-1).as_const()? as usize;
    let doubling = std::iter::successors(Some(Scaling::BYTES_GROUP), |group| group.checked_mul(2));
    let mut groups =
        [depth].into_iter().chain(doubling.take_while(|&group| group < depth)).chain([Scaling::LEAST_GROUP]);
    groups.find(|&group| {
        group > 0
            && group.is_multiple_of(Scaling::LEAST_GROUP)
            && depth.is_multiple_of(group)
            && repeats(parameter, group)
    })
}

fn repeats(parameter: Expr<'_>, group: usize) -> bool {
    let (base, view) = under_view(parameter);
    let mut grouped = view.shape().to_vec();
    let depth = grouped.pop().unwrap_or(Dim::ONE);
    grouped.extend([depth.floor_div(group), group.into()]);
    if view.then(&View::contiguous(&grouped)).top().strides.last() == Some(&Dim::ZERO) {
        return true;
    }
    // A parameter may be widened after it has been spread.
    matches!(base.definition(), Some((Op::Cast(_), source)) if is_spread(source[0]) && repeats(source[0].view(view), group))
}

fn is_spread(x: Expr<'_>) -> bool {
    under_view(x).1.layers().iter().any(|layer| layer.strides.contains(&Dim::ZERO))
}

/// A parameter that repeats within groups along its last axis, once for each.
fn for_each_group(parameter: Expr<'_>, group: usize) -> Expr<'_> {
    parameter.unflatten(-1, &[parameter.dim(-1).floor_div(group), group.into()]).at(-1, 0)
}
