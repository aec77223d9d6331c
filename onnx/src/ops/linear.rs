//! Matrix products and determinants.

use tensmith_ir::ReducedDim::Keep;
use tensmith_ir::builder::expand::{Iteration, Trips};
use tensmith_ir::{Expr, ReduceOp};

use super::quantized::quantized_product;
use super::{Row, one};
use crate::import::{Node, Result};

pub const OPS: &[Row] =
    &[
        one("Det", 11, determinant),
        one("Einsum", 12, |n| Ok(n.g.einsum(&n.required("equation", Node::string)?, &n.inputs()))),
        one("Gemm", 7, gemm),
        one("GroupedMatMul", 29, grouped_matmul),
        one("MatMul", 1, |n| {
            Ok(quantized_product(n, &|_, x| x).unwrap_or_else(|| n.input(0).matmul(n.input(1))))
        }),
    ];

/// The operand at `position`, transposed if `transA` or `transB` says so.
pub fn oriented<'g>(n: &Node<'_, 'g>, position: usize, x: Expr<'g>) -> Expr<'g> {
    if n.flag(["transA", "transB"][position]) && x.rank() > 1 { x.transpose(-1, -2) } else { x }
}

pub fn gemm<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [a, b] = [0, 1].map(|position| oriented(n, position, n.input(position)));
    let (alpha, beta) = (n.float_or("alpha", 1.0), n.float_or("beta", 1.0));
    let (bias, quantized) = (n.optional(2), quantized_product(n, &|position, x| oriented(n, position, x)));
    n.shape::<2>(b)?;
    if let Some(bias) = bias.filter(|_| quantized.is_none() && a.dtype().is_float()) {
        let is_vector = a.rank() == 1;
        return Ok(if is_vector {
            bias.addmm(a.unsqueeze(0), b, alpha, beta).squeeze(0)
        } else {
            bias.addmm(a, b, alpha, beta)
        });
    }
    let scaled = |x: Expr<'g>, factor: f64| if factor == 1.0 { x } else { x.as_reals(|x| x * factor) };
    let product = scaled(quantized.unwrap_or_else(|| a.matmul(b)), alpha);
    Ok(bias
        .filter(|_| beta != 0.0)
        .map_or(product, |bias| product + scaled(bias, beta).broadcast(product.shape())))
}

fn grouped_matmul<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (rows, groups) = (n.input(0).unsqueeze(1).unsqueeze(1), n.input(2));
    let products = rows.matmul(oriented(n, 1, n.input(1).take(0, groups))).squeeze(2);
    Ok(n.optional(3).map_or(products, |bias| products + bias.take(0, groups)))
}

/// Gaussian elimination with partial pivoting.
fn determinant<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, mut outer) = (n.input(0), n.input(0).shape());
    ensure!(n, x.rank() >= 2, "{} holds no matrices", x.ty());
    outer.truncate(x.rank() - 2);
    let square = x.widen().coerce(&[&outer[..], &[x.dim(-1); 2]].concat());
    let one = square.scalar_like(1.0).broadcast([&outer[..], &[1.into(); 2]].concat());
    let results = n.g.repeat(Trips::Exactly(x.dim(-1)), &[one, square], &[], &|step, carried, _| {
        let (product, matrix, at) = (carried[0], carried[1], step.reshape([1]));
        let rows = matrix.positions(-2);
        let best = rows.ge(step).select(matrix.take(-1, at).abs(), -1).arg_extreme(ReduceOp::Max, -2, Keep);
        let sources = rows.eq(step).select(best, rows.eq(best).select(step, rows));
        let matrix = matrix.gather(-2, sources.broadcast(matrix.shape()));
        let pivot = matrix.take(-2, at).take(-1, at);
        let factors = (rows.gt(step) & pivot.ne(0)).select(matrix.take(-1, at) / pivot, 0);
        let product = product * best.eq(step).select(pivot, -pivot);
        Result::Ok(Iteration::carrying(vec![product, matrix - factors * matrix.take(-2, at)]))
    })?;
    Ok(super::control::nth(n, &results, 0)?.reshape(outer).cast(x.dtype()))
}
