//! Products that a device has no call for, each in terms of the next simpler one:
//! convolution and biased products become matmul, and matmul becomes a sum of products.

use std::sync::Arc;

use tensmith_ir::{ConvSpec, DType, Dim, Epilogues, Expr, Op, ReduceOp};

use super::Decomposer;

impl<'g> Decomposer<'g, '_> {
    /// With fused epilogues a call yields its accumulator, and a kernel does the rounding.
    pub(super) fn library_call(&self, op: Op, operands: &[Expr<'g>], out: DType) -> Expr<'g> {
        let op = match op {
            // A BLAS rounds only to the dtype of its operands.
            Op::MatMul { out }
                if self.target.epilogues == Epilogues::Library && out != operands[0].dtype() =>
            {
                Op::MatMul { out: out.widened() }
            }
            _ if self.target.epilogues != Epilogues::Fused => op,
            Op::MatMul { out } => Op::MatMul { out: out.widened() },
            Op::Conv(spec) => Op::Conv(Arc::new(ConvSpec { out: out.widened(), ..(*spec).clone() })),
            _ => op,
        };
        self.g.apply(op, operands).cast(out)
    }

    pub(super) fn product(&self, op: &Op, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
        Some(match (op, operands) {
            (Op::MatMul { out }, &[a, b]) => {
                let wide = if a.dtype() == DType::F64 { DType::F64 } else { out.widened() };
                let terms = a.cast(wide).unsqueeze(-2) * b.cast(wide).transpose(-1, -2).unsqueeze(-3);
                self.reduce(ReduceOp::Sum, terms, &[a.rank()]).squeeze(-1)
            }
            (Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta }, &[bias, a, b]) => {
                let wide = a.dtype().widened();
                let scaled = |x: Expr<'g>, factor: f64| if factor == 1.0 { x } else { x * factor };
                let product = scaled(self.apply(Op::MatMul { out: wide }, &[a, b]), alpha.get());
                // With beta 0 the bias is not read, so its NaNs cannot appear.
                if beta.get() == 0.0 { product } else { product + scaled(bias.cast(wide), beta.get()) }
            }
            (Op::Conv(spec), &[x, weights]) => self.convolution(x, weights, spec),
            _ => return None,
        })
    }

    fn convolution(&self, x: Expr<'g>, weights: Expr<'g>, spec: &ConvSpec) -> Expr<'g> {
        let none = [(Dim::ZERO, Dim::ZERO)];
        let widths: Vec<(Dim, Dim)> =
            none.into_iter().chain(spec.slides.iter().map(|slide| slide.pad)).chain(none).collect();
        let mut patches = x.pad(&widths, 0.0);
        for (axis, slide) in (1..).zip(&spec.slides) {
            // Taps go in front of the channels, as they are in the weights.
            patches =
                patches.windows(axis, weights.dim(axis), slide.stride, slide.dilation).transpose(-1, -2);
        }
        let (groups, filters, depth) = (Dim::from(spec.groups), weights.dim(0), weights.dim(-1));
        let positions = patches.shape()[..=spec.slides.len()].to_vec();
        // A GPU would need a copy of every patch, to feed products of one column each.
        if self.target.is_gpu() && depth == Dim::ONE && filters == groups {
            let (wide, rank) = (spec.out.widened(), positions.len());
            let taps: Vec<usize> = (rank..rank + spec.slides.len()).collect();
            let terms = patches.cast(wide) * weights.squeeze(-1).move_axis(0, -1).cast(wide);
            return self.reduce(ReduceOp::Sum, terms, &taps).reshape(positions.into_iter().chain([filters]));
        }
        let (rows, taps) = (Dim::product(&positions), Dim::product(&weights.shape()[1..=spec.slides.len()]));
        let a = patches.reshape([rows, taps, groups, depth]).move_axis(2, 0).reshape([
            groups,
            rows,
            taps * depth,
        ]);
        let b = weights.reshape([groups, filters.floor_div(groups), taps * depth]).transpose(1, 2);
        self.apply(Op::MatMul { out: spec.out }, &[a, b])
            .transpose(0, 1)
            .reshape(positions.into_iter().chain([filters]))
    }
}
