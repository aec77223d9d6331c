//! Ops that combine many elements: reductions, products and the composites of neural networks.

use std::sync::Arc;

use super::Expr;
use crate::{Arrange, AttentionSpec, ConvSpec, DType, Dim, Op, ReduceOp, Relation, SortOrder};

/// What becomes of an axis that is reduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReducedDim {
    /// It stays, with size 1.
    Keep,
    /// It is removed.
    Drop,
}

macro_rules! reductions {
    ($($method:ident $op:ident $doc:literal,)*) => { $(
        #[doc = $doc]
        #[track_caller]
        pub fn $method(self, axes: &[isize], dim: ReducedDim) -> Expr<'g> {
            self.reduce(ReduceOp::$op, axes, dim)
        }
    )* };
}

impl<'g> Expr<'g> {
    reductions! {
        sum Sum "The sum along `axes`.",
        prod Prod "The product along `axes`.",
        max Max "The greatest element along `axes`, or NaN if any is.",
        min Min "The least element along `axes`, or NaN if any is.",
    }

    /// Any reduction along `axes`.
    #[track_caller]
    pub fn reduce(self, op: ReduceOp, axes: &[isize], dim: ReducedDim) -> Expr<'g> {
        self.reduce_by(axes, dim, &|axes| Op::Reduce { op, axes })
    }

    /// The mean along `axes`.
    #[track_caller]
    pub fn mean(self, axes: &[isize], dim: ReducedDim) -> Expr<'g> {
        self.reduce_by(axes, dim, &|axes| Op::Mean { axes })
    }

    #[track_caller]
    fn reduce_by(self, axes: &[isize], dim: ReducedDim, op: &dyn Fn(Vec<usize>) -> Op) -> Expr<'g> {
        let mut resolved = Vec::with_capacity(axes.len());
        for &axis in axes {
            let Some(axis) = self.axis(axis) else { return self.placeholder() };
            resolved.push(axis);
        }
        resolved.arrange();
        let is_kept = |axis: &usize| dim == ReducedDim::Keep || !resolved.contains(axis);
        let reduced = if resolved.is_empty() { self } else { self.apply(op(resolved.clone())) };
        reduced.reshape(
            reduced.shape().into_iter().enumerate().filter(|(axis, _)| is_kept(axis)).map(|(_, size)| size),
        )
    }

    #[track_caller]
    fn along(self, axis: isize, op: &dyn Fn(usize) -> Op) -> Expr<'g> {
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        self.apply(op(axis))
    }

    /// The running combination along `axis`.
    #[track_caller]
    pub fn scan(self, op: ReduceOp, axis: isize) -> Expr<'g> {
        self.along(axis, &|axis| Op::Scan { op, axis })
    }

    /// The running sum along `axis`.
    #[track_caller]
    pub fn cumsum(self, axis: isize) -> Expr<'g> {
        self.scan(ReduceOp::Sum, axis)
    }

    /// The `i64` indices that sort `axis`. The sort is stable, and NaN is greatest.
    #[track_caller]
    pub fn argsort(self, axis: isize, order: SortOrder) -> Expr<'g> {
        self.along(axis, &|axis| Op::ArgSort { axis, order })
    }

    /// Softmax along `axis`.
    #[track_caller]
    pub fn softmax(self, axis: isize) -> Expr<'g> {
        self.along(axis, &|axis| Op::Softmax { axis })
    }

    /// The logarithm of softmax along `axis`.
    #[track_caller]
    pub fn log_softmax(self, axis: isize) -> Expr<'g> {
        self.along(axis, &|axis| Op::LogSoftmax { axis })
    }

    /// Gives `axis` mean 0 and variance 1. Multiply by a gain and add a shift afterwards.
    #[track_caller]
    pub fn layer_norm(self, axis: isize, epsilon: f64) -> Expr<'g> {
        self.along(axis, &|axis| Op::LayerNorm { axis, epsilon: epsilon.into() })
    }

    /// Divides by the root mean square along `axis`.
    #[track_caller]
    pub fn rms_norm(self, axis: isize, epsilon: f64) -> Expr<'g> {
        self.along(axis, &|axis| Op::RmsNorm { axis, epsilon: epsilon.into() })
    }

    /// The matrix product, as NumPy's `matmul`: leading axes broadcast, and a vector counts as a matrix.
    #[track_caller]
    pub fn matmul(self, other: Expr<'g>) -> Expr<'g> {
        self.matmul_to(other, self.dtype())
    }

    /// As [`Expr::matmul`], with a result of another dtype, such as `i32` for 8-bit operands.
    #[track_caller]
    pub fn matmul_to(self, other: Expr<'g>, out: DType) -> Expr<'g> {
        match (self.rank(), other.rank()) {
            (1.., 1) => self.matmul_to(other.unsqueeze(-1), out).squeeze(-1),
            (1, 2..) => self.unsqueeze(0).matmul_to(other, out).squeeze(-2),
            _ => self.builder.apply(Op::MatMul { out }, &self.factors(other)),
        }
    }

    /// The operands of a product, with their leading axes broadcast and their inner sizes unified.
    #[track_caller]
    fn factors(self, other: Expr<'g>) -> [Expr<'g>; 2] {
        let (left, right) = (self.shape(), other.shape());
        let ([batch @ .., m, k], [other_batch @ .., other_k, n]) = (&left[..], &right[..]) else {
            return [self, other];
        };
        let inner = self.builder.unify(*k, *other_k);
        let common = self.builder.broadcast_shapes(&[batch.to_vec(), other_batch.to_vec()]);
        // Where they do not fit, the op's typing rule says so.
        let (Some(k), Some(common)) = (inner, common) else { return [self, other] };
        let shared = if other_batch.is_empty() { &[] } else { &common[..] };
        [self.broadcast(common.iter().chain([m, &k])), other.broadcast(shared.iter().chain([&k, n]))]
    }

    /// `beta · self + alpha · (a @ b)` for one matrix `b`. If `beta` is 0, this bias is not read.
    #[track_caller]
    pub fn addmm(self, a: Expr<'g>, b: Expr<'g>, alpha: f64, beta: f64) -> Expr<'g> {
        self.biased_product(Op::AddMm { alpha: alpha.into(), beta: beta.into() }, a, b)
    }

    /// As [`Expr::addmm`], for a batch of matrices `b`.
    #[track_caller]
    pub fn baddbmm(self, a: Expr<'g>, b: Expr<'g>, alpha: f64, beta: f64) -> Expr<'g> {
        self.biased_product(Op::BAddBmm { alpha: alpha.into(), beta: beta.into() }, a, b)
    }

    #[track_caller]
    fn biased_product(self, op: Op, a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
        let [a, b] = a.factors(b);
        let bias = match (Op::MatMul { out: a.dtype() }).infer(&[&a.ty(), &b.ty()]) {
            Ok(product) => self.broadcast(product.shape),
            Err(_) => self,
        };
        self.builder.apply(op, &[bias, a, b])
    }

    /// As [`Expr::conv`], with the channels last in this value, in the weights and in the result, and no bias.
    #[track_caller]
    pub fn conv_channels_last(self, weights: Expr<'g>, spec: ConvSpec) -> Expr<'g> {
        let mut shape = self.shape();
        if let Some(channels) = shape.last_mut() {
            *channels = self.builder.unify(*channels, weights.dim(-1) * spec.groups).unwrap_or(*channels);
        }
        let result = self.builder.apply(Op::Conv(Arc::new(spec)), &[self.coerce(&shape), weights]);
        for size in result.shape() {
            // The typing rule has refused a size that is certainly negative.
            let _ = self.builder.require(Dim::ZERO, Relation::AtMost, size);
        }
        result
    }

    /// `softmax(scale · self @ keysᵀ + mask) @ values` on `[.., heads, positions, features]`. Keys and
    /// values may have fewer heads, each serving a group of the queries' heads. The mask broadcasts.
    #[track_caller]
    pub fn attention(
        self,
        keys: Expr<'g>,
        values: Expr<'g>,
        mask: Option<Expr<'g>>,
        spec: AttentionSpec,
    ) -> Expr<'g> {
        let shape = self.shape();
        let ([batch @ .., heads, queries, depth], 3.., 3..) = (&shape[..], keys.rank(), values.rank()) else {
            return self.builder.apply(Op::Attention(spec), &[self, keys, values]);
        };
        let (groups, count) = (keys.dim(-3), keys.dim(-2));
        let of = |tail: [Dim; 3]| [batch, &tail].concat();
        let mut operands = vec![
            self,
            keys.broadcast(of([groups, count, *depth])),
            values.broadcast(of([groups, count, values.dim(-1)])),
        ];
        if let Some(mask) = mask {
            operands.push(mask.broadcast(of([*heads, *queries, count])));
        }
        self.builder.apply(Op::Attention(spec), &operands)
    }
}
