//! Functions that work along axes: reductions, scans, sorts, softmax and the norms.

use super::*;
use crate::{ReduceOp, ReducedDim, SortOrder};

const ROWS: &[&str] = &["OP(x, 1)", "OP(x, 0)", "OP(transpose(turned), 1)"];
const REDUCTIONS: &[&str] = &["OP(x, [1])", "OP(x, [0])", "OP(gapped, [0, 1])", "OP(transpose(turned), [1])"];

/// Whole coordinates keep each overlap clear of the limit, however it is rounded.
const SUPPRESSIONS: &str = "low = floor(abs(permute(batch, [1, 2, 0])) * 2)
 boxes = concat(low, low + 3, axis = 2)
 scores = permute(concat(unsqueeze(x, 0), unsqueeze(floor(y), 0)), [1, 0, 2])
 return suppress(boxes, scores, scores > -0.5, f32(0.3), most = 3), suppress(boxes, scores, scores != 0, f32(0.6), most = n)";

pub(super) fn entries() -> Vec<Function> {
    let reduced = [may("axes", Kind::Axes), takes("keep", Kind::Flag, Datum::Bool(true))];
    let norm = [axis_or(-1), real("epsilon", 1e-5)];
    let mut entries = Vec::new();
    for &op in ReduceOp::ALL {
        let scan = Op::Scan { op, axis: 0 }.name();
        entries.extend([
            Function::new(op.name(), &["x"], &reduced, move |c| c.x[0].reduce(op, &axes(c), kept(c)))
                .op(
                    Fit::Elementwise,
                    read!(Op::Reduce { axes, .. } => [Datum::list(axes.iter().copied()), true]),
                )
                .sample(OnEach(op.domain(), REDUCTIONS)),
            Function::new(scan, &["x"], &[axis_or(-1)], move |c| c.x[0].scan(op, c.axis()))
                .op(Fit::Elementwise, read!(Op::Scan { axis, .. } => [*axis]))
                .sample(OnEach(op.domain(), ROWS)),
        ]);
    }
    entries.extend([
        Function::new("mean", &["x"], &reduced, |c| c.x[0].mean(&axes(c), kept(c)))
            .op(Fit::Elementwise, read!(Op::Mean { axes } => [Datum::list(axes.iter().copied()), true]))
            .sample(OnEach(Domain::Float, REDUCTIONS)),
        Function::new("argsort", &["x"], &[axis_or(-1), flag("descending")], argsort)
            .op(
                Fit::Converting,
                read!(Op::ArgSort { axis, order } => [*axis, *order == SortOrder::Descending]),
            )
            .sample(OnEach(Domain::Any, &["OP(x, 1)", "OP(x, 0, descending = true)"])),
        Function::new(
            "suppress",
            &["boxes", "scores", "candidates", "limit"],
            &[needs("most", Kind::Size)],
            |c| c.g.apply(Op::Suppress { most: c.size("most") }, c.x),
        )
        .op(Fit::Converting, read!(Op::Suppress { most } => [*most]))
        .sample(Sample::Written(|dtype| (dtype == DType::F32).then(|| SUPPRESSIONS.into()))),
        Function::new("arg_extreme", &["x"], &[axis(), needs("op", Kind::Name)], arg_extreme)
            .expansion("arg_extreme(f32([[1, 5, 5], [7, nan, 9]]), 1, max)", "i64([[1], [1]])"),
        Function::new("softmax", &["x"], &[axis_or(-1)], |c| c.x[0].softmax(c.axis()))
            .op(Fit::Elementwise, read!(Op::Softmax { axis } => [*axis]))
            .sample(OnEach(Domain::Float, ROWS)),
        Function::new("safe_softmax", &["x"], &[axis_or(-1)], |c| c.x[0].safe_softmax(c.axis())).expansion(
            "safe_softmax(f32([[-inf, -inf], [-inf, 3], [nan, -inf]]))",
            "f32([[0, 0], [0, 1], [nan, nan]])",
        ),
        Function::new("log_softmax", &["x"], &[axis_or(-1)], |c| c.x[0].log_softmax(c.axis()))
            .op(Fit::Elementwise, read!(Op::LogSoftmax { axis } => [*axis]))
            .sample(OnEach(Domain::Float, ROWS)),
        Function::new("layer_norm", &["x"], &norm, |c| c.x[0].layer_norm(c.axis(), c.real("epsilon")))
            .op(Fit::Elementwise, read!(Op::LayerNorm { axis, epsilon } => [*axis, *epsilon]))
            .sample(OnEach(Domain::Float, ROWS)),
        Function::new("rms_norm", &["x"], &norm, |c| c.x[0].rms_norm(c.axis(), c.real("epsilon")))
            .op(Fit::Elementwise, read!(Op::RmsNorm { axis, epsilon } => [*axis, *epsilon]))
            .sample(OnEach(Domain::Float, ROWS)),
    ]);
    entries
}

fn axes(c: &Call<'_, '_>) -> Vec<isize> {
    if c.is_given("axes") { c.integers("axes") } else { (0..c.x[0].rank() as isize).collect() }
}

fn kept(c: &Call<'_, '_>) -> ReducedDim {
    if c.flag("keep") { ReducedDim::Keep } else { ReducedDim::Drop }
}

fn argsort<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let order = if c.flag("descending") { SortOrder::Descending } else { SortOrder::Ascending };
    c.x[0].argsort(c.axis(), order)
}

fn arg_extreme<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    match c.name("op").and_then(ReduceOp::from_name) {
        Some(op @ (ReduceOp::Max | ReduceOp::Min)) => c.x[0].arg_extreme(op, c.axis(), ReducedDim::Keep),
        _ => c.g.fail("`op` must be `max` or `min`"),
    }
}
