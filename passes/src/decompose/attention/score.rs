//! Writes the function from the product to the scores, and decides which of its other inputs are computed
//! for each score and which are read from memory.
//!
//! Nothing of the size of the scores is stored for the step's sake, unless heads share it and something
//! as large is in memory anyway.

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{BinaryOp, DType, Dim, Expr, Op, Scalar, UnaryOp, Value};

use super::spine::{Spine, can_fault, divides_integers};
use super::{Decomposer, pointwise_parts, splat, under_view};
use crate::contraction::Score;
use crate::fusion::Class;

/// The most ops, counted as a tree, in an input that is computed for each score.
pub(super) const MOST_INLINED: usize = 64;

pub(super) struct ScoreWriter<'g, 's, 'a> {
    pub decomposer: &'s Decomposer<'g, 'a>,
    pub spine: &'s Spine<'g>,
    /// `[batch.., queries, keys]`.
    pub domain: Vec<Dim>,
    /// Conditions that have one value at every key that a query sees.
    pub assumed: FxHashMap<Value, bool>,
    /// The values that are read from memory.
    leaves: FxHashSet<Value>,
    written: FxHashMap<Value, Expr<'g>>,
}

/// What an input of the score function is made of.
#[derive(Clone, Copy, Default)]
struct Makeup {
    ops: usize,
    loads: bool,
    /// It loads something with as many elements as it has itself.
    loads_as_much: bool,
    divides: bool,
}

impl<'g, 's, 'a> ScoreWriter<'g, 's, 'a> {
    pub fn new(decomposer: &'s Decomposer<'g, 'a>, spine: &'s Spine<'g>) -> Self {
        ScoreWriter {
            decomposer,
            spine,
            domain: spine.scores.shape(),
            assumed: FxHashMap::default(),
            leaves: FxHashSet::default(),
            written: FxHashMap::default(),
        }
    }

    /// The score function, unless the scores are just the scaled product.
    pub fn finish(mut self) -> Option<Score> {
        let mut root = self.write(self.spine.scores);
        // A kernel computes wide, so a last cast to `f32` is no work.
        while let Some((Op::Cast(DType::F32), operands)) =
            pointwise_parts(root).filter(|_| !self.spine.is_tile(root))
            && operands[0].dtype().is_float()
            && !self.leaves.contains(&under_view(root).0.value()?)
        {
            root = operands[0];
        }
        let tile = under_view(self.spine.tile).0.value()?;
        if under_view(root).0.value()? == tile {
            return None;
        }
        let mut score = Score { root: root.value()?, tile, inlined: Vec::new(), leaves: Vec::new() };
        let mut pending = vec![root];
        let mut seen = FxHashSet::default();
        while let Some(x) = pending.pop() {
            let base = under_view(x).0.value()?;
            if base == tile || !seen.insert(x.value()?) {
                continue;
            }
            if self.leaves.contains(&base) {
                score.leaves.push(x.value()?);
                continue;
            }
            score.inlined.push(base);
            pending.extend(pointwise_parts(x).into_iter().flat_map(|(_, operands)| operands));
        }
        Some(score)
    }

    /// Takes it that a condition has this value from here on, also in what has been written before.
    pub fn assume(&mut self, condition: Expr<'g>, holds: bool) {
        self.assumed.extend(condition.value().map(|value| (value, holds)));
        self.written.clear();
    }

    /// `x` for the keys that a query sees: simplified by what is assumed, and with narrow indices.
    pub fn write(&mut self, x: Expr<'g>) -> Expr<'g> {
        let Some(value) = x.value() else { return x };
        if let Some(&holds) = self.assumed.get(&value) {
            return self.filled(Scalar::from_int(DType::Bool, holds.into()));
        }
        if let Some(&written) = self.written.get(&value) {
            return written;
        }
        // What is left of a mask that would be read from memory may be worth computing for each score.
        if let Some((Op::Select, operands)) = pointwise_parts(x).filter(|_| !self.spine.holds(x))
            && let Some(&holds) = operands[0].value().and_then(|condition| self.assumed.get(&condition))
        {
            return self.write(operands[if holds { 1 } else { 2 }]);
        }
        let parts = if self.spine.holds(x) { self.spine.parts(x) } else { self.inlined_parts(x) };
        let written = match parts {
            Some((op, operands)) => {
                let narrowed = self.with_narrow_indices(&op, &operands);
                let operands = narrowed.unwrap_or_else(|| operands.iter().map(|&x| self.write(x)).collect());
                self.simplified(&op, &operands).unwrap_or_else(|| self.apply(op, &operands))
            }
            None => {
                let base = under_view(x).0;
                if !self.spine.is_tile(x) && !is_generated(base) {
                    self.leaves.extend(base.value());
                }
                x
            }
        };
        self.written.insert(value, written);
        written
    }

    pub fn apply(&self, op: Op, operands: &[Expr<'g>]) -> Expr<'g> {
        match op {
            Op::Cast(dtype) if dtype == operands[0].dtype() => operands[0],
            _ => self.decomposer.pointwise(&op, operands, &self.domain),
        }
    }

    pub fn filled(&self, number: Scalar) -> Expr<'g> {
        self.decomposer.g.literal(number).broadcast(&self.domain)
    }

    /// Whether `x` may change along the axis that is `back` places from the end of the domain.
    pub fn varies_along(&self, x: Expr<'g>, back: usize) -> bool {
        under_view(x).1.top().strides[self.domain.len() - back] != Dim::ZERO
    }

    /// Whether `x` is made from indices and literals alone.
    pub fn is_of_indices(&self, x: Expr<'g>) -> bool {
        self.makeup(x).is_some_and(|makeup| !makeup.loads)
    }

    /// What is left of an op, if its operands decide it.
    fn simplified(&self, op: &Op, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
        let constant = operands.iter().position(|&operand| splat(operand).is_some())?;
        let is_zero = splat(operands[constant]) == Some(0.0);
        let is_bool = operands[constant].dtype() == DType::Bool;
        let other = || operands[1 - constant];
        match op {
            Op::Select if constant == 0 => Some(operands[if is_zero { 2 } else { 1 }]),
            Op::Unary(UnaryOp::Not) if is_bool => {
                Some(self.filled(Scalar::from_int(DType::Bool, is_zero.into())))
            }
            Op::Binary(BinaryOp::And) if is_bool => Some(if is_zero { operands[constant] } else { other() }),
            Op::Binary(BinaryOp::Or) if is_bool => Some(if is_zero { other() } else { operands[constant] }),
            // The sign of a zero does not change its weight.
            Op::Binary(BinaryOp::Add) if is_zero => Some(other()),
            Op::Cast(dtype) if is_zero && dtype.is_float() => {
                Some(self.filled(Scalar::from_f64(*dtype, 0.0)))
            }
            _ => None,
        }
    }

    /// The op and operands of an input of the score function, if it is to be computed for each score.
    fn inlined_parts(&self, x: Expr<'g>) -> Option<(Op, Vec<Expr<'g>>)> {
        let makeup = self.makeup(x)?;
        let is_inlined = if self.varies_along(x, 1) && self.varies_along(x, 2) {
            let is_shared = under_view(x).1.repeats();
            !(makeup.loads_as_much && (is_shared || self.decomposer.is_constant(under_view(x).0)))
        } else {
            !makeup.loads && !makeup.divides
        };
        pointwise_parts(x).filter(|_| is_inlined)
    }

    /// What `x` is made of, if it is a small pointwise expression.
    fn makeup(&self, x: Expr<'g>) -> Option<Makeup> {
        let top = under_view(x).0;
        let count = top.ty().element_count();
        let mut makeup = Makeup::default();
        let mut pending = vec![top];
        while let Some(base) = pending.pop() {
            let (op, operands) = base.definition()?;
            if op.is_pointwise() && !can_fault(&op, &operands) && self.decomposer.is_here(base) {
                makeup.ops += 1;
                makeup.divides |= divides_integers(&op, &operands);
                pending.extend(operands.into_iter().map(|operand| under_view(operand).0));
            } else if !is_generated(base) {
                makeup.loads = true;
                makeup.loads_as_much |= base.ty().element_count() == count;
            }
            if makeup.ops > MOST_INLINED {
                return None;
            }
        }
        (makeup.ops > 0).then_some(makeup)
    }
}

fn is_generated(x: Expr<'_>) -> bool {
    x.definition().is_some_and(|(op, _)| Class::of(&op) == Class::Generated)
}
