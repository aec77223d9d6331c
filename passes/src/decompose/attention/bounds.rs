//! Works out from the masks which keys each query sees, so that the step need not read the others.
//!
//! A comparison of the two indices gives a diagonal, and one of the key's index with a tensor is a bound as it
//! stands. Any other mask gives a first and a last key for each query, by reductions that every layer shares
//! and that are done once if the mask is constant.
//!
//! Invariant: a key outside the bounds has a score of minus infinity, or a mask [`HIDING_GAP`] under the
//! greatest of its row. So a row that a finite mask hides entirely still sees every key, as it does unfused.

use tensmith_ir::{BinaryOp, CompareOp, DType, Dim, Expr, Numerics, Op, ReduceOp, Scalar, UnaryOp};
use tensmith_schedule::Weighting;

use super::indices::Linear;
use super::score::{MOST_INLINED, ScoreWriter};
use super::{as_scaled, pointwise_parts, splat, under_view};
use crate::contraction::Bound;

/// A mask this far under another in its row hides its key, unless the products are about as large.
const HIDING_GAP: f64 = 1e30;
/// With fewer keys there is hardly a block to skip, and finding out would cost a step.
const FEWEST_KEYS: i64 = 128;

/// A condition, and the value that it has wherever the score is not minus infinity.
type Condition<'g> = (Expr<'g>, bool);

/// The part of an expression that does not depend on the product.
enum Offset<'g> {
    Zero,
    Of(Expr<'g>),
}

impl<'g> ScoreWriter<'g, '_, '_> {
    /// The first key that each query sees, and one past its last. The conditions that these settle are
    /// assumed from here on.
    pub(super) fn bounds(&mut self, weighting: Weighting) -> [Bound; 2] {
        let mut conditions = Vec::new();
        self.find_conditions(self.spine.scores, &mut conditions, &mut 0);
        let mut limits = Vec::new();
        conditions.retain(|&(condition, holds)| {
            let limit = self.limit(condition, holds);
            limits.extend(limit.map(|(side, bound)| (side, bound, (condition, holds))));
            limit.is_none()
        });
        let mut diagonals = [None; 2];
        let mut others = Vec::new();
        for &(condition, holds) in &conditions {
            match self.diagonal(condition, holds) {
                Some((side, offset)) => {
                    let tighter =
                        |other: Dim| if side == 0 { offset.maximum(other) } else { offset.minimum(other) };
                    diagonals[side] = Some(diagonals[side].map_or(offset, tighter));
                    self.assumed.extend(condition.value().map(|value| (value, holds)));
                }
                None => others.push((condition, holds)),
            }
        }

        let [queries, keys] = [2, 1].map(|back| self.domain[self.domain.len() - back]);
        let hides_nothing = |side: usize, offset: Dim| match side {
            0 => (offset + queries).at_most(1).is_yes(),
            _ => offset.at_least(keys).is_yes(),
        };
        let diagonals = [0, 1].map(|side| diagonals[side].filter(|&offset| !hides_nothing(side, offset)));
        let may_store = self.decomposer.numerics >= Numerics::Reassociate
            && self.has_few_positions()
            && !keys.at_most(FEWEST_KEYS - 1).is_yes();
        let visible = match &conditions[..] {
            _ if !may_store => None,
            [] => self.visible_by_offset(weighting),
            _ => self.visible_by_conditions(&others),
        };
        let g = self.decomposer.g;
        let as_i32 = |size: Dim| g.size(size).cast(DType::I32);
        let mut stored: Vec<(usize, Expr<'g>)> =
            limits.iter().map(|&(side, bound, _)| (side, bound)).collect();
        if let Some(visible) = visible {
            let key = g.iota(keys).cast(DType::I32);
            let last = [visible.rank() - 1];
            stored.push((0, self.decomposer.reduce(ReduceOp::Min, visible.select(key, as_i32(keys)), &last)));
            stored.push((1, self.decomposer.reduce(ReduceOp::Max, visible.select(key + 1, 0), &last)));
        }
        // Only now, since the greatest mask of a row is to be found among the keys within the limits.
        for &(_, _, (condition, holds)) in &limits {
            self.assume(condition, holds);
        }

        [0, 1].map(|side| {
            let tighter = |a: Expr<'g>, b: Expr<'g>| if side == 0 { a.maximum(b) } else { a.minimum(b) };
            let own = stored.iter().filter(|(own, _)| *own == side).map(|(_, bound)| bound.squeeze(-1));
            let Some(mut bound) = own.reduce(tighter) else {
                return diagonals[side].map_or(Bound::Open, Bound::Diagonal);
            };
            self.limit_positions();
            if let Some(offset) = diagonals[side] {
                let offset = as_i32(offset.maximum(-queries).minimum(keys));
                bound = tighter(bound, g.iota(queries).cast(DType::I32) + offset);
            }
            let for_each_query = bound.broadcast(&self.domain[..self.domain.len() - 1]);
            for_each_query.value().map_or(Bound::Open, Bound::Stored)
        })
    }

    /// A condition that compares the key's index with a number for each query, as a bound: which one it is, 0 for
    /// the first key, and its `i32` value, with size 1 along the keys.
    fn limit(&self, condition: Expr<'g>, holds: bool) -> Option<(usize, Expr<'g>)> {
        let (Op::Compare(op @ (CompareOp::Lt | CompareOp::Le)), both) = pointwise_parts(condition)? else {
            return None;
        };
        let key = both.iter().position(|&x| self.is_index_of_key(x))?;
        let other = both[1 - key];
        if self.varies_along(other, 1) || self.linear(other).is_some() || !self.has_few_positions() {
            return None;
        }
        let other = self.decomposer.without_repeats(&[other], &self.domain)?[0];
        let keys = self.decomposer.g.size(self.domain[self.domain.len() - 1]).cast(other.dtype());
        let clamped = other.maximum(-1).minimum(keys).cast(DType::I32);
        let is_one_past = (op == CompareOp::Le) == (key == 0);
        Some((usize::from((key == 0) == holds), if is_one_past { clamped + 1 } else { clamped }))
    }

    /// Adds the conditions without which `x`, a term of the scores, is minus infinity.
    fn find_conditions(&self, x: Expr<'g>, found: &mut Vec<Condition<'g>>, visits: &mut usize) {
        *visits += 1;
        let parts = if self.spine.holds(x) { self.spine.parts(x) } else { pointwise_parts(x) };
        let Some((op, operands)) = parts.filter(|_| x.dtype().is_float() && *visits <= MOST_INLINED) else {
            return;
        };
        let hides = |x: Expr<'g>| splat(x) == Some(f64::NEG_INFINITY);
        // Exact numerics keep the NaNs of masked keys. Only an attention op's causal flag leaves them out.
        let may_descend = self.decomposer.numerics >= Numerics::Reassociate;
        let terms = match op {
            Op::Select if !self.spine.holds(operands[0]) && (hides(operands[1]) || hides(operands[2])) => {
                let holds = hides(operands[2]);
                split_condition(operands[0], holds, found, visits);
                vec![operands[if holds { 1 } else { 2 }]]
            }
            Op::Binary(BinaryOp::Add) => operands,
            Op::Binary(BinaryOp::Sub) | Op::Cast(_) => vec![operands[0]],
            _ => Vec::from_iter(as_scaled(x).filter(|&(_, factor)| factor > 0.0).map(|(inner, _)| inner)),
        };
        for term in terms.into_iter().filter(|_| may_descend) {
            self.find_conditions(term, found, visits);
        }
    }

    /// A condition as a diagonal: which bound it is, 0 for the first key, and its offset from the query.
    fn diagonal(&self, condition: Expr<'g>, holds: bool) -> Option<(usize, Dim)> {
        let (Op::Compare(op @ (CompareOp::Lt | CompareOp::Le)), both) = pointwise_parts(condition)? else {
            return None;
        };
        let difference = self.linear(both[0])?.plus(self.linear(both[1])?.times(-1));
        // Where a query sees a key, this is at most 0.
        let Linear { query, key, offset } = if holds { difference } else { difference.times(-1) };
        let is_strict = (op == CompareOp::Lt) == holds;
        let offset = offset + i64::from(is_strict);
        let has_one_query = self.domain[self.domain.len() - 2] == Dim::ONE;
        match key {
            -1 if query == 1 || has_one_query => Some((0, offset)),
            1 if query == -1 || has_one_query => Some((1, Dim::ONE - offset)),
            _ => None,
        }
    }

    fn visible_by_conditions(&mut self, conditions: &[Condition<'g>]) -> Option<Expr<'g>> {
        let mut all: Option<Expr<'g>> = None;
        for &(condition, holds) in conditions {
            let written = self.write(condition);
            let visible = if holds { written } else { self.apply(Op::Unary(UnaryOp::Not), &[written]) };
            all = Some(all.map_or(visible, |all| self.apply(Op::Binary(BinaryOp::And), &[all, visible])));
        }
        self.distinct_rows(all?)
    }

    /// The keys that masks of finite numbers, or of unknown ones, do not hide.
    fn visible_by_offset(&mut self, weighting: Weighting) -> Option<Expr<'g>> {
        let masked = match self.spine.parts(self.spine.scores) {
            // What is taken off last is each head's own, and hides nothing.
            Some((Op::Binary(BinaryOp::Sub), both))
                if weighting == Weighting::Exponential && !self.spine.holds(both[1]) =>
            {
                both[0]
            }
            _ => self.spine.scores,
        };
        let Offset::Of(offset) = self.offset(masked, &mut 0)? else { return None };
        // A pass over a bias of each head's own would cost about what it could save.
        let (base, view) = under_view(offset);
        if !view.repeats() && !self.is_of_indices(offset) && !self.decomposer.is_constant(base) {
            return None;
        }
        let offset = self.distinct_rows(offset)?;
        // With no total to divide by, a weight does not depend on the rest of its row.
        if weighting == Weighting::Exponential {
            return Some(offset.ne(f64::NEG_INFINITY));
        }
        let greatest = self.decomposer.reduce(ReduceOp::Max, offset, &[offset.rank() - 1]);
        // With a NaN in the row, nothing is hidden.
        Some(!offset.lt(greatest - HIDING_GAP))
    }

    /// `x` without the axes along which it repeats, if it changes along the keys.
    fn distinct_rows(&self, x: Expr<'g>) -> Option<Expr<'g>> {
        let distinct = self.decomposer.without_repeats(&[x], &self.domain).map_or(x, |narrowed| narrowed[0]);
        self.varies_along(x, 1).then_some(distinct)
    }

    /// What is added to a function of the product to give `x`, if `x` is such a sum.
    fn offset(&mut self, x: Expr<'g>, visits: &mut usize) -> Option<Offset<'g>> {
        *visits += 1;
        if *visits > MOST_INLINED || !x.dtype().is_float() {
            return None;
        }
        if !self.spine.holds(x) {
            let written = self.write(x);
            return Some(Offset::Of(self.apply(Op::Cast(DType::F32), &[written])));
        }
        let Some((op, operands)) = self.spine.parts(x) else { return Some(Offset::Zero) };
        let zero = self.filled(Scalar::from_f64(DType::F32, 0.0));
        let or_zero = |offset: Offset<'g>| if let Offset::Of(offset) = offset { offset } else { zero };
        let offset = match op {
            Op::Cast(_) => return self.offset(operands[0], visits),
            Op::Select if !self.spine.holds(operands[0]) => {
                let condition = self.write(operands[0]);
                let if_true = or_zero(self.offset(operands[1], visits)?);
                let if_false = or_zero(self.offset(operands[2], visits)?);
                self.apply(op, &[condition, if_true, if_false])
            }
            Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Max) => {
                let left = self.offset(operands[0], visits)?;
                let right = self.offset(operands[1], visits)?;
                match (left, right) {
                    (Offset::Zero, only) | (only, Offset::Zero) if op == Op::Binary(BinaryOp::Add) => {
                        return Some(only);
                    }
                    (left, right) => self.apply(op, &[or_zero(left), or_zero(right)]),
                }
            }
            _ => {
                if let Some((inner, factor)) = as_scaled(x) {
                    let Offset::Of(offset) = self.offset(inner, visits)? else { return Some(Offset::Zero) };
                    let factor = self.filled(Scalar::from_f64(DType::F32, factor));
                    return Some(Offset::Of(self.apply(Op::Binary(BinaryOp::Mul), &[offset, factor])));
                }
                // Any other op could turn a huge number that comes before it into anything.
                let is_tame = matches!(op, Op::Unary(UnaryOp::Tanh | UnaryOp::Relu | UnaryOp::Sigmoid));
                let is_plain = is_tame && matches!(self.offset(operands[0], visits)?, Offset::Zero);
                return is_plain.then_some(Offset::Zero);
            }
        };
        Some(Offset::Of(offset))
    }
}

/// Adds the simplest conditions that together mean that `condition` has the value `holds`.
fn split_condition<'g>(condition: Expr<'g>, holds: bool, found: &mut Vec<Condition<'g>>, visits: &mut usize) {
    *visits += 1;
    let conjunction = Op::Binary(if holds { BinaryOp::And } else { BinaryOp::Or });
    match pointwise_parts(condition).filter(|_| *visits <= MOST_INLINED) {
        Some((Op::Unary(UnaryOp::Not), operands)) => split_condition(operands[0], !holds, found, visits),
        Some((op, operands)) if op == conjunction => {
            operands.into_iter().for_each(|operand| split_condition(operand, holds, found, visits))
        }
        _ if splat(condition) == Some(f64::from(holds)) => {}
        _ => found.push((condition, holds)),
    }
}
