//! Reductions, running totals and losses.

use tensmith_ir::ReducedDim::{Drop, Keep};
use tensmith_ir::builder::expand::{Iteration, Trips};
use tensmith_ir::{DType, Dim, Expr, ReduceOp, ReducedDim};

use super::{Row, many, one};
use crate::import::{Node, Result};

pub const OPS: &[Row] = &[
    one("ArgMax", 1, |n| arg_extreme(n, ReduceOp::Max)),
    one("ArgMin", 1, |n| arg_extreme(n, ReduceOp::Min)),
    one("CumProd", 26, |n| running(n, ReduceOp::Prod)),
    one("CumSum", 11, |n| running(n, ReduceOp::Sum)),
    one("LogCumSumExp", 29, log_cum_sum_exp),
    one("NegativeLogLikelihoodLoss", 12, |n| Ok(likelihood_loss(n, n.input(0)))),
    one("ReduceL1", 1, |n| reduce(n, |x, axes, dim| x.abs().sum(axes, dim))),
    one("ReduceL2", 1, |n| reduce(n, |x, axes, dim| x.as_reals(|x| x.lp_norm(2.0, axes, dim)))),
    one("ReduceLogSum", 1, |n| reduce(n, |x, axes, dim| x.as_reals(|x| x.sum(axes, dim).log()))),
    one("ReduceLogSumExp", 1, |n| reduce(n, |x, axes, dim| x.as_reals(|x| x.log_sum_exp(axes, dim)))),
    one("ReduceMax", 1, |n| reduce(n, Expr::max)),
    one("ReduceMean", 1, |n| reduce(n, |x, axes, dim| x.as_reals(|x| x.mean(axes, dim)))),
    one("ReduceMin", 1, |n| reduce(n, Expr::min)),
    one("ReduceProd", 1, |n| reduce(n, Expr::prod)),
    one("ReduceSum", 1, |n| reduce(n, Expr::sum)),
    one("ReduceSumSquare", 1, |n| reduce(n, |x, axes, dim| x.widely(|x| (x * x).sum(axes, dim)))),
    many("SoftmaxCrossEntropyLoss", 12, cross_entropy_loss),
];

fn reduced_dim(n: &Node<'_, '_>) -> ReducedDim {
    if n.int("keepdims") == Some(0) { Drop } else { Keep }
}

fn reduce<'g>(n: &Node<'_, 'g>, reduce: fn(Expr<'g>, &[isize], ReducedDim) -> Expr<'g>) -> Result<Expr<'g>> {
    let (x, mut axes) = (n.input(0), super::shapes::axes(n, 1)?.unwrap_or_default());
    if !n.flag("noop_with_empty_axes") && axes.is_empty() {
        axes.extend(0..x.rank() as isize);
    }
    Ok(reduce(x, &axes, reduced_dim(n)))
}

fn arg_extreme<'g>(n: &Node<'_, 'g>, op: ReduceOp) -> Result<Expr<'g>> {
    let (x, axis, dim) = (n.input(0), n.axis(0), reduced_dim(n));
    if n.flag("select_last_index") {
        return Ok(n.g.size(x.dim(axis) - 1) - x.flip(axis).arg_extreme(op, axis, dim));
    }
    Ok(x.arg_extreme(op, axis, dim))
}

fn running<'g>(n: &Node<'_, 'g>, op: ReduceOp) -> Result<Expr<'g>> {
    let axis = n.integer(n.input(1))? as isize;
    let oriented = |x: Expr<'g>| if n.flag("reverse") { x.flip(axis) } else { x };
    let mut x = oriented(n.input(0));
    if n.flag("exclusive") {
        x = x.pad_axis(axis, 1, -1, n.g.literal(op.identity(x.dtype())));
    }
    Ok(oriented(x.scan(op, axis)))
}

/// No one shift suits every prefix, so the terms are added one at a time.
fn log_cum_sum_exp<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axis) = (n.input(0), n.axis(0));
    let terms = x.widen().move_axis(axis, 0);
    let nothing = terms.scalar_like(f64::NEG_INFINITY).broadcast(terms.shape().into_iter().skip(1));
    let results = n.g.repeat(Trips::Exactly(x.dim(axis)), &[nothing], &[terms], &|step, total, terms| {
        let total = vec![total[0].log_add_exp(terms[0].take(0, step))];
        Result::Ok(Iteration { stacked: total.clone(), ..Iteration::carrying(total) })
    })?;
    Ok(super::control::nth(n, &results, 1)?.move_axis(0, axis).cast(x.dtype()))
}

fn cross_entropy_loss<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let logs = n.input(0).log_softmax(1);
    Ok(vec![likelihood_loss(n, logs), logs])
}

fn likelihood_loss<'g>(n: &Node<'_, 'g>, logs: Expr<'g>) -> Expr<'g> {
    let labels = n.input(1).cast(DType::I64);
    let counted = n.int("ignore_index").map_or(n.g.scalar(DType::Bool, 1.0), |ignored| labels.ne(ignored));
    let labels = counted.select(labels, Dim::ZERO);
    let all: Vec<isize> = (0..labels.rank() as isize).collect();
    logs.widely(|logs| {
        let weights = n.optional(2).map_or(logs.scalar_like(1.0), |weights| weights.widen().take(0, labels));
        let losses = counted.select(-logs.gather(1, labels.unsqueeze(1)).squeeze(1) * weights, 0);
        match n.choice("reduction", &[("mean", 2), ("sum", 1), ("none", 0)]) {
            0 => losses,
            1 => losses.sum(&all, Drop),
            _ => {
                losses.sum(&all, Drop) / counted.select(weights, 0).broadcast(labels.shape()).sum(&all, Drop)
            }
        }
    })
}
