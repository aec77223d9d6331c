//! Finds the softmax under the weights of attention, and what a guard does about its rows of NaN.

use tensmith_ir::{CompareOp, Dim, Expr, NanRows, Op, ReduceOp, UnaryOp, View};
use tensmith_schedule::Weighting;

use super::{Decomposer, Softmax, is_whole, pointwise_parts, splat, under_view};

/// The weights of attention, as a function of some scores.
pub(super) struct Weights<'g> {
    pub scores: Expr<'g>,
    pub nan_rows: NanRows,
    pub is_found: bool,
    pub weighting: Weighting,
    /// A product and its offsets, whose difference is a factor on the weights.
    pub gate: Option<[Expr<'g>; 2]>,
}

/// A selection that gives `kept` where the two sides of a comparison are equal, or differ, and 0 elsewhere.
struct Guard<'g> {
    kept: Expr<'g>,
    compared: [Expr<'g>; 2],
    keeps_equal: bool,
}

impl<'g> Decomposer<'g, '_> {
    /// Looks through casts and guards for a softmax over the keys.
    pub(super) fn softmax_under(&self, mut weights: Expr<'g>) -> Option<Weights<'g>> {
        let mut zeroes_nan = false;
        // What guards compare with minus infinity. Each must turn out to be the greatest score of its row.
        let mut maxima = Vec::new();
        let (softmax, view) = loop {
            let (base, view) = under_view(weights);
            if !base.dtype().is_float() || !self.is_here(base) {
                return None;
            }
            if let Some(&softmax) = self.notes.borrow().softmaxes.get(&base.value()?) {
                break (softmax, view);
            }
            weights = match pointwise_parts(weights)? {
                (Op::Cast(_), operands) => operands[0],
                (Op::Select, operands) => {
                    let guard = Guard::of(operands[0], operands[1], operands[2])?;
                    if guard.tests_for_nan() {
                        zeroes_nan = true;
                    } else {
                        maxima.push(guard.tested_for_minus_infinity()?);
                    }
                    guard.kept
                }
                _ => return None,
            };
        };

        let is_over_keys = is_whole(weights) && runs_along_last(&view, &softmax.input.shape(), softmax.axis);
        if !is_over_keys || view.shape().contains(&Dim::ZERO) {
            return None;
        }
        if !maxima.iter().all(|&maximum| self.is_greatest_score(maximum, softmax, &view)) {
            return None;
        }
        let nan_rows = match (zeroes_nan, maxima.is_empty()) {
            (true, _) => NanRows::Zero,
            (false, false) => NanRows::ZeroIfHidden,
            (false, true) => NanRows::Keep,
        };
        Some(Weights {
            scores: softmax.input.view(view),
            nan_rows,
            is_found: !softmax.is_in_attention,
            weighting: Weighting::Softmax,
            gate: None,
        })
    }

    /// Whether `x` has the greatest score of each row at each place of `view`. Equal nodes are built once,
    /// so this builds what `x` would be.
    fn is_greatest_score(&self, x: Expr<'g>, softmax: Softmax<'g>, view: &View) -> bool {
        let scores = match softmax.input.definition() {
            Some((Op::Cast(_), operands)) if x.dtype().is_half() => operands[0],
            _ => softmax.input,
        };
        let greatest = self.reduce_in_stages(ReduceOp::Max, scores, &[softmax.axis]);
        greatest.broadcast(scores.shape()).view(view.clone()).value() == x.value()
    }
}

impl<'g> Guard<'g> {
    fn of(condition: Expr<'g>, if_true: Expr<'g>, if_false: Expr<'g>) -> Option<Guard<'g>> {
        let (op, operands) = pointwise_parts(condition)?;
        let (if_equal, if_different) = match op {
            Op::Unary(UnaryOp::Not) => return Guard::of(operands[0], if_false, if_true),
            Op::Compare(CompareOp::Eq) => (if_true, if_false),
            Op::Compare(CompareOp::Ne) => (if_false, if_true),
            _ => return None,
        };
        let keeps_equal = splat(if_different) == Some(0.0);
        if !keeps_equal && splat(if_equal) != Some(0.0) {
            return None;
        }
        let kept = if keeps_equal { if_equal } else { if_different };
        Some(Guard { kept, compared: [operands[0], operands[1]], keeps_equal })
    }

    /// Whether it gives 0 just where what it keeps is NaN.
    fn tests_for_nan(&self) -> bool {
        self.keeps_equal && self.compared.iter().all(|side| side.value() == self.kept.value())
    }

    /// `x`, if it gives 0 just where `x` is minus infinity.
    fn tested_for_minus_infinity(&self) -> Option<Expr<'g>> {
        let constant = self.compared.iter().position(|&side| splat(side) == Some(f64::NEG_INFINITY))?;
        (!self.keeps_equal).then_some(self.compared[1 - constant])
    }
}

/// Whether the last axis of a view counts along `axis` of its source, and no other does.
fn runs_along_last(view: &View, source: &[Dim], axis: usize) -> bool {
    let counting = |shape: &[Dim], axis: usize| {
        let unit = |other: usize| if other == axis { Dim::ONE } else { Dim::ZERO };
        View::strided(shape.to_vec(), (0..shape.len()).map(unit).collect(), Dim::ZERO)
    };
    let last = view.shape().len() - 1;
    source[axis] == view.shape()[last] && counting(source, axis).then(view) == counting(view.shape(), last)
}
