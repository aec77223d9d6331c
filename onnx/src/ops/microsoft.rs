//! The fused ops that ONNX Runtime's optimisers write, taken apart again.

use tensmith_ir::ReducedDim::Drop;
use tensmith_ir::{DType, Expr};

use super::linear::{gemm, oriented};
use super::recurrent::activation;
use super::{Row, items, many, one};
use crate::import::{Item, Node, Result};

pub const OPS: &[Row] = &[
    one("com.microsoft.BiasGelu", 1, |n| Ok((n.input(0) + n.input(1)).gelu())),
    many("com.microsoft.EmbedLayerNormalization", 1, |n| embed_layer_norm(n, n.optional(8), &|_, x| x)),
    one("com.microsoft.FastGelu", 1, |n| Ok(plus(n.input(0), n.optional(1)).gelu_tanh())),
    one("com.microsoft.FusedConv", 1, fused_conv),
    one("com.microsoft.FusedGemm", 1, fused_gemm),
    one("com.microsoft.FusedMatMul", 1, fused_matmul),
    one("com.microsoft.Gelu", 1, |n| Ok(n.input(0).gelu())),
    one("com.microsoft.QuickGelu", 1, |n| Ok(n.input(0).swish(n.float_or("alpha", 1.702)))),
    items("com.microsoft.SkipLayerNormalization", 1, |n| {
        skip_norm(n, 4, |x| plus(x.layer_norm(-1, epsilon(n)) * n.input(2), n.optional(3)))
    }),
    items("com.microsoft.SkipSimplifiedLayerNormalization", 1, |n| {
        skip_norm(n, 3, |x| x.rms_norm(-1, epsilon(n)) * n.input(2))
    }),
];

pub fn plus<'g>(x: Expr<'g>, addend: Option<Expr<'g>>) -> Expr<'g> {
    addend.map_or(x, |addend| x + addend)
}

fn epsilon(n: &Node<'_, '_>) -> f64 {
    n.float_or("epsilon", 1e-12)
}

fn skip_norm<'g>(
    n: &Node<'_, 'g>,
    bias: usize,
    norm: impl Fn(Expr<'g>) -> Expr<'g>,
) -> Result<Vec<Item<'g>>> {
    ensure!(n, !n.wants(1) && !n.wants(2), "its statistics, which are for training, are not supported");
    let sum = plus(n.input(0), n.optional(bias)) + n.input(1);
    Ok(vec![Item::Tensor(norm(sum)), Item::Absent, Item::Absent, Item::Tensor(sum)])
}

/// `decoded` gives the values of what was taken from the input at a position.
pub fn embed_layer_norm<'g>(
    n: &Node<'_, 'g>,
    positions: Option<Expr<'g>>,
    decoded: &dyn Fn(usize, Expr<'g>) -> Expr<'g>,
) -> Result<Vec<Expr<'g>>> {
    // It only says whether the second output is used.
    n.ignore(&["mask_index_type"]);
    let (tokens, places, segments) = (n.input(0), n.input(3), n.optional(4));
    let [batch, length] = n.shape(tokens)?;
    let placed = positions.map_or_else(|| places.slice(0, 0, length), |positions| places.take(0, positions));
    let sum = plus(
        decoded(2, n.input(2).take(0, tokens)) + decoded(3, placed),
        segments.zip(n.optional(1)).map(|(table, ids)| decoded(4, table.take(0, ids))),
    );
    let [gain, shift] = [5, 6].map(|at| decoded(at, n.input(at)));
    let lengths = n.optional(7).map_or(n.g.scalar(DType::I32, 0.0).broadcast([batch]), |mask| {
        mask.eq(1).cast(DType::I32).sum(&[1], Drop)
    });
    Ok(vec![sum.layer_norm(-1, epsilon(n)) * gain + shift, lengths, sum])
}

fn fused_matmul<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [a, b] = [(0, "transBatchA"), (1, "transBatchB")].map(|(position, moves_rows)| {
        let x = n.input(position);
        oriented(n, position, if n.flag(moves_rows) { x.move_axis(0, -2) } else { x })
    });
    Ok(n.float("alpha").filter(|&alpha| alpha != 1.0).map_or(a.matmul(b), |alpha| a.matmul(b) * alpha))
}

fn activated<'g>(n: &Node<'_, 'g>, x: Expr<'g>, [alpha, beta]: [Option<f64>; 2]) -> Result<Expr<'g>> {
    let Some(name) = n.string("activation") else { return Ok(x) };
    Ok(activation(n, &name, &mut || alpha, &mut || beta)?(x))
}

fn fused_conv<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let parameters = n.floats("activation_params").unwrap_or_default();
    activated(
        n,
        plus(super::convolution::conv(n)?, n.optional(3)),
        [0, 1].map(|at| parameters.get(at).copied()),
    )
}

fn fused_gemm<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [alpha, beta, gamma] =
        ["activation_alpha", "activation_beta", "activation_gamma"].map(|name| n.float(name));
    // Only Selu has a gamma, and it has no beta.
    activated(n, gemm(n)?, [alpha, gamma.or(beta)])
}
