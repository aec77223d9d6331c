//! Softmax and the normalisations.
//!
//! The composites compute in `f32` or wider whatever `stash_type` says, which is at least as precise.

use tensmith_ir::ReducedDim::{Drop, Keep};
use tensmith_ir::{DType, Dim, Expr, ReduceOp};

use super::{Row, many, one};
use crate::import::{Node, Result};

pub const OPS: &[Row] = &[
    many("BatchNormalization", 7, batch_norm),
    one("GroupNormalization", 18, group_norm),
    one("Hardmax", 1, |n| {
        along(n, |x, axis| x.positions(axis).eq(x.arg_extreme(ReduceOp::Max, axis, Keep)).cast(x.dtype()))
    }),
    one("InstanceNormalization", 6, instance_norm),
    one("LRN", 1, local_response_norm),
    // Optimisers wrote this op before the standard had it.
    many("LayerNormalization", 1, layer_norm),
    one("LogSoftmax", 1, |n| along(n, Expr::log_softmax)),
    one("LpNormalization", 1, lp_normalization),
    one("MeanVarianceNormalization", 9, mean_variance_norm),
    one("RMSNormalization", 23, rms_norm),
    one("SimplifiedLayerNormalization", 1, rms_norm),
    one("Softmax", 1, |n| along(n, Expr::softmax)),
];

/// Before opset 13, these ops span `axis` and every later axis.
fn along<'g>(n: &Node<'_, 'g>, apply: fn(Expr<'g>, isize) -> Expr<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    Ok(if n.opset < 13 { x.over_trailing(n.axis(1), |rows| apply(rows, -1)) } else { apply(x, n.axis(-1)) })
}

fn epsilon(n: &Node<'_, '_>) -> f64 {
    n.float_or("epsilon", 1e-5)
}

fn layer_norm<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, axis, epsilon, stash) =
        (n.input(0), n.axis(-1), epsilon(n), n.dtype("stash_type").unwrap_or(DType::F32));
    let scaled = x.over_trailing(axis, |rows| rows.layer_norm(-1, epsilon)) * n.input(1);
    let mut results = vec![n.optional(2).map_or(scaled, |shift| scaled + shift)];
    if n.wants(1) || n.wants(2) {
        let axes: Vec<isize> = (n.axis_of(x, axis)? as isize..x.rank() as isize).collect();
        let statistics = [x.widen().mean(&axes, Keep), (x.widen().variance(&axes, Keep) + epsilon).rsqrt()];
        results.extend(statistics.map(|statistic| statistic.cast(stash)));
    }
    Ok(results)
}

fn rms_norm<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    n.ignore(&["stash_type"]);
    let gain = n.input(1);
    Ok(n.input(0).over_trailing(n.axis(-1), |rows| rows.rms_norm(-1, epsilon(n))).cast(gain.dtype()) * gain)
}

fn batch_norm<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let ([x, gain, shift, mean, variance], momentum) =
        ([0, 1, 2, 3, 4].map(|at| n.input(at)), n.float_or("momentum", 0.9));
    if n.int("spatial") == Some(0) {
        return Ok(vec![
            x.over_trailing(1, |rows| rows.batch_norm([gain, shift, mean, variance], epsilon(n))),
        ]);
    }
    if !n.flag("training_mode") {
        return Ok(vec![x.batch_norm([gain, shift, mean, variance], epsilon(n))]);
    }
    let axes: Vec<isize> = (0..x.rank() as isize).filter(|&axis| axis != 1).collect();
    let (own_mean, own_variance) = (x.widen().mean(&axes, Drop), x.widen().variance(&axes, Drop));
    let running = |old: Expr<'g>, new: Expr<'g>| old * momentum + new.cast(old.dtype()) * (1.0 - momentum);
    let y = x.batch_norm([gain, shift, own_mean, own_variance], epsilon(n));
    Ok(vec![y, running(mean, own_mean), running(variance, own_variance)])
}

fn instance_norm<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    Ok(n.input(0).widely(|x| x.group_norm(x.dim(1), epsilon(n)).channel_affine(n.input(1), n.input(2))))
}

fn group_norm<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    n.ignore(&["stash_type"]);
    let (x, groups) = (n.input(0), Dim::from(n.required("num_groups", Node::count)?));
    // Before opset 21, gain and shift have one entry for each group.
    let repeats = if n.opset < 21 { x.dim(1).floor_div(groups) } else { Dim::ONE };
    let [gain, shift] = [1, 2].map(|position| n.input(position).repeat_each(0, repeats));
    Ok(x.widely(|x| x.group_norm(groups, epsilon(n)).channel_affine(gain, shift)))
}

fn lp_normalization<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    Ok(n.input(0).widely(|x| {
        let norm = x.lp_norm(n.int("p").unwrap_or(2) as f64, &[n.axis(-1)], Keep);
        norm.ne(0).select(x / norm, 0)
    }))
}

fn mean_variance_norm<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, mut axes) = (n.input(0), super::shapes::axes(n, 1)?.unwrap_or(vec![0, 2, 3]));
    if axes.is_empty() {
        axes.extend(0..x.rank() as isize);
    }
    Ok(x.widely(|x| {
        (x - x.mean(&axes, Keep)) / (x.variance(&axes, Keep).sqrt() + n.float_or("epsilon", 1e-9))
    }))
}

fn local_response_norm<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (size, alpha) = (n.required("size", Node::count)?, n.float_or("alpha", 1e-4));
    ensure!(n, size > 0, "its size cannot be 0");
    Ok(n.input(0).widely(|x| {
        let squares = (x * x).pad_axis(1, (size - 1) / 2, size / 2, x.scalar_like(0.0));
        let energy =
            squares.windows(1, size, 1, 1).sum(&[-1], Drop) * (alpha / size as f64) + n.float_or("bias", 1.0);
        x / energy.pow(n.float_or("beta", 0.75))
    }))
}
