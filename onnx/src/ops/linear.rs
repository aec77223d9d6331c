//! Matrix products and determinants.

use tensmith_ir::ReducedDim::Keep;
use tensmith_ir::builder::expand::{Iteration, Trips};
use tensmith_ir::{DType, Dim, Expr};

use super::quantized::quantized_product;
use super::{Row, one};
use crate::import::{Node, Result};

const SMALL_MATRIX: i64 = 32;
const DETERMINANT_PHASES: usize = 4;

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

/// Gaussian elimination with partial pivoting. Rows are marked as used, and never moved.
fn determinant<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, mut outer) = (n.input(0), n.input(0).shape());
    ensure!(n, x.rank() >= 2, "{} holds no matrices", x.ty());
    outer.truncate(x.rank() - 2);
    let (size, count) = (x.dim(-1), Dim::product(&outer));
    let matrices = x.widen().coerce(&[&outer[..], &[size; 2]].concat()).reshape([count, size, size]);
    // Vectors run along the last axis. It is that of the matrices if they are small, and else that of a column:
    // a transpose has the same determinant.
    let is_small = size.at_most(SMALL_MATRIX).is_yes() && !count.at_most(size).is_yes();
    let (matrices, down, across) = if is_small { (matrices.move_axis(0, 2), 0, 1) } else { (matrices, 2, 1) };
    let one = matrices.scalar_like(1.0);
    let [mut per_row, mut per_matrix] = [matrices.shape(), matrices.shape()];
    per_row[across as usize] = Dim::ONE;
    [down, across].into_iter().for_each(|axis| per_matrix[axis as usize] = Dim::ONE);
    let mut state = vec![one.broadcast(per_matrix), matrices, one.cast(DType::Bool).broadcast(per_row)];
    // Each phase leaves behind the columns that it has finished.
    let phases = if size.as_const().is_some_and(|size| size > SMALL_MATRIX) { DETERMINANT_PHASES } else { 1 };
    for phases_left in (1..=phases).rev() {
        let width = state[1].dim(across);
        let steps = width.floor_div(phases_left);
        let results = n.g.repeat(Trips::Exactly(steps), &state, &[], &|step, carried, _| {
            Result::Ok(Iteration::carrying(eliminate(step, carried, is_small, [down, across])))
        })?;
        state = (0..state.len()).map(|at| super::control::nth(n, &results, at)).collect::<Result<_>>()?;
        state[1] = state[1].slice(across, steps, width - steps);
    }
    Ok(state[0].reshape(outer).cast(x.dtype()))
}

/// Clears the column `step` under a pivot. It carries the product of the pivots, the matrices and their free rows.
fn eliminate<'r>(
    step: Expr<'r>,
    carried: &[Expr<'r>],
    is_small: bool,
    [down, across]: [isize; 2],
) -> Vec<Expr<'r>> {
    let (product, matrix, is_free) = (carried[0], carried[1], carried[2]);
    let (count, size) = (matrix.dim(0), matrix.dim(down));
    let column = matrix.take(across, step.reshape([1]));
    let rows = matrix.positions(down).cast(DType::I32);
    let sizes = is_free.select(column.abs(), -1);
    let is_largest = sizes.eq(sizes.max(&[down], Keep)) | sizes.is_nan();
    let best = is_largest.select(rows, size).min(&[down], Keep);
    let [pivot, pivot_row] = [column, matrix].map(|x| match is_small {
        true => rows.eq(best).select(x, 0).sum(&[down], Keep),
        false => x.gather(down, best.cast(DType::I64).broadcast([count, x.dim(across), Dim::ONE])),
    });
    // Moving the best row ahead of each free one above it would change the sign.
    let passed = (is_free & rows.lt(best)).cast(DType::I32).sum(&[down], Keep);
    let product = product * (passed & 1).eq(0).select(pivot, -pivot);
    let is_free = is_free & rows.ne(best);
    let factors = (is_free & pivot.ne(0)).select(column / pivot, 0);
    vec![product, matrix - factors * pivot_row, is_free]
}
