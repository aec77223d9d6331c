//! Matrix products and attention.

use tensmith::{AttentionSpec, DType, Dim, Expr};

use super::call::spread;
use super::rows::{fit_mask, relate_mask};
use super::{Call, Kind, Op, Operand, Params, Refusal, Shapes, require, source_shape};
use crate::sizes::{Shape, Sizes};
use crate::tensor::Tensor;

// The parameters that no function here reads permit a lower precision than `f32`, or are hints.
pub const OPS: &[Op] = &[
    Op { sources: &[Kind::Real, Kind::Float], relate: relate_product, ..Op::new("MUL_MAT", 4, product) },
    Op {
        sources: &[Kind::Float, Kind::Real, Kind::Real, Kind::Optional],
        check: check_attention,
        relate: relate_attention,
        ..Op::new("FLASH_ATTN_EXT", 5, attention)
    },
];

fn relate_product(sizes: &mut Sizes, of: &Shapes<'_>, result: Shape) {
    let (weights, x) = (of[0], of[1]);
    sizes.pair(&x[..3], &result[..3]);
    sizes.pair(&weights[2..], &[result[3], x[3]]);
    sizes.broadcast(&weights[..2], &x[..2]);
}

/// The first source has a row for each column of the result. Each of its matrices serves a run of the
/// second source's.
fn product<'g>(c: &Call<'g>) -> Expr<'g> {
    let Operand { stored, format } = c.operand(0);
    let weights = match stored.shape()[..] {
        // Viewed before it is widened, so that the product sees the stored matrix.
        [Dim::ONE, Dim::ONE, rows, row] => {
            Operand { stored: stored.reshape([rows, row]), format }.decoded().cast(DType::F32)
        }
        _ => spread(spread(c.x(0), 1, c.shape[1]), 0, c.shape[0]),
    };
    c.x(1).matmul(weights.transpose(-1, -2))
}

fn check_attention(node: Tensor<'_>) -> Result<(), Refusal> {
    let params = Params(node.params());
    require(params.float(1) == 0.0, "ALiBi would need a mask for each head")?;
    require(params.float(2) == 0.0, "capped scores are not implemented")?;
    require(source_shape(node, 1)[..3] == source_shape(node, 2)[..3], "keys and values differ in their heads")
}

/// The result has its heads inside its queries.
fn relate_attention(sizes: &mut Sizes, of: &Shapes<'_>, result: Shape) {
    let (q, k, v) = (of[0], of[1], of[2]);
    sizes.fix(&[q[1], q[3], k[1], k[3], v[3]]);
    sizes.pair(&k[..3], &v[..3]);
    sizes.broadcast(&k[..1], &q[..1]);
    sizes.pair(&[q[0], q[2], q[1], v[3]], &result);
    of.0[3].inspect(|mask| relate_mask(sizes, mask, [q[0], q[1], q[2], k[2]]));
}

fn attention<'g>(c: &Call<'g>) -> Expr<'g> {
    let [sequences, queries, heads, _] = c.shape;
    let [keys, values] = [1, 2].map(|position| spread(c.x(position), 0, sequences));
    let mask = c.optional(3).map(|mask| fit_mask(mask, [sequences, heads, queries, keys.dim(2)]));
    let spec = AttentionSpec::new(c.params.float(0)).zero_nan_rows(true);
    c.x(0).attention(keys, values, mask, spec).transpose(1, 2)
}
