//! The normalisations and attention in terms of primitives. Each computes wide; the caller rounds once.

use tensmith_ir::builder::expand::AttentionStages;
use tensmith_ir::{AttentionSpec, CompareOp, DType, Dim, Expr, Numerics, Op, ReduceOp};

use super::Decomposer;
use super::attention::Softmax;

impl<'g> Decomposer<'g, '_> {
    pub(super) fn composite(&self, op: &Op, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
        let wide = |position: usize| operands[position].cast(operands[position].dtype().widened());
        // A mask is often far smaller than the scores that it is broadcast to.
        let wide_mask = || match operands[3].dtype() {
            dtype if dtype.is_half() => {
                self.pointwise(&Op::Cast(dtype.widened()), &operands[3..], &operands[3].shape())
            }
            _ => operands[3],
        };
        Some(match *op {
            Op::Mean { ref axes } => self.mean(wide(0), axes),
            Op::Softmax { axis } => self.softmax(Softmax { input: wide(0), axis, is_in_attention: false }),
            Op::LogSoftmax { axis } => {
                let (peak, sum) = self.sum_of_powers(wide(0), axis);
                wide(0) - peak - sum.log()
            }
            Op::LayerNorm { axis, epsilon }
                if let Some(groups) = self.interleaved_groups(operands[0], axis) =>
            {
                self.group_norm(wide(0), &groups, epsilon.get())
            }
            Op::LayerNorm { axis, epsilon } => {
                let (mean, variance) = self.moments(wide(0), axis);
                (wide(0) - mean) * (variance + epsilon.get()).rsqrt()
            }
            Op::RmsNorm { axis, epsilon } => self.rms_norm(wide(0), axis, epsilon.get()),
            Op::Attention(spec) => self.attention(
                [0, 1, 2].map(wide),
                (operands.len() > 3).then(wide_mask),
                spec,
                operands[2].dtype(),
            ),
            _ => return None,
        })
    }

    fn mean(&self, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        let shape = x.shape();
        self.reduce_in_stages(ReduceOp::Sum, x, axes)
            / axes.iter().fold(Dim::ONE, |count, &axis| count * shape[axis])
    }

    /// The mean and the variance along `axis`. Centring first costs a pass, but E[x²] - E[x]² cancels to noise
    /// when the mean is large.
    fn moments(&self, x: Expr<'g>, axis: usize) -> (Expr<'g>, Expr<'g>) {
        let length = x.dim(axis as isize);
        let from_parts = self.sum_of_parts(x, &[axis]).and_then(|sum| {
            let mean = sum / length;
            Some((mean, self.squared_distances_of_parts(x, mean, &[axis])? / length))
        });
        from_parts.unwrap_or_else(|| {
            let mean = self.mean(x, &[axis]);
            (mean, self.mean((x - mean) * (x - mean), &[axis]))
        })
    }

    /// The maximum along `axis`, and the sum of the exponentials of `x` less that.
    fn sum_of_powers(&self, x: Expr<'g>, axis: usize) -> (Expr<'g>, Expr<'g>) {
        self.sum_of_powers_of_parts(x, axis).unwrap_or_else(|| {
            let peak = self.reduce_in_stages(ReduceOp::Max, x, &[axis]);
            (peak, self.reduce_in_stages(ReduceOp::Sum, (x - peak).exp(), &[axis]))
        })
    }

    fn softmax(&self, softmax: Softmax<'g>) -> Expr<'g> {
        let Softmax { input, axis, .. } = softmax;
        let (peak, sum) = self.sum_of_powers(input, axis);
        let powers = (input - peak).exp();
        // The sum is at least 1, so its reciprocal is safe, and costs one division for the row.
        let share = 1.0 / sum;
        let weights = match powers.dtype() {
            DType::F32 if !self.target.is_gpu() => scaled_down(powers, share),
            _ => powers * share,
        };
        self.notes.borrow_mut().softmaxes.extend(weights.value().map(|value| (value, softmax)));
        weights
    }

    fn rms_norm(&self, x: Expr<'g>, axis: usize, epsilon: f64) -> Expr<'g> {
        x * (self.mean(x * x, &[axis]) + epsilon).rsqrt()
    }

    /// The second product finds the rest again, if the device can do it all in one step.
    fn attention(
        &self,
        [q, k, v]: [Expr<'g>; 3],
        mask: Option<Expr<'g>>,
        spec: AttentionSpec,
        dtype: DType,
    ) -> Expr<'g> {
        let (heads, queries, keys) = (q.dim(-3), q.dim(-2), k.dim(-2));
        let stages = AttentionStages {
            matmul: &|a, b| self.apply(Op::MatMul { out: q.dtype() }, &[a, b]),
            softmax: &|input| self.softmax(Softmax { input, axis: q.rank() - 1, is_in_attention: true }),
        };
        let mut scores = stages.scores(q, k, spec.scale.get());
        if let Some(mask) = mask {
            scores = if spec.mask_fills {
                let zero = mask.scalar_like(0.0).broadcast(mask.shape());
                self.pointwise(&Op::Compare(CompareOp::Eq), &[mask, zero], &mask.shape()).select(scores, mask)
            } else {
                scores + mask
            };
        }
        if spec.causal {
            let visible = self.g.iota(keys).le(self.g.iota(queries).unsqueeze(1) + (keys - queries));
            scores = visible.select(scores, f64::NEG_INFINITY);
        }
        let weights = stages.weights(scores, spec.into());
        let result = stages.result(weights, v);
        if self.is_attention_step(result) {
            return result;
        }
        // Tensor cores take two half floats, so the weights are rounded, as they are inside one step.
        let rounds = self.target.is_gpu() && dtype.is_half() && self.numerics != Numerics::Exact;
        let weights = if rounds { weights.cast(dtype).cast(v.dtype()) } else { weights };
        if !spec.causal {
            return stages.result(weights, v);
        }
        // A weight of 0 would not hide a NaN or an infinity, so those are summed apart, up to each query.
        let is_finite = v.abs().lt(f64::INFINITY);
        let others =
            (!is_finite).select(v, 0.0).cumsum(-2).pad_axis(-2, queries - keys, 0, v.scalar_like(0.0));
        stages.result(weights, is_finite.select(v, 0.0)) + others.repeat_heads(heads)
    }
}

/// `x * factor`, for an `f32` that is not negative and a factor of at most 1. A subnormal `x` is multiplied
/// as a count of the least step, since some processors take a hundred cycles over it as it is.
fn scaled_down<'g>(x: Expr<'g>, factor: Expr<'g>) -> Expr<'g> {
    /// The floats from here to twice as much are the integers, so adding it rounds to one.
    const INTEGERS: f32 = (1 << 23) as f32;

    // A factor that is NaN must reach every result, so it makes the bound NaN too.
    let is_subnormal = x.lt(factor * 0.0 + f64::from(f32::MIN_POSITIVE));
    let steps = x.bitcast(DType::I32).cast(DType::F32);
    let product = is_subnormal.select(steps, x) * factor;
    let rounded_steps = (product + f64::from(INTEGERS)).bitcast(DType::I32) - i64::from(INTEGERS.to_bits());
    is_subnormal.select(rounded_steps.bitcast(DType::F32), product)
}
